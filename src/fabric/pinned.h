/*
 * The one accountant of locked memory. RLIMIT_MEMLOCK is per process, so this is too.
 *
 * Half of the limit is for transfer pools, and half for connections: their receives, their send
 * headers, and an estimate of the queues that a driver pins on its own. A region is charged half to
 * each.
 */
#pragma once

#include "fabric/fabric.h"

enum pinned_use {
	PINNED_POOLS,
	PINNED_CONNECTIONS,
	PINNED_REGIONS,
};

/* The least limit at which one pool and one small host fit. */
#define PINNED_LIMIT_MIN (2 * POOL_BUFFER_MAX)

/* The locked-memory limit in bytes, or SIZE_MAX if there is none. */
size_t pinned_limit(void);

/* The error names the limit that would have been enough. */
int pinned_charge(enum pinned_use use, size_t bytes, struct error *err);
void pinned_refund(enum pinned_use use, size_t bytes);

/* How many of `loops` can each have a pool of a useful size. */
unsigned pinned_loops(unsigned loops);

/*
 * The size for a new pool, given that about `sharers` pools share the budget. It may exceed what is
 * left.
 */
size_t pinned_pool_bytes(unsigned sharers);

size_t pinned_receive_stride(const struct fabric_params *params);
size_t pinned_driver_bytes(const struct fabric_params *params);
