/* What one host, one volume, or one host at one volume holds of a pool.  See pool.h. */
#pragma once

#include "base/list.h"

enum share_kind {
	SHARE_PAIR, /* One host at one volume. */
	SHARE_HOST,
	SHARE_VOLUME,
	SHARE_KINDS,
};

/* An account is idle while it holds no buffer of the pool. */
enum waiter_kind {
	WAITER_BUSY,
	WAITER_IDLE,
	WAITER_KINDS,
};

/* Belongs to its pool's loop, and is freed with its last reference. */
struct pool_share {
	size_t held_bytes, heap_bytes;
	unsigned weight; /* Its limit, in units; see pool.h. */
	struct list waiters[WAITER_KINDS];
	struct list link; /* In the pool's list of shares that have waiters. */

	struct share_key {
		uint64_t kind, host, volume;
	} key;
	unsigned references;
};

/* `index` is a pool's tree of shares, for tsearch(). Finds the share, or makes it. */
struct pool_share *pool_share_get(void **index, enum share_kind kind, uint64_t host,
				  const void *volume);
void pool_share_put(void **index, struct pool_share *share);
