/* A target's connections, across loops, so that any thread can ask one or all of them to close. */
#pragma once

#include "base/loop.h"

struct roster {
	pthread_mutex_t lock; /* A target may guard more with it. */
	struct list members;
	unsigned count;
	bool stopping;
};

extern unsigned roster_limit; /* Of each one's members. Set it before there are any. */

/* Embedded in a connection. */
struct member {
	struct list link;
	struct roster *roster;
	struct loop *loop;
	struct task eviction;
};

void roster_init(struct roster *roster);

/*
 * From any thread. `evicted` runs on `loop`, and `first`, unless NULL, is posted there ahead of it.
 * False if the roster is stopping or full.
 */
bool roster_join(struct roster *roster, struct member *member, struct loop *loop,
		 void (*evicted)(struct task *task), struct task *first);

/* The same, with the lock held. */
bool roster_join_locked(struct roster *roster, struct member *member, struct loop *loop,
			void (*evicted)(struct task *task));

/* On the member's loop, once nothing else leads to it. */
void roster_leave(struct member *member);

/* With the lock held. */
static inline void roster_evict(struct member *member)
{
	loop_post(member->loop, &member->eviction);
}

/* Evicts every member, and admits no more. */
void roster_stop(struct roster *roster);
bool roster_empty(struct roster *roster);
