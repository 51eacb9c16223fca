/* T10 protection information: eight bytes behind each block. For targets and initiators alike. */
#pragma once

#include "base/bytes.h"

#define PI_BYTES 8

struct pi_tuple {
	be16 guard, application;
	be32 reference;
};
WIRE_SIZE(struct pi_tuple, PI_BYTES);

enum {
	PI_GUARD = 1 << 2,
	PI_APPLICATION = 1 << 1,
	PI_REFERENCE = 1 << 0
}; /* NVMe's order. */

/* What a failed check of each gives. */
#define PI_GUARD_ERROR EBADMSG
#define PI_APPLICATION_ERROR ENOKEY
#define PI_REFERENCE_ERROR ENOANO

/* How a request treats the tags. Zeroed, they are made up for a write and hidden from a read. */
struct pi_params {
	bool carried; /* In the request's data, each behind its block. */
	bool given;   /* The next two are; else they are 0 and the block's number. */
	uint16_t application, application_mask;
	uint32_t reference; /* Of the first block. */
	uint8_t checks;
};

/* A run of blocks with their terms. */
struct pi_run {
	uint8_t type; /* 1 to 3. */
	uint32_t block_size;
	uint64_t first_block;
	struct pi_params terms;
};

static inline bool pi_error(int code)
{
	return code == -PI_GUARD_ERROR || code == -PI_APPLICATION_ERROR ||
	       code == -PI_REFERENCE_ERROR;
}

static inline uint64_t pi_extended_bytes(uint64_t length, uint32_t block_size)
{
	return length + length / block_size * PI_BYTES;
}

uint16_t pi_guard(const void *block, uint32_t block_size);

/* For the run's block of that index. */
struct pi_tuple pi_make(const struct pi_run *run, size_t index, uint16_t guard);
int pi_check(const struct pi_run *run, size_t index, struct pi_tuple tag, uint16_t guard);

/* Copies blocks, with a new tag behind each. */
void pi_add(const struct pi_run *run, uint8_t *out, const uint8_t *blocks, size_t count);

/*
 * Checks tagged blocks, and copies them without tags to `out`, which may be the same place. The
 * tags go to `kept` with true guards, unless it is NULL. After a failure `*bad` is the block's
 * index.
 */
int pi_strip(const struct pi_run *run, uint8_t *out, const uint8_t *tagged, size_t count,
	     struct pi_tuple *kept, size_t *bad);
