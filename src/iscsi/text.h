/* The KEY=VALUE pairs of login and text PDUs (RFC 7143 section 6.1). */
#pragma once

#include "base/util.h"

/* It grows. A zeroed one is empty. */
struct iscsi_text {
	char *bytes;
	size_t length, room;
};

/* Makes it longer, and returns where the new bytes go. */
char *iscsi_text_extend(struct iscsi_text *text, size_t length);
void iscsi_text_free(struct iscsi_text *text);

/* Adds one pair; the format holds its "=". */
void iscsi_text_add(struct iscsi_text *text, const char *format, ...) PRINTF_LIKE(2, 3);
void iscsi_text_add_binary(struct iscsi_text *text, const char *key, const uint8_t *value,
			   size_t length);

/* Whether it consists of pairs. Only then may it be read with the calls below. */
bool iscsi_text_valid(const struct iscsi_text *text);

/* The pair after `pair`, or with NULL the first; NULL after the last. */
const char *iscsi_text_next(const struct iscsi_text *text, const char *pair);

/* The pair's value, if it has this key. */
const char *iscsi_pair_value(const char *pair, const char *key);
const char *iscsi_text_find(const struct iscsi_text *text, const char *key);

/* All of these take NULL as a value that is wrong. */
bool iscsi_value_number(const char *value, uint32_t low, uint32_t high, uint32_t *number);
/* Hexadecimal or base64. Returns the number of bytes, or 0. */
size_t iscsi_value_binary(const char *value, uint8_t *out, size_t room);
/* The index among `words` of the first item of a list that is one of them; else -1. */
int iscsi_value_choose(const char *list, const char *const *words, size_t count);
