#include "initiator/extent_map.h"

void extent_map_begin(struct extent_map *map, const struct block_request *request,
		      uint64_t size_bytes, uint32_t block_size, bool gaps_are_holes)
{
	map->count = 0;
	map->block_size = block_size;
	map->first_lba = request->offset / block_size;
	map->end_lba = map->first_lba + request->length / block_size;
	map->disk_blocks = size_bytes / block_size;
	map->next_lba = 0;
	map->gaps_are_holes = gaps_are_holes;
	map->invalid = false;
}

/* Moves `next_lba` on to `lba`, and keeps the part of that run which was asked about. */
static void advance(struct extent_map *map, uint64_t lba, bool hole)
{
	uint64_t from = MAX(map->next_lba, map->first_lba), to = MIN(lba, map->end_lba);

	map->next_lba = lba;
	if (from >= to)
		return;
	uint64_t length = (to - from) * map->block_size;

	if (map->count && map->extents[map->count - 1].hole == hole)
		map->extents[map->count - 1].length += length;
	else if (map->count < EXTENT_MAP_EXTENTS_MAX)
		map->extents[map->count++] = (struct block_extent){ length, hole };
	else
		map->end_lba = from;
}

void extent_map_add(struct extent_map *map, uint64_t lba, uint64_t blocks, bool hole)
{
	/* The first descriptor may begin before the range, but it has to reach into it. */
	map->invalid |= !blocks || lba < map->next_lba ||
			!range_within(lba, blocks, map->disk_blocks) ||
			lba + blocks <= map->first_lba;
	if (map->invalid) {
		map->count = 0;
		return;
	}
	advance(map, lba, map->gaps_are_holes);
	advance(map, lba + blocks, hole);
}

void extent_map_complete(struct extent_map *map)
{
	if (!map->invalid)
		advance(map, map->disk_blocks, map->gaps_are_holes);
}
