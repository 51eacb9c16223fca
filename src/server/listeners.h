/* The addresses on which a server listens, each with every protocol's ports. */
#pragma once

#include "server/config.h"

struct server;

struct listener {
	struct address address; /* Of no family while it is closed. */
	struct port *ports[SERVICE_COUNT + 1];
};

/* A part of struct server, which starts zeroed. */
struct listeners {
	struct listener by_number[LISTENERS_MAX];
};

/*
 * These are for a change, and wait for the main loop. A successful listeners_prepare() is followed
 * by one of the other two.
 */
int listeners_prepare(struct server *server, const struct server_config *config, struct error *err);
void listeners_commit(struct server *server);
void listeners_abort(struct server *server);

/* On the main loop. */
void listeners_close(struct server *server);
