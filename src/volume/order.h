/*
 * The order of a volume's changes: of two that overlap, the later waits for the earlier, on any
 * loop.
 *
 * A change that finishes within one call takes no lock. It marks its stripes of the disk in one
 * word, and goes ahead if they were clear. Any other stands in a list, and while that has entries,
 * all do.
 */
#pragma once

#include <stdatomic.h>

#include "base/loop.h"

struct order {
	_Atomic uint64_t marks;
	pthread_mutex_t lock;
	struct list turns;
};

/* One change's place. Its owner sets the first group. */
struct order_turn {
	uint64_t offset, length;
	struct loop *loop;
	struct task *task;

	struct list link;
	uint64_t stripes;
	bool listed, waiting;
};

void order_init(struct order *order);

/* Returns whether the change may go ahead now. If not, its task is posted when it may. */
bool order_enter(struct order *order, struct order_turn *turn);

/* For a change that has gone ahead, and will not finish within this call. */
void order_linger(struct order *order, struct order_turn *turn);

void order_leave(struct order *order, struct order_turn *turn);
