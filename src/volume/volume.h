/* A disk that ferry serves. Any loop may submit to it. */
#pragma once

#include <stdatomic.h>

#include "base/job.h"
#include "base/ring.h"
#include "volume/block.h"
#include "volume/identity.h"

#define VOLUME_NAME_BYTES 65

struct volume_config {
	char name[VOLUME_NAME_BYTES];
	const char *source;
	const char *state_dir; /* NULL if there is none; then only mem: and null: can open. */
	uint64_t create_bytes; /* If not 0, a missing file is made with this size. */
	uint32_t block_size;
	bool read_only;
	uuid_t adopt; /* The identity to take over, unless null. */
};

/* Owned by whoever opened it. The first group of fields does not change while it is open. */
struct volume {
	char name[VOLUME_NAME_BYTES];
	struct identity identity;
	uint64_t size_bytes;
	uint32_t block_size;
	bool read_only;
	bool discard_zeroes;	 /* What was discarded reads as zeros. */
	atomic_bool lost_writes; /* A flush has failed. That is final until a restart. */

	const struct volume_backend *backend;
	void *state;
	pthread_mutex_t lock;
	struct list changing; /* The changes that are waiting or left their loop, oldest first. */
	atomic_uint changing_count;
};

/* The caller embeds it, sets the first two fields, and leaves it alone until `done`. */
struct volume_io {
	struct block_request request;
	/* 0, or -EROFS, -ERANGE, -EINVAL, -ENOSPC or -EIO. */
	void (*done)(struct volume_io *io, int status);

	struct volume *volume;
	struct loop *loop;
	struct task task;
	struct list order;
	bool ordered, held_back;

	/* The backend's. */
	struct job job;
	struct ring_io ring;
	void *bounce;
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
void volume_submit(struct volume *volume, struct loop *loop, struct volume_io *io);

/* Whether `source` begins with a backend's prefix, such as "mem:". */
bool volume_source_has_scheme(const char *source);
