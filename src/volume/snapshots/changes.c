/*
 * The bitmaps of changed chunks. The newest is exact in memory. In its file, all the bits of a
 * region are set before the region's first change, so that a crash leaves too much marked, never
 * too little.
 */
#include <fcntl.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "volume/snapshots/history.h"

#define REGION_SHIFT_MIN 8 /* 16 MiB */
#define REGIONS_MAX 1024

static int open_bitmap(const struct history *history, const struct point *point, int flags)
{
	int fd = open(history_path(history, point, "changed").text, flags | O_CLOEXEC, 0600);

	return fd < 0 ? -errno : fd;
}

static void give_up(struct history *history, struct point *point, int code)
{
	log_line("%s: cannot keep the bitmap of %s: %s; every block counts as changed since then",
		 history->volume->name, point->info.name, strerror(-code));
	point->has_bitmap = false;
	history_record(history, &(struct error){ 0 });
}

/* All of it is written, so that marking needs no further space. */
int changes_create(struct history *history, struct point *point)
{
	struct bitmap *empty = bitmap_create(chunks_in(point->info.size_bytes));
	int fd = open_bitmap(history, point, O_WRONLY | O_CREAT | O_TRUNC);
	int code = fd < 0 ? fd : bitmap_store(empty, fd, 0);

	if (!code)
		code = sys->file_sync(fd);
	if (fd >= 0)
		close(fd);
	free(empty);
	point->has_bitmap = !code;
	return code;
}

void changes_start_tracker(struct tracker *tracker, struct point *point, unsigned region_shift)
{
	uint64_t count = chunks_in(point->info.size_bytes);

	*tracker = (struct tracker){ point, -1, bitmap_create(count),
				     bitmap_create((count >> region_shift) + 1),
				     .region_shift = region_shift };
}

struct tracker changes_track(struct history *history, struct point *point)
{
	struct tracker *tracker = &history->tracker, former = *tracker;
	unsigned region_shift = REGION_SHIFT_MIN;

	*tracker = (struct tracker){ .fd = -1 };
	if (!point)
		return former;
	while (chunks_in(point->info.size_bytes) >> region_shift >= REGIONS_MAX)
		region_shift++;
	changes_start_tracker(tracker, point, region_shift);
	if (!point->has_bitmap)
		return former;
	tracker->fd = open_bitmap(history, point, O_RDWR);

	int code = MIN(tracker->fd, 0);

	if (!code && point->stage != POINT_CUT)
		code = bitmap_load(tracker->changed, tracker->fd, 0);
	if (code)
		give_up(history, point, code);
	return former;
}

/* It only clears bits that no change has needed, so it may fail or be torn. */
void changes_close(struct tracker *tracker)
{
	if (tracker->fd >= 0 && bitmap_population(tracker->intents) &&
	    !bitmap_store(tracker->changed, tracker->fd, 0))
		sys->file_sync(tracker->fd);
	if (tracker->fd >= 0)
		close(tracker->fd);
	free(tracker->changed);
	free(tracker->intents);
}

static int store_intents(struct tracker *tracker, struct list *items)
{
	unsigned shift = tracker->region_shift;
	bool wrote = false;
	int code = 0;

	list_for_each (intent, items, struct intent, item.link) {
		uint64_t first = bitmap_find(tracker->intents, intent->first_region,
					     intent->end_region, false);

		if (code || first == intent->end_region)
			continue;
		code = bitmap_set_stored(tracker->fd, 0, first << shift,
					 MIN(intent->end_region << shift, tracker->changed->count));
		wrote = true;
	}
	return wrote && !code ? sys->file_sync(tracker->fd) : code;
}

void changes_run_intents(struct batcher *batcher, struct list *items)
{
	struct history *history = container_of(batcher, struct history, intents);
	struct tracker *tracker = &history->tracker;

	history_lock(history);
	seal_break(history);

	int code = tracker->point->has_bitmap ? store_intents(tracker, items) : 0;

	if (code)
		give_up(history, tracker->point, code);
	list_for_each (intent, items, struct intent, item.link)
		bitmap_set(tracker->intents, intent->first_region, intent->end_region);
	history_unlock(history);
}

void changes_add(struct history *history, const struct point *point, struct bitmap *changed)
{
	if (point->has_bitmap && point == history->tracker.point) {
		bitmap_or(changed, history->tracker.changed);
		return;
	}

	struct bitmap *stored = bitmap_create(chunks_in(point->info.size_bytes));
	int fd = point->has_bitmap ? open_bitmap(history, point, O_RDONLY) : -1;

	if (fd < 0 || bitmap_load(stored, fd, 0))
		bitmap_set(changed, 0, changed->count);
	else
		bitmap_or(changed, stored);
	if (fd >= 0)
		close(fd);
	free(stored);
}

void changes_merge(struct history *history, struct point *earlier, const struct point *later)
{
	if (!earlier->has_bitmap)
		return;

	struct bitmap *both = bitmap_create(chunks_in(earlier->info.size_bytes));
	int fd = open_bitmap(history, earlier, O_RDWR), code = MIN(fd, 0);

	changes_add(history, later, both);
	if (earlier == history->tracker.point)
		bitmap_or(history->tracker.changed, both);
	/* Of the tracked point, the file has the marks of whole regions, which have to stay. */
	if (code || (code = bitmap_load(both, fd, 0)) || (code = bitmap_store(both, fd, 0)) ||
	    (code = sys->file_sync(fd)))
		give_up(history, earlier, code);
	if (fd >= 0)
		close(fd);
	free(both);
}
