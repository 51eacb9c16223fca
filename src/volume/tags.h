/* T10 protection information: eight bytes behind each block. For targets and initiators alike. */
#pragma once

#include "base/bytes.h"

#define TAG_BYTES 8

struct block_tag {
	be16 guard, application;
	be32 reference;
};
WIRE_SIZE(struct block_tag, TAG_BYTES);

enum {
	TAG_GUARD = 1 << 2,
	TAG_APPLICATION = 1 << 1,
	TAG_REFERENCE = 1 << 0
}; /* NVMe's order. */

/* What a failed check of each gives. */
#define TAG_GUARD_ERROR EBADMSG
#define TAG_APPLICATION_ERROR ENOKEY
#define TAG_REFERENCE_ERROR ENOANO

/* How a request treats the tags. Zeroed, they are made up for a write and hidden from a read. */
struct tag_terms {
	bool carried; /* In the request's data, each behind its block. */
	bool given;   /* The next two are; else they are 0 and the block's number. */
	uint16_t application, application_mask;
	uint32_t reference; /* Of the first block. */
	uint8_t checks;
};

/* A run of blocks with their terms. */
struct tag_run {
	uint8_t type; /* 1 to 3. */
	uint32_t block_size;
	uint64_t first_block;
	struct tag_terms terms;
};

static inline bool tag_error(int code)
{
	return code == -TAG_GUARD_ERROR || code == -TAG_APPLICATION_ERROR ||
	       code == -TAG_REFERENCE_ERROR;
}

static inline uint64_t tagged_bytes(uint64_t length, uint32_t block_size)
{
	return length + length / block_size * TAG_BYTES;
}

uint16_t tag_guard(const void *block, uint32_t block_size);

/* For the run's block of that index. */
struct block_tag tag_make(const struct tag_run *run, size_t index, uint16_t guard);
int tag_check(const struct tag_run *run, size_t index, struct block_tag tag, uint16_t guard);

/* Copies blocks, with a new tag behind each. */
void tags_add(const struct tag_run *run, uint8_t *out, const uint8_t *blocks, size_t count);

/*
 * Checks tagged blocks, and copies them without tags to `out`, which may be the same place. The
 * tags go to `kept` with true guards, unless it is NULL. After a failure `*bad` is the block's
 * index.
 */
int tags_strip(const struct tag_run *run, uint8_t *out, const uint8_t *tagged, size_t count,
	       struct block_tag *kept, size_t *bad);
