/*
 * Each file has a one-shot inotify watch. Its event makes the file due, and the inspection sets the
 * watch again. Inspections come in rounds, at most one a second. So a file that hosts are writing
 * costs one event a second, and an idle server is never woken. A file that cannot be watched, or
 * that is out of its place, stays due.
 *
 * One job carries out a round. If it sticks at one file, another soon goes on with the rest.
 */
#include "volume/watcher.h"

#include <sys/inotify.h>

#include "base/hash.h"
#include "base/sys.h"
#include "base/work_queue.h"

#define ROUND_MS 1000
#define STUCK_MS 50
#define FILES_PER_ROUND 500
#define JOBS_MAX 64
/* Deleting an open file, or renaming another over it, shows as IN_ATTRIB: its link count falls. */
#define EVENTS (IN_MODIFY | IN_ATTRIB | IN_MOVE_SELF | IN_ONESHOT)

struct volume_watcher {
	struct loop *loop;
	struct watch inotify; /* Its descriptor is negative if there is none. */
	struct task wakeup;
	struct timer timer;
	struct work_queue queue;
	unsigned job_count;

	pthread_mutex_t lock; /* Protects the following fields, and each watch. */
	pthread_cond_t inspected;
	struct list quiet, due;		 /* A watch that is on neither is being inspected. */
	struct hash_table by_descriptor; /* The quiet ones. */
	uint64_t event_count;
	unsigned round_left; /* How many more files this round may inspect. */
};

struct volume_watch {
	struct list link;
	int descriptor; /* From inotify, or negative. It serves as its own hash. */
	struct hash_link by_descriptor;
	struct volume_watcher *watcher;
	struct block_backend *backend;
};

/* The caller holds the lock, which is released meanwhile. The watch is on no list. */
static void rearm_and_inspect(struct volume_watch *watch)
{
	struct volume_watcher *watcher = watch->watcher;
	struct block_backend *backend = watch->backend;
	uint64_t event_count = watcher->event_count;

	pthread_mutex_unlock(&watcher->lock);

	int descriptor = watcher->inotify.fd < 0
				 ? -1
				 : sys->inotify_add(watcher->inotify.fd, backend->fd, EVENTS);

	backend->inspect(backend);
	pthread_mutex_lock(&watcher->lock);

	watch->descriptor = descriptor;

	enum backing_state state = backend->state;
	/* An event that came meanwhile may have been this watch's only one. */
	bool armed = descriptor >= 0 && event_count == watcher->event_count;

	if (backing_fails_reads(state)) { /* That is final. */
		list_append(&watcher->quiet, &watch->link);
	} else if (armed && state == BACKING_OK) {
		list_append(&watcher->quiet, &watch->link);
		hash_insert(&watcher->by_descriptor, &watch->by_descriptor, (uint64_t)descriptor);
	} else {
		list_append(&watcher->due, &watch->link);
	}
	pthread_cond_broadcast(&watcher->inspected);
}

static void inspect_due(struct job *job)
{
	struct volume_watcher *watcher = container_of(job->queue, struct volume_watcher, queue);
	struct volume_watch *watch;

	pthread_mutex_lock(&watcher->lock);
	while (watcher->round_left &&
	       (watch = list_pop(&watcher->due, struct volume_watch, link))) {
		watcher->round_left--;
		rearm_and_inspect(watch);
	}
	watcher->round_left = 0;
	pthread_mutex_unlock(&watcher->lock);
}

static void job_done(struct job *job)
{
	struct volume_watcher *watcher = container_of(job->queue, struct volume_watcher, queue);

	free(job);
	watcher->job_count--;
	timer_start(watcher->loop, &watcher->timer, ROUND_MS);
}

static void start_job(struct timer *timer)
{
	struct volume_watcher *watcher = container_of(timer, struct volume_watcher, timer);

	pthread_mutex_lock(&watcher->lock);

	bool has_work = !list_empty(&watcher->due) && watcher->job_count < JOBS_MAX;

	if (has_work && !watcher->round_left)
		for (const struct list *at = watcher->due.next;
		     at != &watcher->due && watcher->round_left < FILES_PER_ROUND; at = at->next)
			watcher->round_left++;
	pthread_mutex_unlock(&watcher->lock);
	if (!has_work)
		return;
	watcher->job_count++;
	job_submit(NEW(struct job), &watcher->queue, watcher->loop, inspect_due, job_done);
	timer_start(watcher->loop, timer, STUCK_MS);
}

static void woken(struct task *task)
{
	struct volume_watcher *watcher = container_of(task, struct volume_watcher, wakeup);

	if (!timer_running(&watcher->timer))
		start_job(&watcher->timer);
}

/* The caller holds the lock. */
static void make_due(struct volume_watch *watch)
{
	hash_remove(&watch->watcher->by_descriptor, &watch->by_descriptor);
	list_remove(&watch->link);
	list_append(&watch->watcher->due, &watch->link);
}

/* The caller holds the lock. Read-only volumes of one file have the same descriptor. */
static void take_event(struct volume_watcher *watcher, const struct inotify_event *event)
{
	struct hash_link *link;

	watcher->event_count++;
	while ((link = hash_first(&watcher->by_descriptor, (uint64_t)event->wd)))
		make_due(container_of(link, struct volume_watch, by_descriptor));
	if (event->mask & IN_Q_OVERFLOW)
		list_for_each (watch, &watcher->quiet, struct volume_watch, link)
			make_due(watch);
}

static void read_events(struct watch *inotify, uint32_t ready)
{
	struct volume_watcher *watcher = container_of(inotify, struct volume_watcher, inotify);
	/* Only the events of a watched folder have a name behind them. */
	ssize_t bytes = sys->inotify_read(inotify->fd, watcher->loop->scratch, 4 * KIB);
	const struct inotify_event *events = (const void *)watcher->loop->scratch;

	pthread_mutex_lock(&watcher->lock);
	for (ssize_t i = 0; i < bytes / (ssize_t)sizeof(*events); i++)
		take_event(watcher, &events[i]);
	pthread_mutex_unlock(&watcher->lock);
	woken(&watcher->wakeup);
}

struct volume_watcher *volume_watcher_create(struct loop *loop)
{
	struct volume_watcher *watcher = NEW(struct volume_watcher);

	*watcher = (struct volume_watcher){ .loop = loop,
					    .inotify = { read_events, .fd = sys->inotify_open() },
					    .wakeup.run = woken,
					    .timer.expired = start_job,
					    .lock = PTHREAD_MUTEX_INITIALIZER,
					    .inspected = PTHREAD_COND_INITIALIZER };
	work_queue_init(&watcher->queue, JOBS_MAX);
	list_init(&watcher->quiet);
	list_init(&watcher->due);
	if (watcher->inotify.fd >= 0 && loop_watch(loop, &watcher->inotify, EPOLLIN)) {
		sys->close(watcher->inotify.fd);
		watcher->inotify.fd = -1;
	}
	return watcher;
}

void volume_watcher_destroy(struct volume_watcher *watcher)
{
	while (watcher->job_count)
		loop_turn(watcher->loop, -1);
	assert(list_empty(&watcher->quiet) && list_empty(&watcher->due));
	timer_stop(&watcher->timer);
	loop_unpost(watcher->loop, &watcher->wakeup);
	if (watcher->inotify.fd >= 0) {
		loop_watch(watcher->loop, &watcher->inotify, 0);
		sys->close(watcher->inotify.fd);
	}
	free(watcher);
}

struct volume_watch *volume_watch_start(struct volume_watcher *watcher,
					struct block_backend *backend)
{
	if (!backend || !backend->inspect)
		return NULL;

	struct volume_watch *watch = NEW(struct volume_watch);

	*watch = (struct volume_watch){ .watcher = watcher, .backend = backend };
	pthread_mutex_lock(&watcher->lock);
	rearm_and_inspect(watch);
	if (!list_empty(&watcher->due))
		loop_post(watcher->loop, &watcher->wakeup);
	pthread_mutex_unlock(&watcher->lock);
	return watch;
}

void volume_watch_stop(struct volume_watch *watch)
{
	if (!watch)
		return;

	struct volume_watcher *watcher = watch->watcher;

	pthread_mutex_lock(&watcher->lock);
	while (!list_linked(&watch->link))
		pthread_cond_wait(&watcher->inspected, &watcher->lock);
	list_remove(&watch->link);
	hash_remove(&watcher->by_descriptor, &watch->by_descriptor);
	pthread_mutex_unlock(&watcher->lock);
	/* Another volume of the same file gets IN_IGNORED from this, and sets its watch again. */
	if (watch->descriptor >= 0)
		sys->inotify_remove(watcher->inotify.fd, watch->descriptor);
	free(watch);
}
