/*
 * A target's answer about which blocks have storage, checked and turned into consecutive extents.
 * Towards a remote disk, this is the `data` of a BLOCK_MAP.
 */
#pragma once

#include "volume/block.h"

#define EXTENT_MAP_ANSWER_BYTES 4096
#define EXTENT_MAP_EXTENTS_MAX 512

/* The request's caller owns it, and zeroes it first. */
struct extent_map {
	/* They begin where the request does, and may end early. None means that nothing is known.
	 */
	struct block_extent extents[EXTENT_MAP_EXTENTS_MAX];
	size_t count;

	uint8_t answer[EXTENT_MAP_ANSWER_BYTES]; /* Room for the protocol's reply. */

	uint32_t block_size;
	uint64_t first_lba, end_lba; /* The range that was asked about. */
	uint64_t disk_blocks;
	uint64_t next_lba; /* Where the target's last descriptor ended; 0 before the first. */
	bool gaps_are_holes, invalid;
};

/* `gaps_are_holes` says what it means that no descriptor covers a block. */
void extent_map_begin(struct extent_map *map, const struct block_request *request,
		      uint64_t size_bytes, uint32_t block_size, bool gaps_are_holes);

/*
 * Takes the target's next descriptor. One that is empty, out of order or outside the disk voids the
 * whole answer, since the descriptors before it cannot be believed either.
 */
void extent_map_add(struct extent_map *map, uint64_t lba, uint64_t blocks, bool hole);

/* The target says that it has no more descriptors, so the rest of the range is a gap. */
void extent_map_complete(struct extent_map *map);
