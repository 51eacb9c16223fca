/* What a kind of storage implements. */
#pragma once

#include "volume/availability.h"

/* What `attempt` returns for a request that would block. */
#define VOLUME_LATER 1

/* The core has checked range, alignment and write protection. Empty ranges do not get here. */
struct volume_backend {
	const char *scheme; /* With its colon; "" for whatever no other claims. */
	/* Sets `size_bytes`, `identity`, `discard_zeroes` and `state`. */
	int (*open)(struct volume *volume, const char *location, const struct volume_config *config,
		    struct error *err);
	/* Does it now, if that is quick: 0 or a negative errno. Else VOLUME_LATER. */
	int (*attempt)(struct volume *volume, struct block_io *io);
	/* After VOLUME_LATER. Ends with volume_io_complete() on the I/O's loop. NULL: never needed.
	 */
	void (*start)(struct volume *volume, struct block_io *io);
	/* Blocks until they are durable. NULL: the volume does not outlive the process. -ESTALE:
	 * rule again. */
	int (*save)(struct volume *volume, const struct reservations *reservations);
	/* Flushes and frees. No I/O is in flight. */
	int (*close)(struct volume *volume);
	/* Blocks until it has durably grown. I/O goes on meanwhile. */
	int (*grow)(struct volume *volume, uint64_t size_bytes, struct error *err);
	const struct availability_ops *gateway; /* May be NULL. */
};

extern const struct volume_backend file_backend, memory_backend, null_backend, rbd_backend;

/* With the storage's own errno, which is logged; and with one of those that `done` is given. */
void volume_io_complete(struct block_io *io, int status);
void volume_io_finish(struct block_io *io, int status);
void volume_log_bad_block(const struct volume *volume, uint64_t block);

/* For `open`: a size has to be whole blocks. `remedy` is followed by one that would do. */
int volume_check_size(uint64_t size_bytes, uint32_t block_size, const char *remedy,
		      struct error *err);
