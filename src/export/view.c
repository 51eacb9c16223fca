#include "export/view.h"

#define PATIENCE_MS 2000 /* For a peer whose unfinished command holds a removed volume. */

static pthread_mutex_t *lock_of(const struct view *view)
{
	return &view->export->catalog->lock;
}

static void revoke_links(struct view *view)
{
	view->revoked = true;
	for (size_t i = 0; i < view->link_count; i++)
		nexus_leave(&view->links[i]->nexus);
}

void view_revoke(struct view *view)
{
	pthread_mutex_lock(lock_of(view));
	revoke_links(view);
	pthread_mutex_unlock(lock_of(view));
}

void view_evict(struct view *view)
{
	revoke_links(view);
	view->evict = view->outdated = true;
	loop_post(view->loop, &view->wakeup);
}

void view_outdate(struct view *view, const struct mapping *gone)
{
	struct view_link *link = gone ? view_find(view, gone->number) : NULL;

	if (link && link->mapping == gone)
		nexus_leave(&link->nexus);
	view->outdated = true;
	loop_post(view->loop, &view->wakeup);
}

/* link_create(), link_free() and refresh() need the catalog's lock. */
static struct view_link *link_create(struct view *view, struct mapping *mapping)
{
	struct view_link *link = NEW(struct view_link);

	link->mapping = mapping;
	mapping->references++;
	link->nexus = (struct volume_nexus){ .host = &view->host,
					     .label = view_label(view),
					     .protocol = view->protocol,
					     .listener = view->listener,
					     .loop = view->loop,
					     .on_event = view->on_event ? &view->wakeup : NULL,
					     .events = VOLUME_EVENT_STARTED };
	nexus_join(&link->nexus, mapping->volume);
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

static void refresh(struct view *view, bool tell)
{
	const struct export *export = view->export;
	struct view_link **links = NEW_ARRAY(struct view_link *, export->mapping_count);

	for (size_t i = 0; i < view->link_count; i++)
		view->links[i]->removed = true;
	for (size_t i = 0; i < export->mapping_count; i++) {
		struct view_link *link = view_find(view, export->mappings[i]->number);

		if (link && link->mapping == export->mappings[i]) {
			link->removed = false;
			atomic_fetch_or(&link->nexus.events, VOLUME_EVENT_MAPPINGS);
		} else {
			link = link_create(view, export->mappings[i]);
			if (tell)
				view->changed(view, link->mapping->number);
		}
		links[i] = link;
	}
	for (size_t i = 0; i < view->link_count; i++) {
		struct view_link *link = view->links[i];

		if (link->removed && tell)
			view->changed(view, link->mapping->number);
		if (link->removed && link->holds)
			list_append(&view->lingering, &link->lingering);
		else if (link->removed)
			link_free(link);
	}
	free(view->links);
	view->links = links;
	view->link_count = export->mapping_count;
	view->first_number = view->link_count ? export->mappings[0]->number : 0;
	view->dense_count = 0;
	while (view->dense_count < view->link_count &&
	       export->mappings[view->dense_count]->number ==
		       view->first_number + view->dense_count)
		view->dense_count++;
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
	view->wakeup.run = woken;
	view->patience.expired = lost_patience;
	pthread_mutex_lock(lock_of(view));
	export_hold(export);
	list_append(&export->views, &view->link);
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

		if (link->mapping->number == number)
			return link;
		if (link->mapping->number < number) {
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

	return link && link->mapping->number == number ? link : NULL;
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
