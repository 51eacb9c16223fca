/* Text as people type it, and text made safe to show. */
#pragma once

#include "base/error.h"

/* Copies with truncation; the result is always terminated. */
void text_copy(char *out, size_t size, const char *text);

/* Copies without the white space, CR included, at either end. Returns false if it does not fit. */
bool text_trim(char *out, size_t size, const char *text);

/* Copies, with \xNN in place of control characters and of bytes that are not UTF-8. */
void text_escape(char *out, size_t size, const char *text);

/* Whether text_escape() would leave `text` unchanged. */
bool text_is_clean(const char *text);

/* Convert to and from a space-padded field of `size` bytes. `out` has room for `size` + 1. */
void text_to_field(void *field, size_t size, const char *text);
void text_from_field(char *out, const void *field, size_t size);

/* Copies as one word for a POSIX shell, quoted only if it needs to be. */
void text_shell_word(char *out, size_t size, const char *text);

/* Writes 2 * length digits and a terminator. */
void text_hex(char *out, const uint8_t *bytes, size_t length);

/* The index of `text` among `count` words, ignoring case and surrounding space; else -1. */
int text_choice(const char *text, const char *const *words, size_t count);

/* Accepts "on", "yes", "true" and "1", or "off", "no", "false" and "0". */
int text_parse_switch(const char *text, bool *value, struct error *err);

/* Exactly `size` bytes as hexadecimal digits, between which '-' may stand. */
bool text_parse_hex(uint8_t *out, size_t size, const char *text);

/* The edit distance between two short words, ignoring case. */
unsigned text_distance(const char *a, const char *b);

/* A decimal number from `low` to `high`. */
int text_parse_number(const char *text, uint64_t low, uint64_t high, uint64_t *value,
		      struct error *err);

/* Parses a size such as "4096", "4k", "16Mi", "1.5T" or "1 GiB". Every unit is a power of 1024. */
int text_parse_size(const char *text, uint64_t *bytes, struct error *err);

/* Parses seconds such as "5" or "0.5", up to a year. */
int text_parse_seconds(const char *text, uint64_t *ms, struct error *err);

struct size_text {
	char text[24];
};

/* Formats a size like "1.5 GiB". */
struct size_text text_size(uint64_t bytes);
