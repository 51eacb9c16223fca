/*
 * Page-aligned, contiguous transfer buffers, shared by the connections of one loop.
 *
 * Progress: a claim gets its whole buffer or nothing, and a holder never needs a second one to
 * finish. Accounts that wait are served in turn, and none may hold more than its quota. So every
 * claim is granted provided that holders finish, which the protocols ensure by closing a peer that
 * stalls while pool_starving().
 */
#pragma once

#include "base/loop.h"

#define POOL_PAGE (4 * KIB)
#define POOL_BUFFER_MAX (256 * KIB) /* A pool's size is a multiple of this. */

struct pool_claim {
	struct list link;
	size_t length;
	void (*granted)(struct pool_claim *claim, void *buffer);
};

/* One connection's share. */
struct pool_account {
	struct pool *pool;
	struct list claims;
	struct list turn;
	size_t held_bytes;
};

/* A pool that is not `pinned` returns its pages to the system when it rests. NULL: no memory. */
struct pool *pool_create(struct loop *loop, size_t bytes, bool pinned);
void pool_destroy(struct pool *pool);
void *pool_base(const struct pool *pool);
size_t pool_bytes(const struct pool *pool);

/* Whether an account within its quota is waiting. */
bool pool_starving(const struct pool *pool);

void pool_account_init(struct pool_account *account, struct pool *pool);

/* NULL if the caller would have to wait. */
void *pool_take(struct pool_account *account, size_t length);

/* After pool_take() has failed. `granted` runs later, never inside a call of this module. */
void pool_wait(struct pool_account *account, struct pool_claim *claim);
void pool_cancel(struct pool_account *account, struct pool_claim *claim);

void pool_give(struct pool_account *account, void *buffer, size_t length);
