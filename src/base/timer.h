/* An intrusive pairing heap of deadlines. Use it through timer_start() in loop.h. */
#pragma once

#include "base/util.h"

/* A zeroed timer is stopped. */
struct timer {
	void (*expired)(struct timer *timer);
	uint64_t deadline_ns;
	struct timer *child, *sibling;
	struct timer **slot; /* The pointer that leads here; NULL while stopped. */
};

static inline bool timer_running(const struct timer *timer)
{
	return timer->slot != NULL;
}

/* `*root` is always the earliest timer. */
void timer_insert(struct timer **root, struct timer *timer);

/* Does nothing to a stopped timer. */
void timer_stop(struct timer *timer);
