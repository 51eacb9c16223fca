/*
 * The RTRS server: sessions of several paths, which carry requests for a service above it.
 *
 * A session lives on one loop, to which its later connections move. So a request that is resent on
 * another path reaches the service after its first copy, if that reached it at all.
 */
#pragma once

#include "rtrs/signal.h"
#include "target/handover.h"

#define RTRS_MESSAGE_MAX 512
#define RTRS_DEPTH_MAX 2048 /* All chunks together have to fit an immediate's 28 bits. */

struct rtrs_server;

/*
 * The service's own session begins with it, and is zeroed at first. To the target it is one
 * connection, whose peer is its first path's and whose outstanding requests are its paths, open or
 * closing.
 */
struct rtrs_session {
	struct target_conn base;
	struct rtrs_server *server;
	char name[RTRS_NAME_BYTES]; /* Under the target's lock. Empty until a path names it. */
	uint8_t id[RTRS_ID_BYTES];
	unsigned depth; /* Of all its paths. It stays, though an upgrade may change the server's. */
	struct hash_link by_id, by_name;
	struct list paths; /* Those that are open. */
};

/* One for each chunk of a path. The service's own request begins with it. */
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

	/* `message` is a copy, good for this call, and zero up to RTRS_MESSAGE_MAX. */
	void (*serve)(struct rtrs_request *request, const void *message, size_t length);
	/* The request's path has closed. It need not be carried out, but needs a response. */
	void (*cancel)(struct rtrs_request *request);
	/* Every request has had its response. */
	void (*ended)(struct rtrs_session *session);

	/* For an upgrade, while no request is open. `load` follows that of the paths. */
	json_t *(*save)(struct rtrs_session *session, struct handover *handover);
	int (*load)(struct rtrs_session *session, const json_t *saved, struct handover *handover,
		    struct error *err);
};

struct rtrs_server {
	struct target base;
	const struct rtrs_service *service;
	unsigned depth;
	struct hash_table by_id, by_name; /* Its sessions. Protected by the target's lock. */
};

/* For the service's struct target_ops, whose `init` calls rtrs_server_init(). */
void rtrs_server_init(struct target *target, const struct rtrs_service *service);
void rtrs_server_requested(struct fabric_conn *conn);
extern const struct target_conn_ops rtrs_session_ops;
extern const struct target_handover_ops rtrs_handover_ops;

/* Once for each request, inside `serve` or later. `status` is 0 or a negative errno. */
void rtrs_respond(struct rtrs_request *request, int status);

/* Closes every path at once, so that no further response leaves. Call it on the session's loop. */
void rtrs_session_close(struct rtrs_session *session);
