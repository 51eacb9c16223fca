#include "support.h"

#include <stdatomic.h>
#include <stdio.h>

#define HANG_NS (120 * NS_PER_S)

struct sys_ops test_sys;
struct loop *test_loop;

static _Atomic uint64_t skipped_ns;
static uint64_t began_ns, seed;

static uint64_t skipping_now_ns(void)
{
	return sys_linux.now_ns() + skipped_ns;
}

void clock_skip_ms(uint64_t ms)
{
	skipped_ns += ms * NS_PER_MS;
}

uint32_t seeded(uint32_t below)
{
	seed = seed * UINT64_C(6364136223846793005) + 1442695040888963407;
	return (uint32_t)((seed >> 32) * below >> 32);
}

void seeded_fill(void *data, size_t length)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)data)[i] = (uint8_t)seeded(256);
}

void turn(void)
{
	assert_true(sys_linux.now_ns() - began_ns < HANG_NS);
	loop_turn(test_loop, 10);
}

void settle(void)
{
	for (int i = 0; i < 8; i++)
		loop_turn(test_loop, 0);
}

int test_begin(void **state)
{
	struct error err;

	test_sys = sys_linux;
	test_sys.now_ns = skipping_now_ns;
	sys = &test_sys;
	seed = 1;
	began_ns = sys_linux.now_ns();
	return loop_create(&test_loop, &err);
}

int test_end(void **state)
{
	loop_destroy(test_loop);
	return 0;
}

int run_tests_of(const struct CMUnitTest *tests, size_t count, const char *only)
{
	if (!only)
		return _cmocka_run_group_tests("all", tests, count, NULL, NULL) != 0;
	for (size_t i = 0; i < count; i++) {
		if (strcmp(only, "--list") == 0)
			puts(tests[i].name);
		else if (strcmp(only, tests[i].name) == 0)
			return _cmocka_run_group_tests(only, &tests[i], 1, NULL, NULL) != 0;
	}
	return strcmp(only, "--list") != 0;
}
