/* The I/O loops, each on its own thread, among which new connections are spread. */
#pragma once

#include "base/loop.h"

struct loop_pool;

/* A pool of at most `size` loops. Each starts when it gets its first connection. */
struct loop_pool *loop_pool_create(struct loop *main_loop, unsigned size);

/* A pool whose only loop is `main_loop`, with no thread. For clients and tests. */
struct loop_pool *loop_pool_create_single(struct loop *main_loop);

/* Nothing may be left on the loops. */
void loop_pool_destroy(struct loop_pool *pool);

unsigned loop_pool_size(const struct loop_pool *pool);

/* Returns each of the first `among` loops in turn. Call it on the main loop. */
struct loop *loop_pool_next(struct loop_pool *pool, unsigned among);

/* The number of CPUs that this process may use. */
unsigned loop_pool_usable_cpus(void);
