/*
 * Bounds how fast one address can try tokens. After a burst of wrong ones, each further attempt
 * waits for a turn before it is looked at. So guessing is slow, and a caller at the same address
 * whose token is right is only delayed.
 */
#pragma once

#include <pthread.h>

#include "net/address.h"

#define ATTEMPT_BURST 10
#define ATTEMPT_INTERVAL_MS 250
#define ATTEMPT_WAIT_MAX_MS 2000
#define ATTEMPT_SLOTS 1024

/* Addresses with the same hash share a slot. An IPv6 address counts as its /64. */
struct attempts {
	pthread_mutex_t lock;
	uint64_t seed;
	uint64_t paid_ns[ATTEMPT_SLOTS]; /* When all that has been tried is paid for. */
};

void attempts_init(struct attempts *attempts);

/*
 * Calls `check`, which returns whether the token is right, and may sleep first. Returns 0,
 * REFUSED_TOKEN, or REFUSED_ATTEMPTS if the address is being slowed. A caller that `is_known` does
 * not wait.
 */
int attempts_try(struct attempts *attempts, const struct address *peer, bool is_known,
		 bool (*check)(void *context), void *context);
