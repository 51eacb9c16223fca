/*
 * Exclusive locks on byte ranges, granted in the order asked for, from any loop.
 *
 * The disk is cut into stripes, which are spread over a table of buckets. A hold stands in the
 * list of each bucket that its range touches, and looks only at its neighbours there. So taking and
 * releasing cost about the same however many holds there are, and loops seldom meet at a mutex.
 */
#pragma once

#include <stdatomic.h>

#include "base/loop.h"

struct range_bucket;
struct range_hold;

/* A zeroed one is ready for use. */
struct range_lock {
	struct range_bucket *_Atomic buckets; /* Made on first use. */
	/* Held to enter several buckets, so that two holds have the same order in each of them. */
	pthread_mutex_t spanning;
};

/* A hold's place in one bucket, under that bucket's mutex. */
struct range_place {
	struct list link;
	struct range_hold *hold;
	struct range_place *first_waiter, *next_waiter;
};

/* The caller embeds it. It needs no preparing. */
struct range_hold {
	uint64_t offset, end;
	struct range_bucket *sole_in; /* The bucket that it found empty, or NULL. */
	struct loop *loop;
	struct task *granted;
	atomic_uint waits; /* The buckets in which an earlier hold still overlaps it. */
	unsigned place_count;
	struct range_place *places, own_places[2];
};

/* Returns true if the range is held now. Otherwise `granted` is posted to `loop` when it is. */
bool range_lock_take(struct range_lock *lock, struct range_hold *hold, uint64_t offset,
		     uint64_t length, struct loop *loop, struct task *granted);

/* Only for a hold that has been granted. */
void range_lock_release(struct range_lock *lock, struct range_hold *hold);

void range_lock_destroy(struct range_lock *lock);
