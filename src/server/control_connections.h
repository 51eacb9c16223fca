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
	size_t temporaries_count; /* Of those that hold temporary snapshots. */

	/* Those whose next request waits for the end of an upgrade. They are evictable too. */
	struct list postponed;
	bool is_held;	/* Every request is postponed, and not only changes. */
	json_t *answer; /* In the new server: for the client that has asked for the upgrade. */
};

void control_connections_init(struct control_connections *all, struct server *server);

/* Takes ownership of an accepted socket. */
void control_connections_add(struct control_connections *all, int fd);

/* Closes the connection that has been silent longest, unless all are waiting for the server. */
void control_connections_evict_oldest(struct control_connections *all);

/* Turns the main loop until the changes under way are done and every connection is closed. */
void control_connections_close(struct control_connections *all);

/* Returns whether no request is under way but the upgrade. */
bool control_connections_hold(struct control_connections *all);

/* Sends `answer`, and takes the requests that have been postponed. */
void control_connections_release(struct control_connections *all);

/* They carry the upgrade's own connection, and those that are between two requests. */
json_t *control_connections_save(struct control_connections *all, struct handover *handover);
int control_connections_load(struct control_connections *all, const json_t *saved,
			     struct handover *handover, struct error *err);
