#include "net/url.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "base/text.h"

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

/* The length of the scheme before "://", or 0. */
static size_t scheme_length(const char *text)
{
	size_t length = strspn(text, ALPHANUMERIC "+-");

	return strncmp(text + length, "://", 3) == 0 ? length : 0;
}

bool url_like(const char *text)
{
	return scheme_length(text + strspn(text, " \t")) > 0;
}

/* The '@' that ends the account, or NULL. A secret can hold '/' and '@', and an NQN '@'. */
static char *account_end(char *rest)
{
	char first = rest[strcspn(rest, "%@/[")];

	return first == '%' || first == '@' ? strrchr(rest, '@') : NULL;
}

void url_hide_account(char *text)
{
	char *rest = strstr(text, "://"), *end = rest ? account_end(rest + 3) : NULL;

	if (end)
		memmove(rest + 3, end + 1, strlen(end + 1) + 1);
}

/* Splits USER%SECRET. Like libiscsi, accepts ':' in place of '%'. */
static int parse_account(struct url *url, char *user, struct error *err)
{
	char *secret = strchr(user, '%');

	if (!secret && strncasecmp(user, "iqn.", 4) != 0)
		secret = strchr(user, ':');
	if (secret)
		*secret++ = '\0';
	if (!*user || strlen(user) >= sizeof(url->user) ||
	    (secret && strlen(secret) >= sizeof(url->secret)))
		return error_set(err, -EINVAL, "the URL's user and secret have 1 to %zu bytes each",
				 sizeof(url->user) - 1);
	text_copy(url->user, sizeof(url->user), user);
	text_copy(url->secret, sizeof(url->secret), secret ? secret : "");
	return 0;
}

static int parse_authority(struct url *url, char *host, uint64_t lowest_port, struct error *err)
{
	char *port = strchr(host, ':');
	uint64_t number;

	if (*host != '[' && strchr(host, '%'))
		return error_set(err, -EINVAL,
				 "the URL has a secret but no host; write USER%%SECRET@HOST");
	if (*host == '[') {
		char *end = strchr(++host, ']');

		if (!end || (end[1] && end[1] != ':'))
			return error_set(err, -EINVAL,
					 "the URL's brackets are wrong; write [::1] or [::1]:4420");
		*end = '\0';
		port = end[1] ? end + 1 : NULL;
	} else if (port && strchr(port + 1, ':')) {
		return error_set(err, -EINVAL, "an IPv6 address goes in brackets, like [::1]:4420");
	}
	if (port) {
		*port++ = '\0';
		if (text_parse_number(port, lowest_port, UINT16_MAX, &number, err))
			return error_set(err, -EINVAL,
					 "the URL's port is not a number from 1 to 65535");
		url->port = (uint16_t)number;
	}
	if (!*host || strlen(host) >= sizeof(url->host))
		return error_set(err, -EINVAL,
				 "the URL needs a host of up to %zu bytes after '://'",
				 sizeof(url->host) - 1);
	text_copy(url->host, sizeof(url->host), host);
	return 0;
}

static int decode_segment(char *out, const char *text, struct error *err)
{
	size_t used = 0;

	for (; *text; text++) {
		char byte = *text;

		if (byte == '%' && isxdigit((uint8_t)text[1]) && isxdigit((uint8_t)text[2])) {
			char digits[] = { text[1], text[2], '\0' };

			byte = (char)strtoul(digits, NULL, 16);
			text += 2;
		}
		if (!byte || used == URL_SEGMENT_BYTES - 1)
			return error_set(err, -EINVAL,
					 "a name in a URL has at most %d bytes, and no %%00",
					 URL_SEGMENT_BYTES - 1);
		out[used++] = byte;
	}
	out[used] = '\0';
	return 0;
}

static int add_segment(struct url *url, const char *text, struct error *err)
{
	size_t used = strlen(url->whole_path);
	char segment[URL_SEGMENT_BYTES];

	if (decode_segment(segment, text, err))
		return err->code;
	snprintf(url->whole_path + used, sizeof(url->whole_path) - used, "%s%s", used ? "/" : "",
		 segment);
	if (url->segment_count < URL_SEGMENTS_MAX)
		text_copy(url->segments[url->segment_count], URL_SEGMENT_BYTES, segment);
	url->segment_count++;
	return 0;
}

int url_parse(struct url *url, const char *text, struct error *err)
{
	char copy[URL_TEXT_BYTES], *segment;

	memset(url, 0, sizeof(*url));
	if (!text_trim(copy, sizeof(copy), text))
		return error_set(err, -EINVAL, "a URL has at most %zu bytes", sizeof(copy) - 1);
	size_t length = scheme_length(copy);
	if (!length || length >= sizeof(url->scheme))
		return error_set(err, -EINVAL,
				 "that is not a URL; write one like nvme+rdma://HOST/NQN");
	for (size_t i = 0; i < length; i++)
		url->scheme[i] = (char)tolower((uint8_t)copy[i]);

	char *rest = copy + length + 3, *end = account_end(rest);
	if (end) {
		*end = '\0';
		if (parse_account(url, rest, err))
			return err->code;
		rest = end + 1;
	}
	int code = parse_authority(url, strsep(&rest, "/"), 1, err);
	while (!code && (segment = strsep(&rest, "/"))) {
		if (!*segment)
			continue;
		code = add_segment(url, segment, err);
	}
	return code;
}

int url_resolve_authority(struct address *address, const char *text, struct error *err)
{
	char copy[URL_TEXT_BYTES];
	struct url url = { 0 };

	if (address_parse(address, text))
		return 0;
	text_trim(copy, sizeof(copy), text);
	if (parse_authority(&url, copy, 0, err) || address_resolve(address, 1, url.host, err) < 0)
		return err->code;
	address_set_port(address, url.port);
	return 0;
}

struct url_text url_format(const char *scheme, const struct address *address, const char *name,
			   int64_t number)
{
	struct url_text out;
	size_t used = (size_t)snprintf(out.text, sizeof(out.text), "%.15s://%s/", scheme,
				       address_text(address).text);

	for (size_t i = 0; name[i] && i < URL_SEGMENT_BYTES; i++) {
		bool plain = strchr(ALPHANUMERIC "-._:+=@,", name[i]);

		used += (size_t)snprintf(out.text + used, 4, plain ? "%c" : "%%%02X",
					 (uint8_t)name[i]);
	}
	if (number >= 0)
		snprintf(out.text + used, sizeof(out.text) - used, "/%" PRId64, number);
	return out;
}
