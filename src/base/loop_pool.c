#include "base/loop_pool.h"

#include <sched.h>

#include "base/log.h"
#include "base/loop_thread.h"
#include "base/numa.h"

struct slot {
	struct loop *loop;  /* NULL until it has started. */
	int node;	    /* The node that has claimed it, or NUMA_ANY. */
	uint64_t near_turn; /* When it was last chosen for that node. */
};

/* Owned by the main loop. */
struct loop_pool {
	struct loop *main_loop;
	unsigned size, assigned;
	uint64_t near_turns;
	cpu_set_t expected_nodes;
	struct slot *slots;
};

struct loop_pool *loop_pool_create(struct loop *main_loop, unsigned size)
{
	struct loop_pool *pool = NEW(struct loop_pool);

	pool->main_loop = main_loop;
	pool->size = size;
	pool->slots = NEW_ARRAY(struct slot, size);
	for (unsigned i = 0; i < size; i++)
		pool->slots[i].node = NUMA_ANY;
	return pool;
}

struct loop_pool *loop_pool_create_single(struct loop *main_loop)
{
	return loop_pool_create(main_loop, 0);
}

static struct loop *started(struct loop_pool *pool, struct slot *slot)
{
	struct error err;

	if (slot->loop || loop_thread_start(&slot->loop, &err) == 0)
		return slot->loop;
	log_limited("%s; the connection shares the listeners' loop", err.text);
	return pool->main_loop;
}

struct loop *loop_pool_at(struct loop_pool *pool, unsigned index)
{
	return pool->size ? started(pool, &pool->slots[index]) : pool->main_loop;
}

struct loop *loop_pool_started(const struct loop_pool *pool, unsigned index)
{
	return pool->size ? pool->slots[index].loop : NULL;
}

unsigned loop_pool_index(const struct loop_pool *pool, const struct loop *loop)
{
	for (unsigned i = 0; i < pool->size; i++)
		if (pool->slots[i].loop == loop)
			return i;
	return 0;
}

struct loop *loop_pool_next(struct loop_pool *pool, unsigned among)
{
	return loop_pool_at(pool, pool->assigned++ % CLAMP(among, 1, loop_pool_size(pool)));
}

void loop_pool_expect_node(struct loop_pool *pool, int node)
{
	if (node != NUMA_ANY)
		CPU_SET(node, &pool->expected_nodes);
}

struct loop *loop_pool_next_near(struct loop_pool *pool, unsigned among, int node)
{
	struct slot *chosen = NULL, *unclaimed = NULL;
	unsigned claimed = 0, usable = MIN(among, pool->size);
	cpu_set_t cpus;

	if (node == NUMA_ANY)
		return loop_pool_next(pool, among);
	loop_pool_expect_node(pool, node);
	for (struct slot *slot = pool->slots; slot < pool->slots + usable; slot++) {
		claimed += slot->node == node;
		if (slot->node == node && (!chosen || slot->near_turn < chosen->near_turn))
			chosen = slot;
		if (slot->node == NUMA_ANY && !unclaimed)
			unclaimed = slot;
	}
	if (unclaimed && claimed * (unsigned)CPU_COUNT(&pool->expected_nodes) < usable &&
	    claimed < numa_usable_cpus(node, &cpus) &&
	    started(pool, unclaimed) == unclaimed->loop) {
		chosen = unclaimed;
		chosen->node = node;
		loop_thread_confine(chosen->loop, &cpus);
	}
	if (!chosen)
		return loop_pool_next(pool, among);
	chosen->near_turn = ++pool->near_turns;
	return chosen->loop;
}

void loop_pool_destroy(struct loop_pool *pool)
{
	for (unsigned i = 0; i < pool->size; i++)
		if (pool->slots[i].loop)
			loop_thread_stop(pool->slots[i].loop);
	free(pool->slots);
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
