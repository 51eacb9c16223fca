/* One connection's own copy of the mappings that its host sees, so that its I/O takes no lock. */
#pragma once

#include "base/io_buffer.h"
#include "export/catalog.h"
#include "volume/nexus.h"

/* A connection's nexus with one LUN or namespace. Its view frees it. */
struct view_link {
	struct volume_nexus nexus;
	struct mapping *mapping;
	struct view *view;
	unsigned
		number; /* As its host knows it. Only a LUN can differ from the mapping's number. */
	unsigned holds; /* The commands that are using it. */
	bool withdrawn; /* Its nexus has left, and the next refresh removes it. Under the lock. */
	bool removed;
	struct list lingering;
	unsigned flags; /* For the protocol's own use. */
	void *own;	/* For the protocol's own use, and freed with the link. */
};

/* Belongs to `loop`. Its owner embeds it zeroed, and sets the fields from `loop` to `only`. */
struct view {
	struct loop *loop;
	enum protocol protocol;
	unsigned listener;
	struct host_id host;
	const char *host_name; /* As access lists know it. NULL for none. */
	struct address peer;
	void (*evicted)(struct view *view);
	/* A link's nexus may have events. May be NULL. */
	void (*on_event)(struct view *view);
	/* The mapping with this number has come or gone. May be NULL. */
	void (*changed)(struct view *view, unsigned number);

	/* A view in the same catalog that outlasts this one, and is revoked with it. May be NULL.
	 */
	struct view *parent;
	const struct volume *only; /* Unless it is NULL, the view shows no other volume. */

	struct export *export;	  /* NULL unless it is open. */
	struct view_link **links; /* By rising number. They change under the catalog's lock. */
	size_t link_count;
	unsigned first_number, dense_count; /* So many links are numbered from that, with no gap. */

	struct address_text peer_text;
	struct list link;
	struct list children, sibling; /* Under the catalog's lock. */
	struct task wakeup;
	struct timer patience;
	struct list lingering; /* Links that have been removed, but that commands still hold. */
	bool outdated, revoked, evict;
};

/* Takes a reference of its own. If the export has been removed, the view is evicted at once. */
void view_open(struct view *view, struct export *export);

/* No command holds a link. Does nothing to a view that is not open. */
void view_close(struct view *view);

/* From any thread, while it is open: nothing more of it reaches a volume. */
void view_revoke(struct view *view);

/* The slow half of view_find(). */
struct view_link *view_search(const struct view *view, unsigned number);

/* The link with this LUN or namespace ID, or NULL. */
static inline struct view_link *view_find(const struct view *view, unsigned number)
{
	unsigned index = number - view->first_number;

	return index < view->dense_count ? view->links[index] : view_search(view, number);
}

/* The link with the lowest number that is at least `number`, or NULL. */
struct view_link *view_find_from(const struct view *view, unsigned number);

/*
 * A command's hold keeps a link, and its volume, after the mapping has been removed. Holding and
 * dropping do nothing if `link` is NULL.
 */
static inline struct view_link *view_hold(struct view_link *link)
{
	if (link)
		link->holds++;
	return link;
}

void view_drop(struct view *view, struct view_link *link);

/* Whether its host is refused changes, because the volume is read-only for it or for all. */
static inline bool view_read_only(const struct view_link *link)
{
	return link->mapping->volume->read_only || nexus_is_read_only(&link->nexus);
}

/* Whether the export has a volume that is hidden from the host, or read-only for it alone. */
bool view_is_restricted(const struct view *view);

/* What a command's buffer is charged to. `link` is NULL for one that addresses no volume. */
static inline struct buffer_subaccount *view_buffers(struct buffer_account *account,
						     const struct view_link *link)
{
	return link ? buffer_account_for(account, link->mapping->number, link->mapping->volume)
		    : account->general;
}

static inline const char *view_label(const struct view *view)
{
	return view->host_name && *view->host_name ? view->host_name : view->peer_text.text;
}

static inline enum path_state view_path(const struct view_link *link)
{
	return volume_path(link->mapping->volume, link->nexus.listener);
}

/* The remaining calls are from any thread, with the catalog's lock held. */

void view_evict(struct view *view);

/* A mapping has been added or removed, or is about to get this visibility in place of its own. */
void view_mapping_added(struct view *view, struct mapping *mapping);
void view_mapping_removed(struct view *view, struct mapping *mapping);
void view_mapping_changes(struct view *view, struct mapping *mapping,
			  const struct visibility *visibility);
