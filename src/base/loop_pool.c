#include "base/loop_pool.h"

#include <sched.h>

#include "base/log.h"
#include "base/loop_thread.h"

/* Owned by the main loop. */
struct loop_pool {
	struct loop *main_loop;
	unsigned size, assigned;
	struct loop **loops; /* Each is NULL until it has started. */
};

struct loop_pool *loop_pool_create(struct loop *main_loop, unsigned size)
{
	struct loop_pool *pool = NEW(struct loop_pool);

	*pool = (struct loop_pool){ main_loop, size, 0, NEW_ARRAY(struct loop *, size) };
	return pool;
}

struct loop_pool *loop_pool_create_single(struct loop *main_loop)
{
	return loop_pool_create(main_loop, 0);
}

struct loop *loop_pool_next(struct loop_pool *pool, unsigned among)
{
	struct error err;

	if (!pool->size)
		return pool->main_loop;

	struct loop **loop = &pool->loops[pool->assigned++ % CLAMP(among, 1, pool->size)];

	if (*loop || loop_thread_start(loop, &err) == 0)
		return *loop;
	log_limited("%s; the connection shares the listeners' loop", err.text);
	return pool->main_loop;
}

void loop_pool_destroy(struct loop_pool *pool)
{
	for (unsigned i = 0; i < pool->size; i++)
		if (pool->loops[i])
			loop_thread_stop(pool->loops[i]);
	free(pool->loops);
	free(pool);
}

unsigned loop_pool_size(const struct loop_pool *pool)
{
	return MAX(pool->size, 1);
}

unsigned loop_pool_usable_cpus(void)
{
	cpu_set_t cpus;

	return sched_getaffinity(0, sizeof(cpus), &cpus) ? 1 : (unsigned)CPU_COUNT(&cpus);
}
