/* Where hosts reach a server that is behind forwarded ports. */
#pragma once

#include "net/address.h"

#define ADVERTISED_PORTS_MAX 8

/* Zeroed, it changes nothing. */
struct advertised {
	struct address address;
	struct {
		uint16_t inner, outer;
	} ports[ADVERTISED_PORTS_MAX];
};

/* An address, which stands for the server's; or INNER=OUTER, for a port. */
int advertised_add(struct advertised *advertised, const char *text, struct error *err);

static inline bool advertised_has_address(const struct advertised *advertised)
{
	return advertised->address.any.sa_family;
}

/* What hosts are told in place of one of the server's own addresses and ports. */
struct address advertised_for(const struct advertised *advertised, const struct address *own);
