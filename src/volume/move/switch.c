/*
 * Ends the mirroring. With hosts paused and the destination flushed, a switch writes three records:
 *
 *   1. the destination's, as arriving, with the reservations;
 *   2. the source's, as departed. This decides: whoever opens the source is led to the destination;
 *   3. the destination's, as in use.
 *
 * So at any moment at most one side can be opened as it is, and that side is complete.
 */
#include "base/log.h"
#include "base/text.h"
#include "volume/layers/layers.h"
#include "volume/move/parts.h"
#include "volume/pause.h"
#include "volume/snapshots/ops.h"
#include "volume/watcher.h"

static const char *const switching = "it is switching to other storage; try again";

/* Views read the backend directly, so none may be open at the switch. */
static bool shut_out_views(struct volume *volume, bool shut)
{
	pthread_mutex_lock(&volume->lock);
	shut &= list_empty(&volume->views);
	if (!volume->refuses_views || volume->refuses_views == switching)
		volume->refuses_views = shut ? switching : NULL;
	pthread_mutex_unlock(&volume->lock);
	return shut;
}

static void drop_snapshots(struct move *move)
{
	struct volume *volume = move->volume;
	struct snapshot_info *list;
	struct error err;
	size_t count;
	int code = snapshots_list(volume, &list, &count, &err);

	for (size_t i = 0; i < count && !code; i++)
		code = list[i].state == SNAPSHOT_READY
			       ? error_set(&err, -EBUSY, "it has a new snapshot, %s", list[i].name)
			       : volume->source->snapshots->remove(volume, &list[i], false,
								   move->loop, &err);
	free(list);
	if (code)
		move_stop(move, code, "%s", err.text);
}

static void remove_mirrors(struct move *move)
{
	for (struct mirror *mirror = move->mirrors; mirror < move->mirrors + PLANE_COUNT;
	     mirror++) {
		if (mirror->layer)
			volume_remove_layer(move->volume, mirror->layer);
		block_device_close(mirror->layer);
		mirror->layer = NULL;
		tap_close(&mirror->from);
	}
}

#define SWAP(type, a, b)         \
	do {                     \
		type kept = (a); \
		(a) = (b);       \
		(b) = kept;      \
	} while (0)

static void swap_sources(struct move *move)
{
	struct volume *volume = move->volume, *stand_in = move->stand_in;

	pthread_mutex_lock(&volume->source_lock);
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		if (move->mirrors[plane].end_byte)
			move->former_backends[plane] = volume_replace_backend(
				volume, plane, volume_backend(stand_in, plane));
	stand_in->admission->below = NULL;
	stand_in->backend = stand_in->pi_backend = NULL;
	SWAP(const struct source_ops *, volume->source, stand_in->source);
	SWAP(void *, volume->source_state, stand_in->source_state);
	if (stand_in->source->moves && stand_in->source->moves->rehome)
		stand_in->source->moves->rehome(stand_in);
	volume_set_portals(volume, NULL, 0);
	volume_set_role(volume, PATH_OPTIMIZED);
	if (volume->source->moves->rehome)
		volume->source->moves->rehome(volume);
	pthread_mutex_unlock(&volume->source_lock);
	volume->is_device = stand_in->is_device;
	volume->deletable = stand_in->deletable && !volume->read_only;
}

static void swap_storage(struct move *move)
{
	struct volume *volume = move->volume;
	const struct snapshot_ops *before = volume->source->snapshots;
	const struct snapshot_ops *after = move->stand_in->source->snapshots;
	struct error err;

	remove_mirrors(move);
	pthread_rwlock_wrlock(&volume->storage_lock);
	if (!move->keeps_snapshots && before && before->close)
		before->close(volume, true);
	for (int i = 0; i < SNAPSHOT_STATE_COUNT && !move->keeps_snapshots; i++)
		volume->snapshot_counts[i] = 0;
	swap_sources(move);
	volume_zero_discards(volume, move->zeroes_discards);
	if (move->keeps_snapshots)
		after->moved(volume);
	else if (after && after->open && after->open(volume, &move->to, &err))
		log_line("%s: %s", volume->name, err.text);
	pthread_rwlock_unlock(&volume->storage_lock);
	move->has_switched = true;
}

static int store_destination(struct move *move, enum record_role role, struct error *err)
{
	struct volume *volume = move->volume;
	struct record *record = move->record;

	/* A reservation is stored before it is in force, and none is on its way during a pause. */
	pthread_mutex_lock(&volume->lock);
	record->reservations = *reservation_state_current(&volume->reservations);
	pthread_mutex_unlock(&volume->lock);
	record->move.role = role;
	return move->stand_in->source->moves->store(move->stand_in, record, err);
}

/* A write that fails may yet have landed, and then only a later one settles which side it is. */
static int store_source(struct move *move, enum record_role role, struct error *err)
{
	struct volume *volume = move->volume;
	const struct move_ops *ops = volume->source->moves;
	struct record *record = NEW(struct record);
	int code = ops->load(volume, record, err);

	if (!code) {
		record->move = (struct record_move){ .role = role };
		record->was_put_back = role == RECORD_IN_USE;
		uuid_copy(record->move.id, move->id);
		text_copy(record->move.other, sizeof(record->move.other), move->destination);
		code = ops->store(volume, record, err);
		move->is_in_doubt = code && (move->is_in_doubt ||
					     ops->load(volume, record, &(struct error){ 0 }) ||
					     record->move.role != RECORD_IN_USE);
	}
	free(record);
	return code;
}

static int check_unchanged(struct move *move, struct error *err)
{
	struct volume *volume = move->volume;
	const struct snapshot_ops *snapshots = volume->source->snapshots;

	if (volume->size_bytes != move->mirrors[PLANE_DATA].end_byte ||
	    (move->stand_in->source->availability &&
	     move->stand_in->size_bytes != volume->size_bytes))
		return error_set(err, -ESTALE, "an image has been resized meanwhile");
	if (!move->keeps_snapshots && snapshots && snapshots->has_layers &&
	    snapshots->has_layers(volume))
		return error_set(err, -EBUSY, "its bookmarks could not be dropped; try again");
	return volume->source->availability ? volume->source->moves->check(volume, err) : 0;
}

/* The volume is paused. A source with no record has no future, so the third step decides. */
static void try_switch(struct move *move)
{
	struct volume *volume = move->volume;
	bool has_record = volume->source->moves;
	struct error err;

	move->is_durable = true;
	if (copier_flush(move) || move->has_stopped)
		return;
	if (check_unchanged(move, &err) ||
	    (move->keeps_snapshots &&
	     volume->source->snapshots->moving(volume, move->stand_in->backend, &err)) ||
	    store_destination(move, has_record ? RECORD_ARRIVING : RECORD_IN_USE, &err) ||
	    (has_record && store_source(move, RECORD_DEPARTED, &err))) {
		move_stop(move, err.code, "%s", err.text);
		return;
	}
	swap_storage(move);
	move->record->move.role = RECORD_IN_USE;
	volume->is_unsettled =
		has_record && volume->source->moves->store(volume, move->record, &err);
	volume->moved_to = move->destination;
	volume->source_identity = move->record->identity;
	if (volume->is_unsettled)
		log_line("%s: %s; keep its old source until ferry has been restarted", volume->name,
			 err.text);
}

/* Returns NULL once the mirrors have left, and otherwise what has to be waited for. */
static const char *attempt(struct move *move, struct error *err)
{
	struct volume *volume = move->volume;

	if (!move->has_stopped && !move->keeps_snapshots)
		drop_snapshots(move);
	if (!move->has_stopped && !shut_out_views(volume, true))
		return "a snapshot of it is being read";
	if (!move->has_stopped)
		copier_flush(move);
	if (volumes_pause(&volume, 1, move->loop, err)) {
		shut_out_views(volume, false);
		return "its storage is slow to finish its I/O";
	}
	if (!move->has_stopped)
		try_switch(move);
	if (move->is_in_doubt)
		store_source(move, RECORD_IN_USE, err);

	/* Once hosts have gone, the two sides stay the same. */
	bool stays = move->is_in_doubt && !move->is_disowned;

	if (!stays)
		remove_mirrors(move);
	volumes_resume(&volume, 1, move->loop);
	shut_out_views(volume, false);
	return stays ? "its record cannot be written, so both sides are kept the same" : NULL;
}

void move_switch(struct move *move)
{
	struct volume *volume = move->volume;
	struct error err;

	for (const char *reason; (reason = attempt(move, &err));)
		move_wait(move, reason);
	if (!move->has_switched)
		return;
	volume_watch_stop(volume->watch);
	volume_watch_stop(volume->pi_watch);
	volume_start_watches(volume, move->to.watcher);
}
