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
		volume_user_leave(&view->links[i]->user);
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
	view->evict = true;
	loop_post(view->loop, &view->poke);
}

void view_outdate(struct view *view, const struct unit *gone)
{
	struct view_link *link = gone ? view_find(view, gone->number) : NULL;

	if (link && link->unit == gone)
		volume_user_leave(&link->user);
	view->outdated = true;
	loop_post(view->loop, &view->poke);
}

/* With the lock held, like the next two. */
static struct view_link *link_create(struct view *view, struct unit *unit)
{
	struct view_link *link = NEW(struct view_link);

	link->unit = unit;
	unit->references++;
	link->user = (struct volume_user){ .host = &view->host,
					   .label = view_label(view),
					   .protocol = view->protocol,
					   .listener = view->listener,
					   .loop = view->loop,
					   .noticed = view->noticed ? &view->poke : NULL,
					   .notices = NOTICE_STARTED };
	volume_user_join(&link->user, unit->volume);
	if (view->revoked)
		volume_user_leave(&link->user);
	return link;
}

static void link_free(struct view_link *link)
{
	volume_user_leave(&link->user);
	unit_drop(link->unit);
	free(link->own);
	free(link);
}

static void refresh(struct view *view, bool tell)
{
	const struct export *export = view->export;
	struct view_link **links = NEW_ARRAY(struct view_link *, export->unit_count);

	for (size_t i = 0; i < view->link_count; i++)
		view->links[i]->removed = true;
	for (size_t i = 0; i < export->unit_count; i++) {
		struct view_link *link = view_find(view, export->units[i]->number);

		if (link && link->unit == export->units[i]) {
			link->removed = false;
			atomic_fetch_or(&link->user.notices, NOTICE_UNITS);
		} else {
			link = link_create(view, export->units[i]);
			if (tell)
				view->changed(view, link->unit->number);
		}
		links[i] = link;
	}
	for (size_t i = 0; i < view->link_count; i++) {
		struct view_link *link = view->links[i];

		if (link->removed && tell)
			view->changed(view, link->unit->number);
		if (link->removed && link->holds)
			view->lingering++;
		else if (link->removed)
			link_free(link);
	}
	free(view->links);
	view->links = links;
	view->link_count = export->unit_count;
	view->outdated = false;
}

static void poked(struct task *task)
{
	struct view *view = container_of(task, struct view, poke);

	pthread_mutex_lock(lock_of(view));

	bool evict = view->evict;

	if (view->outdated && !evict)
		refresh(view, view->changed);
	pthread_mutex_unlock(lock_of(view));
	if (view->lingering && !timer_running(&view->patience))
		timer_start(view->loop, &view->patience, PATIENCE_MS);
	if (evict)
		view->evicted(view);
	else if (view->noticed)
		view->noticed(view);
}

static void lost_patience(struct timer *timer)
{
	struct view *view = container_of(timer, struct view, patience);

	view->evicted(view);
}

void view_open(struct view *view, struct export *export)
{
	view->export = export;
	view->peer_text = address_host_text(&view->peer);
	view->poke.run = poked;
	view->patience.expired = lost_patience;
	pthread_mutex_lock(lock_of(view));
	export->references++;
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
	assert(!view->lingering);
	pthread_mutex_lock(lock_of(view));
	list_remove(&view->link);
	while (view->link_count)
		link_free(view->links[--view->link_count]);
	pthread_mutex_unlock(lock_of(view));
	loop_unpost(view->loop, &view->poke);
	free(view->links);
	export_drop(view->export);
	view->links = NULL;
	view->export = NULL;
}

struct view_link *view_find(const struct view *view, unsigned number)
{
	for (size_t low = 0, high = view->link_count; low < high;) {
		size_t middle = (low + high) / 2;
		struct view_link *link = view->links[middle];

		if (link->unit->number == number)
			return link;
		if (link->unit->number < number)
			low = middle + 1;
		else
			high = middle;
	}
	return NULL;
}

void view_drop(struct view *view, struct view_link *link)
{
	if (!link || --link->holds || !link->removed)
		return;
	pthread_mutex_lock(lock_of(view));
	link_free(link);
	pthread_mutex_unlock(lock_of(view));
	if (!--view->lingering)
		timer_stop(&view->patience);
}
