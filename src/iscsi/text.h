/* The KEY=VALUE pairs of login and text PDUs (RFC 7143 section 6.1). */
#pragma once

#include "base/util.h"

/* A growing buffer of pairs. A zeroed one is empty. */
struct iscsi_text {
	char *bytes;
	size_t length, room;
};

/* Appends `length` bytes, and returns them for the caller to fill in. */
char *iscsi_text_extend(struct iscsi_text *text, size_t length);
void iscsi_text_free(struct iscsi_text *text);

/* Adds one pair. `format` includes the "=". */
void iscsi_text_add(struct iscsi_text *text, const char *format, ...) PRINTF_LIKE(2, 3);
void iscsi_text_add_binary(struct iscsi_text *text, const char *key, const uint8_t *value,
			   size_t length);

/* Whether the text consists of pairs. iscsi_text_next() and iscsi_text_find() need that. */
bool iscsi_text_valid(const struct iscsi_text *text);

/* The pair after `pair`, or the first if `pair` is NULL. Returns NULL after the last. */
const char *iscsi_text_next(const struct iscsi_text *text, const char *pair);

/* The pair's value if it has this key, else NULL. */
const char *iscsi_pair_value(const char *pair, const char *key);
const char *iscsi_text_find(const struct iscsi_text *text, const char *key);

/* The iscsi_value_ calls treat NULL as an invalid value. */
bool iscsi_value_number(const char *value, uint32_t low, uint32_t high, uint32_t *number);
/* Decodes hexadecimal or base64. Returns the number of bytes, or 0. */
size_t iscsi_value_binary(const char *value, uint8_t *out, size_t room);
/* Finds the first item of `list` that is in `words`, and returns its index there, or -1. */
int iscsi_value_choose(const char *list, const char *const *words, size_t count);
