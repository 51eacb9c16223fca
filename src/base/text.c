#include "base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <strings.h>
#include <wchar.h>
#include <wctype.h>

static locale_t utf8;

void text_copy(char *out, size_t size, const char *text)
{
	size_t length = strnlen(text, size - 1);

	memmove(out, text, length);
	out[length] = '\0';
}

bool text_trim(char *out, size_t size, const char *text)
{
	while (isspace((unsigned char)*text))
		text++;
	size_t length = strlen(text);
	while (length && isspace((unsigned char)text[length - 1]))
		length--;
	text_copy(out, MIN(size, length + 1), text);
	return length < size;
}

static void load_utf8(void)
{
	utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
}

void text_escape(char *out, size_t size, const char *text)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	size_t used = 0, left = strlen(text);

	pthread_once(&once, load_utf8);
	locale_t before = uselocale(utf8);
	while (left && used + sizeof("\\xNN") <= size) {
		mbstate_t state = { 0 };
		wchar_t wide = 0;
		size_t length = mbrtowc(&wide, text, MIN(left, 4), &state);

		if (length <= 4 && wide <= 0x10ffff && !iswcntrl((wint_t)wide)) {
			memcpy(out + used, text, length);
			used += length;
		} else {
			length = 1;
			used += (size_t)snprintf(out + used, size - used, "\\x%02x",
						 (uint8_t)*text);
		}
		text += length;
		left -= length;
	}
	out[used] = '\0';
	uselocale(before);
}

void text_shell_word(char *out, size_t size, const char *text)
{
	static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
				    "0123456789%+,-./:=@_";
	static const char quote[] = { '\'', '\\', '\'', '\'' };
	size_t used = 0;

	if (*text && !text[strspn(text, plain)]) {
		text_copy(out, size, text);
		return;
	}
	out[used++] = '\'';
	for (; *text && used + sizeof(quote) + 2 <= size; text++) {
		if (*text == '\'') {
			memcpy(out + used, quote, sizeof(quote));
			used += sizeof(quote);
		} else {
			out[used++] = *text;
		}
	}
	out[used++] = '\'';
	out[used] = '\0';
}

void text_hex(char *out, const uint8_t *bytes, size_t length)
{
	*out = '\0';
	for (size_t i = 0; i < length; i++)
		snprintf(out + 2 * i, 3, "%02x", bytes[i]);
}

int text_choice(const char *text, const char *const *words, size_t count)
{
	char word[64] = "";

	if (!text_trim(word, sizeof(word), text))
		return -1;
	for (size_t i = 0; i < count; i++)
		if (strcasecmp(word, words[i]) == 0)
			return (int)i;
	return -1;
}

/* Reads digits with an optional fraction as value / scale. Returns what follows, or NULL. */
static const char *decimal(const char *text, uint64_t *value, uint64_t *scale)
{
	bool fraction = false, digits = false;

	*value = 0;
	*scale = 1;
	for (;; text++) {
		if (*text == '.' && !fraction) {
			fraction = true;
			continue;
		}
		if (!isdigit((unsigned char)*text))
			return digits ? text : NULL;
		digits = true;
		if (__builtin_mul_overflow(*value, 10, value) ||
		    __builtin_add_overflow(*value, *text - '0', value) ||
		    __builtin_mul_overflow(*scale, fraction ? 10 : 1, scale))
			return NULL;
	}
}

int text_parse_number(const char *text, uint64_t low, uint64_t high, uint64_t *value,
		      struct error *err)
{
	char word[64] = "";
	uint64_t scale;
	const char *rest =
		text_trim(word, sizeof(word), text) ? decimal(word, value, &scale) : NULL;

	if (!rest || *rest || scale != 1 || *value < low || *value > high)
		return error_set(err, -EINVAL,
				 "'%s' is not a whole number from %" PRIu64 " to %" PRIu64, text,
				 low, high);
	return 0;
}

/* The power of two that "", "B", "k", "MB", "Mi" or "GiB" stands for, or -1. */
static int unit_shift(const char *unit)
{
	static const char *const endings[] = { "", "b", "i", "ib" };
	static const char prefixes[] = "kmgtpe";

	unit += strspn(unit, " ");
	if (text_choice(unit, endings, 2) >= 0)
		return 0;
	const char *prefix = strchr(prefixes, tolower((unsigned char)*unit));
	if (!prefix || text_choice(unit + 1, endings, ARRAY_SIZE(endings)) < 0)
		return -1;
	return 10 * (int)(prefix - prefixes + 1);
}

int text_parse_size(const char *text, uint64_t *bytes, struct error *err)
{
	char word[64] = "";
	uint64_t value, scale;
	const char *unit =
		text_trim(word, sizeof(word), text) ? decimal(word, &value, &scale) : NULL;
	int shift = unit ? unit_shift(unit) : -1;

	if (shift < 0)
		return error_set(err, -EINVAL,
				 "'%s' is not a size; write one like 4096, 512M or 1.5T", text);
	unsigned __int128 scaled = (unsigned __int128)value << shift;
	if (scaled / scale > INT64_MAX)
		return error_set(err, -EINVAL, "'%s' is too large; the limit is 8 EiB", text);
	if (scaled % scale && shift < 20)
		return error_set(err, -EINVAL, "'%s' is not a whole number of bytes", text);
	*bytes = (uint64_t)(scaled / scale);
	/* A size like 1.1G is approximate, so round it down to whole blocks. */
	if (scaled % scale)
		*bytes &= ~UINT64_C(4095);
	return 0;
}

int text_parse_seconds(const char *text, uint64_t *ms, struct error *err)
{
	static const char *const units[] = { "", "s" };
	char word[64] = "";
	uint64_t value, scale;
	const char *unit =
		text_trim(word, sizeof(word), text) ? decimal(word, &value, &scale) : NULL;

	if (!unit || text_choice(unit, units, ARRAY_SIZE(units)) < 0 ||
	    value / scale > UINT64_C(365) * 24 * 3600)
		return error_set(err, -EINVAL,
				 "'%s' is not a number of seconds up to a year, like 5 or 0.5",
				 text);
	*ms = (uint64_t)((unsigned __int128)value * 1000 / scale);
	return 0;
}

struct size_text text_size(uint64_t bytes)
{
	static const char *const units[] = { "bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
	struct size_text out;
	double value = (double)bytes;
	size_t unit = 0;

	for (; value >= 1024; unit++)
		value /= 1024;
	snprintf(out.text, sizeof(out.text), "%.4g %s", value, units[unit]);
	return out;
}

void text_to_field(void *field, size_t size, const char *text)
{
	memset(field, ' ', size);
	memcpy(field, text, strnlen(text, size));
}

void text_from_field(char *out, const void *field, size_t size)
{
	memcpy(out, field, size);
	out[size] = '\0';
	text_trim(out, size + 1, out);
}

bool text_is_clean(const char *text)
{
	size_t size = strlen(text) + sizeof("\\xNN");
	char *shown = must(malloc(size));

	text_escape(shown, size, text);
	bool clean = strcmp(shown, text) == 0;
	free(shown);
	return clean;
}

int text_parse_switch(const char *text, bool *value, struct error *err)
{
	static const char *const words[] = { "off", "on", "no", "yes", "false", "true", "0", "1" };
	int index = text_choice(text, words, ARRAY_SIZE(words));

	*value = index % 2;
	return index < 0 ? error_set(err, -EINVAL, "'%s' is not on or off", text) : 0;
}

bool text_parse_hex(uint8_t *out, size_t size, const char *text)
{
	for (size_t i = 0; i < size; i++, text += 2) {
		text += *text == '-';
		if (!isxdigit((uint8_t)text[0]) || !isxdigit((uint8_t)text[1]))
			return false;
		out[i] = (uint8_t)strtoul((char[]){ text[0], text[1], 0 }, NULL, 16);
	}
	return !*text;
}

unsigned text_distance(const char *a, const char *b)
{
	unsigned row[64];
	size_t length = strnlen(b, ARRAY_SIZE(row) - 1);

	for (unsigned j = 0; j < ARRAY_SIZE(row); j++)
		row[j] = j;
	for (size_t i = 0; a[i] && i < ARRAY_SIZE(row); i++) {
		unsigned diagonal = row[0]++;

		for (size_t j = 0; j < length; j++) {
			unsigned changed =
				diagonal + (tolower((uint8_t)a[i]) != tolower((uint8_t)b[j]));

			diagonal = row[j + 1];
			row[j + 1] = MIN(changed, MIN(row[j], diagonal) + 1);
		}
	}
	return row[length];
}
