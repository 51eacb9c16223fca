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

/* The loop with an index below loop_pool_size(). The first call starts it; the second gives NULL.
 */
struct loop *loop_pool_at(struct loop_pool *pool, unsigned index);
struct loop *loop_pool_started(const struct loop_pool *pool, unsigned index);

/* 0 for a loop that is not the pool's. */
unsigned loop_pool_index(const struct loop_pool *pool, const struct loop *loop);

/* Says that connections will be wanted on this NUMA node. The nodes share the loops equally. */
void loop_pool_expect_node(struct loop_pool *pool, int node);

/*
 * As loop_pool_next(), but among loops that run on the node's CPUs: at most its share, and one for
 * each CPU. With NUMA_ANY, or if the node can have no loop, it is loop_pool_next().
 */
struct loop *loop_pool_next_near(struct loop_pool *pool, unsigned among, int node);

/* The number of CPUs that this process may use. */
unsigned loop_pool_usable_cpus(void);
