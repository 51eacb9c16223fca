#include "export/catalog.h"

#include "base/text.h"
#include "export/view.h"

void catalog_init(struct catalog *catalog, enum access_name kind, const struct access_list *access)
{
	*catalog = (struct catalog){ PTHREAD_MUTEX_INITIALIZER, kind, access, .listeners = 1 };
	list_init(&catalog->exports);
	list_init(&catalog->cursors);
}

static void unlock_changed(struct catalog *catalog)
{
	pthread_mutex_unlock(&catalog->lock);
	if (catalog->changed)
		catalog->changed(catalog);
}

static const struct access_list *access_of(const struct export *export)
{
	return export->access ? export->access : export->catalog->access;
}

bool export_admits(const struct export *export, const struct address *peer, const char *host)
{
	return access_admits(access_of(export), peer, export->catalog->kind, host);
}

void export_credentials(const struct catalog *catalog, const struct export *export,
			const struct address *peer, const char *host, struct credentials *out)
{
	*out = (struct credentials){ 0 };
	access_credentials(catalog->access, peer, catalog->kind, host, out);
	if (export && export->access)
		access_credentials(export->access, peer, catalog->kind, host, out);
}

void catalog_cursor_open(struct catalog_cursor *cursor, struct catalog *catalog)
{
	pthread_mutex_lock(&catalog->lock);
	cursor->catalog = catalog;
	cursor->next = catalog->exports.next;
	list_append(&catalog->cursors, &cursor->link);
	pthread_mutex_unlock(&catalog->lock);
}

struct export *catalog_cursor_next(struct catalog_cursor *cursor)
{
	struct list *link = cursor->next;

	if (link == &cursor->catalog->exports) {
		list_remove(&cursor->link);
		return NULL;
	}
	cursor->next = link->next;
	return container_of(link, struct export, link);
}

/* Returns how many views it has looked at. */
static size_t evict_denied_hosts(struct export *export)
{
	size_t count = 0;

	list_for_each (view, &export->views, struct view, link) {
		if (!export_admits(export, &view->peer, view->host_name))
			view_evict(view);
		count++;
	}
	return count;
}

void catalog_set_access(struct catalog *catalog, const struct access_list *access)
{
	struct catalog_cursor cursor;
	struct export *export;

	pthread_mutex_lock(&catalog->lock);
	catalog->access = access;
	pthread_mutex_unlock(&catalog->lock);

	/* A view that opens from here on checks the new list itself. */
	catalog_cursor_open(&cursor, catalog);
	do {
		pthread_mutex_lock(&catalog->lock);
		for (size_t work = 0; (export = catalog_cursor_next(&cursor));) {
			work += 1 + (export->access ? 0 : evict_denied_hosts(export));
			if (work >= CATALOG_STEP)
				break;
		}
		pthread_mutex_unlock(&catalog->lock);
	} while (export);
	if (catalog->changed)
		catalog->changed(catalog);
}

static void replace_access(struct export *export, const struct access_list *access)
{
	access_union_add(&export->catalog->own_lists, access);
	access_union_remove(&export->catalog->own_lists, export->access);
	export->access = access;
}

void export_set_access(struct export *export, const struct access_list *access)
{
	pthread_mutex_lock(&export->catalog->lock);
	replace_access(export, access);
	evict_denied_hosts(export);
	unlock_changed(export->catalog);
}

struct export *catalog_add(struct catalog *catalog, const char *name,
			   const struct export_identity *identity, const struct access_list *access)
{
	struct export *export = NEW(struct export);

	*export = (struct export){ catalog, .references = 1 };
	text_copy(export->name, sizeof(export->name), name);
	export->identity = *identity;
	list_init(&export->views);
	pthread_mutex_lock(&catalog->lock);
	list_append(&catalog->exports, &export->link);
	hash_insert(&catalog->by_name, &export->by_name, hash_text(HASH_START, export->name));
	replace_access(export, access);
	unlock_changed(catalog);
	return export;
}

void export_map_volume(struct export *export, unsigned number, struct volume *volume,
		       struct visibility *visibility)
{
	struct mapping *mapping = NEW(struct mapping);

	*mapping = (struct mapping){ volume, number, .references = 1, visibility_hold(visibility) };
	volume_hold(volume);
	pthread_mutex_lock(&export->catalog->lock);

	size_t at = export->mapping_count++;

	export->mappings = must(
		reallocarray(export->mappings, export->mapping_count, sizeof(struct mapping *)));
	for (; at && export->mappings[at - 1]->number > number; at--)
		export->mappings[at] = export->mappings[at - 1];
	export->mappings[at] = mapping;
	list_for_each (view, &export->views, struct view, link)
		view_mapping_added(view, mapping);
	pthread_mutex_unlock(&export->catalog->lock);
}

void export_set_visibility(struct export *export, unsigned number, struct visibility *visibility)
{
	pthread_mutex_lock(&export->catalog->lock);
	for (size_t i = 0; i < export->mapping_count; i++) {
		struct mapping *mapping = export->mappings[i];

		if (mapping->number != number || visibility_equal(mapping->visibility, visibility))
			continue;
		list_for_each (view, &export->views, struct view, link)
			view_mapping_changes(view, mapping, visibility);
		visibility_drop(mapping->visibility);
		mapping->visibility = visibility_hold(visibility);
	}
	pthread_mutex_unlock(&export->catalog->lock);
}

void mapping_drop(struct mapping *mapping)
{
	if (--mapping->references)
		return;
	volume_release(mapping->volume);
	visibility_drop(mapping->visibility);
	free(mapping);
}

void export_unmap_volume(struct export *export, unsigned number)
{
	size_t kept = 0;

	pthread_mutex_lock(&export->catalog->lock);
	for (size_t i = 0; i < export->mapping_count; i++) {
		struct mapping *mapping = export->mappings[i];

		if (mapping->number != number) {
			export->mappings[kept++] = mapping;
			continue;
		}
		list_for_each (view, &export->views, struct view, link)
			view_mapping_removed(view, mapping);
		mapping_drop(mapping);
	}
	export->mapping_count = kept;
	pthread_mutex_unlock(&export->catalog->lock);
}

void export_remove(struct export *export)
{
	pthread_mutex_lock(&export->catalog->lock);
	list_for_each (cursor, &export->catalog->cursors, struct catalog_cursor, link)
		if (cursor->next == &export->link)
			cursor->next = export->link.next;
	list_remove(&export->link);
	hash_remove(&export->catalog->by_name, &export->by_name);
	replace_access(export, NULL);
	list_for_each (view, &export->views, struct view, link)
		view_evict(view);
	while (export->mapping_count)
		mapping_drop(export->mappings[--export->mapping_count]);
	unlock_changed(export->catalog);
	export_drop(export);
}

struct export *catalog_find(const struct catalog *catalog, const char *name)
{
	/* NQNs are compared as bytes; iSCSI names ignore case (RFC 7143 section 4.2.7). */
	hash_for_each (export, &catalog->by_name, hash_text(HASH_START, name), struct export,
		       by_name)
		if ((catalog->kind == ACCESS_NQN ? strcmp : strcasecmp)(export->name, name) == 0)
			return export;
	return NULL;
}

static bool admits_to_something(const struct catalog *catalog, const struct address *peer,
				const char *host)
{
	return access_admits(catalog->access, peer, catalog->kind, host) ||
	       access_index_find(&catalog->own_lists, peer, catalog->kind, host, NULL);
}

int catalog_admit(struct catalog *catalog, const char *name, const struct address *peer,
		  const char *host, struct export **out, struct credentials *credentials)
{
	pthread_mutex_lock(&catalog->lock);

	struct export *found = name ? catalog_find(catalog, name) : NULL;
	bool admitted =
		found ? export_admits(found, peer, host) : admits_to_something(catalog, peer, host);
	int code = !admitted ? -EACCES : name && !found ? -ENOENT : 0;

	if (!code && credentials)
		export_credentials(catalog, found, peer, host, credentials);
	if (!code && found) {
		export_hold(found);
		*out = found;
	}
	pthread_mutex_unlock(&catalog->lock);
	return code;
}

bool remote_portal_address(const struct remote_portal *portal, enum protocol protocol,
			   const struct address *peer, struct address *address)
{
	if (portal->protocol != protocol || !address_parse(address, portal->host))
		return false;
	address_set_port(address, portal->port);
	return !address_is_loopback(address) || address_is_loopback(peer);
}

struct remote_portal *export_remote_portals(const struct export *export, size_t *count)
{
	struct remote_portal *portals = NULL;

	*count = 0;
	for (size_t i = 0; export->identity.server_number && i < export->mapping_count && !portals;
	     i++)
		portals = volume_remote_portals(export->mappings[i]->volume, count);
	return portals;
}

uint16_t *export_ports(const struct export *export, enum protocol protocol, size_t *count)
{
	size_t remote_count;

	pthread_mutex_lock(&export->catalog->lock);

	struct remote_portal *remote = export_remote_portals(export, &remote_count);

	pthread_mutex_unlock(&export->catalog->lock);

	uint16_t *ports = NEW_ARRAY(uint16_t, LISTENERS_MAX + remote_count);

	*count = 0;
	for (uint64_t left = export->catalog->listeners; left; left &= left - 1)
		ports[(*count)++] = export_port(export, (unsigned)__builtin_ctzll(left));
	for (size_t i = 0; i < remote_count; i++) {
		size_t at = 0;

		while (at < *count && ports[at] != remote[i].group)
			at++;
		if (at == *count && remote[i].protocol == protocol)
			ports[(*count)++] = remote[i].group;
	}
	free(remote);
	return ports;
}

void export_drop(struct export *export)
{
	if (!export || --export->references)
		return;
	free(export->mappings);
	free(export);
}
