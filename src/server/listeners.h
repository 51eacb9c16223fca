/* The addresses on which a server listens, each with every protocol's ports. */
#pragma once

#include "net/changes.h"
#include "server/config.h"

struct server;

/* One address. The main loop owns it, and takes server->lock to change what reports read. */
struct listener {
	struct address address; /* Of no family if the slot is free. Reports read it. */
	bool waiting;		/* It is not bound, or its address has gone. Reports read it. */
	unsigned number, next_number;
	enum {
		LISTENER_KEPT,
		LISTENER_ARRIVING, /* Only the configuration that is being prepared has it. */
		LISTENER_LEAVING,  /* That configuration lacks it. */
	} role;
	bool bound;
	bool is_ip; /* It was an interface's address when it was bound, and no InfiniBand GID. */
	struct port *ports[SERVICE_COUNT + 1];
};

/* A part of struct server, which starts zeroed. */
struct listeners {
	struct listener slots[2 * LISTENERS_MAX]; /* For the old addresses and the new ones. */
	struct changes changes;
	bool following, started;
};

/*
 * These are for a change, which must not hold server->lock, and wait for the main loop. A
 * successful listeners_prepare() is followed by one of the other two. In between, hosts can connect
 * only to the addresses that both configurations have.
 *
 * Until the first commit, an address that the machine lacks is waited for. Later it is refused,
 * unless the running configuration has it too.
 */
int listeners_prepare(struct server *server, const struct server_config *config, struct error *err);
void listeners_commit(struct server *server);
void listeners_abort(struct server *server);

/* On the main loop. */
void listeners_close(struct server *server);

/* listeners_handover.c. The first is for a worker, and the others are for the main loop. */
json_t *listeners_offer(struct server *server, struct handover *handover);
void listeners_hold(struct server *server, bool held);

/* These carry the connections that have yet to speak. */
json_t *listeners_save(struct server *server, struct handover *handover);
void listeners_load(struct server *server, const json_t *saved, struct handover *handover);
void listeners_take_over(struct server *server);

/* The caller holds server->lock. */
bool listeners_wait_for(const struct server *server, const struct address *address);

/* Returns each address's port group and state. The caller holds server->lock. */
json_t *listeners_report(struct server *server);
