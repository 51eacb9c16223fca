/*
 * A report whose length grows with the server, made one entry at a time. A client that stops
 * reading it therefore costs neither the time to make the rest nor the memory to keep it.
 */
#pragma once

#include "server/session_walk.h"
#include "server/volume_walk.h"

enum listing_kind {
	LISTING_VOLUMES,      /* Entries as report_volume() makes them. */
	LISTING_POOL_VOLUMES, /* The same, of those that are still in a pool. */
	LISTING_USAGE,	      /* Entries as report_usage() makes them. */
	LISTING_SESSIONS,     /* Entries as session_walk_next() makes them. */
};

/* Its owner zeroes it, sets `kind`, uses it on one thread at a time, and calls listing_end(). */
struct listing {
	enum listing_kind kind;
	struct volume_walk volumes;
	struct session_walk sessions;
	struct address *local; /* The machine's addresses, from the first entry on. */
	size_t local_count;
};

/* Returns the next entry, which the caller owns, or NULL after the last. */
json_t *listing_next(struct listing *listing, struct server *server);
void listing_end(struct listing *listing);

/* Returns all entries as one array, and ends the listing. */
json_t *listing_collect(struct listing *listing, struct server *server);
