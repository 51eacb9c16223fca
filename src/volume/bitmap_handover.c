/*
 * A bitmap is handed over in pieces, each behind its number. Bits are only ever set, so a piece has
 * changed exactly if the sum of its words has.
 */
#include "base/bytes.h"
#include "base/handover.h"
#include "volume/bitmap.h"

struct piece {
	le32 number;
	uint8_t bytes[BITMAP_PIECE_BYTES];
};

static uint64_t sum_of(const uint32_t *words)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < BITMAP_PIECE_BYTES / sizeof(*words); i++)
		sum += words[i];
	return sum;
}

/*
 * Other threads may be setting bits. The sum is that of the copy, so whatever the copy has missed
 * counts as news the next time.
 */
__attribute__((no_sanitize("thread"))) static void
copy_piece(uint32_t *words, const struct bitmap *map, size_t index)
{
	size_t offset = index * BITMAP_PIECE_BYTES;
	size_t length = MIN(BITMAP_PIECE_BYTES, bitmap_bytes(map->count) - offset);

	memcpy(words, (const uint8_t *)map->bytes + offset, length);
	memset((uint8_t *)words + length, 0, BITMAP_PIECE_BYTES - length);
}

json_t *bitmap_hand_over(struct bitmap *map, bool only_news, struct handover *handover)
{
	struct piece *pieces = NULL;
	size_t count = 0, room = 0;

	for (size_t i = 0; i < bitmap_pieces(map->count); i++) {
		uint32_t words[BITMAP_PIECE_BYTES / sizeof(uint32_t)];

		copy_piece(words, map, i);

		uint64_t sum = sum_of(words);

		if (!sum || (only_news && sum == map->handed_sums[i]))
			continue;
		map->handed_sums[i] = sum;
		if (count == room)
			pieces = must(reallocarray(pieces, room = 2 * room + 1, sizeof(*pieces)));
		pieces[count].number = to_le32((uint32_t)i);
		memcpy(pieces[count++].bytes, words, sizeof(words));
	}

	json_t *saved = count ? handover_put_data(handover, pieces, count * sizeof(*pieces)) : NULL;

	free(pieces);
	return saved;
}

bool bitmap_take_over(struct bitmap *map, const json_t *saved, const struct handover *handover)
{
	size_t length, all = bitmap_bytes(map->count);
	const struct piece *pieces = handover_bytes(handover, saved, &length);

	if (!pieces || length % sizeof(*pieces))
		return !saved;
	for (size_t i = 0; i < length / sizeof(*pieces); i++) {
		size_t offset = (size_t)from_le32(pieces[i].number) * BITMAP_PIECE_BYTES;

		if (offset >= all)
			return false;
		memcpy((uint8_t *)map->bytes + offset, pieces[i].bytes,
		       MIN(BITMAP_PIECE_BYTES, all - offset));
	}
	return map->count % 8 == 0 || !(map->bytes[all - 1] >> map->count % 8);
}
