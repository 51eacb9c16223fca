/*
 * The connections to the control socket, on the main loop. The loop only moves bytes; workers parse
 * the requests and make the replies.
 */
#pragma once

#include "server/server.h"

/* Embedded by the control socket. */
struct control_connections {
	struct server *server;
	struct work_queue reading, listing; /* For REQUEST_READING and REQUEST_LISTING. */
	size_t count;
	bool closing;

	/* Those that may be closed to make room for others, the longest silent first. */
	struct list evictable;
	size_t evictable_count, evictable_bytes;

	/* Those with a change that is waiting or under way, in the order of arrival. */
	struct list changing;
	size_t changing_count, changing_bytes;
};

void control_connections_init(struct control_connections *all, struct server *server);

/* Takes ownership of an accepted socket. */
void control_connections_add(struct control_connections *all, int fd);

/* Closes the connection that has been silent longest, unless all are waiting for the server. */
void control_connections_evict_oldest(struct control_connections *all);

/* Turns the main loop until the changes under way are done and every connection is closed. */
void control_connections_close(struct control_connections *all);
