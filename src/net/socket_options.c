#include "net/socket_options.h"

#include <strings.h>

#include "base/sys.h"
#include "base/text.h"

int socket_connect(const struct address *peer, const struct socket_options *options)
{
	const struct sockaddr *source = options->source.any.sa_family ? &options->source.any : NULL;

	if (source && source->sa_family != peer->any.sa_family)
		return -EAFNOSUPPORT;
	return sys->connect(
		&peer->any, address_length(peer),
		(struct tcp_options){ options->tos, SOCKET_UNACKNOWLEDGED_MS, .source = source });
}

int socket_options_set_tos(struct socket_options *options, const char *text, struct error *err)
{
	char word[8];
	uint64_t tos;

	if (text_trim(word, sizeof(word), text) && strncasecmp(word, "0x", 2) == 0 &&
	    text_parse_hex(&options->tos, 1, word + 2))
		return 0;
	if (text_parse_number(text, 0, UINT8_MAX, &tos, err))
		return err->code;
	options->tos = (uint8_t)tos;
	return 0;
}

int socket_options_set_source(struct socket_options *options, const char *text, struct error *err)
{
	if (!address_parse(&options->source, text))
		return error_set(err, -EINVAL, "'%s' is not an IPv4 or IPv6 address", text);

	size_t count;
	struct address *local = address_list_local(&count);
	bool is_local = address_is_loopback(&options->source);

	while (count--)
		is_local |= address_same_host(&local[count], &options->source);
	free(local);
	return is_local ? 0
			: error_set(err, -EINVAL,
				    "this machine does not have %s; ip address shows those that it "
				    "has",
				    address_host_text(&options->source).text);
}
