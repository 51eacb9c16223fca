#include "export/view.h"

#define PATIENCE_MS 2000 /* For a peer whose unfinished command holds a removed volume. */

static pthread_mutex_t *lock_of(const struct view *view)
{
	return &view->export->catalog->lock;
}

static void revoke_own_links(struct view *view)
{
	view->revoked = true;
	for (size_t i = 0; i < view->link_count; i++)
		nexus_leave(&view->links[i]->nexus);
}

static void revoke_links(struct view *view)
{
	revoke_own_links(view);
	list_for_each (child, &view->children, struct view, sibling)
		revoke_own_links(child);
}

void view_revoke(struct view *view)
{
	pthread_mutex_lock(lock_of(view));
	revoke_links(view);
	pthread_mutex_unlock(lock_of(view));
}

static void outdate(struct view *view)
{
	view->outdated = true;
	loop_post(view->loop, &view->wakeup);
}

void view_evict(struct view *view)
{
	revoke_links(view);
	view->evict = true;
	outdate(view);
}

/* How a view's host sees a mapping. */
struct sight {
	struct mapping *mapping;
	int number; /* -1 if it does not see it. */
	bool read_only;
};

static struct sight sight_of(const struct view *view, struct mapping *mapping,
			     const struct visibility *visibility)
{
	struct sight sight = { .mapping = mapping, .number = -1 };

	if (!view->only || view->only == mapping->volume)
		sight.number =
			visibility_number(visibility, view->export->catalog->kind, view->host_name,
					  (int)mapping->number, &sight.read_only);
	return sight;
}

/* The link that serves the mapping at that number, or NULL. */
static struct view_link *link_of(const struct view *view, struct sight sight)
{
	struct view_link *link = sight.number < 0 ? NULL : view_find(view, (unsigned)sight.number);

	return link && link->mapping == sight.mapping && !link->withdrawn ? link : NULL;
}

static void withdraw(struct view *view, struct sight sight)
{
	struct view_link *link = link_of(view, sight);

	if (link) {
		link->withdrawn = true;
		nexus_leave(&link->nexus);
	}
	outdate(view);
}

void view_mapping_added(struct view *view, struct mapping *mapping)
{
	if (sight_of(view, mapping, mapping->visibility).number >= 0)
		outdate(view);
}

void view_mapping_removed(struct view *view, struct mapping *mapping)
{
	struct sight sight = sight_of(view, mapping, mapping->visibility);

	if (sight.number >= 0)
		withdraw(view, sight);
}

void view_mapping_changes(struct view *view, struct mapping *mapping,
			  const struct visibility *visibility)
{
	struct sight before = sight_of(view, mapping, mapping->visibility),
		     after = sight_of(view, mapping, visibility);
	struct view_link *link = link_of(view, before);

	if (after.number != before.number)
		withdraw(view, before);
	else if (link)
		nexus_set_read_only(&link->nexus, after.read_only);
}

bool view_is_restricted(const struct view *view)
{
	const struct export *export = view->export;
	bool restricted = false;

	pthread_mutex_lock(lock_of(view));
	for (size_t i = 0; i < export->mapping_count && !restricted; i++) {
		struct sight sight =
			sight_of(view, export->mappings[i], export->mappings[i]->visibility);

		restricted = sight.number < 0 || sight.read_only;
	}
	pthread_mutex_unlock(lock_of(view));
	return restricted;
}

/* The functions from here to refresh() need the catalog's lock. */
static struct view_link *link_create(struct view *view, struct sight sight)
{
	struct view_link *link = NEW(struct view_link);

	link->mapping = sight.mapping;
	link->view = view;
	link->number = (unsigned)sight.number;
	sight.mapping->references++;
	link->nexus =
		(struct volume_nexus){ .host = &view->host,
				       .label = view_label(view),
				       .protocol = view->protocol,
				       .listener = view->listener,
				       .loop = view->loop,
				       .on_event = view->on_event ? &view->wakeup : NULL,
				       .events = VOLUME_EVENT_STARTED,
				       .generation = sight.read_only ? GENERATION_READ_ONLY : 0 };
	nexus_join(&link->nexus, sight.mapping->volume);
	if (view->revoked)
		nexus_leave(&link->nexus);
	return link;
}

static void link_free(struct view_link *link)
{
	nexus_leave(&link->nexus);
	mapping_drop(link->mapping);
	free(link->own);
	free(link);
}

static int by_number(const void *a, const void *b)
{
	return ((const struct sight *)a)->number - ((const struct sight *)b)->number;
}

/*
 * What the host sees, by rising number. The caller frees it.
 *
 * Volumes change one at a time, so two can have the same number for a moment. The one that the host
 * has there already keeps it, and otherwise neither gets it.
 */
static struct sight *list_sights(const struct view *view, size_t *count)
{
	const struct export *export = view->export;
	struct sight *sights = NEW_ARRAY(struct sight, export->mapping_count);
	size_t seen = 0;
	bool renumbered = false;

	for (size_t i = 0; i < export->mapping_count; i++) {
		struct mapping *mapping = export->mappings[i];
		struct sight sight = sight_of(view, mapping, mapping->visibility);

		if (sight.number < 0)
			continue;
		renumbered |= (unsigned)sight.number != mapping->number;
		sights[seen++] = sight;
	}
	if (renumbered)
		qsort(sights, seen, sizeof(*sights), by_number);
	*count = 0;
	for (int previous = -1, i = 0; (size_t)i < seen; i++) {
		bool contested = sights[i].number == previous ||
				 ((size_t)i + 1 < seen && sights[i].number == sights[i + 1].number);

		previous = sights[i].number;
		if (!contested || link_of(view, sights[i]))
			sights[(*count)++] = sights[i];
	}
	return sights;
}

static void set_links(struct view *view, struct view_link **links, size_t count)
{
	free(view->links);
	view->links = links;
	view->link_count = count;
	view->first_number = count ? links[0]->number : 0;
	view->dense_count = 0;
	while (view->dense_count < count &&
	       links[view->dense_count]->number == view->first_number + view->dense_count)
		view->dense_count++;
}

static void refresh(struct view *view, bool tell)
{
	size_t count;
	struct sight *sights = list_sights(view, &count);
	struct view_link **links = NEW_ARRAY(struct view_link *, count);

	for (size_t i = 0; i < view->link_count; i++)
		view->links[i]->removed = true;
	for (size_t i = 0; i < count; i++) {
		struct view_link *link = link_of(view, sights[i]);

		if (link) {
			link->removed = false;
			atomic_fetch_or(&link->nexus.events, VOLUME_EVENT_MAPPINGS);
		} else {
			link = link_create(view, sights[i]);
			if (tell)
				view->changed(view, link->number);
		}
		links[i] = link;
	}
	for (size_t i = 0; i < view->link_count; i++) {
		struct view_link *link = view->links[i];

		if (link->removed && tell)
			view->changed(view, link->number);
		if (link->removed && link->holds)
			list_append(&view->lingering, &link->lingering);
		else if (link->removed)
			link_free(link);
	}
	set_links(view, links, count);
	free(sights);
	view->outdated = false;
}

static void woken(struct task *task)
{
	struct view *view = container_of(task, struct view, wakeup);

	pthread_mutex_lock(lock_of(view));

	bool evict = view->evict;

	/* A connection can take long to close, and must not keep removed volumes open meanwhile. */
	if (view->outdated)
		refresh(view, view->changed && !evict);
	pthread_mutex_unlock(lock_of(view));
	if (!list_empty(&view->lingering) && !timer_running(&view->patience))
		timer_start(view->loop, &view->patience, PATIENCE_MS);
	if (evict)
		view->evicted(view);
	else if (view->on_event)
		view->on_event(view);
}

static void lost_patience(struct timer *timer)
{
	struct view *view = container_of(timer, struct view, patience);

	/* Closing would not hurry storage, and would cost the host its other disks. */
	list_for_each (link, &view->lingering, struct view_link, lingering) {
		if (!link->nexus.in_flight) {
			view->evicted(view);
			return;
		}
	}
	timer_start(view->loop, timer, PATIENCE_MS);
}

void view_open(struct view *view, struct export *export)
{
	assert(loop_is_current(view->loop));
	view->export = export;
	view->peer_text = address_host_text(&view->peer);
	list_init(&view->lingering);
	list_init(&view->children);
	view->wakeup.run = woken;
	view->patience.expired = lost_patience;
	pthread_mutex_lock(lock_of(view));
	export_hold(export);
	list_append(&export->views, &view->link);
	if (view->parent) {
		list_append(&view->parent->children, &view->sibling);
		view->revoked = view->parent->revoked;
	}
	refresh(view, false);
	if (!list_linked(&export->link) || !export_admits(export, &view->peer, view->host_name))
		view_evict(view);
	pthread_mutex_unlock(lock_of(view));
}

void view_close(struct view *view)
{
	if (!view->export)
		return;
	assert(loop_is_current(view->loop) && list_empty(&view->lingering));
	pthread_mutex_lock(lock_of(view));
	list_remove(&view->link);
	list_remove(&view->sibling);
	while (view->link_count)
		link_free(view->links[--view->link_count]);
	pthread_mutex_unlock(lock_of(view));
	loop_unpost(view->loop, &view->wakeup);
	free(view->links);
	export_drop(view->export);
	view->links = NULL;
	view->dense_count = 0;
	view->export = NULL;
}

struct view_link *view_find_from(const struct view *view, unsigned number)
{
	struct view_link *above = NULL;

	for (size_t low = 0, high = view->link_count; low < high;) {
		size_t middle = (low + high) / 2;
		struct view_link *link = view->links[middle];

		if (link->number == number)
			return link;
		if (link->number < number) {
			low = middle + 1;
		} else {
			high = middle;
			above = link;
		}
	}
	return above;
}

struct view_link *view_search(const struct view *view, unsigned number)
{
	struct view_link *link = view_find_from(view, number);

	return link && link->number == number ? link : NULL;
}

void view_drop(struct view *view, struct view_link *link)
{
	if (!link || --link->holds || !link->removed)
		return;
	assert(loop_is_current(view->loop));
	list_remove(&link->lingering);
	pthread_mutex_lock(lock_of(view));
	link_free(link);
	pthread_mutex_unlock(lock_of(view));
	if (list_empty(&view->lingering))
		timer_stop(&view->patience);
}
