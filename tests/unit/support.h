/* What the unit tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/loop.h"
#include "base/sys.h"

/* The table that `sys` points to. Each test starts with Linux's calls and a clock that can skip. */
extern struct sys_ops test_sys;

/* Made before each test, and destroyed after it. */
extern struct loop *test_loop;

void clock_skip_ms(uint64_t ms);

/* The same sequence in every run. */
uint32_t seeded(uint32_t below);
void seeded_fill(void *data, size_t length);

/* Turns the loop once. Fails the test if it has been running for minutes, so none can hang. */
void turn(void);

#define turn_until(condition) \
	while (!(condition))  \
	turn()

/* Turns until nothing is ready at once. */
void settle(void);

int test_begin(void **state);
int test_end(void **state);

#define TEST(function) cmocka_unit_test_setup_teardown(function, test_begin, test_end)

/* `only` is NULL for all, "--list", or a test's name. Returns an exit status. */
int run_tests_of(const struct CMUnitTest *tests, size_t count, const char *only);

#define TEST_MAIN(...)                                                  \
	int main(int argc, char **argv)                                 \
	{                                                               \
		const struct CMUnitTest tests[] = { __VA_ARGS__ };      \
		return run_tests_of(tests, ARRAY_SIZE(tests), argv[1]); \
	}
