/* A bitmap whose bits any thread may test and set. Bit N is bit N % 8 of byte N / 8. */
#pragma once

#include <jansson.h>
#include <stdatomic.h>

#include "base/util.h"

#define BITMAP_PIECE_BYTES KIB

struct handover;

struct bitmap {
	uint64_t count;
	uint64_t *handed_sums; /* One for each piece, behind the bytes; see bitmap_handover.c. */
	atomic_uchar bytes[];
};

/* Its bits are clear, and its pages take memory only once they are written. free() frees it. */
struct bitmap *bitmap_create(uint64_t count);

static inline size_t bitmap_bytes(uint64_t count)
{
	return (count + 7) / 8;
}

static inline size_t bitmap_pieces(uint64_t count)
{
	return (bitmap_bytes(count) + BITMAP_PIECE_BYTES - 1) / BITMAP_PIECE_BYTES;
}

/* A bit past the end is clear. */
static inline bool bitmap_test(const struct bitmap *map, uint64_t bit)
{
	return bit < map->count && (map->bytes[bit / 8] >> bit % 8 & 1);
}

/* Sets those of the bits from `first` up to `end` that the map has. */
void bitmap_set(struct bitmap *map, uint64_t first, uint64_t end);
void bitmap_or(struct bitmap *map, const struct bitmap *other);

/* Returns the first bit from `first` on that has this value, or `end` if none before it has. */
uint64_t bitmap_find(const struct bitmap *map, uint64_t first, uint64_t end, bool value);
uint64_t bitmap_population(const struct bitmap *map);

/* These block, and work on a bitmap that lies at `base` in a file. The first only adds bits. */
int bitmap_load(struct bitmap *map, int fd, uint64_t base);
int bitmap_store(const struct bitmap *map, int fd, uint64_t base);
int bitmap_set_stored(int fd, uint64_t base, uint64_t first, uint64_t end);

/*
 * For an upgrade: the pieces that have bits, or with `only_news` those that have gained some since
 * the call before. NULL if there are none. Others may set bits meanwhile.
 */
json_t *bitmap_hand_over(struct bitmap *map, bool only_news, struct handover *handover);

/* Replaces those pieces, in a map that nobody uses yet. Returns false if they are not valid. */
bool bitmap_take_over(struct bitmap *map, const json_t *saved, const struct handover *handover);
