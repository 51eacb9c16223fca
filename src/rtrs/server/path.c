/* A path's connections, its info exchange, and its end. Any connection's failure is the path's. */
#include "rtrs/server/path.h"

#include "base/log.h"

#define HEARTBEAT_MS 5000
#define SEND_DEPTH_MAX 128

void rtrs_path_close(struct rtrs_path *path, const char *why)
{
	if (path->state == PATH_CLOSING)
		return;
	if (why)
		log_limited("%s: closed an RTRS path: %s", address_text(&path->peer).text, why);
	path->state = PATH_CLOSING;
	list_remove(&path->link);
	timer_stop(&path->deadline);
	timer_stop(&path->heartbeat.timer);
	rtrs_requests_cancel(path);
	for (unsigned cid = 0; cid < path->conn_count; cid++)
		if (path->conns[cid])
			fabric_close(path->conns[cid]);
}

static void fell_silent(struct rtrs_heartbeat *heartbeat)
{
	rtrs_path_close(container_of(heartbeat, struct rtrs_path, heartbeat),
			"it was silent for 30 s");
}

static void never_joined(struct timer *timer)
{
	rtrs_path_close(container_of(timer, struct rtrs_path, deadline),
			"it was not set up in time");
}

void rtrs_path_watch(struct rtrs_path *path)
{
	if (path->state == PATH_JOINING)
		timer_start(path->session->base.loop, &path->deadline, RTRS_SETUP_MS);
	else
		rtrs_heartbeat_start(&path->heartbeat, path->conns[0], HEARTBEAT_MS, fell_silent);
}

/* Returns what is wrong with the request, or NULL. */
static const char *exchange_info(struct rtrs_path *path, struct fabric_conn *conn,
				 const struct fabric_message *message)
{
	struct rtrs_info_request request;

	if (conn != path->conns[0] || message->length < sizeof(request))
		return "it sent something before its session's name";
	memcpy(&request, message->data, sizeof(request));
	if (from_le16(request.type) != RTRS_INFO_REQUEST || path->conns_open != path->conn_count)
		return "it asked for chunks out of turn";
	if (!memchr(request.name, 0, sizeof(request.name)) || !*request.name ||
	    strpbrk(request.name, "/."))
		return "its session's name is empty, too long, or has a '/' or a '.'";
	if (!rtrs_session_take_name(path->session, request.name))
		return "another session has its name; give each host a sessname of its own";

	path->info.response = (struct rtrs_info_response){ .type = to_le16(RTRS_INFO_RESPONSE),
							   .count = to_le16(1) };
	path->info.chunks =
		(struct rtrs_descriptor){ to_le64(path->chunks.address), to_le32(path->chunks.key),
					  to_le32((uint32_t)path->chunks.bytes) };
	path->info_op =
		(struct fabric_op){ .header = &path->info, .header_length = sizeof(path->info) };
	fabric_send(conn, &path->info_op);
	path->state = PATH_LIVE;
	timer_stop(&path->deadline);
	rtrs_path_watch(path);
	return NULL;
}

/* One that is still joining has carried no request, and may be the lost one's successor. */
static void fence(struct rtrs_session *session, uint32_t tag)
{
	list_for_each (path, &session->paths, struct rtrs_path, link)
		if (rtrs_path_tag(path->id) == tag && path->state == PATH_LIVE)
			rtrs_path_close(path, NULL);
}

static void received(struct fabric_conn *conn, struct fabric_message *message)
{
	struct rtrs_path *path = conn->owner;
	const char *fault = NULL;
	uint32_t immediate;

	if (path->state == PATH_JOINING)
		fault = exchange_info(path, conn, message);
	else if (!rtrs_signal_read(conn, message, &immediate))
		fault = "it sent a message with no immediate";
	else if (immediate >> RTRS_PAYLOAD_BITS == RTRS_REQUEST)
		rtrs_request_arrived(path, conn, immediate);
	else if (immediate >> RTRS_PAYLOAD_BITS == RTRS_FENCE)
		fence(path->session, immediate & RTRS_PAYLOAD_MASK);
	else if (!rtrs_heartbeat_take(&path->heartbeat, immediate))
		fault = "it sent an unknown kind of immediate";
	path->heartbeat.heard = true;
	fabric_release(conn, message);
	if (fault)
		rtrs_path_close(path, fault);
}

static void established(struct fabric_conn *conn)
{
	struct rtrs_path *path = conn->owner;

	if (path->state == PATH_JOINING)
		rtrs_path_watch(path);
}

static void closing(struct fabric_conn *conn)
{
	rtrs_path_close(conn->owner, fabric_failure_text(conn));
}

/* Each request holds its connection, so none is left by now. */
static void closed(struct fabric_conn *conn)
{
	struct rtrs_path *path = conn->owner;

	if (--path->conns_open)
		return;
	rtrs_session_drop(path->session);
	fabric_region_destroy(&path->chunks);
	free(path->requests);
	free(path->conns);
	free(path);
}

const struct fabric_conn_ops rtrs_path_conn_ops = { established, received, closing, closed, NULL };

void rtrs_path_accept(struct rtrs_path *path, struct fabric_conn *conn, unsigned cid)
{
	unsigned depth = path->session->depth;
	struct rtrs_answer answer = rtrs_server_answer(depth, 0),
			   refusal = rtrs_server_answer(depth, -ENOMEM);
	struct fabric_params params = {
		.ops = &rtrs_path_conn_ops,
		.owner = path,
		.receive_depth = depth + RTRS_SPARE_RECEIVES,
		.receive_bytes = cid ? RTRS_SIGNAL_BYTES : sizeof(struct rtrs_info_request),
		/* A host has a connection for each CPU, and they share one depth. */
		.send_depth =
			CLAMP(3 * depth / MAX(path->conn_count - 1, 1), RTRS_DEPTH, SEND_DEPTH_MAX),
		.region = &path->chunks,
	};

	answer.additions = RTRS_FENCES | (conn->carries_immediates ? 0 : RTRS_IMMEDIATES_IN_SENDS);
	fabric_private_set(&params.greeting, &answer, sizeof(answer));
	fabric_private_set(&params.refusal, &refusal, sizeof(refusal));
	path->conns[cid] = conn;
	path->conns_open++;
	fabric_accept(conn, &params);
	if (path->session->base.paused)
		fabric_pause(conn);
}

struct rtrs_path *rtrs_path_add(struct rtrs_session *session, unsigned conn_count)
{
	struct rtrs_path *path = NEW(struct rtrs_path);

	path->session = session;
	path->conn_count = conn_count;
	path->conns = NEW_ARRAY(struct fabric_conn *, conn_count);
	path->requests = must(calloc(session->depth, session->server->service->request_bytes));
	path->deadline.expired = never_joined;
	list_append(&session->paths, &path->link);
	session->base.outstanding++;
	return path;
}

struct rtrs_path *rtrs_path_create(struct rtrs_session *session, const struct fabric_conn *conn,
				   const struct rtrs_connect *request)
{
	struct fabric_region chunks;

	if (!fabric_region_create_for(&chunks, session->depth * RTRS_CHUNK_BYTES, conn))
		return NULL;

	struct rtrs_path *path = rtrs_path_add(session, from_le16(request->cid_num));

	path->chunks = chunks;
	memcpy(path->id, request->path_id, sizeof(path->id));
	path->reconnects = from_le16(request->reconnects);
	path->local = conn->local;
	path->peer = conn->peer;
	path->provider = conn->provider;
	return path;
}
