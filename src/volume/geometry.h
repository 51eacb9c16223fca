/* How storage likes to be written, for hosts to lay their data out by. */
#pragma once

#include "base/util.h"

/* In a volume, each is in bytes and a multiple of its block size. */
struct geometry {
	uint32_t physical_block_size; /* A power of two. A smaller write costs a read. */
	uint32_t alignment_offset;    /* Where the first whole physical block begins. */
	uint32_t minimum_io;	      /* The preferred granularity; at least a physical block. */
	uint32_t optimal_io;	      /* Such as a stripe's width; or 0 for no preference. */
	uint32_t discard_granularity; /* A smaller discard frees nothing. At least one block. */
};
