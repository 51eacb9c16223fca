/* What the metrics and the API share: a listening socket, and a bound on libmicrohttpd's
 * connections. */
#pragma once

#include <microhttpd.h>

#include "server/server.h"

/*
 * Returns the socket, which in an upgrade is the old server's. `*port` says which to bind, and gets
 * the one that has been. `what` begins the error.
 */
int http_listen(struct server *server, const char *what, struct address address, int *port,
		struct error *err);

/* One connection. libmicrohttpd says when to make and free it. */
struct http_peer {
	struct list link; /* On no list once it has been evicted. */
	int fd;
	uint64_t active_ns;
	bool is_trusted; /* It is evicted only if all the others are. */
	bool is_busy;	 /* The server is at work for it, so it is not evicted. */
};

/* Any thread may use it. Give the library twice the limit: it frees an evicted peer a little later.
 */
struct http_peers {
	pthread_mutex_t lock;
	struct list list; /* The longest silent comes first. */
	size_t limit;
	atomic_uint open_count; /* With those that have been evicted. */
};

void http_peers_init(struct http_peers *peers, size_t limit);

/* For MHD_OPTION_NOTIFY_CONNECTION, with the peers. A newcomer past the limit evicts another. */
void http_peers_track(void *peers, struct MHD_Connection *connection, void **context,
		      enum MHD_ConnectionNotificationCode event);

struct http_peer *http_peer_of(struct MHD_Connection *connection);

enum http_activity {
	HTTP_HEARD,
	HTTP_TRUSTED,
	HTTP_DISTRUSTED,
	HTTP_BUSY, /* Until the next activity. */
};

/* Makes it the last to be evicted. Returns false if it has been already. */
bool http_peers_touch(struct http_peers *peers, struct http_peer *peer,
		      enum http_activity activity);

/* Evicts those that are not busy, and have been silent for that long. */
void http_peers_evict(struct http_peers *peers, uint64_t silent_ns);
