#include "net/advertised.h"

#include "base/text.h"

static int add_port(struct advertised *advertised, const char *from, const char *to,
		    struct error *err)
{
	uint64_t inner, outer;

	if (text_parse_number(from, 1, UINT16_MAX, &inner, err) ||
	    text_parse_number(to, 1, UINT16_MAX, &outer, err))
		return err->code;
	for (size_t i = 0; i < ADVERTISED_PORTS_MAX; i++) {
		if (advertised->ports[i].inner && advertised->ports[i].inner != inner)
			continue;
		advertised->ports[i].inner = (uint16_t)inner;
		advertised->ports[i].outer = (uint16_t)outer;
		return 0;
	}
	return error_set(err, -EINVAL, "up to %d ports can be given", ADVERTISED_PORTS_MAX);
}

int advertised_add(struct advertised *advertised, const char *text, struct error *err)
{
	char copy[sizeof(struct address_text)];
	char *equals = text_trim(copy, sizeof(copy), text) ? strchr(copy, '=') : NULL;

	if (equals) {
		*equals = '\0';
		return add_port(advertised, copy, equals + 1, err);
	}
	if (address_parse(&advertised->address, text) && !address_is_wildcard(&advertised->address))
		return 0;
	return error_set(err, -EINVAL,
			 "'%s' is neither an address that hosts can use, nor INNER=OUTER for a "
			 "port, like 3260=13260",
			 text);
}

struct address advertised_for(const struct advertised *advertised, const struct address *own)
{
	struct address told = advertised_has_address(advertised) ? advertised->address : *own;

	address_set_port(&told, address_port(own));
	for (size_t i = 0; i < ADVERTISED_PORTS_MAX; i++)
		if (advertised->ports[i].inner == address_port(own))
			address_set_port(&told, advertised->ports[i].outer);
	return told;
}
