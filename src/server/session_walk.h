/*
 * Visits a server's sessions. A session is a host's connections to one export, from one address and
 * over one protocol.
 *
 * Hosts need a catalog's lock to connect, so a walk holds it only to pass a bounded number of
 * exports and to copy one export's connections. A walk may pause for any time and continue on
 * another thread.
 */
#pragma once

#include "server/server.h"

/* Its owner zeroes it, may set the first three fields, and calls session_walk_end() before the
 * targets close. */
struct session_walk {
	/* Unless NULL, only this host's or address's sessions, which are ended. */
	const char *drop;
	/* The walk owns these two, and either may be NULL. */
	json_t *volume; /* Only the exports that have the volume of this name. */
	json_t *within; /* Only those whose volumes are all among this object's keys. */

	unsigned service;
	struct export *position; /* Held: the export that was visited last. NULL at the start. */
	json_t *visited;	 /* The set of this service's exports that have had sessions. */
	json_t *sessions;	 /* Those of `position` that are still to be returned, by key. */
};

/* Returns the next session, which the caller owns, or NULL after the last. */
json_t *session_walk_next(struct session_walk *walk, struct server *server);
void session_walk_end(struct session_walk *walk);
