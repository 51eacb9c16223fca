/* File reads and writes through a loop's io_uring, which is made on first use. */
#pragma once

#include "base/loop.h"

/* Embedded by the caller. `result` is the number of bytes moved, or a negative errno. */
struct ring_io {
	void (*done)(struct ring_io *io, int result);
};

/* Whether this process may use io_uring. The first refusal is logged. */
bool ring_available(void);

/*
 * How many requests the loop's ring has. The kernel completes each on the thread that submitted it,
 * so they cannot complete while that thread is blocked in another call.
 */
unsigned ring_in_flight(const struct loop *loop);

/* Returns false, having done nothing, if the ring is missing, full or stuck: use a job instead. */
bool ring_submit(struct loop *loop, struct ring_io *io, bool write, int fd, void *data,
		 size_t length, uint64_t offset);

/* For loop_destroy(). */
void ring_destroy(struct loop *loop);
