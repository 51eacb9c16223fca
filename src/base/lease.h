/* A command's buffer, and the watch for a peer that sits on buffers which others may need. */
#pragma once

#include "base/loop.h"
#include "base/pool.h"

/* One connection of a target. */
struct lessee {
	struct pool_account account;
	struct loop *loop;
	struct list on_peer; /* The leases that wait for the peer, longest first. */
	struct timer watch;
	void (*stalled)(struct lessee *lessee);
};

/* A zeroed lease is empty, and so is one that has ended. */
struct lease {
	uint8_t *buffer;
	struct lessee *lessee;
	struct pool_claim claim; /* Its length is 0 for a buffer from the heap. */
	void (*granted)(struct lease *lease);
	struct list on_peer;
	uint64_t since_ns;
};

void lessee_start(struct lessee *lessee, struct loop *loop, struct pool *pool,
		  void (*stalled)(struct lessee *lessee));
/* Once its last lease has ended. Does nothing to a zeroed lessee. */
void lessee_stop(struct lessee *lessee);

/* Returns true if the buffer is there at once. Otherwise `granted` runs later. */
bool lease_take(struct lease *lease, struct lessee *lessee, size_t length,
		void (*granted)(struct lease *lease));

/*
 * For data that is arriving unasked, and so cannot wait: `wanted` bytes of the pool if it has them
 * and that is not 0, else `needed` bytes of the heap.
 */
void lease_take_now(struct lease *lease, struct lessee *lessee, size_t wanted, size_t needed);

/* Gives the buffer back, or stops waiting for one. */
void lease_end(struct lease *lease);

/* From here to lease_peer_done() or the lease's end, it is the peer that keeps the buffer in use.
 */
void lease_await_peer(struct lease *lease);

static inline void lease_peer_done(struct lease *lease)
{
	list_remove(&lease->on_peer);
}
