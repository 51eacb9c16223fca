/* A device at the bottom of a stack. It knows only bytes: no hosts, identities or records. */
#pragma once

#include <stdatomic.h>

#include "volume/device.h"
#include "volume/geometry.h"
#include "volume/health.h"

struct memory_file;

struct block_backend {
	struct block_device device;

	/* Set at open and constant afterwards. */
	uint64_t opened_bytes;	  /* Its size then. */
	struct geometry geometry; /* As the storage says it; zeros for no preference. */
	bool discard_zeroes;	  /* What was discarded reads as zeros. */
	bool writes_atomically;	  /* It honours a request's `atomic`. */
	uint8_t *mapping;	  /* Its first `mapped_bytes`, if it has them in memory. */
	uint64_t mapped_bytes;
	/* Blocks, and brings `state` up to date. NULL: nothing can happen to this storage. */
	void (*inspect)(struct block_backend *backend);
	int fd; /* With `inspect`: the file whose events call for an inspection. */
	bool (*zero_erases)(void); /* See volume_zero_erases(). NULL: it never does. */

	/* Any thread may read these. */
	const char *_Atomic name;   /* For the log. The volume sets and owns it. */
	_Atomic int64_t used_bytes; /* The space that it takes, or -1 if that is unknown. */
	atomic_uchar state;	    /* An enum backing_state. */
	atomic_bool flush_failed; /* Writes may have been lost. That is final until it is closed. */
};

/* A size has to be whole blocks. In the message, `remedy` is followed by a size that would do. */
int block_check_size(uint64_t size_bytes, uint32_t block_size, const char *remedy,
		     struct error *err);

/* Fails a request with the storage's own errno, which is logged and made -EIO or -ENOSPC. */
void backend_fail(struct block_channel *channel, struct block_io *io, int code);

/* Logs a change of state. From any thread. Storage that has gone or been cut stays so. */
void backend_set_state(struct block_backend *backend, enum backing_state state);

/* Returns a descriptor that keeps the backend's file locked after it is closed, or else -1. */
int backend_hold_lock(const struct block_backend *backend);

/* backends/memory.c. A null backend reads as zeros, and drops what is written. */
int memory_backend_open(struct block_backend **backend, uint64_t size_bytes, struct error *err);
struct block_backend *null_backend_create(uint64_t size_bytes);

/* The first takes over a file that has been mapped. The second is only for a memory backend. */
struct block_backend *memory_backend_create(const struct memory_file *file);
const struct memory_file *memory_backend_file(struct block_backend *backend);
