/* Stops a set of loops between two callbacks, so that one thread can work on all that they own. */
#pragma once

#include "base/loop_pool.h"

struct loop_halt;

/*
 * Blocks until the main loop and every loop of the pool have stopped. The caller is on none of
 * them, and from then on acts as the main loop.
 */
struct loop_halt *loop_halt_begin(struct loop *main_loop, struct loop_pool *pool);

/* As loop_pool_at(). A loop that has to be started is stopped as well. */
struct loop *loop_halt_at(struct loop_halt *halt, unsigned index);

/* Has the caller act as a loop that is stopped. Returns the one that it acted as before. */
const struct loop *loop_halt_enter(const struct loop *loop);

void loop_halt_end(struct loop_halt *halt);
