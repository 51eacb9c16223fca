/*
 * The RTRS server: sessions of several paths, which carry requests for a service above it.
 *
 * A session lives on one loop, to which its later connections move. So a request that is resent on
 * another path reaches the service after its first copy, if that reached it at all.
 */
#pragma once

#include "base/roster.h"
#include "rtrs/signal.h"

#define RTRS_MESSAGE_MAX 512
#define RTRS_DEPTH_MAX 2048 /* All chunks together have to fit an immediate's 28 bits. */

struct rtrs_server;

/* The start of the service's own, which begins zeroed. Freed after `ended`. */
struct rtrs_session {
	struct member member; /* Its loop; evicting it closes every path. */
	struct rtrs_server *server;
	struct address peer;	    /* Of its first path. */
	char name[RTRS_NAME_BYTES]; /* Under the roster's lock. Empty until a path has said it. */
	uint8_t id[16];
	struct list paths; /* Those that are open. */
	unsigned users;	   /* Those, and the ones still closing. */
};

/* Likewise, one for each chunk of a path. */
struct rtrs_request {
	struct rtrs_session *session;
	bool is_read;
	uint8_t *data; /* The client can rewrite it at any moment. */
	uint32_t length;

	struct rtrs_path *path;
	enum {
		CHUNK_FREE,
		CHUNK_SERVING,
		CHUNK_ANSWERED
	} state;
	struct fabric_conn *conn;
	struct rtrs_header header;
	struct fabric_op reply, invalidation;
	struct rtrs_signal response;
	/* A client can see the response, and use the chunk again, before we have seen it leave. */
	struct fabric_conn *next_conn;
	uint32_t next_offset;
};

struct rtrs_service {
	size_t session_bytes, request_bytes;
	/* On any loop. */
	bool (*admits)(struct rtrs_server *server, const struct address *peer);
	/* `message` is a copy, good for this call, and zero up to RTRS_MESSAGE_MAX. */
	void (*serve)(struct rtrs_request *request, const void *message, size_t length);
	/* Every request has had its response. */
	void (*ended)(struct rtrs_session *session);
};

/* Embedded by the service. Call the functions on it from the main loop. */
struct rtrs_server {
	const struct rtrs_service *service;
	struct fabric *fabric;
	unsigned depth;
	struct roster roster; /* Of sessions. */
	struct list portals;
};

void rtrs_server_init(struct rtrs_server *server, const struct rtrs_service *service,
		      struct fabric *fabric, unsigned depth);

/* Takes the address, port and devices from `where`. */
int rtrs_server_listen(struct rtrs_server *server, const struct fabric_listen_params *where,
		       struct error *err);
bool rtrs_server_serves(const struct rtrs_server *server, const struct address *address);

/* At one address, or with NULL at all. Sessions stay. */
void rtrs_server_unlisten(struct rtrs_server *server, const struct address *address);

/* Stops listening, and ends every session. The server is idle once its roster is empty. */
void rtrs_server_stop(struct rtrs_server *server);

/* Once for each request, inside `serve` or later. `status` is 0 or a negative errno. */
void rtrs_respond(struct rtrs_request *request, int status);
