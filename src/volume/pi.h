/* T10 protection information (PI): eight bytes for each block. Targets and initiators use it. */
#pragma once

#include "base/bytes.h"

#define PI_BYTES 8

struct pi_tuple {
	be16 guard, application;
	be32 reference;
};
WIRE_SIZE(struct pi_tuple, PI_BYTES);

/* The fields to check, with the bits of NVMe's PRCHK. */
enum {
	PI_GUARD = 1 << 2,
	PI_APPLICATION = 1 << 1,
	PI_REFERENCE = 1 << 0
};

/* The errno with which the check of each field fails. */
#define PI_GUARD_ERROR EBADMSG
#define PI_APPLICATION_ERROR ENOKEY
#define PI_REFERENCE_ERROR ENOANO

/* How a request treats the PI. If this is zeroed, a write generates it and a read hides it. */
struct pi_params {
	bool carried; /* The request's data has the PI behind each block. */
	bool given;   /* Unless set, a block's reference tag is its number. */
	uint16_t application, application_mask;
	uint32_t reference; /* Of the first block. */
	uint8_t checks;
};

/* Consecutive blocks, and how their PI is treated. */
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

/* Makes, or checks, the PI of the run's block of that index. */
struct pi_tuple pi_make(const struct pi_run *run, size_t index, uint16_t guard);
int pi_check(const struct pi_run *run, size_t index, struct pi_tuple tag, uint16_t guard);

/* Copies blocks, with new PI behind each. */
void pi_add(const struct pi_run *run, uint8_t *out, const uint8_t *blocks, size_t count);

/*
 * Checks blocks that have their PI behind them, and copies them without it to `out`, which may be
 * the same place. Unless `kept` is NULL, it gets the PI with true guards. After a failure `*bad` is
 * the block's index.
 */
int pi_strip(const struct pi_run *run, uint8_t *out, const uint8_t *tagged, size_t count,
	     struct pi_tuple *kept, size_t *bad);
