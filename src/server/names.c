#include "server/names.h"

#include <ctype.h>
#include <utf8proc.h>

#include "base/hash.h"
#include "base/text.h"

/* The next character in lower case. A byte that is not UTF-8 gives a number past all characters. */
static int32_t next_character(const uint8_t **at, const uint8_t *end)
{
	int32_t character;
	ssize_t bytes = utf8proc_iterate(*at, end - *at, &character);

	if (bytes < 0)
		return 0x110000 + *(*at)++;
	*at += bytes;
	return utf8proc_tolower(character);
}

/* The text without surrounding space, and composed if it is UTF-8. The caller frees it. */
static uint8_t *composed(const char *text, size_t length)
{
	char *copy = must(strndup(text, length)), *trimmed = must(malloc(length + 1));

	text_trim(trimmed, length + 1, copy);
	free(copy);

	uint8_t *normal = utf8proc_NFC((const uint8_t *)trimmed);

	if (!normal)
		return (uint8_t *)trimmed;
	free(trimmed);
	return normal;
}

static bool is_letter_or_digit(int32_t character)
{
	return strchr("LMN", *utf8proc_category_string(character));
}

static void make(char name[VOLUME_NAME_BYTES], const uint8_t *at, const uint8_t *end, bool ascii)
{
	size_t used = 0;
	char separator = '\0';

	while (at < end) {
		int32_t character = !ascii	 ? next_character(&at, end)
				    : *at < 0x80 ? tolower(*at++)
						 : (at++, '-');
		uint8_t bytes[4];

		if (!is_letter_or_digit(character)) {
			if (used && !separator)
				separator = character == '.' ? '.' : '-';
			continue;
		}

		size_t count = (size_t)utf8proc_encode_char(character, bytes);

		if (used + !!separator + count >= VOLUME_NAME_BYTES)
			break;
		if (separator)
			name[used++] = separator;
		separator = '\0';
		memcpy(name + used, bytes, count);
		used += count;
	}
	name[used] = '\0';
}

void name_make(char name[VOLUME_NAME_BYTES], const char *text, size_t length)
{
	uint8_t *normal = composed(text, length);

	make(name, normal, normal + strlen((char *)normal), false);
	free(normal);
}

void name_make_ascii(char name[VOLUME_NAME_BYTES], const char *text, size_t length)
{
	make(name, (const uint8_t *)text, (const uint8_t *)text + length, true);
}

uint64_t name_spelling(const char *text, size_t length)
{
	uint8_t *normal = composed(text, length);
	const uint8_t *at = normal, *end = normal + strlen((char *)normal);
	uint64_t hash = HASH_START;

	while (at < end) {
		int32_t character = next_character(&at, end);

		hash = hash_bytes(hash, &character, sizeof(character));
	}
	free(normal);
	return hash;
}

void nearest_name_offer(struct nearest_name *search, const char *candidate)
{
	unsigned distance = text_distance(search->typed, candidate);

	if (search->nearest && distance >= search->distance)
		return;
	search->nearest = candidate;
	search->distance = distance;
}
