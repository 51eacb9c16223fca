/*
 * The snapshots of a file, a device or memory. docs/snapshots.md describes their folder.
 *
 * A history is a list of *points*, the oldest first. Each point has a bitmap of what changed
 * between it and the next. While it is ready, it keeps each plane either as a reflink or by copy
 * before write. Old chunks go only to the *segment* of the newest point that needs them. So a point
 * reads a chunk from the first segment, from its own on, that has it, and otherwise from the
 * volume.
 *
 * A point that is removed or lost stays in the list, as long as earlier ones need its files.
 */
#pragma once

#include <limits.h>

#include "volume/backends/file_stamp.h"
#include "volume/snapshots/batch.h"
#include "volume/snapshots/ops.h"
#include "volume/snapshots/segment.h"

#define SNAPSHOTS_VOLATILE "snapshots/volatile"
#define MANIFEST_VERSION 1
#define MANIFEST_BYTES_MAX (4 * MIB)

enum point_stage {
	POINT_PREPARED,
	POINT_CUT, /* Writes are copied for it, but it is not yet durable. */
	POINT_LISTED,
	POINT_REMOVED,
};

struct point {
	struct list link;
	uint64_t number; /* Its files' names begin with it. */
	struct snapshot_info info;
	enum point_stage stage;
	bool has_bitmap; /* Otherwise everything counts as changed. */
	struct point_plane {
		bool is_copied, is_reflinked;
		struct segment *segment;
		int reflink_fd; /* While it is being taken: a file that has no name yet; or -1. */
	} planes[PLANE_COUNT];
};

/* What has changed since the newest point. Its fields are replaced only while I/O is quiesced. */
struct tracker {
	struct point *point; /* NULL while nothing is tracked. */
	int fd;		     /* Of that point's bitmap, or -1. */
	struct bitmap *changed;
	struct bitmap *intents; /* The regions that are all marked in that file. */
	unsigned region_shift;	/* From a chunk to its region. */
	/* By sys->now_ns(): when the lease should be renewed, and when changes have to wait for
	 * that. */
	_Atomic uint64_t renew_ns, lease_ns;
};

/* It is the volume's `snapshot_state`. */
struct history {
	struct volume *volume;
	char *folder;	  /* NULL without a state directory. */
	bool is_volatile; /* The volume does not outlive the process. */
	struct block_device *dirty_bitmap, *copiers[PLANE_COUNT]; /* Its layers, or NULL. */
	struct tracker tracker, former; /* The second is kept from a cut until hosts go on. */
	struct batcher intents, copies;
	struct work_queue reads;
	atomic_uint sacrifices; /* How often a snapshot has made room for hosts. */

	/* Only workers take `lock`, and hold it across I/O. It protects the rest. */
	pthread_mutex_t lock;
	/* Held as well to change the points or their segments, so that views need only this. */
	pthread_rwlock_t chain_lock;
	struct list points;
	uint64_t next_number;
	int seal_fd;		   /* -1 until this server has the folder. Its flock() says so. */
	struct file_stamp stamp;   /* As of the last seal. */
	uint64_t lease_end_ns;	   /* By the wall clock. 0 while the storage is sealed. */
	bool has_unrecorded;	   /* A loss is not yet on disk, so the seal must not be renewed. */
	bool has_unsynced;	   /* A crash could bring back a file that the folder has lost. */
	uint64_t covered_until_ns; /* The seal on disk accepts no later time of modification. */
	struct list trash;	   /* Deleted segments, which can take long to close. */

	/* In an upgrade; see handover.c. The first two may be read without the lock. */
	atomic_bool
		is_offered; /* The offer refers to the segments' descriptors, even in the trash. */
	atomic_bool is_frozen; /* history_lock() waits for `thawed`. */
	pthread_cond_t thawed;
	unsigned offered_losses;
};

struct history_path {
	char text[PATH_MAX + 64];
};

#define for_each_point(name, history) list_for_each (name, &(history)->points, struct point, link)

static inline struct point *point_after(const struct history *history, const struct point *point)
{
	return point->link.next == &history->points
		       ? NULL
		       : container_of(point->link.next, struct point, link);
}

static inline bool point_has_data(const struct point *point)
{
	return (point->stage == POINT_CUT || point->stage == POINT_LISTED) &&
	       point->info.state == SNAPSHOT_READY;
}

/* Whether the plane's old chunks have to be kept for this point. */
static inline bool point_needs_copies(const struct point *point, enum plane plane)
{
	return point_has_data(point) && point->planes[plane].is_copied &&
	       !point->planes[plane].is_reflinked;
}

/* history.c. The last two need `lock`, and a volume that is quiesced or has had no request. */
struct history *history_create(struct volume *volume, const struct volume_config *config);
void history_set_layers(struct history *history, bool copies, bool tracks);

/* Has the plane's layer copy what its target still reads from the volume. */
void history_aim_copier(struct history *history, enum plane plane);

/* points.c. All but the first two need `lock`, as do the calls of the other files. */
void history_lock(struct history *history);
void history_unlock(struct history *history);

/* The path of a file in the folder; with a point, of that point's file with this suffix. */
struct history_path history_path(const struct history *history, const struct point *point,
				 const char *name);
extern const char *const segment_suffixes[PLANE_COUNT];
uint64_t plane_bytes(const struct history *history, const struct point *point, enum plane plane);

/* Adds one at the end. */
struct point *point_create(struct history *history);
void point_destroy(struct history *history, struct point *point);

/* NULL if there is none. It needs either lock. */
struct point *point_find(const struct history *history, const uuid_t id);
bool history_has_points(const struct history *history, bool with_data); /* Not removed ones. */
void point_set(struct history *history, struct point *point, enum point_stage stage,
	       enum snapshot_state state);

/* Marks a point that has data as lost, and logs that. history_record() has to follow. */
void point_lose(struct history *history, struct point *point, const char *format, ...)
	PRINTF_LIKE(3, 4);

/* Makes it durable that a point has no data, while it still has. */
int point_disclaim(struct history *history, const struct point *point);

/*
 * Makes losses durable, so that hosts may overwrite what those points relied on. If the folder
 * refuses, it waits until the seal can be spoiled instead, and still returns the error.
 */
int history_record_losses(struct history *history);

/* Does that, saves the manifest, and deletes the data that losses and removals have freed. */
int history_record(struct history *history, struct error *err);

/* manifest.c. Parsing adds the points, without their files. */
int manifest_parse(struct history *history, const char *text, size_t length, struct error *err);
int manifest_save(const struct history *history, struct error *err);

/* One point's entry. A new point needs a number below `next`, or else it is refused with NULL. */
json_t *manifest_format_point(const struct point *point);
bool manifest_parse_point(struct point *point, json_t *entry);
struct point *manifest_add_point(struct history *history, json_t *entry, json_int_t next);

/* seal.c tells whether someone else has changed the storage. */
void seal_load(struct history *history);
void seal_inspect(struct history *history);

/* The first comes before any change of the storage. The second needs it durable and at rest. */
void seal_break(struct history *history);
void seal_set(struct history *history);

/*
 * Without writing to the folder, has the next opening take the storage for changed by someone else.
 * Returns false if it is too early for that.
 */
bool seal_spoil(struct history *history);

/* Stores the stamp of an exact copy, so that the seal also holds for that while it is untouched. */
int seal_foretell(struct history *history, struct block_backend *copy);

/* changes.c keeps the bitmaps. */
struct intent {
	struct batch_item item;
	uint64_t first_region, end_region;
};

void changes_run_intents(struct batcher *batcher, struct list *items); /* It takes the lock. */
int changes_create(struct history *history, struct point *point);

/* Sets up an empty tracker that has no file. */
void changes_start_tracker(struct tracker *tracker, struct point *point, unsigned region_shift);

/* While quiesced. Returns the former tracker, for changes_close(). `point` may be NULL. */
struct tracker changes_track(struct history *history, struct point *point);
void changes_close(struct tracker *tracker);

/* Adds what changed between a point and the next. */
void changes_add(struct history *history, const struct point *point, struct bitmap *changed);

/* Has `earlier` cover the interval of the point after it, too. */
void changes_merge(struct history *history, struct point *earlier, const struct point *later);

/* copies.c keeps the segments. */
struct old_chunks {
	struct batch_item item;
	enum plane plane;
	struct chunk_run run;
	const uint8_t *data; /* NULL for zeros. */
	int read_status;
	/* If not 0, a host's write has found no space, with `sacrifices` at this number less one.
	 */
	unsigned wants_room;
	bool has_room;
};

void copies_run(struct batcher *batcher, struct list *items); /* It takes the lock. */

/* The newest point that needs copies, or NULL. */
struct point *copies_target(const struct history *history, enum plane plane);

/*
 * Returns the segment from which `point` reads the chunk `run->first`, or NULL for the volume.
 * Shortens the run to chunks with the same answer. It needs either lock.
 */
struct segment *copies_find(const struct history *history, const struct point *point,
			    enum plane plane, struct chunk_run *run);
int copies_check_room(const struct history *history, uint64_t bytes);

/* Both delete a segment. The first is for one that no earlier point would miss after a crash. */
void copies_delete(struct history *history, struct point *point, enum plane plane);
int copies_retire(struct history *history, struct point *point, enum plane plane);

/* Moves the chunks of points without data to those that need them. It takes the lock. */
void copies_merge(struct history *history, enum plane plane);

/* reflink.c. A point's link in the folder leads to the reflink, which lies beside its source. */
void reflink_prepare(struct history *history, struct point *point, enum plane plane);
void reflink_cut(struct history *history, struct point *point, enum plane plane);
int reflink_finish(struct history *history, struct point *point, enum plane plane);
struct history_path reflink_path(const struct history *history, const struct point *point,
				 enum plane plane);
void reflink_delete(struct history *history, struct point *point, enum plane plane);

/* Removes a file in the folder, and the reflink that it leads to, if any. */
void reflink_unlink(const char *path);

/* folder.c. It takes the folder and loads it, if there is one or `create` makes it. */
int history_attach(struct history *history, bool create, struct error *err);

/* Forgets the points and lets the folder go. The layers are out of the stack. */
void history_detach(struct history *history, bool deletes);

/* rollback_record.c. These do not depend on the points, and need no lock. */
void rollback_record_load(const struct history *history);
int rollback_record_delete(const struct history *history);
int history_record_rollback(struct volume *volume, const char *name, struct error *err);

/* view.c */
int history_open_view(struct volume *volume, const struct snapshot_info *snapshot,
		      struct volume *view, struct error *err);

/* dirty_bitmap.c is the layer that marks changes in history->tracker. */
struct block_device *dirty_bitmap_create(struct history *history);

/* copy_before_write.c is the layer that hands a plane's old chunks to copies.c. */
struct block_device *copier_create(struct history *history, enum plane plane);

/* While quiesced: it copies, of `size_bytes`, the chunks that are clear in `safe`, which it takes.
 */
void copier_reset(struct block_device *copier, uint64_t size_bytes, struct bitmap *safe);

/* From any thread: no chunk has to be copied any more. */
void copier_rest(struct block_device *copier);
