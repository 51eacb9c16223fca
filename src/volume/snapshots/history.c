/* Opening, listing, taking and removing: the order of their steps, and the layers that they need.
 */
#include "volume/snapshots/history.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "volume/handover_ops.h"
#include "volume/pause.h"
#include "volume/source.h"

#define READERS 8

static struct history *history_of(const struct volume *volume)
{
	return volume->snapshot_state;
}

static void set_layer(struct history *history, struct block_device **layer, bool wanted,
		      enum plane plane)
{
	if (wanted && !*layer) {
		*layer = layer == &history->dirty_bitmap ? dirty_bitmap_create(history)
							 : copier_create(history, plane);
		volume_insert_in_plane(history->volume, plane, *layer);
	} else if (!wanted && *layer) {
		volume_remove_layer(history->volume, *layer);
		block_device_close(*layer);
		*layer = NULL;
	}
}

void history_set_layers(struct history *history, bool copies, bool tracks)
{
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		set_layer(history, &history->copiers[plane],
			  copies && volume_backend(history->volume, plane), plane);
	set_layer(history, &history->dirty_bitmap, tracks, PLANE_DATA);
}

/* While quiesced: gives the stack the layers that the points need, and no others. */
static void restack(struct history *history)
{
	bool is_writable = !history->volume->read_only;

	history_set_layers(history, is_writable && history_has_points(history, true),
			   is_writable && history_has_points(history, false));
}

void history_aim_copier(struct history *history, enum plane plane)
{
	const struct point *target = copies_target(history, plane);

	if (!target || !history->copiers[plane])
		return;

	uint64_t size_bytes = plane_bytes(history, target, plane);
	struct bitmap *safe = bitmap_create(chunks_in(size_bytes));

	for (const struct point *point = target; point; point = point_after(history, point))
		if (point->planes[plane].segment && point->stage != POINT_CUT)
			bitmap_or(safe, point->planes[plane].segment->kept);
	copier_reset(history->copiers[plane], size_bytes, safe);
}

/* Forgets the removed points that nothing needs. Their files go once the manifest has let them. */
static void drop_removed(struct history *history)
{
	struct point *earlier = NULL;

	for_each_point (point, history) {
		if (point->stage != POINT_REMOVED || point == history->tracker.point ||
		    point->planes[PLANE_DATA].is_copied || point->planes[PLANE_PI].is_copied) {
			earlier = point;
			continue;
		}
		if (earlier)
			changes_merge(history, earlier, point);
		if (history->has_unrecorded) /* After a crash, `earlier` would mark too little. */
			return;

		struct history_path bitmap = history_path(history, point, "changed");

		point_destroy(history, point);
		if (manifest_save(history, &(struct error){ 0 }) == 0)
			unlink(bitmap.text);
	}
}

/* Frees what removals and losses have left. With `loop`, idle layers leave the stack too. */
static void tidy(struct history *history, struct loop *loop)
{
	struct volume *volume = history->volume;

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		copies_merge(history, plane);
	history_lock(history);

	bool has_idle_layers =
		(history->copiers[PLANE_DATA] && !history_has_points(history, true)) ||
		(history->dirty_bitmap && !history_has_points(history, false));

	history_unlock(history);
	if (loop && has_idle_layers && !volumes_pause(&volume, 1, loop, &(struct error){ 0 })) {
		history_lock(history);
		restack(history);
		history_unlock(history);
		volumes_resume(&volume, 1, loop);
	}
	history_lock(history);
	if (!history_has_points(history, false) && !history->dirty_bitmap)
		history_detach(history, true);
	else
		drop_removed(history);
	history_unlock(history);
}

struct history *history_create(struct volume *volume, const struct volume_config *config)
{
	const char *state_dir = config->state_dir;
	struct history *history = NEW(struct history);
	char uuid[UUID_STR_LEN];

	*history =
		(struct history){ volume,
				  .is_volatile = !volume->source->save,
				  .tracker.fd = -1,
				  .former.fd = -1,
				  .lock = PTHREAD_MUTEX_INITIALIZER,
				  .chain_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
				  .seal_fd = -1,
				  .thawed = PTHREAD_COND_INITIALIZER };
	list_init(&history->points);
	list_init(&history->trash);
	batcher_init(&history->intents, changes_run_intents);
	batcher_init(&history->copies, copies_run);
	work_queue_init(&history->reads, READERS);
	/* It is the record's UUID. A volume that is being served may have been given another. */
	uuid_unparse_lower(uuid_is_null(config->adopt) ? volume->identity.uuid : config->adopt,
			   uuid);
	if (state_dir &&
	    asprintf(&history->folder, "%s/%s/%s", state_dir,
		     history->is_volatile ? SNAPSHOTS_VOLATILE : "snapshots", uuid) < 0)
		abort();
	return history;
}

static int history_open(struct volume *volume, const struct volume_config *config,
			struct error *err)
{
	struct history *history = volume->snapshot_state = history_create(volume, config);

	rollback_record_load(history);
	history_lock(history);

	int code = history_attach(history, false, err);
	bool has_debris = false;

	for_each_point (point, history)
		has_debris |= !point_has_data(point) && (point->planes[PLANE_DATA].is_copied ||
							 point->planes[PLANE_DATA].is_reflinked);
	if (has_debris)
		history_record(history, &(struct error){ 0 });
	history_unlock(history);
	if (code || history->seal_fd < 0)
		return code;
	tidy(history, NULL);
	history_lock(history);
	restack(history);
	if (history->dirty_bitmap)
		changes_track(history, container_of(history->points.prev, struct point, link));
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		history_aim_copier(history, plane);
	history_unlock(history);
	return 0;
}

static void history_close(struct volume *volume, bool deletes)
{
	struct history *history = history_of(volume);

	if (!history)
		return;
	history_lock(history);
	/* On standby the folder is another server's, and the bitmap in memory is behind its own. */
	if (volume->is_on_standby && history->tracker.fd >= 0) {
		close(history->tracker.fd);
		history->tracker.fd = -1;
	}
	if (history->seal_fd >= 0 && !deletes && !volume->is_on_standby) {
		seal_inspect(history);
		if ((history->lease_end_ns || history->has_unrecorded) &&
		    file_settle(volume->backend, true) == 0)
			seal_set(history);
	}
	if (deletes)
		rollback_record_delete(history);
	history_detach(history, deletes || (history->is_volatile && !volume->is_on_standby));
	history_unlock(history);
	free(history->folder);
	free(history);
	volume->snapshot_state = NULL;
}

/* A reflink holds at most the chunks that changed before the next point with data. */
static int64_t used_bytes(struct history *history, const struct point *point)
{
	uint64_t sum = 0;

	for (int i = 0; i < PLANE_COUNT; i++)
		sum += point->planes[i].segment ? segment_used_bytes(point->planes[i].segment) : 0;
	if (!point->planes[PLANE_DATA].is_reflinked)
		return (int64_t)sum;

	struct bitmap *changed = bitmap_create(chunks_in(point->info.size_bytes));

	do
		changes_add(history, point, changed);
	while ((point = point_after(history, point)) && !point_has_data(point));
	sum += bitmap_population(changed) * CHUNK_BYTES;
	free(changed);
	return (int64_t)sum;
}

static int history_list(struct volume *volume, struct snapshot_info **list, size_t *count,
			struct error *err)
{
	struct history *history = history_of(volume);

	history_lock(history);
	seal_inspect(history);
	for_each_point (point, history) {
		if (point->stage != POINT_LISTED)
			continue;
		*list = must(reallocarray(*list, *count + 1, sizeof(**list)));

		struct snapshot_info *info = &(*list)[(*count)++];

		*info = point->info;
		info->used_bytes = used_bytes(history, point);
		info->method = !point_has_data(point)			? NULL
			       : point->planes[PLANE_DATA].is_reflinked ? "reflink"
									: "copy-before-write";
	}
	history_unlock(history);
	return 0;
}

static int history_changes(struct volume *volume, const struct snapshot_info *from,
			   const struct snapshot_info *to, struct bitmap *changed,
			   struct error *err)
{
	struct history *history = history_of(volume);

	history_lock(history);

	const struct point *point = point_find(history, from->id);
	const struct point *end = to ? point_find(history, to->id) : NULL;
	int code = !point || (to && !end) ? error_set(err, -ENOENT, "a snapshot has just gone") : 0;

	for (; !code && point && point != end; point = point_after(history, point))
		changes_add(history, point, changed);
	history_unlock(history);
	return code;
}

static int make_files(struct history *history, struct point *point)
{
	int code = changes_create(history, point);

	for (enum plane plane = 0; plane < PLANE_COUNT && !code; plane++) {
		struct point_plane *own = &point->planes[plane];
		struct segment *segment;

		if (!volume_backend(history->volume, plane))
			continue;
		reflink_prepare(history, point, plane);
		if (own->reflink_fd < 0 && (code = copies_check_room(history, 0)))
			break;
		/* Even a file system that can clone may refuse to, so there is a segment anyway. */
		code = segment_open(&segment,
				    history_path(history, point, segment_suffixes[plane]).text,
				    plane_bytes(history, point, plane), true);
		pthread_rwlock_wrlock(&history->chain_lock);
		own->segment = segment;
		own->is_copied = true;
		pthread_rwlock_unlock(&history->chain_lock);
	}
	/* A manifest that named a missing segment would cost the earlier points. */
	return code ? code : file_sync_entry(history_path(history, point, "changed").text);
}

static int cannot_store(const struct history *history, int code, struct error *err)
{
	return error_set(err, code, "cannot store a snapshot in %s: %s", history->folder,
			 code == -ENOSPC ? "the file system is nearly full" : strerror(-code));
}

/* The manifest names the segments before the cut, since earlier points rely on them from then on.
 */
static int history_prepare(struct volume *volume, const struct snapshot_info *wanted,
			   struct error *err)
{
	struct history *history = history_of(volume);
	bool clones = false;

	history_lock(history);

	int code = history_attach(history, true, err);

	if (!code) {
		struct point *point = point_create(history);

		pthread_rwlock_wrlock(&history->chain_lock);
		point->info = *wanted;
		pthread_rwlock_unlock(&history->chain_lock);
		code = make_files(history, point);
		code = code ? cannot_store(history, code, err) : manifest_save(history, err);
		clones = point->planes[PLANE_DATA].reflink_fd >= 0;
	}
	history_unlock(history);
	if (!code && clones) /* Cloning writes the dirty pages back, with hosts waiting. */
		file_settle(volume->backend, false);
	return code;
}

static int history_cut(struct volume *volume, const struct snapshot_info *wanted, struct error *err)
{
	struct history *history = history_of(volume);

	history_lock(history);

	struct point *point = point_find(history, wanted->id);

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		reflink_cut(history, point, plane);
	point_set(history, point, POINT_CUT, SNAPSHOT_READY);
	restack(history);
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		if (point_needs_copies(point, plane))
			history_aim_copier(history, plane);
	history->former = changes_track(history, volume->read_only ? NULL : point);
	history_unlock(history);
	return 0;
}

static void close_former_tracker(struct history *history)
{
	changes_close(&history->former);
	history->former = (struct tracker){ .fd = -1 };
}

static int list_point(struct history *history, struct point *point, struct error *err)
{
	/* A spoiled seal would discredit only the newest bitmap. */
	int code = history->has_unrecorded ? history_record_losses(history) : 0;

	for (enum plane plane = 0; plane < PLANE_COUNT && !code; plane++)
		code = reflink_finish(history, point, plane);

	int fd = code ? -1
		      : open(history_path(history, point, "whole").text,
			     O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	if (fd < 0)
		return cannot_store(history, code ? code : -errno, err);
	close(fd);
	point_set(history, point, POINT_LISTED, SNAPSHOT_READY);
	return manifest_save(history, err);
}

/* Hosts do not wait for the flush. What they overwrite meanwhile is copied from the cache. */
static int history_finish(struct volume *volume, const struct snapshot_info *wanted,
			  struct error *err)
{
	struct history *history = history_of(volume);
	int code = file_settle(volume->backend, true);

	if (!code && volume->pi_backend)
		code = file_settle(volume->pi_backend, false);
	history_lock(history);
	close_former_tracker(history);

	struct point *point = point_find(history, wanted->id);

	if (code)
		error_format(err, code, "cannot flush it: %s", strerror(-code));
	else if (!history->tracker.lease_ns) /* No change has come since the cut. */
		seal_set(history);
	if (!code)
		code = point_has_data(point) ? list_point(history, point, err)
					     : error_set(err, -EIO, "%s", point->info.problem);
	for (enum plane plane = 0; plane < PLANE_COUNT && !code; plane++)
		if (point->planes[plane].is_reflinked)
			copies_retire(history, point, plane);
	if (!code)
		drop_removed(history);
	history_unlock(history);
	return code;
}

/* One that the manifest may still list stays as a bookmark, so that its changes stay tracked. */
static int remove_point(struct history *history, struct point *point, bool keep_bookmark,
			struct error *err)
{
	bool outlives_crash = point->stage == POINT_LISTED && !point->info.temporary;

	point->info.temporary = false;
	*point->info.problem = '\0';
	point_set(history, point, keep_bookmark ? POINT_LISTED : POINT_REMOVED, SNAPSHOT_BOOKMARK);

	int code = history_record(history, err);

	if (code && outlives_crash)
		point_set(history, point, POINT_LISTED, SNAPSHOT_BOOKMARK);
	return outlives_crash || keep_bookmark ? code : 0;
}

static int history_remove(struct volume *volume, const struct snapshot_info *snapshot,
			  bool keep_bookmark, struct loop *loop, struct error *err)
{
	struct history *history = history_of(volume);

	history_lock(history);

	struct point *point = point_find(history, snapshot->id);
	int code = point && !point->info.temporary ? point_disclaim(history, point) : 0;

	if (code)
		error_format(err, code, "cannot write to %s: %s", history->folder, strerror(-code));
	else if (point)
		code = remove_point(history, point, keep_bookmark, err);
	history_unlock(history);
	tidy(history, loop);
	return code;
}

static void history_abandon(struct volume *volume, const struct snapshot_info *wanted,
			    struct loop *loop)
{
	struct history *history = history_of(volume);

	history_lock(history);
	close_former_tracker(history);

	struct point *point = point_find(history, wanted->id);

	if (point)
		remove_point(history, point, false, &(struct error){ 0 });
	history_unlock(history);
	tidy(history, loop);
}

static int history_moving(struct volume *volume, struct block_backend *to, struct error *err)
{
	struct history *history = history_of(volume);

	history_lock(history);

	int code = history->seal_fd < 0 ? 0 : seal_foretell(history, to);

	history_unlock(history);
	return code ? error_set(err, code, "cannot write to %s: %s", history->folder,
				strerror(-code))
		    : 0;
}

static void history_moved(struct volume *volume)
{
	struct history *history = history_of(volume);

	history_lock(history);
	if (history->seal_fd >= 0)
		seal_set(history);
	history_unlock(history);
}

static bool history_has_layers(struct volume *volume)
{
	return history_of(volume)->dirty_bitmap;
}

const struct snapshot_ops history_ops = {
	.open = history_open,
	.close = history_close,
	.list = history_list,
	.changes = history_changes,
	.open_view = history_open_view,
	.prepare = history_prepare,
	.cut = history_cut,
	.finish = history_finish,
	.abandon = history_abandon,
	.remove = history_remove,
	.record_rollback = history_record_rollback,
	.moving = history_moving,
	.moved = history_moved,
	.has_layers = history_has_layers,
	.handover = &history_handover_ops,
};
