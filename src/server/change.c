#include "server/change.h"

#include <stdio.h>

#include "base/log.h"
#include "base/text.h"
#include "server/commit.h"
#include "server/config_source.h"
#include "server/reports.h"
#include "server/storage_work.h"
#include "volume/pause.h"

#define WORKERS_PER_CHANGE 4

struct key {
	char text[PATH_MAX + sizeof("source ")];
};

struct change *change_create(struct server *server)
{
	struct change *change = NEW(struct change);

	change->server = server;
	change->warnings = json_array();
	change->workers = &change->own_workers;
	work_queue_init(&change->own_workers, WORKERS_PER_CHANGE);
	list_init(&change->due);
	list_init(&change->followers);
	list_init(&change->woken);
	return change;
}

struct change *change_create_retry(struct server *server, const char *name)
{
	struct change *change = change_create(server);

	change->desired.volume.wish = WISH_OPEN;
	text_copy(change->desired.volume.name, VOLUME_NAME_BYTES, name);
	return change;
}

struct change *change_create_following(struct server *server, const char *name)
{
	struct change *change = change_create_retry(server, name);

	change->desired.volume.wish = WISH_FOLLOW;
	change->follows = true;
	return change;
}

void change_log_outcome(const struct change *change)
{
	if (change->err.code)
		log_line("%s; keep the source that a volume has been moved from until the next "
			 "start",
			 change->err.text);
	for (size_t i = 0; i < json_array_size(change->warnings); i++)
		log_line("%s", json_string_value(json_array_get(change->warnings, i)));
}

void change_destroy(struct change *change)
{
	if (!change)
		return;
	desired_free(&change->desired);
	json_decref(change->report);
	json_decref(change->warnings);
	free(change);
}

static bool is_retry(const struct change *change)
{
	return change->desired.volume.wish == WISH_OPEN;
}

static void name_key(struct key *key, const char *name)
{
	snprintf(key->text, sizeof(key->text), "name %s", name);
}

bool change_is_at_work(const struct server *server, const char *name)
{
	struct key key;

	name_key(&key, name);
	return dictionary_get(&server->reserved, key.text);
}

static const struct volume_spec *spec_of(const struct step *step)
{
	assert(step->spec || step->served);
	return step->spec ? step->spec : step->served->spec;
}

/* Calls `visit` with the volume's name, and with the source that it locks. */
static bool all_keys(struct change *change, const struct step *step,
		     bool (*visit)(struct change *change, const char *key))
{
	struct key name, source;

	name_key(&name, (step->served ? step->served->spec : step->spec)->config.name);
	snprintf(source.text, sizeof(source.text), "source %s", spec_of(step)->config.source);
	return visit(change, name.text) &&
	       (!spec_source_lasts(spec_of(step)) || visit(change, source.text));
}

static bool is_unreserved(struct change *change, const char *key)
{
	const struct change *holder = dictionary_get(&change->server->reserved, key);

	return !holder || holder == change;
}

static bool reserve(struct change *change, const char *key)
{
	dictionary_set(&change->server->reserved, key, change);
	dictionary_set(&change->keys, key, change);
	return true;
}

static struct storage_work *work_of(const struct step *step)
{
	return step->facts ? container_of(step->facts, struct storage_work, facts) : NULL;
}

/* Whether what is served has the lock that the step's own volume will need. */
static bool must_close_first(const struct step *step)
{
	return step->spec && step->replaces && step->served->volume &&
	       spec_source_lasts(step->spec) && spec_same_source(step->served->spec, step->spec);
}

/* What the step's storage needs before the commit, or -1. */
static int op_for(const struct change *change, const struct step *step)
{
	if (step->problem || (!step->spec && !step->served))
		return -1;
	if (step->deletes)
		return step->is_pooled && !change->dry_run ? STORAGE_INTEND_DELETE
							   : STORAGE_CHECK_DELETE;
	if (step->opens)
		return change->dry_run || must_close_first(step) ? STORAGE_CHECK : STORAGE_OPEN;
	if (!step->spec || !step_volume(step) || step->size_bytes <= step_volume(step)->size_bytes)
		return -1;
	if (!change->dry_run)
		return STORAGE_GROW;
	return volume_source_has_scheme(step->spec->config.source) ? -1 : STORAGE_CHECK;
}

static void schedule(struct change *change, struct storage_work *work, enum storage_op op)
{
	work->op = op;
	list_append(&change->due, &work->link);
}

static struct storage_work *add_work(struct change *change, const struct step *step,
				     enum storage_op op)
{
	struct storage_work *work = storage_work_create(change->server, step, op);

	work->change = change;
	work->watches_path = is_retry(change) && change->workers != &change->own_workers;
	dictionary_set(&change->work, work->spec->config.name, work);
	return work;
}

/*
 * Waits for the changes that are at work on the same volumes. One that has reserved some already
 * cannot wait, because the other may be waiting for it.
 */
static int reserve_volumes(struct change *change, const struct plan *plan)
{
	const struct step *end = plan->steps + plan->step_count;

	for (const struct step *step = plan->steps; step < end; step++) {
		bool has_work = op_for(change, step) >= 0;
		bool is_stale =
			work_of(step) &&
			(has_work ? !storage_work_fits(work_of(step), step)
				  : !step->problem && storage_work_needs_undoing(work_of(step)));

		if (!is_stale && (!has_work || all_keys(change, step, is_unreserved)))
			continue;
		if (is_stale || change->keys.table.count)
			return error_set(&change->err, -EAGAIN,
					 "%s has been changed meanwhile; try again",
					 spec_of(step)->config.name);
		change->stage = CHANGE_PARKED;
		list_append(&change->server->parked, &change->link);
		return 0;
	}
	for (const struct step *step = plan->steps; step < end && !change->dry_run; step++)
		if (op_for(change, step) >= 0)
			all_keys(change, step, reserve);
	return 0;
}

/*
 * A volume that adopts an identity comes after the others, one of which may turn out to have it.
 * Volumes with the same source come one after another, since the first makes its record.
 */
static void schedule_preparing(struct change *change, const struct plan *plan)
{
	struct dictionary sources = { 0 };

	for (int adopting = 0; adopting < 2 && list_empty(&change->due); adopting++) {
		for (const struct step *step = plan->steps; step < plan->steps + plan->step_count;
		     step++) {
			int op = op_for(change, step);
			const struct volume_spec *spec = op < 0 ? NULL : spec_of(step);

			if (!spec || storage_work_has_done(work_of(step), op) ||
			    !(adopting || uuid_is_null(spec->config.adopt)) ||
			    dictionary_get(&sources, spec->config.source))
				continue;
			if (spec_source_lasts(spec))
				dictionary_set(&sources, spec->config.source, change);
			schedule(change, work_of(step) ? work_of(step) : add_work(change, step, op),
				 op);
		}
	}
	dictionary_clear(&sources, NULL);
}

/* Hosts notice this, so it comes after all else that can fail has been tried. */
static int close_to_reopen(struct change *change, struct plan *plan)
{
	for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
		if (!must_close_first(step))
			continue;
		if (!change->closings && plan_rehearse(plan, change->server, &change->err))
			return change->err.code;
		dictionary_set(&change->closed, step->served->name, change);
		closings_add(&change->closings, served_withdraw(change->server, step->served),
			     NULL);
	}
	return 0;
}

/* `--size` makes only a missing file. Whoever adds a volume with it expects a blank disk. */
static void warn_of_existing_file(struct change *change, const struct step *step)
{
	const struct volume *volume = step->opens && !step->served ? step_volume(step) : NULL;
	char text[sizeof(struct error)];

	if (!volume || volume->created || *step->spec->pool || !step->spec->config.create_bytes ||
	    !spec_source_lasts(step->spec))
		return;
	if (!change->is_whole)
		snprintf(text, sizeof(text),
			 "%s exists, and is served with its %s and the data that it holds; "
			 "'ferry ctl remove --delete %s' deletes it",
			 step->spec->config.source, text_size(volume->size_bytes).text,
			 step->spec->config.name);
	else if (step->spec->origin == FROM_FLAGS &&
		 step->spec->config.create_bytes != volume->size_bytes)
		snprintf(text, sizeof(text), "%s exists with %s; --size does not change that",
			 step->spec->config.source, text_size(volume->size_bytes).text);
	else
		return;
	json_array_append_new(change->warnings, report_text(text));
}

/* A volume that is opened may have missed a mark, through a crash or while it was read-only. */
static bool needs_mark(const struct step *step, const struct saved_export *saved)
{
	return step->opens ? step->facts && uuid_compare(saved->uuid, step->facts->record_uuid) == 0
			   : step->is_remembered_anew;
}

static void schedule_marking(struct change *change, const struct step *step)
{
	const struct served_volume *served = step->served;
	const struct saved_export *saved =
		served ? state_find(&change->server->state, served->name) : NULL;

	if (!saved || !needs_mark(step, saved) || !served->volume || served_has_moved(served) ||
	    served->volume->claim == volume_claim_of_move ||
	    (served->volume->read_only && !saved->number_count) ||
	    !change->server->state.files.path ||
	    volume_source_has_scheme(served->spec->config.source) ||
	    change->desired.volume.wish == WISH_PATH)
		return;

	struct storage_work *work =
		work_of(step) ? work_of(step) : add_work(change, step, STORAGE_MARK);

	work->mark = saved_export_copy(saved);
	schedule(change, work, STORAGE_MARK);
}

static int commit(struct change *change, struct plan *plan)
{
	struct server *server = change->server;

	for (size_t i = 0; i < plan->step_count; i++)
		warn_of_existing_file(change, &plan->steps[i]);
	if (plan_commit(plan, server, &change->closings, &change->err))
		return change->err.code;
	if (change->is_whole)
		server->applied_sequence = change->sequence;
	for (const struct step *step = plan->steps;
	     step < plan->steps + plan->step_count && !server->offer; step++) {
		schedule_marking(change, step);
		/* Opening has found it moved, or the change that follows a move has missed it. */
		if (step->served && served_has_moved(step->served) && !change->follows)
			list_append(&change->followers,
				    &change_create_following(server, step->served->name)->link);
	}
	return 0;
}

/* Takes the change as far as this plan allows. Sets `stage` unless there is more to prepare. */
static int advance(struct change *change, struct plan *plan)
{
	if (reserve_volumes(change, plan) || change->stage == CHANGE_PARKED)
		return change->err.code;
	schedule_preparing(change, plan);
	if (!list_empty(&change->due))
		return 0;
	/* Once a volume has been closed, the plan no longer shows its hosts. */
	if (!change->report && change->server->config && !is_retry(change) && !change->follows)
		change->report = plan_report(plan);
	if (!change->dry_run && (close_to_reopen(change, plan) || change->closings))
		return change->err.code;
	json_array_extend(change->warnings, plan->warnings);
	change->stage = CHANGE_ENDING;
	return change->dry_run ? 0 : commit(change, plan);
}

static void plan_and_advance(struct change *change)
{
	struct server *server = change->server;
	struct error err = { 0 };
	struct plan plan;

	if (change->desired.config && change->sequence < server->applied_sequence) {
		error_format(&change->err, -EAGAIN,
			     "a later configuration has been applied meanwhile");
		return;
	}
	if (change->desired.config && !change->has_read_added)
		config_source_read_added(server, change->desired.config, change->warnings);
	change->has_read_added = true;
	if (plan_make(&plan, server, &change->desired, &change->work, &err)) {
		change->err = err;
		change->misused = plan.misused;
	} else if (advance(change, &plan) == 0) {
		change->err.code = 0;
	}
	plan_free(&plan);
}

static void decide(struct change *change)
{
	bool retries = is_retry(change);

	if (!change->err.code)
		plan_and_advance(change);
	if (change->err.code) {
		struct served_volume *served =
			retries ? served_find(change->server, change->desired.volume.name) : NULL;

		if (served && !served->volume)
			served_set_problem(change->server, served, change->err.text);
		change->stage = CHANGE_ENDING;
	}
	if (change->stage != CHANGE_ENDING)
		return;
	dictionary_for_each (item, &change->work)
		if (storage_work_needs_undoing(item->value))
			schedule(change, item->value, STORAGE_UNDO);
}

/* Gives up its volumes. Those that it has closed in vain are opened as they were. */
static void end(struct change *change)
{
	struct server *server = change->server;
	struct change *parked;

	dictionary_for_each (item, &change->keys)
		dictionary_set(&server->reserved, item->key, NULL);
	while (change->keys.table.count &&
	       (parked = list_pop(&server->parked, struct change, link)))
		list_append(&change->woken, &parked->link);
	dictionary_for_each (item, &change->closed)
		if (change->err.code)
			list_append(&change->followers,
				    &change_create_retry(server, item->key)->link);
	dictionary_clear(&change->keys, NULL);
	dictionary_clear(&change->closed, NULL);
	dictionary_clear(&change->work, storage_work_free);
	desired_free(&change->desired);
	change->stage = CHANGE_ENDED;
}

static void take_turn(struct job *job)
{
	struct change *change = container_of(job, struct change, job);

	if (change->stage == CHANGE_PLANNING)
		decide(change);
	if (change->stage == CHANGE_ENDING && list_empty(&change->due) && !change->closings)
		end(change);
}

/* The rest runs on the main loop. */

static void turn_taken(struct job *job);

static void go_on(struct change *change)
{
	struct server *server = change->server;

	if (change->stage != CHANGE_ENDED) {
		job_submit(&change->job, &server->changes, server->main_loop, take_turn,
			   turn_taken);
		return;
	}
	server->change_count--;
	waiting_schedule(server);
	change->done(change);
}

static void one_fewer(struct change *change)
{
	if (--change->outstanding == 0)
		go_on(change);
}

static void run_work(struct job *job)
{
	storage_work_run(container_of(job, struct storage_work, job));
}

static void work_done(struct job *job)
{
	one_fewer(container_of(job, struct storage_work, job)->change);
}

/* A whole configuration stands or falls with its commit, whatever becomes of what it removes. */
static void closings_done(void *context, const struct error *err)
{
	struct change *change = context;

	if (err->code && change->stage == CHANGE_ENDING && change->is_whole)
		json_array_append_new(change->warnings, report_text(err->text));
	else if (err->code)
		change->err = *err;
	one_fewer(change);
}

static void follower_done(struct change *follower)
{
	struct change *change = follower->context;

	if (follower->follows)
		change_log_outcome(follower);
	change_destroy(follower);
	one_fewer(change);
}

static void turn_taken(struct job *job)
{
	struct change *change = container_of(job, struct change, job), *other;
	struct storage_work *work;

	if (change->stage == CHANGE_PARKED)
		return;
	change->outstanding = 1;
	while ((other = list_pop(&change->woken, struct change, link))) {
		other->stage = CHANGE_PLANNING;
		go_on(other);
	}
	for (; (other = list_pop(&change->followers, struct change, link)); change->outstanding++) {
		other->done = follower_done;
		other->context = change;
		change_submit(other);
	}
	for (; (work = list_pop(&change->due, struct storage_work, link)); change->outstanding++)
		job_submit(&work->job, change->workers, change->server->main_loop, run_work,
			   work_done);
	if (change->closings) {
		change->outstanding++;
		closings_start(change->closings, change->server, false, closings_done, change);
		change->closings = NULL;
	}
	one_fewer(change);
}

void change_submit(struct change *change)
{
	assert(loop_is_current(change->server->main_loop));
	change->is_whole = change->desired.config;
	change->sequence = ++change->server->change_sequence;
	change->server->change_count++;
	go_on(change);
}
