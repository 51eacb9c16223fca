/* A command's buffer, and the watch for a peer that sits on buffers which others may need. */
#pragma once

#include "base/loop.h"
#include "base/pool.h"

/* One connection of a target. */
struct buffer_account {
	struct pool_account pool_account;
	struct loop *loop;
	struct list on_peer; /* The leases that wait for the peer, longest first. */
	struct timer watch;
	void (*stalled)(struct buffer_account *account);
};

/* A zeroed lease is empty, and so is one that has ended. */
struct io_buffer {
	uint8_t *data;
	struct buffer_account *account;
	struct pool_claim claim; /* Its length is 0 for a buffer from the heap. */
	void (*granted)(struct io_buffer *buffer);
	struct list on_peer;
	uint64_t since_ns;
};

void buffer_account_start(struct buffer_account *account, struct loop *loop, struct pool *pool,
			  void (*stalled)(struct buffer_account *account));
/* Once its last lease has ended. Does nothing to a zeroed buffer account. */
void buffer_account_stop(struct buffer_account *account);

/* Returns true if the buffer is there at once. Otherwise `granted` runs later. */
bool io_buffer_take(struct io_buffer *buffer, struct buffer_account *account, size_t length,
		    void (*granted)(struct io_buffer *buffer));

/*
 * For data that is arriving unasked, and so cannot wait: `wanted` bytes of the pool if it has them
 * and that is not 0, else `needed` bytes of the heap.
 */
void io_buffer_take_now(struct io_buffer *buffer, struct buffer_account *account, size_t wanted,
			size_t needed);

/* Gives the buffer back, or stops waiting for one. */
void io_buffer_end(struct io_buffer *buffer);

/* From here to io_buffer_peer_done() or the lease's end, it is the peer that keeps the buffer in
 * use.
 */
void io_buffer_await_peer(struct io_buffer *buffer);

static inline void io_buffer_peer_done(struct io_buffer *buffer)
{
	list_remove(&buffer->on_peer);
}
