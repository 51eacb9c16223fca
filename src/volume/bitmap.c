#include "volume/bitmap.h"

#include "base/files.h"

#define PIECE_BYTES (16 * KIB)

struct bitmap *bitmap_create(uint64_t count)
{
	size_t sums_at = round_up(sizeof(struct bitmap) + bitmap_bytes(count), sizeof(uint64_t));
	struct bitmap *map = must(calloc(1, sums_at + bitmap_pieces(count) * sizeof(uint64_t)));

	map->count = count;
	map->handed_sums = (uint64_t *)((char *)map + sums_at);
	return map;
}

/* The bits of one byte that lie between `first` and `end`. */
static uint8_t mask_of(uint64_t byte, uint64_t first, uint64_t end)
{
	return (uint8_t)((first > 8 * byte ? 0xff << first % 8 : 0xff) &
			 (end < 8 * byte + 8 ? ~(0xff << end % 8) : 0xff));
}

static void add(struct bitmap *map, uint64_t byte, uint8_t bits)
{
	bits &= mask_of(byte, 0, map->count);
	if (bits && (map->bytes[byte] & bits) != bits)
		map->bytes[byte] |= bits;
}

void bitmap_set(struct bitmap *map, uint64_t first, uint64_t end)
{
	end = MIN(end, map->count);
	for (uint64_t byte = first / 8; first < end && byte < bitmap_bytes(end); byte++)
		add(map, byte, mask_of(byte, first, end));
}

void bitmap_or(struct bitmap *map, const struct bitmap *other)
{
	for (uint64_t byte = 0; byte < bitmap_bytes(MIN(map->count, other->count)); byte++)
		add(map, byte, other->bytes[byte]);
}

uint64_t bitmap_find(const struct bitmap *map, uint64_t first, uint64_t end, bool value)
{
	uint64_t last = MIN(end, map->count);

	for (uint64_t byte = first / 8; first < last && byte < bitmap_bytes(last); byte++) {
		unsigned found =
			(map->bytes[byte] ^ (value ? 0 : 0xff)) & mask_of(byte, first, last);

		if (found)
			return 8 * byte + (unsigned)__builtin_ctz(found);
	}
	return value ? end : MIN(MAX(first, last), end);
}

uint64_t bitmap_population(const struct bitmap *map)
{
	uint64_t sum = 0;

	for (uint64_t byte = 0; byte < bitmap_bytes(map->count); byte++)
		sum += (unsigned)__builtin_popcount(map->bytes[byte]);
	return sum;
}

int bitmap_load(struct bitmap *map, int fd, uint64_t base)
{
	uint8_t piece[PIECE_BYTES];
	int code = 0;

	for (size_t at = 0, all = bitmap_bytes(map->count); at < all && !code; at += PIECE_BYTES) {
		size_t length = MIN(PIECE_BYTES, all - at);

		code = file_read_all(fd, piece, length, base + at);
		for (size_t i = 0; i < length && !code; i++)
			add(map, at + i, piece[i]);
	}
	return code;
}

int bitmap_store(const struct bitmap *map, int fd, uint64_t base)
{
	uint8_t piece[PIECE_BYTES];
	int code = 0;

	for (size_t at = 0, all = bitmap_bytes(map->count); at < all && !code; at += PIECE_BYTES) {
		size_t length = MIN(PIECE_BYTES, all - at);

		for (size_t i = 0; i < length; i++)
			piece[i] = map->bytes[at + i];
		code = file_write_all(fd, piece, length, base + at);
	}
	return code;
}

int bitmap_set_stored(int fd, uint64_t base, uint64_t first, uint64_t end)
{
	uint8_t piece[PIECE_BYTES];
	int code = 0;

	for (size_t at = first / 8, all = bitmap_bytes(end); at < all && !code; at += PIECE_BYTES) {
		size_t length = MIN(PIECE_BYTES, all - at);

		if ((code = file_read_all(fd, piece, length, base + at)))
			break;
		for (size_t i = 0; i < length; i++)
			piece[i] |= mask_of(at + i, first, end);
		code = file_write_all(fd, piece, length, base + at);
	}
	return code;
}
