/* A disk that ferry serves. Any loop may submit to it. */
#pragma once

#include <stdatomic.h>

#include "base/ring.h"
#include "base/work_queue.h"
#include "volume/block.h"
#include "volume/health.h"
#include "volume/identity.h"
#include "volume/order.h"
#include "volume/reservations.h"
#include "volume/usage.h"

#define VOLUME_NAME_BYTES 65
#define VOLUME_WHOLE (UINT64_C(1) << 63) /* A length that covers any volume. */

#define LISTENERS_MAX 64
#define SERVERS_MAX 16

struct volume_nexus;

/* How a volume can be reached through one listener. With ALUA's numbers. */
enum path_state {
	PATH_OPTIMIZED,
	PATH_NON_OPTIMIZED,
	PATH_STANDBY,
	PATH_UNAVAILABLE,
	PATH_TRANSITIONING = 0xf, /* No gateway is known to serve it just now. */
};

/* A rate that requests are held to. */
struct volume_limit {
	_Atomic uint64_t per_second; /* 0 for none. */
	_Atomic uint64_t free_ns;    /* When all that has been let through is paid for. */
};

struct volume_config {
	char name[VOLUME_NAME_BYTES];
	const char *source;
	const char *state_dir;	 /* NULL if there is none; then only mem: and null: can open. */
	const char *server_name; /* This server's name among others. */
	uint64_t create_bytes;	 /* If not 0, a missing file is made with this size. */
	bool create_once;	 /* But not where one has been served before. */
	bool grows;		 /* The caller will bring a smaller one up to that size. */
	uint32_t block_size;
	bool read_only;
	uint8_t protection; /* The type to give it, unless it has one. */
	bool is_inner;	    /* A part of another volume, so it has no identity. */
	uuid_t adopt;	    /* The identity to take over, unless null. */
};

/* Owned by whoever opened it. Of the first group of fields, only the atomic ones change. */
struct volume {
	char name[VOLUME_NAME_BYTES];
	struct identity identity;
	_Atomic uint64_t size_bytes; /* It only grows. */
	uint8_t protection;	     /* The type, or 0. */
	uint32_t block_size;
	bool read_only;
	bool discard_zeroes; /* What was discarded reads as zeros. */
	struct block_health health;

	atomic_uchar path_states[LISTENERS_MAX];
	atomic_uchar role; /* Unless optimized, the state through every listener. See gateways.h. */
	unsigned server_number; /* This server's number among the volume's, from 1; or 0. */
	struct volume_limit request_limit, byte_limit;
	atomic_uint holds; /* By exports. It is not closed while it has any. */

	uint8_t *mapping; /* Where the backend has the first bytes in memory; else NULL and 0. */
	uint64_t mapped_bytes;

	struct volume *pi;
	const struct volume_backend *backend;
	void *state;
	struct order order;
	struct work_queue record_queue;
	_Atomic uint64_t policy; /* See users.c. */

	pthread_mutex_t lock; /* For the rest. */
	struct list nexuses;
	struct reservations *reservations; /* NULL until there have been any. */
	const struct volume_nexus *seized_by;
	bool reservation; /* The reservations are being changed. */
	struct remote_portal *portals;
	size_t portal_count;
	struct host_usage *tallies; /* What users that have left had done. */
	size_t tally_count;
};

/* In whose name a request is made; see users.h. Zeroed, it is a host that cannot register. */
struct nexus_ref {
	struct volume_nexus *nexus;
	unsigned generation;
};

/* Keeps every other change out of a range. The caller embeds it. */
struct volume_barrier {
	struct volume *volume;
	void (*drained)(struct volume_barrier *barrier);
	struct order_turn turn;
	struct task task;
};

/* The caller embeds it, sets the first group, and leaves it alone until `done`. */
struct block_io {
	struct block_request request;
	struct nexus_ref issuer;
	bool behind_barrier; /* The caller has one up over this range. */
	bool is_inner;	     /* A step of a request that has been admitted. */
			     /*
			      * 0, -EROFS, -ERANGE, -EINVAL, -ENOSPC, -EIO, -EBUSY (reserved), -ECANCELED (the pass),
			      * -ENOLINK		      (not through this listener), -EAGAIN (try later), or a tag's
			      * error, with		      `bad_block` set.
			      */
	void (*done)(struct block_io *io, int status);

	struct volume *volume;
	struct loop *loop;
	struct task task;
	struct order_turn turn;
	bool ordered;
	uint64_t bad_block, submitted_ns, due_ns;
	struct timer delay;

	/* The backend's. */
	struct job job;
	struct ring_io ring;
	void *bounce;
	struct block_io *behind; /* See gather.h. */
	bool direct;
	uint64_t ticket;
	int status;
};

/* Blocks. The error begins with the source. */
int volume_open(struct volume **volume, const struct volume_config *config, struct error *err);

/* Blocks to flush, and returns how that went. Nothing is in flight. */
int volume_close(struct volume *volume);

/*
 * `done` runs exactly once, on `loop`, never inside this call. The request cannot be cancelled.
 * Changes that overlap land in the order submitted, so a slow one never lands on a later one.
 */
void volume_submit(struct volume *volume, struct loop *loop, struct block_io *io);

/*
 * `drained` runs on `loop`, never inside this call, once every earlier change to the range has
 * finished. That waits for the backend and never for a peer; nor may the caller, until it lowers
 * it.
 */
void volume_barrier_raise(struct volume_barrier *barrier, struct volume *volume, struct loop *loop,
			  uint64_t offset, uint64_t length,
			  void (*drained)(struct volume_barrier *));
void volume_barrier_lower(struct volume_barrier *barrier);

/* Blocks, and then tells the hosts. A volume only grows. Not from two threads at once. */
int volume_resize(struct volume *volume, uint64_t size_bytes, struct error *err);

/* From any thread, and tells the hosts. Listeners count from 0. */
void volume_set_path(struct volume *volume, unsigned listener, enum path_state state);

static inline enum path_state volume_path(const struct volume *volume, unsigned listener)
{
	uint8_t role = volume->role;

	return role			  ? role
	       : listener < LISTENERS_MAX ? volume->path_states[listener]
					  : PATH_OPTIMIZED;
}

/* From any thread. A rate of 0 is no limit. */
void volume_set_limits(struct volume *volume, uint64_t requests_per_s, uint64_t bytes_per_s);

static inline bool volume_flush_failed(const struct volume *volume)
{
	return volume->health.flush_failed;
}

static inline enum backing_state volume_backing_state(const struct volume *volume)
{
	return volume->health.backing;
}

/* Whether `source` begins with a backend's prefix, such as "mem:". */
bool volume_source_has_scheme(const char *source);
