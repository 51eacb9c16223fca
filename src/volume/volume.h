/* A disk that ferry serves: a name, an identity, a record, and the top of a stack of devices. */
#pragma once

#include <stdatomic.h>

#include "base/work_queue.h"
#include "volume/device.h"
#include "volume/geometry.h"
#include "volume/health.h"
#include "volume/identity.h"
#include "volume/paths.h"
#include "volume/reservation_state.h"
#include "volume/undo.h"
#include "volume/usage.h"

#define VOLUME_NAME_BYTES 65
#define SNAPSHOT_NAME_BYTES 65

struct block_backend;
struct handover;
struct json_t;
struct move;
struct record_move;
struct volume_watch;
struct volume_watcher;

/* The bytes of a volume lie on one device, and with protection on two. */
enum plane {
	PLANE_DATA,
	PLANE_PI,
	PLANE_COUNT
};

enum snapshot_state {
	SNAPSHOT_READY,
	SNAPSHOT_BOOKMARK, /* It has no data, but the changes since then are known. */
	SNAPSHOT_LOST,	   /* The same, though nobody asked for that. */
	SNAPSHOT_STATE_COUNT
};

struct volume_config {
	char name[VOLUME_NAME_BYTES];
	const char *source;
	const char *state_dir;	 /* NULL if there is none; then only mem: and null: can open. */
	const char *server_name; /* This server's name among those that share the source. */
	uint64_t create_bytes;	 /* If not 0, a missing file is made with this size. */
	uint64_t grown_bytes;	 /* Only for volume_check(). */
	bool create_once;	 /* No file is made where one has been served before. */
	bool raw; /* It is served byte for byte even if it looks like a qcow2 or other image. */
	uint32_t block_size;
	bool insists_on_block_size; /* Otherwise a disk that has been served keeps its own. */
	bool read_only;
	bool write_through; /* The write cache is off. */
	uint8_t protection; /* The protection type to give it, unless it has one. */
	uuid_t adopt;	    /* The identity to take over, unless null. */
	bool follows_moves; /* A source that it has left leads to the one that it has now. */
	uuid_t move_id;	    /* For follow.c: of the move that has led to `source`. */
	struct volume_watcher *watcher; /* Inspects the storage while it is idle. May be NULL. */
	/* In an upgrade, what volume_offer() has made and refers to; otherwise NULL. */
	const struct json_t *offer;
	struct handover *handover;
};

/* A name that a volume has or has had. Other threads may be reading it, so it lasts until close. */
struct volume_name {
	struct volume_name *former;
	char own[VOLUME_NAME_BYTES];
	char of_tags[VOLUME_NAME_BYTES + sizeof("'s tags")];
};

/* Owned by whoever opened it. Any loop may submit to it. */
struct volume {
	const char *_Atomic name; /* Any thread may read it. */

	/* Only its owner uses these. */
	struct volume_name *names;
	struct undo undo;	 /* Of what volume_open() did to files. */
	bool abandoned;		 /* Closing it undoes the opening. */
	bool deleted;		 /* Closing it deletes its snapshots. */
	uint64_t prepared_bytes; /* The size of a resize that has been prepared, or 0. */

	/* Set at open and constant afterwards. */
	bool created; /* volume_open() made its file. It never makes a Ceph image. */
	struct identity identity;
	uint32_t block_size;
	struct geometry geometry;
	uint8_t protection; /* The protection type, or 0. */
	bool read_only;
	bool write_through;	/* Every change is durable before it completes. */
	bool was_uncached;	/* Some host may still believe that it has no write cache. */
	bool discard_zeroes;	/* What was discarded reads as zeros. */
	unsigned server_number; /* This server's number among those that share it, from 1; or 0. */

	/*
	 * A move changes these and the backends, while it has the claim, the pause and both locks.
	 * So any of those keeps them still. A backend's struct stays readable until close.
	 */
	pthread_mutex_t source_lock;   /* For calls that do not block. */
	pthread_rwlock_t storage_lock; /* Read-locked for calls that do. */
	const struct source_ops *_Atomic source;
	void *source_state, *snapshot_state;
	struct volume_watch *watch, *pi_watch;
	atomic_bool deletable, is_device;
	const char
		*_Atomic moved_to; /* Its source, unless that is the one that it was opened by. */
	atomic_bool is_unsettled;  /* Only its former source leads to that one. */
	struct identity source_identity; /* The owner may have given `identity` other values. */
	char *followed_source;		 /* What opening has made `moved_to`; or NULL. */
	struct record_move
		*refused_for; /* What a record said of a move, if opening failed on that. */

	/* The stack, and those of its devices that the volume talks to. */
	struct block_device top;
	struct block_device *throttle, *quiesce, *admission;
	struct block_device *protector; /* NULL without protection. */
	struct block_device *zeroing;	/* NULL unless the backend needs it. */
	struct block_backend *_Atomic backend,
		*_Atomic pi_backend;	      /* The second is NULL without protection. */
	struct block_entry *_Atomic channels; /* One for each loop that has used it. */

	_Atomic uint64_t size_bytes;
	atomic_uint holds;     /* Its owner has one, until volume_disown(). */
	struct task *released; /* Posted to `released_loop` when the last hold ends. */
	struct loop *released_loop;
	struct availability availability;
	atomic_bool removable, ejected; /* They change under `lock`; see medium.h. */
	const char *_Atomic claim;	/* See pause.h. */
	atomic_uint snapshot_counts[SNAPSHOT_STATE_COUNT];
	atomic_bool is_on_standby; /* Another server still serves it; see handover.h. */
	unsigned upgrade_events; /* What volume_load() has found changed, for the hosts it carries.
				  */

	pthread_mutex_t lock; /* Protects the following fields. */
	struct list nexuses;
	struct move *move;			 /* Its latest, or NULL. */
	struct list views;			 /* Of its snapshots. */
	const char *refuses_views;		 /* Why no further one may open, or NULL. */
	struct list atomic_spans, chunked_spans; /* Commands under way; see scsi/atomic.c. */
	struct usage_table past_usage;		 /* What hosts did on nexuses that have left. */
	struct reservation_state reservations;
	atomic_bool is_rolling_back; /* See rollback.h. It may be read without the lock. */
	char unfinished_rollback[SNAPSHOT_NAME_BYTES];
};

/*
 * Blocks. Several threads may open different sources at once. The error begins with the source, and
 * a failure leaves nothing behind. volume_keep() or volume_abandon() follows; closing also keeps.
 */
int volume_open(struct volume **volume, const struct volume_config *config, struct error *err);

/*
 * Lets what volume_open() did stand. It does not block, so a record or tags that were replaced stay
 * beside the new ones, as NAME.new-undo, until the volume is closed.
 */
void volume_keep(struct volume *volume);

/*
 * Blocks. Closes a volume that has been neither kept nor offered to hosts, aborts a prepared resize
 * and undoes what volume_open() did. What cannot be undone is logged. In Ceph, the gateway keeps
 * its number, and a new record stays if another client has the image open and may be using it.
 */
void volume_abandon(struct volume *volume);

/*
 * Blocks, and refuses what volume_open() is expected to. It changes nothing, and neither takes nor
 * heeds locks, so the source may be open. That includes growing to `grown_bytes`, if it is smaller.
 */
int volume_check(const struct volume_config *config, struct error *err);

/* Blocks to flush, and returns how that went. No request may be in flight. */
int volume_close(struct volume *volume);

/* True for a writable regular file, and for mem: and null:. It does not block. */
bool volume_can_delete(const struct volume *volume);

/* Blocks, and refuses what volume_delete() is expected to. */
int volume_check_delete(struct volume *volume, struct error *err);

/*
 * Blocks. Closes the volume whatever it returns, and durably deletes its file, tags and record. It
 * deletes nothing if the file's real path now leads to another file or to none.
 */
int volume_delete(struct volume *volume, struct error *err);

/* It does not block. Not from two threads at once. */
void volume_rename(struct volume *volume, const char *name);

/*
 * The space that its file and tags took at the last flush or inspection; 0 for null:, and -1 for
 * other sources, where it is unknown. It does not block.
 */
int64_t volume_used_bytes(const struct volume *volume);

/*
 * Which file it serves; or which device, with an inode of 0. False for other sources. It does not
 * block.
 */
bool volume_file_numbers(const struct volume *volume, uint64_t *device_number, uint64_t *inode);

/* From any thread. A hold keeps the volume from being closed. */
static inline void volume_hold(struct volume *volume)
{
	volume->holds++;
}

void volume_release(struct volume *volume);

/*
 * Ends the owner's hold, revokes the views and cancels a move. `released` is posted to `loop` once
 * no other hold is left.
 */
void volume_disown(struct volume *volume, struct loop *loop, struct task *released);

/* Whether `source` begins with a prefix such as "mem:", and so is not a path. */
bool volume_source_has_scheme(const char *source);

/*
 * The request's `done` runs exactly once, on `loop`, never inside this call. Changes that overlap
 * land in the order in which they pass the rate limit, which for one loop is the order submitted.
 */
void volume_submit(struct volume *volume, struct loop *loop, struct block_io *io);

/*
 * On the request's loop, before its `done` has run. Unless it has reached the storage, it ends with
 * -ECANCELED; at once if it waits for the rate limit, though never inside this call.
 */
void volume_cancel(struct block_io *io);

/* Refuses a size that is not one or more whole blocks. */
int volume_check_size(uint64_t size_bytes, uint32_t block_size, struct error *err);

/* A volume only grows, and by whole blocks. It does not block. */
int volume_check_resize(const struct volume *volume, uint64_t size_bytes, struct error *err);

/*
 * Blocks, and durably extends the storage, unseen by hosts. A failure changes nothing. A commit or
 * an abort follows before the next resize; with nothing prepared, they do nothing.
 *
 * A Ceph image is the exception. All its gateways follow its size, so hosts see it grow at once,
 * and may write there. So an abort does not shrink it.
 */
int volume_prepare_resize(struct volume *volume, uint64_t size_bytes, struct error *err);

/* Gives hosts the prepared size. It does not block. */
void volume_commit_resize(struct volume *volume);

/* Blocks, and gives the storage the length that it had before. */
void volume_abort_resize(struct volume *volume);

/* From any thread. A rate of 0 is no limit. It applies at once to requests that wait. */
void volume_set_limits(struct volume *volume, uint64_t requests_per_s, uint64_t bytes_per_s);

/*
 * Keeps new requests waiting, reads too, and posts `done` to `loop` once none is in flight. The
 * caller then has the stack to itself until volume_resume(), which posts its own `done` when every
 * loop serves again. The caller has claimed the volume; see pause.h.
 */
void volume_quiesce(struct volume *volume, struct loop *loop, struct task *done);
void volume_resume(struct volume *volume, struct loop *loop, struct task *done);

/*
 * While quiesced: puts a layer under the reservations, above any that was inserted before. The
 * volume then owns it. -E2BIG if requests have no room left for its context.
 */
int volume_insert_layer(struct volume *volume, struct block_device *layer);

/* While quiesced, or before any request: puts a layer directly over the plane's backend. */
void volume_insert_in_plane(struct volume *volume, enum plane plane, struct block_device *layer);

/* NULL for a plane that it does not have. */
static inline struct block_backend *volume_backend(const struct volume *volume, enum plane plane)
{
	return plane == PLANE_DATA ? volume->backend : volume->pi_backend;
}

/* While quiesced: takes an inserted layer out and hands it back, with nothing below it. */
void volume_remove_layer(struct volume *volume, struct block_device *layer);

/*
 * Whether a BLOCK_ZERO now leaves no copy of the old data that a host or a program could read. It
 * does not block.
 */
bool volume_zero_erases(const struct volume *volume);

/* Whether a write can be `atomic`: no read, and no crash, then shows a part of it. */
bool volume_writes_atomically(const struct volume *volume);

/* Whether a flush has failed, so that writes may have been lost. */
bool volume_flush_failed(const struct volume *volume);

/* The worst that is known of the files or devices under the volume. It does not block. */
enum backing_state volume_backing_state(const struct volume *volume);

/* How the volume can be reached through a listener. LISTENERS_MAX stands for no one listener. */
static inline enum path_state volume_path(const struct volume *volume, unsigned listener)
{
	uint8_t role = volume->availability.role;

	if (role != PATH_OPTIMIZED || listener >= LISTENERS_MAX)
		return role;
	return volume->availability.path_states[listener];
}
