/* What depends on an adapter and needs none to test: its NUMA node, and its locked memory. */
#include <ftw.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/files.h"
#include "base/loop_pool.h"
#include "base/numa.h"
#include "fabric/verbs/probe.h"
#include "support.h"

static char sysfs[64];
static cpu_set_t allowed;

static void put(const char *folder, const char *name, const char *text)
{
	char path[PATH_MAX];
	struct error err;

	snprintf(path, sizeof(path), "%s/%s", sysfs, folder);
	assert_int_equal(file_make_folders(path, &err), 0);
	snprintf(path, sizeof(path), "%s/%s/%s", sysfs, folder, name);
	assert_int_equal(file_replace(path, text, &err), 0);
}

static int begin(void **state)
{
	strcpy(sysfs, "/dev/shm/ferry-sysfs-XXXXXX");
	numa_folder = mkdtemp(sysfs);
	assert_non_null(numa_folder);
	assert_int_equal(sched_getaffinity(0, sizeof(allowed), &allowed), 0);
	return test_begin(state);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
	return remove(path);
}

static int finish(void **state)
{
	return nftw(sysfs, remove_entry, 4, FTW_DEPTH | FTW_PHYS) || test_end(state);
}

static void a_device_has_a_node_only_where_there_is_a_choice(void **state)
{
	assert_int_equal(numa_node_of(sysfs), NUMA_ANY);
	put(".", "online", "0,2-3\n");
	put("device", "numa_node", "3\n");
	assert_int_equal(numa_node_of(sysfs), 3);
	put("device", "numa_node", "-1\n");
	assert_int_equal(numa_node_of(sysfs), NUMA_ANY);
	put(".", "online", "0\n");
	put("device", "numa_node", "0\n");
	assert_int_equal(numa_node_of(sysfs), NUMA_ANY);
}

struct question {
	struct task task;
	cpu_set_t cpus;
	atomic_bool answered;
};

static void answer(struct task *task)
{
	struct question *question = container_of(task, struct question, task);

	question->answered = sched_getaffinity(0, sizeof(question->cpus), &question->cpus) == 0;
}

static void assert_runs_on(struct loop *loop, const cpu_set_t *cpus)
{
	struct question question = { .task.run = answer };

	loop_post(loop, &question.task);
	turn_until(question.answered);
	assert_true(CPU_EQUAL(&question.cpus, cpus));
}

static void a_node_gets_a_loop_for_each_cpu_and_it_runs_there(void **state)
{
	struct loop_pool *loops = loop_pool_create(test_loop, 4);
	int cpu = sched_getcpu();
	char list[16];
	cpu_set_t own;

	CPU_ZERO(&own);
	CPU_SET(cpu, &own);
	snprintf(list, sizeof(list), "%d\n", cpu);
	put("node1", "cpulist", list);

	struct loop *near = loop_pool_next_near(loops, 4, 1);

	assert_runs_on(near, &own);
	assert_ptr_equal(loop_pool_next_near(loops, 4, 1), near);
	/* With no node, or one that has no CPU, every loop takes its turn and stays free. */
	assert_ptr_equal(loop_pool_next_near(loops, 4, NUMA_ANY), near);
	assert_runs_on(loop_pool_next_near(loops, 4, NUMA_ANY), &allowed);
	assert_runs_on(loop_pool_next_near(loops, 4, 2), &allowed);
	loop_pool_destroy(loops);
}

static void the_first_node_leaves_loops_for_the_second(void **state)
{
	struct loop_pool *loops = loop_pool_create(test_loop, 2);

	put("node0", "cpulist", "0-1023\n");
	put("node1", "cpulist", "0-1023\n");
	loop_pool_expect_node(loops, 1);

	struct loop *first = loop_pool_next_near(loops, 2, 0);

	assert_ptr_equal(loop_pool_next_near(loops, 2, 0), first);
	assert_ptr_not_equal(loop_pool_next_near(loops, 2, 1), first);
	loop_pool_destroy(loops);
}

/* mlx5's provider makes 64 KiB of sends, a page of receives, 32 KiB of completions, 2 doorbells. */
static void queues_are_counted_as_the_provider_makes_them(void **state)
{
	struct ibv_device_attr mlx5 = { .vendor_id = 0x2c9 }, rxe = { .vendor_id = 0xffffff };
	unsigned completions = pinned_completions(128, 128);

	assert_int_equal(pinned_driver_bytes(verbs_queue_costs(&mlx5), 128, 128, completions),
			 108 * KIB);
	assert_int_equal(pinned_driver_bytes(verbs_queue_costs(&rxe), 128, 128, completions), 0);
}

#define ON_SYSFS(function) cmocka_unit_test_setup_teardown(function, begin, finish)

TEST_MAIN(ON_SYSFS(a_device_has_a_node_only_where_there_is_a_choice),
	  ON_SYSFS(a_node_gets_a_loop_for_each_cpu_and_it_runs_there),
	  ON_SYSFS(the_first_node_leaves_loops_for_the_second),
	  TEST(queues_are_counted_as_the_provider_makes_them))
