#include "server/closing.h"

#include "base/text.h"

#define CLOSES_AT_ONCE 8

struct closing {
	struct list link;
	struct closings *all;
	struct volume *volume;
	char name[VOLUME_NAME_BYTES];
	bool deletes, is_released;
	char *pool_source; /* Of a pool's volume that is deleted; or NULL. */
	struct task released;
	struct job job;
	struct error *failure; /* NULL unless it has failed. */
};

/* It belongs to the main loop once it has been started. */
struct closings {
	struct list link, members;
	struct server *server;
	struct work_queue queue;
	struct timer patience;
	closings_done_fn *done; /* NULL once it has been called. */
	void *context;
	struct error err;
};

void closings_add(struct closings **closings, struct volume *volume, const struct step *step)
{
	if (!volume)
		return;
	if (!*closings) {
		*closings = NEW(struct closings);
		list_init(&(*closings)->members);
	}

	struct closing *closing = NEW(struct closing);

	*closing = (struct closing){ .all = *closings, volume, .deletes = step && step->deletes };
	if (closing->deletes && step->is_pooled)
		closing->pool_source = must(strdup(step->served->spec->config.source));
	text_copy(closing->name, sizeof(closing->name), volume->name);
	list_append(&(*closings)->members, &closing->link);
}

static void tell_caller(struct closings *closings)
{
	closings_done_fn *done = closings->done;

	closings->done = NULL;
	if (done)
		done(closings->context, &closings->err);
}

/* A failed flush loses nothing that is still wanted. */
static void delete_from_pool(struct closing *closing, struct error *err)
{
	struct error cause;

	volume_close(closing->volume);
	if (pool_intent_carry_out(closing->all->server, closing->pool_source, &cause))
		error_format(err, -EIO,
			     "%s is gone, and its storage is deleted as soon as that works: %s",
			     closing->name, cause.text);
}

static void close_volume(struct job *job)
{
	struct closing *closing = container_of(job, struct closing, job);
	struct error err = { 0 };

	if (closing->pool_source)
		delete_from_pool(closing, &err);
	else if (closing->deletes)
		volume_delete(closing->volume, &err);
	else if (volume_close(closing->volume))
		error_format(&err, -EIO, "the last flush of %s has failed; see the log",
			     closing->name);
	if (err.code)
		*(closing->failure = NEW(struct error)) = err;
}

static void closed(struct job *job)
{
	struct closing *closing = container_of(job, struct closing, job);
	struct closings *closings = closing->all;
	struct server *server = closings->server;

	if (closing->failure)
		closings->err = *closing->failure;
	list_remove(&closing->link);
	free(closing->failure);
	free(closing->pool_source);
	free(closing);
	if (!list_empty(&closings->members))
		return;
	list_remove(&closings->link);
	timer_stop(&closings->patience);
	tell_caller(closings);
	free(closings);
	waiting_nudge(server); /* A volume may have been waiting for one of these locks. */
}

static void released(struct task *task)
{
	struct closing *closing = container_of(task, struct closing, released);

	closing->is_released = true;
	job_submit(&closing->job, &closing->all->queue, closing->all->server->main_loop,
		   close_volume, closed);
}

/* A NULL name stands for any. */
static int check(const struct closings *closings, const char *name, struct error *err)
{
	list_for_each (closing, &closings->members, struct closing, link)
		if (name ? strcmp(closing->name, name) == 0 : !closing->is_released)
			return error_set(err, -EBUSY,
					 "hosts have lost %s, but its storage has yet to finish "
					 "some I/O; it is closed when that is done",
					 closing->name);
	return 0;
}

int closings_check(const struct server *server, const char *name, struct error *err)
{
	list_for_each (closings, &server->closings, struct closings, link)
		if (check(closings, name, err))
			return err->code;
	return 0;
}

static void lost_patience(struct timer *timer)
{
	struct closings *closings = container_of(timer, struct closings, patience);

	if (check(closings, NULL, &closings->err))
		tell_caller(closings);
}

void closings_start(struct closings *closings, struct server *server, bool patient,
		    closings_done_fn *done, void *context)
{
	closings->server = server;
	closings->done = done;
	closings->context = context;
	closings->patience.expired = lost_patience;
	work_queue_init(&closings->queue, CLOSES_AT_ONCE);
	list_append(&server->closings, &closings->link);
	if (!patient)
		timer_start(server->main_loop, &closings->patience, CLOSING_PATIENCE_MS);
	list_for_each (closing, &closings->members, struct closing, link) {
		closing->released.run = released;
		volume_disown(closing->volume, server->main_loop, &closing->released);
	}
}
