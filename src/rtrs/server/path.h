/* One path of a session, within the server. */
#pragma once

#include "rtrs/server/server.h"

/* Owned by its session's loop, and freed when its last connection has closed. */
struct rtrs_path {
	struct list link;
	struct rtrs_session *session;
	uint8_t id[16];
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

/* Idempotent. `why` is for the log, and NULL if it is nothing unusual. */
void rtrs_path_close(struct rtrs_path *path, const char *why);

/* requests.c */
void rtrs_request_arrived(struct rtrs_path *path, struct fabric_conn *conn, uint32_t payload);

/* server.c */
struct rtrs_answer rtrs_server_answer(const struct rtrs_server *server, int error);

/* False if another session has that name, or this one has another. */
bool rtrs_session_take_name(struct rtrs_session *session, const char *name);

/* Counts the end of a path, and frees the session after its last. */
void rtrs_session_drop(struct rtrs_session *session);

/* Tells the service that the requests which it has from this path need not be carried out. */
void rtrs_requests_cancel(struct rtrs_path *path);
