/* Which segment has which chunk: storing old chunks, finding them, and moving them between points.
 */
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/log.h"
#include "volume/backends/file.h"
#include "volume/snapshots/history.h"

/* Copies leave a twentieth of their file system free, or at most this much. */
#define RESERVE_MAX_BYTES (1024 * (uint64_t)MIB)
#define MERGE_CHUNKS 64
#define MERGE_PAUSE_US 200

struct runs {
	struct chunk_run *all;
	size_t count;
};

static void runs_add(struct runs *runs, struct chunk_run run)
{
	runs->all = must(reallocarray(runs->all, runs->count + 1, sizeof(run)));
	runs->all[runs->count++] = run;
}

struct point *copies_target(const struct history *history, enum plane plane)
{
	struct point *target = NULL;

	for_each_point (point, history)
		if (point_needs_copies(point, plane))
			target = point;
	return target;
}

struct segment *copies_find(const struct history *history, const struct point *point,
			    enum plane plane, struct chunk_run *run)
{
	for (; point; point = point_after(history, point)) {
		struct segment *segment = point->planes[plane].segment;
		bool has = segment && bitmap_test(segment->kept, run->first);

		if (segment)
			run->end = bitmap_find(segment->kept, run->first, run->end, !has);
		if (has)
			return segment;
	}
	return NULL;
}

int copies_check_room(const struct history *history, uint64_t bytes)
{
	struct statvfs about;

	if (fstatvfs(history->seal_fd, &about) || !about.f_blocks)
		return 0;

	uint64_t reserve = MIN((uint64_t)about.f_blocks * about.f_frsize / 20, RESERVE_MAX_BYTES);

	return (uint64_t)about.f_bavail * about.f_frsize < reserve + bytes ? -ENOSPC : 0;
}

void copies_delete(struct history *history, struct point *point, enum plane plane)
{
	struct point_plane *own = &point->planes[plane];
	struct segment *segment = own->segment;

	if (!own->is_copied)
		return;
	pthread_rwlock_wrlock(&history->chain_lock);
	if (segment)
		list_append(&history->trash, &segment->link);
	own->segment = NULL;
	own->is_copied = false;
	pthread_rwlock_unlock(&history->chain_lock);
	unlink(history_path(history, point, segment_suffixes[plane]).text);
	/* The next server may have it open, so only cutting it frees its space at once. */
	if (segment && history->is_offered)
		(void)!ftruncate(segment->fd, 0);
}

/* Writes those of the chunks that `target` lacks. Returns false if that has lost it. */
static bool write_needed(struct history *history, struct point *target,
			 const struct old_chunks *old, struct runs *written)
{
	struct segment *segment = target->planes[old->plane].segment;
	uint64_t end = MIN(old->run.end, segment->kept->count);

	for (struct chunk_run run = { old->run.first, end }; run.first < end;
	     run = (struct chunk_run){ run.end, end }) {
		if (copies_find(history, target, old->plane, &run))
			continue;
		if (old->read_status) {
			point_lose(history, target, "the volume's old data could not be read");
			return false;
		}

		const uint8_t *data =
			old->data ? old->data + (run.first - old->run.first) * CHUNK_BYTES : NULL;
		int code =
			data ? copies_check_room(history, run_bytes(run, segment->size_bytes)) : 0;

		if (code || (data && (code = segment_write(segment, run, data)))) {
			point_lose(history, target, "its store in the state directory %s (%s)",
				   code == -ENOSPC || code == -EDQUOT ? "is full" : "has failed",
				   strerror(-code));
			return false;
		}
		runs_add(written, run);
	}
	return true;
}

/* Returns false if the target has been lost. An earlier point may then need the chunks. */
static bool store_batch(struct history *history, enum plane plane, struct list *items)
{
	struct point *target = copies_target(history, plane);
	struct runs written = { 0 };
	bool kept = true;

	list_for_each (old, items, struct old_chunks, item.link)
		if (target && kept && old->plane == plane && !old->wants_room)
			kept = write_needed(history, target, old, &written);

	int code = target && kept ? segment_commit(target->planes[plane].segment, written.all,
						   written.count)
				  : 0;

	if (code)
		point_lose(history, target, "its store in the state directory has failed (%s)",
			   strerror(-code));
	free(written.all);
	return kept && !code;
}

/* Datasets and subvolumes share their space under different device numbers. */
static bool store_competes(const struct history *history, const struct file_backend *file)
{
	struct stat store;

	return !fstat(history->seal_fd, &store) &&
	       (store.st_dev == file->watch.device_number || copies_check_room(history, 0));
}

/* Gives up the oldest snapshot that takes space from the plane's file. */
static bool sacrifice(struct history *history, enum plane plane)
{
	const struct file_backend *file = file_behind(volume_backend(history->volume, plane));

	/* A rollback fails instead, since it might lose the very snapshot that it reads. */
	if (!file || file->is_device || history->volume->is_rolling_back)
		return false;
	for_each_point (point, history) {
		if (!point_has_data(point) ||
		    !(point->planes[plane].is_reflinked || store_competes(history, file)))
			continue;
		point_lose(history, point,
			   "the file system is full, and a host's write needed the space");
		history->sacrifices++;
		return true;
	}
	return false;
}

void copies_run(struct batcher *batcher, struct list *items)
{
	struct history *history = container_of(batcher, struct history, copies);
	bool lost = false;

	history_lock(history);
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		while (!store_batch(history, plane, items))
			lost = true;
	list_for_each (old, items, struct old_chunks, item.link) {
		if (old->wants_room == history->sacrifices + 1)
			lost |= sacrifice(history, old->plane);
		old->has_room = old->wants_room != history->sacrifices + 1;
	}
	if (lost)
		history_record(history, &(struct error){ 0 });
	history_unlock(history);
}

/* The first segment that only an earlier point needs, and that point. */
static struct point *find_orphan(const struct history *history, enum plane plane,
				 struct point **heir)
{
	*heir = NULL;
	for_each_point (point, history) {
		if (point_needs_copies(point, plane))
			*heir = point;
		else if (*heir && point->planes[plane].segment && point->stage >= POINT_LISTED)
			return point;
	}
	return NULL;
}

/* Moves some chunks from `*next` on, and advances that. The space is freed step by step. */
static int merge_some(struct history *history, struct segment *from, struct segment *to,
		      uint64_t *next, uint8_t *buffer)
{
	uint64_t first = *next, end = to->kept->count;
	struct runs moved = { 0 };
	int code = 0;

	for (uint64_t budget = MERGE_CHUNKS; budget && !code;) {
		struct chunk_run run = { bitmap_find(from->kept, *next, end, true), end };

		if ((*next = run.first) == end)
			break;

		bool is_hole = segment_is_hole(from, &run), has = bitmap_test(to->kept, run.first);

		run.end = is_hole ? run.end : MIN(run.end, run.first + budget);
		run.end = bitmap_find(from->kept, run.first, run.end, false);
		*next = run.end = bitmap_find(to->kept, run.first, run.end, !has);
		if (has)
			continue;
		budget -= is_hole ? 1 : run.end - run.first;
		if (!is_hole && !(code = segment_read(from, buffer, run_bytes(run, to->size_bytes),
						      run.first * CHUNK_BYTES)))
			code = segment_write(to, run, buffer);
		runs_add(&moved, run);
	}
	if (!code && !(code = segment_commit(to, moved.all, moved.count))) {
		/* A view may still be reading these chunks from their old place. */
		pthread_rwlock_wrlock(&history->chain_lock);
		pthread_rwlock_unlock(&history->chain_lock);
		if (*next < end)
			segment_punch(from, (struct chunk_run){ first, *next });
	}
	free(moved.all);
	return code;
}

/* The manifest has to forget a segment first, or a crash would make the heir look damaged. */
int copies_retire(struct history *history, struct point *orphan, enum plane plane)
{
	struct error err;

	orphan->planes[plane].is_copied = false;

	int code = manifest_save(history, &err);

	orphan->planes[plane].is_copied = true;
	if (!code)
		copies_delete(history, orphan, plane);
	return code;
}

void copies_merge(struct history *history, enum plane plane)
{
	uint8_t *buffer = must(malloc(MERGE_CHUNKS * CHUNK_BYTES));
	struct point *orphan, *heir, *pair[2] = { NULL };
	uint64_t next = 0;
	int code = 0;

	history_lock(history);
	while (!code && (orphan = find_orphan(history, plane, &heir))) {
		struct segment *to = heir->planes[plane].segment;

		if (pair[0] != orphan || pair[1] != heir)
			next = 0;
		pair[0] = orphan;
		pair[1] = heir;
		code = next == to->kept->count ? copies_retire(history, orphan, plane)
					       : merge_some(history, orphan->planes[plane].segment,
							    to, &next, buffer);
		history_unlock(history);
		usleep(MERGE_PAUSE_US); /* Hosts' writes may be waiting for the lock. */
		history_lock(history);
	}
	history_unlock(history);
	if (code)
		log_line("%s: a removed snapshot keeps its space until the next removal: %s",
			 history->volume->name, strerror(-code));
	free(buffer);
}
