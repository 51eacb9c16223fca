#include "server/waiting.h"

#include <fcntl.h>
#include <libgen.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/text.h"
#include "server/change.h"

#define RETRIES_AT_ONCE 32
#define SETTLE_MS 100 /* One event seldom comes alone, and a busy folder has no end of them. */
#define FIRST_INTERVAL_MS 1000
#define LAST_INTERVAL_MS 30000

static struct server *server_of(struct waiting *waiting)
{
	return container_of(waiting, struct server, waiting);
}

static void list_retries(struct job *job)
{
	struct server *server = server_of(container_of(job, struct waiting, job));

	list_for_each (served, &server->volumes, struct served_volume, link)
		if (!served->volume && !change_is_at_work(server, served->name))
			list_append(&server->waiting.retries,
				    &change_create_retry(server, served->name)->link);
}

static void retry_done(struct change *change)
{
	struct server *server = change->server;

	server->waiting.retry_count--;
	change_destroy(change);
	waiting_schedule(server);
}

static void retries_listed(struct job *job)
{
	struct waiting *waiting = container_of(job, struct waiting, job);
	struct change *change;

	waiting->is_listing = false;
	server_of(waiting)->change_count--;
	for (; (change = list_pop(&waiting->retries, struct change, link));
	     waiting->retry_count++) {
		change->workers = &waiting->workers;
		change->done = retry_done;
		change_submit(change);
	}
	waiting_schedule(server_of(waiting));
}

static void retry(struct timer *timer)
{
	struct waiting *waiting = container_of(timer, struct waiting, timer);
	struct server *server = server_of(waiting);

	waiting->interval_ms = waiting->was_nudged
				       ? FIRST_INTERVAL_MS
				       : MIN(2 * waiting->interval_ms, LAST_INTERVAL_MS);
	waiting->was_nudged = false;
	waiting->is_listing = true;
	server->change_count++;
	job_submit(&waiting->job, &server->changes, server->main_loop, list_retries,
		   retries_listed);
}

void waiting_nudge(struct server *server)
{
	struct waiting *waiting = &server->waiting;

	if (!waiting->was_nudged)
		timer_stop(&waiting->timer);
	waiting->was_nudged = true;
	waiting_schedule(server);
}

static void folder_changed(struct watch *watch, uint32_t events)
{
	char ignored[4 * KIB];

	if (read(watch->fd, ignored, sizeof(ignored)) > 0)
		waiting_nudge(server_of(container_of(watch, struct waiting, folders)));
}

static void mounts_changed(struct watch *watch, uint32_t events)
{
	waiting_nudge(server_of(container_of(watch, struct waiting, mounts)));
}

void waiting_init(struct waiting *waiting)
{
	*waiting = (struct waiting){ { folder_changed, .fd = -1 },
				     { mounts_changed, .fd = -1 },
				     .timer.expired = retry };
	work_queue_init(&waiting->workers, RETRIES_AT_ONCE);
	list_init(&waiting->retries);
}

/* If `fd` could not be opened, the intervals remain. */
static void set_watch(struct server *server, struct watch *watch, int fd, uint32_t events)
{
	if (watch->fd >= 0) {
		loop_watch(server->main_loop, watch, 0);
		close(watch->fd);
	}
	if ((watch->fd = fd) >= 0)
		loop_watch(server->main_loop, watch, events);
}

void waiting_schedule(struct server *server)
{
	struct waiting *waiting = &server->waiting;

	if (waiting->is_listing)
		return;
	if (!server->running || server->is_upgrading || !server->waiting_count) {
		timer_stop(&waiting->timer);
		if (waiting->retry_count)
			return;
		set_watch(server, &waiting->folders, -1, 0);
		set_watch(server, &waiting->mounts, -1, 0);
		waiting->is_watching = false;
		return;
	}
	if (!waiting->is_watching) {
		set_watch(server, &waiting->folders, sys->inotify_open(), EPOLLIN);
		set_watch(server, &waiting->mounts,
			  open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC), EPOLLPRI);
		waiting->is_watching = waiting->was_nudged =
			true; /* The first retry sets the watches. */
	}
	if (!timer_running(&waiting->timer))
		timer_start(server->main_loop, &waiting->timer,
			    waiting->was_nudged ? SETTLE_MS : waiting->interval_ms);
}

void waiting_watch_path(const struct waiting *waiting, const char *source)
{
	char path[PATH_MAX], *folder = path;

	/* A retry that has other trouble may make and remove files itself, and would wake itself.
	 */
	if (volume_source_has_scheme(source) || access(source, R_OK) == 0)
		return;
	text_copy(path, sizeof(path), source);
	do
		folder = dirname(folder);
	while (inotify_add_watch(waiting->folders.fd, folder, IN_CREATE | IN_MOVED_TO | IN_ATTRIB) <
		       0 &&
	       errno == ENOENT && folder[1]);
}
