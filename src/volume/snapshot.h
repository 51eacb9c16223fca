/*
 * A volume's snapshots, and the blocks that have changed between them. docs/snapshots.md is the
 * manual. Unless it says otherwise, a call blocks, is made on a worker, and needs a hold on the
 * volume. Names are compared exactly. An error begins with the volume's name.
 */
#pragma once

#include "volume/bitmap.h"
#include "volume/volume.h"

#define SNAPSHOTS_MAX 256
#define CHUNK_BYTES (64 * (uint64_t)KIB) /* What one bit of a bitmap stands for. */

extern const char *const snapshot_state_words[SNAPSHOT_STATE_COUNT];

struct snapshot_info {
	char name[SNAPSHOT_NAME_BYTES];
	uuid_t id; /* It tells this one from an earlier one of the same name. */
	int64_t created_s;
	uint64_t size_bytes;
	int64_t used_bytes; /* Negative if that is unknown. */
	enum snapshot_state state;
	bool temporary;	    /* It does not outlive the volume's closing. */
	const char *method; /* "copy-before-write", "reflink" or "rbd"; NULL once it has no data. */
	char problem[200];  /* Why it was lost. */
};

static inline uint64_t chunks_in(uint64_t bytes)
{
	return (bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
}

/* The oldest comes first. The caller frees the list. */
int snapshots_list(struct volume *volume, struct snapshot_info **list, size_t *count,
		   struct error *err);

/*
 * Takes one instant of different volumes, each under its own name; or else takes none. `loop` is
 * any loop that is being turned.
 */
int snapshots_take(struct volume *const *volumes, const char *const *names, size_t count,
		   bool temporary, struct loop *loop, struct error *err);

/* With `keep_bookmark` only its data goes, and it is no longer temporary. -ENOENT if it is unknown.
 */
int snapshot_remove(struct volume *volume, const char *name, bool keep_bookmark, struct loop *loop,
		    struct error *err);

/*
 * Gives a bitmap, for the caller to free, with at least the chunks in which two snapshots differ.
 * It has a bit for each chunk of `to`. They may be in any state and order, and a NULL `to` stands
 * for the volume as it is now.
 */
int snapshot_changes(struct volume *volume, const char *from, const char *to,
		     struct bitmap **changed, struct error *err);

/* A snapshot, open for reading. Its owner embeds it zeroed, and sets the first two fields. */
struct snapshot_view {
	/*
	 * `revoked` is posted to `loop` if the snapshot or its volume is being removed, and the
	 * owner then closes the view soon. It may be NULL. Reads of a snapshot that has gone fail
	 * with -EIO.
	 */
	struct loop *loop;
	struct task *revoked;

	/* Read-only, with the origin's identity and protection. Any loop may submit to it. */
	struct volume *volume;
	struct volume *origin; /* The view has a hold of its own on it. */
	struct snapshot_info info;
	struct list link; /* Under the origin's lock. */
	atomic_bool is_revoked;
};

int snapshot_view_open(struct snapshot_view *view, struct volume *origin, const char *name,
		       struct error *err);

/* Fails if the snapshot has gone or been lost since, so that a copy of it is not to be trusted. */
int snapshot_view_verify(const struct snapshot_view *view, struct error *err);

/* No request may be in flight. Afterwards the owner withdraws `revoked` with loop_unpost(). */
void snapshot_view_close(struct snapshot_view *view);

/* It does not block. With a NULL name it revokes all views, and no further one opens. */
void snapshot_views_revoke(struct volume *origin, const char *name);

/* Deletes the snapshots of mem: and null: volumes that a server has left behind in a crash. */
void snapshots_sweep(const char *state_dir);

/* Durably deletes whatever is left of the snapshots of a file that has been deleted, by its UUID.
 */
int snapshots_purge(const char *state_dir, const uuid_t disk, struct error *err);
