/* One side of a copy: a remote disk, or a local file or device, behind the same calls. */
#pragma once

#include <ferry/ferry.h>
#include <limits.h>

#include "base/error.h"

struct endpoint {
	char name[PATH_MAX];
	struct ferry_disk *disk; /* NULL for a local file or device. */
	int fd;
	uint64_t size_bytes;
	uint32_t block_size; /* 1 for a local file or device. */
	bool is_blank;	     /* It is one hole, so zeros need not be written. */
	bool can_zero;
};

/* The caller calls endpoint_close() even after a failure. -EINVAL means a wrong URL or option. */
int endpoint_open_source(struct endpoint *endpoint, const char *name, const char *const *options,
			 struct error *err);

/*
 * Opens as endpoint_open_source() does, but for writing. A file is created or cut to `size_bytes`;
 * a disk or device has to be at least that large.
 */
int endpoint_open_destination(struct endpoint *endpoint, const char *name, uint64_t size_bytes,
			      const char *const *options, struct error *err);
void endpoint_close(struct endpoint *endpoint);

/* `done` always runs: for a local endpoint or a refused request, inside the call. */
void endpoint_read(struct endpoint *endpoint, void *data, size_t length, uint64_t offset,
		   ferry_done_fn *done, void *context);
void endpoint_write(struct endpoint *endpoint, const void *data, size_t length, uint64_t offset,
		    ferry_done_fn *done, void *context);
void endpoint_zero(struct endpoint *endpoint, uint64_t length, uint64_t offset, ferry_done_fn *done,
		   void *context);
void endpoint_flush(struct endpoint *endpoint, ferry_done_fn *done, void *context);

/* Returns where the hole at `offset` ends, or `offset` if no hole is known to be there. */
uint64_t endpoint_hole_end(const struct endpoint *endpoint, uint64_t offset);

uint64_t endpoint_reconnects(const struct endpoint *endpoint);

/* Runs both endpoints' I/O for a moment, or until a request completes. Fails if either is lost. */
int endpoint_wait(struct endpoint *a, struct endpoint *b, struct error *err);
