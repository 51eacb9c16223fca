#include "iscsi/text.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "base/text.h"

#define KEY_BYTES_MAX 63
#define BINARY_BYTES_MAX 1024

char *iscsi_text_extend(struct iscsi_text *text, size_t length)
{
	if (text->length + length >= text->room) {
		text->room = 2 * (text->length + length) + 1;
		text->bytes = must(realloc(text->bytes, text->room));
	}
	text->length += length;
	text->bytes[text->length] = '\0'; /* Some peers leave out the last pair's NUL. */
	return text->bytes + text->length - length;
}

void iscsi_text_free(struct iscsi_text *text)
{
	free(text->bytes);
	*text = (struct iscsi_text){ 0 };
}

void iscsi_text_add(struct iscsi_text *text, const char *format, ...)
{
	va_list args;
	char *pair;

	va_start(args, format);
	int length = vasprintf(&pair, format, args);
	va_end(args);
	assert(length > 0);
	memcpy(iscsi_text_extend(text, (size_t)length + 1), pair, (size_t)length + 1);
	free(pair);
}

void iscsi_text_add_binary(struct iscsi_text *text, const char *key, const uint8_t *value,
			   size_t length)
{
	char digits[2 * BINARY_BYTES_MAX + 1];

	assert(length <= BINARY_BYTES_MAX);
	text_hex(digits, value, length);
	iscsi_text_add(text, "%s=0x%s", key, digits);
}

const char *iscsi_text_next(const struct iscsi_text *text, const char *pair)
{
	size_t at = pair ? (size_t)(pair - text->bytes) + strlen(pair) : 0;

	while (at < text->length && !text->bytes[at])
		at++;
	return at < text->length ? text->bytes + at : NULL;
}

bool iscsi_text_valid(const struct iscsi_text *text)
{
	for (const char *pair = NULL; (pair = iscsi_text_next(text, pair));) {
		size_t key_bytes = strcspn(pair, "=");

		if (!key_bytes || key_bytes > KEY_BYTES_MAX || !pair[key_bytes])
			return false;
	}
	return true;
}

const char *iscsi_pair_value(const char *pair, const char *key)
{
	size_t length = strlen(key);

	return strncmp(pair, key, length) == 0 && pair[length] == '=' ? pair + length + 1 : NULL;
}

const char *iscsi_text_find(const struct iscsi_text *text, const char *key)
{
	const char *value = NULL;

	for (const char *pair = NULL; !value && (pair = iscsi_text_next(text, pair));)
		value = iscsi_pair_value(pair, key);
	return value;
}

bool iscsi_value_number(const char *value, uint32_t low, uint32_t high, uint32_t *number)
{
	char *end;

	if (!value || !isdigit((uint8_t)*value))
		return false;
	unsigned long long wide = strtoull(value, &end, strncasecmp(value, "0x", 2) == 0 ? 16 : 10);
	*number = (uint32_t)wide;
	return !*end && wide >= low && wide <= high;
}

size_t iscsi_value_binary(const char *value, uint8_t *out, size_t room)
{
	char digits[2 * BINARY_BYTES_MAX + 2];
	uint8_t bytes[sizeof(digits)];
	size_t length = value ? strlen(value) : 0;

	if (length <= 2 || length > sizeof(digits))
		return 0;
	if (strncasecmp(value, "0x", 2) == 0) {
		snprintf(digits, sizeof(digits), "%s%s", length % 2 ? "0" : "", value + 2);
		return OPENSSL_hexstr2buf_ex(out, room, &length, digits, '\0') ? length : 0;
	}
	int decoded = strncasecmp(value, "0b", 2) == 0
			      ? EVP_DecodeBlock(bytes, (const uint8_t *)value + 2, (int)length - 2)
			      : 0;
	decoded -= (value[length - 1] == '=') + (value[length - 2] == '=');
	if (decoded <= 0 || (size_t)decoded > room)
		return 0;
	memcpy(out, bytes, (size_t)decoded);
	return (size_t)decoded;
}

int iscsi_value_choose(const char *list, const char *const *words, size_t count)
{
	while (list && *list) {
		size_t length = strcspn(list, ",");

		for (size_t i = 0; i < count; i++)
			if (words[i] && strlen(words[i]) == length &&
			    strncmp(words[i], list, length) == 0)
				return (int)i;
		list += length + (list[length] == ',');
	}
	return -1;
}
