/*
 * The new server's side of an upgrade. It starts from the old one's offer as any server starts, but
 * accepts nobody and writes nothing until it has taken over.
 *
 * These are for the main thread. After a failure they tell the old server why, and exit without
 * closing anything, since all that is open is still the old server's.
 */
#pragma once

#include "server/offer.h"

/* Embedded by its caller. */
struct standby {
	int socket;
	struct offer offer;
	struct server *server;
	json_t *warnings;
	struct job job;
	bool is_done;
};

/* Receives the offer. No thread has been started yet. */
void standby_begin(struct standby *standby, int socket);

_Noreturn void standby_fail(const struct standby *standby, const struct error *err);

/* The server has started from the offer. Turns the main loop until it serves the hosts. */
void standby_take_over(struct standby *standby, struct server *server);
