/* The list of points, and the changes of their states. */
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "volume/pi_store.h"
#include "volume/snapshots/history.h"

#define RECORD_RETRY_US 250000
#define RECORD_TRIES 100 /* They outlast a lease. */

const char *const segment_suffixes[PLANE_COUNT] = { "data", "tags" };

void history_lock(struct history *history)
{
	pthread_mutex_lock(&history->lock);
	while (history->is_frozen)
		pthread_cond_wait(&history->thawed, &history->lock);
}

void history_unlock(struct history *history)
{
	unsigned counts[SNAPSHOT_STATE_COUNT] = { 0 };
	struct segment *segment;
	struct list trash;

	for_each_point (point, history)
		counts[point->info.state] += point->stage == POINT_LISTED;
	for (int i = 0; i < SNAPSHOT_STATE_COUNT; i++)
		history->volume->snapshot_counts[i] = counts[i];
	list_init(&trash);
	while (!history->is_offered && (segment = list_pop(&history->trash, struct segment, link)))
		list_append(&trash, &segment->link);
	pthread_mutex_unlock(&history->lock);
	while ((segment = list_pop(&trash, struct segment, link)))
		segment_close(segment);
}

struct history_path history_path(const struct history *history, const struct point *point,
				 const char *name)
{
	struct history_path path;

	if (point)
		snprintf(path.text, sizeof(path.text), "%s/%llu.%s", history->folder,
			 (unsigned long long)point->number, name);
	else
		snprintf(path.text, sizeof(path.text), "%s/%s", history->folder, name);
	return path;
}

uint64_t plane_bytes(const struct history *history, const struct point *point, enum plane plane)
{
	return plane == PLANE_DATA ? point->info.size_bytes
				   : pi_offset(point->info.size_bytes, history->volume->block_size);
}

struct point *point_create(struct history *history)
{
	struct point *point = NEW(struct point);

	point->number = history->next_number++;
	for (int i = 0; i < PLANE_COUNT; i++)
		point->planes[i].reflink_fd = -1;
	pthread_rwlock_wrlock(&history->chain_lock);
	list_append(&history->points, &point->link);
	pthread_rwlock_unlock(&history->chain_lock);
	return point;
}

void point_destroy(struct history *history, struct point *point)
{
	pthread_rwlock_wrlock(&history->chain_lock);
	list_remove(&point->link);
	pthread_rwlock_unlock(&history->chain_lock);
	for (int i = 0; i < PLANE_COUNT; i++)
		segment_close(point->planes[i].segment);
	free(point);
}

struct point *point_find(const struct history *history, const uuid_t id)
{
	for_each_point (point, history)
		if (point->stage != POINT_REMOVED && uuid_compare(point->info.id, id) == 0)
			return point;
	return NULL;
}

bool history_has_points(const struct history *history, bool with_data)
{
	for_each_point (point, history) {
		if (with_data ? point_has_data(point) : point->stage != POINT_REMOVED)
			return true;
	}
	return false;
}

void point_set(struct history *history, struct point *point, enum point_stage stage,
	       enum snapshot_state state)
{
	pthread_rwlock_wrlock(&history->chain_lock);
	point->stage = stage;
	point->info.state = state;
	pthread_rwlock_unlock(&history->chain_lock);
}

void point_lose(struct history *history, struct point *point, const char *format, ...)
{
	va_list arguments;

	if (!point_has_data(point))
		return;
	va_start(arguments, format);
	vsnprintf(point->info.problem, sizeof(point->info.problem), format, arguments);
	va_end(arguments);
	point_set(history, point, point->stage, SNAPSHOT_LOST);
	log_line("the snapshot %s@%s is lost: %s", history->volume->name, point->info.name,
		 point->info.problem);
}

/* A read-only file system refuses to unlink even what is not there. */
static int remove_file(struct history *history, const struct point *point, const char *suffix)
{
	struct history_path path = history_path(history, point, suffix);

	if (access(path.text, F_OK) && errno == ENOENT)
		return 0;
	history->has_unsynced = true;
	return unlink(path.text) ? -errno : 0;
}

static int sync_removals(struct history *history)
{
	int code = history->has_unsynced ? file_sync_entry(history_path(history, NULL, "seal").text)
					 : 0;

	history->has_unsynced = code;
	return code;
}

int point_disclaim(struct history *history, const struct point *point)
{
	int code = remove_file(history, point, "whole");

	return code ? code : sync_removals(history);
}

/* A missing file is what records a loss, because unlinking works on a full file system. */
static int try_recording(struct history *history)
{
	int code = 0;

	for_each_point (point, history) {
		if (!code && !point_has_data(point))
			code = remove_file(history, point, "whole");
		if (!code && !point->has_bitmap)
			code = remove_file(history, point, "changed");
	}
	return code ? code : sync_removals(history);
}

int history_record_losses(struct history *history)
{
	int code = try_recording(history);

	if (code && !history->has_unrecorded) {
		log_line("%s: cannot record the state of its snapshots in %s: %s",
			 history->volume->name, history->folder, strerror(-code));
		for (int tries = RECORD_TRIES; code && tries && !seal_spoil(history); tries--) {
			usleep(RECORD_RETRY_US);
			code = try_recording(history);
		}
	}
	history->has_unrecorded = code;
	return code;
}

static void delete_unneeded(struct history *history, enum plane plane)
{
	bool needed = false;

	for_each_point (point, history) {
		needed |= point_needs_copies(point, plane);
		if (point->stage == POINT_PREPARED || point_has_data(point))
			continue;
		reflink_delete(history, point, plane);
		if (!needed)
			copies_delete(history, point, plane);
	}
	if (!needed && history->copiers[plane])
		copier_rest(history->copiers[plane]);
}

int history_record(struct history *history, struct error *err)
{
	int code = history_record_losses(history);

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		delete_unneeded(history, plane);
	/* The deleted segments may be holding the space. */
	if (manifest_save(history, err) && !history->is_offered && !list_empty(&history->trash)) {
		for (struct segment *each;
		     (each = list_pop(&history->trash, struct segment, link));)
			segment_close(each);
		manifest_save(history, err);
	}
	return code ? error_set(err, code, "cannot write to %s: %s", history->folder,
				strerror(-code))
		    : err->code;
}
