/* A move from its beginning to its end, and what other threads see of it. */
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "volume/move/parts.h"
#include "volume/pause.h"
#include "volume/rollback.h"

#define RETRY_US 200000
#define STRAGGLER_US 2000
#define STRAGGLER_TRIES 500 /* Before the operator is told the outcome all the same. */

const char *const move_state_words[MOVE_STATE_COUNT] = { "copying", "waiting", "done", "cancelled",
							 "failed" };

static void close_former_backends(struct move *move)
{
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		struct block_backend *backend = move->former_backends[plane];

		if (backend && backend->device.ops->close)
			backend->device.ops->close(&backend->device);
	}
}

static void move_drop(struct move *move)
{
	if (--move->references)
		return;
	for (char **warning = move->warnings; *warning; warning++)
		free(*warning);
	if (move->was_in_memory)
		close_former_backends(move);
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		free(move->former_backends[plane]);
	free(move->destination);
	free(move);
}

void move_stop(struct move *move, int code, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	pthread_mutex_lock(&move->lock);
	if (!move->has_stopped && move->state < MOVE_DONE) {
		move->problem.code = code;
		vsnprintf(move->problem.text, sizeof(move->problem.text), format, arguments);
		move->has_stopped = true;
	}
	pthread_mutex_unlock(&move->lock);
	va_end(arguments);
}

void move_wait(struct move *move, const char *reason)
{
	pthread_mutex_lock(&move->lock);

	bool is_news = move->state != MOVE_WAITING;

	move->state = MOVE_WAITING;
	if (!move->has_stopped)
		error_format(&move->problem, -EAGAIN, "%s", reason);
	pthread_mutex_unlock(&move->lock);
	if (is_news)
		log_line("%s: its move waits, because %s", move->volume->name, reason);
	usleep(RETRY_US);
}

static void show_outcome(struct move *move)
{
	pthread_mutex_lock(&move->lock);
	move->state = move->has_switched		 ? MOVE_DONE
		      : move->problem.code == -ECANCELED ? MOVE_CANCELLED
							 : MOVE_FAILED;
	if (move->has_switched)
		move->problem = (struct error){ 0 };
	pthread_mutex_unlock(&move->lock);
}

/*
 * A destination that was there before keeps the record that marks it as unfinished. So does one
 * that the source's record may lead to.
 */
static void close_stand_in(struct move *move, bool has_written)
{
	struct volume *stand_in = move->stand_in;

	for (int tries = 0; move->requests_out; tries++) {
		if (tries == STRAGGLER_TRIES)
			show_outcome(move);
		usleep(tries < STRAGGLER_TRIES ? STRAGGLER_US : RETRY_US);
	}
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		tap_close(&move->mirrors[plane].to);
		range_lock_destroy(&move->mirrors[plane].lock);
	}
	if (stand_in->pi_backend)
		block_device_close(&stand_in->pi_backend->device);
	stand_in->abandoned =
		!move->has_switched && !move->is_in_doubt && (stand_in->created || !has_written);
	volume_close(stand_in);
	free(move->record);
}

static int load_record(struct move *move, struct error *err)
{
	struct volume *volume = move->volume;
	const struct move_ops *ops = volume->source->moves;

	move->was_in_memory = !volume->source->save;
	if (move->was_in_memory) {
		*move->record = (struct record){ volume->identity, .block_size = volume->block_size,
						 volume->protection,
						 .was_uncached = volume->write_through };
		return 0;
	}
	return (ops->check && ops->check(volume, err)) || ops->load(volume, move->record, err)
		       ? err->code
		       : 0;
}

static struct move *move_create(struct volume *volume, const struct move_options *options)
{
	struct move *move = NEW(struct move);

	move->references = 1;
	pthread_mutex_init(&move->lock, NULL);
	identity_random_uuid(move->id);
	move->to = options->to;
	move->to.source = move->destination = must(strdup(options->to.source));
	move->to.block_size = volume->block_size;
	move->to.create_bytes = volume->size_bytes;
	snprintf(move->to.name, sizeof(move->to.name), "%.48s's destination", volume->name);
	move->loop = options->loop;
	move->bytes_per_s = options->bytes_per_s;
	move->volume = volume;
	move->stand_in = volume_create(&move->to);
	move->record = NEW(struct record);
	return move;
}

static int enlist(struct move *move, struct error *err)
{
	struct volume *volume = move->volume;

	pthread_mutex_lock(&volume->lock);

	bool is_closing = volume->refuses_views;

	if (!is_closing) {
		move->earlier = volume->move;
		move->references++;
		volume->move = move;
	}
	pthread_mutex_unlock(&volume->lock);
	return is_closing ? error_set(err, -EBUSY, "it is being closed") : 0;
}

int move_begin(struct move **out, struct volume *volume, const struct move_options *options,
	       struct error *err)
{
	/* Records and the log have it as it is. */
	if (strlen(options->to.source) >= PATH_MAX || !text_is_clean(options->to.source))
		return error_set(err, -EINVAL, "the destination's name is too long, or not text");
	if (volume_claim(volume, volume_claim_of_move, err))
		return err->code;

	struct move *move = move_create(volume, options);

	if (rollback_check_whole(volume, err) || load_record(move, err) ||
	    destination_open(move, options, err) || enlist(move, err)) {
		close_stand_in(move, false);
		move_drop(move);
		volume_unclaim(volume);
		return err->code;
	}
	uuid_copy(move->to.adopt, move->record->identity.uuid);
	volume_hold(volume);
	log_news("moving %s to %s", volume->name, move->destination);
	*out = move;
	return 0;
}

const char *move_warning(const struct move *move, size_t index)
{
	return move->warnings[index];
}

static int insert_mirrors(struct move *move)
{
	struct error err;

	if (volumes_pause(&move->volume, 1, move->loop, &err)) {
		move_stop(move, err.code, "%s", err.text);
		return err.code;
	}
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		struct mirror *mirror = &move->mirrors[plane];

		if (!mirror->end_byte)
			continue;
		mirror->layer = mirror_layer_create(mirror);
		volume_insert_in_plane(move->volume, plane, mirror->layer);
	}
	volumes_resume(&move->volume, 1, move->loop);
	return 0;
}

int move_run(struct move *move)
{
	struct volume *volume = move->volume;

	if (!insert_mirrors(move)) {
		for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
			if (move->mirrors[plane].end_byte)
				copier_copy(&move->mirrors[plane]);
		move_switch(move);
	}
	if (move->has_switched) {
		log_news("moved %s to %s", volume->name, move->destination);
		if (!move->was_in_memory)
			close_former_backends(move);
		close_stand_in(move, true);
	} else {
		log_line("%s has not been moved to %s: %s", volume->name, move->destination,
			 move->problem.text);
	}
	volume_unclaim(volume);
	volume_release(volume);
	/* A destination that is stuck must not keep the volume from being closed. */
	if (!move->has_switched)
		close_stand_in(move, true);
	return move->has_switched ? 0 : move->problem.code;
}

void move_end(struct move *move)
{
	show_outcome(move);
	move_drop(move);
}

static struct move *latest_move(struct volume *volume)
{
	pthread_mutex_lock(&volume->lock);

	struct move *move = volume->move;

	pthread_mutex_unlock(&volume->lock);
	return move;
}

bool volume_move_status(struct volume *volume, struct move_status *status)
{
	struct move *move = latest_move(volume);

	if (!move)
		return false;
	uuid_copy(status->id, move->id);
	text_copy(status->destination, sizeof(status->destination), move->destination);
	pthread_mutex_lock(&move->lock);
	status->state = move->state;
	status->problem = move->problem;
	pthread_mutex_unlock(&move->lock);
	status->done_bytes = move->done_bytes;
	status->total_bytes = move->total_bytes;
	status->copied_bytes = move->copied_bytes;
	status->bytes_per_s = move->bytes_per_s;
	return true;
}

void volume_recall_move(struct volume *volume, const struct move_status *status)
{
	struct move *move = volume->move = NEW(struct move);

	move->references = 1;
	pthread_mutex_init(&move->lock, NULL);
	uuid_copy(move->id, status->id);
	move->destination = must(strdup(status->destination));
	move->state = status->state;
	move->problem = status->problem;
	move->done_bytes = status->done_bytes;
	move->total_bytes = status->total_bytes;
	move->copied_bytes = status->copied_bytes;
	move->bytes_per_s = status->bytes_per_s;
}

void volume_set_move_rate(struct volume *volume, uint64_t bytes_per_s)
{
	struct move *move = latest_move(volume);

	if (move)
		move->bytes_per_s = bytes_per_s;
}

void volume_cancel_move(struct volume *volume)
{
	struct move *move = latest_move(volume);

	if (move)
		move_stop(move, -ECANCELED, "the move has been cancelled");
}

void volume_disown_moves(struct volume *volume)
{
	struct move *move = latest_move(volume);

	if (!move)
		return;
	move->is_disowned = true;
	move_stop(move, -ECANCELED, "the volume is being closed");
}

void volume_close_moves(struct volume *volume)
{
	for (struct move *move; (move = volume->move); move_drop(move))
		volume->move = move->earlier;
}
