/* SCHEME://[USER[%SECRET]@]HOST[:PORT][/SEGMENT]... Each protocol interprets the segments. */
#pragma once

#include "net/address.h"

#define URL_SEGMENTS_MAX 2
#define URL_SEGMENT_BYTES 256
#define URL_TEXT_BYTES 1024

struct url {
	char scheme[16];	     /* In lower case. */
	char user[256], secret[256]; /* As they were written: nothing in them is decoded. */
	char host[256];		     /* Without brackets. */
	uint16_t port;		     /* 0 if the URL has none. */
	char segments[URL_SEGMENTS_MAX][URL_SEGMENT_BYTES]; /* Percent-decoded. */
	/* Can exceed URL_SEGMENTS_MAX, the most that `segments` holds. */
	size_t segment_count;
	char whole_path[URL_TEXT_BYTES]; /* Every segment, joined by '/'. */
};

struct url_text {
	char text[URL_TEXT_BYTES];
};

/* Whether `text` is meant as a URL rather than as a file's name. */
bool url_like(const char *text);

/* No message repeats the part of `text` that could hold a secret. */
int url_parse(struct url *url, const char *text, struct error *err);

/* Resolves "HOST[:PORT]" or a bare IPv6 address, and may block. A missing port becomes 0. */
int url_resolve_authority(struct address *address, const char *text, struct error *err);

/* Builds a URL whose segments are `name`, percent-encoded, and `number` unless it is negative. */
struct url_text url_format(const char *scheme, const struct address *address, const char *name,
			   int64_t number);

/* Removes the user and the secret from a URL that is to be shown. */
void url_hide_account(char *text);
