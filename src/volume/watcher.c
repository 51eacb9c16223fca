/*
 * Each second, one job inspects the volumes that have waited longest. If it sticks at one, another
 * job soon goes on with the others.
 */
#include "volume/watcher.h"

#include "volume/backend.h"

#define ROUND_MS 1000
#define STUCK_MS 50
#define VOLUMES_PER_ROUND 500
#define JOBS_MAX 64

struct volume_watcher {
	struct loop *loop;
	struct timer timer;
	struct work_queue queue;
	unsigned job_count;

	pthread_mutex_t lock; /* Protects the following fields, and each watch. */
	pthread_cond_t inspected;
	struct list watches; /* Those that are not being inspected, longest ago first. */
	size_t watch_count;
	size_t due_count; /* How many more this round has to inspect. */
};

struct volume_watch {
	struct list link;
	struct volume_watcher *watcher;
	struct volume *volume;
};

static void inspect_due(struct job *job)
{
	struct volume_watcher *watcher = container_of(job->queue, struct volume_watcher, queue);
	struct volume_watch *watch;

	pthread_mutex_lock(&watcher->lock);
	while (watcher->due_count &&
	       (watch = list_pop(&watcher->watches, struct volume_watch, link))) {
		const struct volume *volume = watch->volume;

		watcher->due_count--;
		pthread_mutex_unlock(&watcher->lock);
		volume->backend->inspect(volume->backend);
		if (volume->pi_backend)
			volume->pi_backend->inspect(volume->pi_backend);
		pthread_mutex_lock(&watcher->lock);
		list_append(&watcher->watches, &watch->link);
		pthread_cond_broadcast(&watcher->inspected);
	}
	watcher->due_count = 0;
	pthread_mutex_unlock(&watcher->lock);
}

static void job_done(struct job *job)
{
	struct volume_watcher *watcher = container_of(job->queue, struct volume_watcher, queue);

	free(job);
	watcher->job_count--;
	timer_start(watcher->loop, &watcher->timer, ROUND_MS);
}

static void tick(struct timer *timer)
{
	struct volume_watcher *watcher = container_of(timer, struct volume_watcher, timer);

	pthread_mutex_lock(&watcher->lock);

	bool has_work = !list_empty(&watcher->watches) && watcher->job_count < JOBS_MAX;

	if (has_work && !watcher->due_count)
		watcher->due_count = MIN(watcher->watch_count, VOLUMES_PER_ROUND);
	pthread_mutex_unlock(&watcher->lock);
	if (has_work) {
		watcher->job_count++;
		job_submit(NEW(struct job), &watcher->queue, watcher->loop, inspect_due, job_done);
	}
	timer_start(watcher->loop, timer, has_work ? STUCK_MS : ROUND_MS);
}

struct volume_watcher *volume_watcher_create(struct loop *loop)
{
	struct volume_watcher *watcher = NEW(struct volume_watcher);

	*watcher = (struct volume_watcher){ .loop = loop,
					    .timer.expired = tick,
					    .lock = PTHREAD_MUTEX_INITIALIZER,
					    .inspected = PTHREAD_COND_INITIALIZER };
	work_queue_init(&watcher->queue, JOBS_MAX);
	list_init(&watcher->watches);
	timer_start(loop, &watcher->timer, ROUND_MS);
	return watcher;
}

void volume_watcher_destroy(struct volume_watcher *watcher)
{
	while (watcher->job_count)
		loop_turn(watcher->loop, -1);
	assert(!watcher->watch_count);
	timer_stop(&watcher->timer);
	free(watcher);
}

struct volume_watch *volume_watch_start(struct volume_watcher *watcher, struct volume *volume)
{
	struct volume_watch *watch = NEW(struct volume_watch);

	*watch = (struct volume_watch){ .watcher = watcher, .volume = volume };
	pthread_mutex_lock(&watcher->lock);
	list_append(&watcher->watches, &watch->link);
	watcher->watch_count++;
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
	watcher->watch_count--;
	pthread_mutex_unlock(&watcher->lock);
	free(watch);
}
