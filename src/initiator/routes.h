/* The addresses at which a session may find its disk, and what each of them last said. */
#pragma once

#include "net/address.h"

/* The URL's and the options' come first, so a target's offers cannot displace them. */
#define ROUTES_MAX 48

enum route_verdict {
	ROUTE_UNTRIED,
	ROUTE_FAILED,
	ROUTE_BARRED, /* Trying again is pointless: it has another disk, or does not admit us. */
	ROUTE_STANDBY,
	ROUTE_TRANSITIONING,
	ROUTE_UNFENCED, /* It would serve, but a write to another route may still land. */
	ROUTE_SERVES,
};

struct route {
	struct address address;
	enum route_verdict verdict;
	bool visited; /* In this round. */
};

struct routes {
	struct route all[ROUTES_MAX];
	size_t count;
};

/* Does nothing if the address is known already, or if there is no room. */
void routes_add(struct routes *routes, const struct address *address);

/* Adds an address that the target at `source` has named, unless it has no business naming it. */
void routes_learn(struct routes *routes, const struct address *address,
		  const struct address *source);

void routes_begin_round(struct routes *routes);

/* The first that is neither visited nor barred, or NULL. */
struct route *routes_next(struct routes *routes);

size_t routes_with(const struct routes *routes, enum route_verdict verdict);
