/* Small helpers that every module uses. */
#pragma once

#include <assert.h>
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef NDEBUG
#error "ferry checks its invariants in release builds too: do not define NDEBUG"
#endif

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(value, low, high) MIN(MAX(value, low), high)
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
/* For a rare path of a hot function, whose registers it would otherwise have to save. */
#define NOINLINE __attribute__((noinline))
#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

static inline size_t round_up(size_t value, size_t unit)
{
	return (value + unit - 1) / unit * unit;
}

/* Whether [offset, offset + length) lies inside [0, size), without overflowing. */
static inline bool range_within(uint64_t offset, uint64_t length, uint64_t size)
{
	return offset <= size && length <= size - offset;
}

static inline bool all_zero(const void *data, size_t length)
{
	const uint8_t *bytes = data;

	return length == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, length - 1) == 0);
}

/* Aborts if a small allocation has failed. Large mappings report their failure instead. */
static inline void *must(void *allocation)
{
	if (!allocation)
		abort();
	return allocation;
}

#define NEW(type) ((type *)must(calloc(1, sizeof(type))))
#define NEW_ARRAY(type, count) ((type *)must(calloc(MAX((size_t)(count), 1), sizeof(type))))
