/* A command's buffer, and the watch for a peer that sits on buffers which others may need. */
#pragma once

#include "base/loop.h"
#include "base/pool.h"

/* A connection's use of one volume, or of none. Its buffer account frees it. */
struct buffer_subaccount {
	struct pool_account pool_account;
	struct buffer_account *owner;
	const void *volume;
};

/* One connection of a target, which embeds it. It belongs to `loop`. */
struct buffer_account {
	struct loop *loop;
	struct pool *pool;
	uint64_t host;
	struct buffer_subaccount *general; /* For commands that address no volume. */
	struct buffer_subaccount *before_login;
	struct buffer_subaccount **by_number; /* By LUN or namespace ID; NULL until it is used. */
	unsigned number_count;

	struct list on_peer; /* The buffers that wait for the peer, longest first. */
	struct timer watch;
	void (*stalled)(struct buffer_account *account);
};

/* It is empty when zeroed, and again after io_buffer_end(). */
struct io_buffer {
	uint8_t *data;
	struct buffer_subaccount *account;
	struct pool_claim claim; /* Its length is 0 for a buffer from the heap. */
	size_t heap_bytes;
	void (*granted)(struct io_buffer *buffer);
	struct list on_peer;
	uint64_t since_ns;
};

/* Connections with the same text as `host` share that host's part of the pool. */
void buffer_account_start(struct buffer_account *account, struct loop *loop, struct pool *pool,
			  const char *host, void (*stalled)(struct buffer_account *account));

/* Once at most, when a login has told more of the host, and before any volume is used. */
void buffer_account_set_host(struct buffer_account *account, const char *host);

/* Every buffer has ended. Does nothing to a zeroed account. */
void buffer_account_stop(struct buffer_account *account);

/* The slow half of buffer_account_for(). */
struct buffer_subaccount *buffer_account_bind(struct buffer_account *account, unsigned number,
					      const void *volume);

/* For the volume that the connection knows by this LUN or namespace ID. */
static inline struct buffer_subaccount *buffer_account_for(struct buffer_account *account,
							   unsigned number, const void *volume)
{
	struct buffer_subaccount *found =
		number < account->number_count ? account->by_number[number] : NULL;

	return found && found->volume == volume ? found
						: buffer_account_bind(account, number, volume);
}

/* Returns true if the buffer is there at once. Otherwise `granted` runs later. */
bool io_buffer_take(struct io_buffer *buffer, struct buffer_subaccount *account, size_t length,
		    void (*granted)(struct io_buffer *buffer));

/*
 * For data that is arriving unasked, and so cannot wait: `wanted` bytes of the pool if it has them
 * and that is not 0, else `needed` bytes of the heap. If the heap's limits forbid that too, `data`
 * stays NULL, and the caller drops the data and has the host try again.
 */
void io_buffer_take_now(struct io_buffer *buffer, struct buffer_subaccount *account, size_t wanted,
			size_t needed);

static inline bool io_buffer_on_heap(const struct io_buffer *buffer)
{
	return !buffer->claim.length;
}

/* Gives the buffer back, or stops waiting for one. */
void io_buffer_end(struct io_buffer *buffer);

/*
 * From here to io_buffer_peer_done() or io_buffer_end(), it is the peer that keeps the buffer in
 * use. If that lasts too long, the account's `stalled` runs.
 */
void io_buffer_await_peer(struct io_buffer *buffer);

static inline void io_buffer_peer_done(struct io_buffer *buffer)
{
	list_remove(&buffer->on_peer);
}
