/* Stops a set of loops between two callbacks, so that one thread can work on all that they own. */
#pragma once

#include "base/loop_pool.h"

struct loop_halt;

/*
 * Blocks until the main loop and every loop of the pool have stopped. The caller is on none of them,
 * and from then on acts as the main loop.
 */
struct loop_halt *loop_halt_begin(struct loop *main_loop, struct loop_pool *pool);

/* Returns one of the pool's loops, stopped as well. Equal numbers give the same one. */
struct loop *loop_halt_numbered(unsigned number);
unsigned loop_halt_number_of(const struct loop *loop);

/* Has the caller act as a loop that is stopped. Returns the one that it acted as before. */
struct loop *loop_halt_enter(struct loop *loop);

void loop_halt_end(struct loop_halt *halt);
