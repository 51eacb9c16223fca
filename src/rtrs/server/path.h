/* One path of a session, within the server. */
#pragma once

#include "fabric/handover.h"
#include "rtrs/server/server.h"

/* Owned by its session's loop, and freed when its last connection has closed. */
struct rtrs_path {
	struct list link;
	struct rtrs_session *session;
	uint8_t id[RTRS_ID_BYTES];
	uint16_t reconnects;
	struct address local, peer;
	const struct fabric_provider *provider;
	enum {
		PATH_JOINING,
		PATH_LIVE,
		PATH_CLOSING
	} state;

	struct fabric_conn **conns; /* By their IDs; NULL until they have come. */
	unsigned conn_count, conns_open;

	struct fabric_region chunks;
	uint8_t *requests;
	struct timer deadline;
	struct rtrs_heartbeat heartbeat;
	struct fabric_op info_op;
	struct {
		struct rtrs_info_response response;
		struct rtrs_descriptor chunks;
	} info;
};

/* path.c */

/* NULL if there is no memory. */
struct rtrs_path *rtrs_path_create(struct rtrs_session *session, const struct fabric_conn *conn,
				   const struct rtrs_connect *request);
void rtrs_path_accept(struct rtrs_path *path, struct fabric_conn *conn, unsigned cid);

/* For an upgrade: a path that has no chunks yet, and what its connections are loaded with. */
struct rtrs_path *rtrs_path_add(struct rtrs_session *session, unsigned conn_count);
extern const struct fabric_conn_ops rtrs_path_conn_ops;

/* Starts the deadline of a path that is joining, or the heartbeat of one that is live. */
void rtrs_path_watch(struct rtrs_path *path);

/* Idempotent. `why` is for the log, and NULL if it is nothing unusual. */
void rtrs_path_close(struct rtrs_path *path, const char *why);

/* requests.c */
void rtrs_request_arrived(struct rtrs_path *path, struct fabric_conn *conn, uint32_t payload);

/* Whether every chunk is free. */
bool rtrs_requests_idle(const struct rtrs_path *path);

/* server.c */
struct rtrs_answer rtrs_server_answer(unsigned depth, int error);

/* With the target's lock held. NULL if the target admits no more. */
struct rtrs_session *rtrs_session_create(struct portal *portal, struct loop *loop,
					 const uint8_t *id, const struct address *peer);

/* False if another session has that name, or this one has another. */
bool rtrs_session_take_name(struct rtrs_session *session, const char *name);

/* Counts the end of a path, and frees the session after its last. */
void rtrs_session_drop(struct rtrs_session *session);

/* Tells the service that the requests which it has from this path need not be carried out. */
void rtrs_requests_cancel(struct rtrs_path *path);
