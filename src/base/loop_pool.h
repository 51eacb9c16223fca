/* A set of I/O loops, each on its own thread, that new connections are dealt to. */
#pragma once

#include "base/loop.h"

struct loop_pool;

/* At most `size` loops. Each starts when it is first dealt a connection. */
struct loop_pool *loop_pool_create(struct loop *main_loop, unsigned size);

/* A loop pool of one: `main_loop` itself, with no thread. For clients, tests and the simulator. */
struct loop_pool *loop_pool_create_single(struct loop *main_loop);

/* Nothing may be left on the loops. */
void loop_pool_destroy(struct loop_pool *loops);

unsigned loop_pool_size(const struct loop_pool *loops);

/* The next of the first `among` loops. Call it on `main_loop`. */
struct loop *loop_pool_next(struct loop_pool *loops, unsigned among);

/* The CPUs that this process may use. */
unsigned loop_pool_usable_cpus(void);
