/* The session and the path that a new connection belongs to. */
#include "base/log.h"
#include "base/text.h"
#include "rtrs/server/path.h"

/* Why a connection is rejected. */
struct refusal {
	int error;
	const char *why;
};

struct rtrs_answer rtrs_server_answer(unsigned depth, int error)
{
	struct rtrs_answer answer = { to_le16(RTRS_MAGIC), to_le16(RTRS_VERSION),
				      .error = to_le16((uint16_t)error) };

	if (!error) {
		answer.queue_depth = to_le16((uint16_t)depth);
		answer.max_io_size = to_le32(RTRS_DATA_BYTES);
		answer.max_hdr_size = to_le32(RTRS_HEADER_BYTES);
	}
	return answer;
}

bool rtrs_session_take_name(struct rtrs_session *session, const char *name)
{
	struct rtrs_server *server = session->server;
	uint64_t key = hash_text(HASH_START, name);
	bool available = true;

	if (*session->name)
		return strcmp(session->name, name) == 0;
	pthread_mutex_lock(&server->base.lock);
	hash_for_each (other, &server->by_name, key, struct rtrs_session, by_name)
		available &= strcmp(other->name, name) != 0;
	if (available) {
		text_copy(session->name, sizeof(session->name), name);
		hash_insert(&server->by_name, &session->by_name, key);
	}
	pthread_mutex_unlock(&server->base.lock);
	return available;
}

void rtrs_session_drop(struct rtrs_session *session)
{
	if (!--session->base.outstanding)
		target_conn_end(&session->base);
}

static void close_session(struct target_conn *base)
{
	struct rtrs_session *session = container_of(base, struct rtrs_session, base);

	list_for_each (path, &session->paths, struct rtrs_path, link)
		rtrs_path_close(path, NULL);
}

void rtrs_session_close(struct rtrs_session *session)
{
	target_conn_close(&session->base, NULL);
	close_session(&session->base);
}

static void release_session(struct target_conn *base)
{
	struct rtrs_session *session = container_of(base, struct rtrs_session, base);

	session->server->service->ended(session);
	pthread_mutex_lock(&base->target->lock);
	hash_remove(&session->server->by_id, &session->by_id);
	hash_remove(&session->server->by_name, &session->by_name);
	pthread_mutex_unlock(&base->target->lock);
}

/* A session is never started: each path has its own deadline, and its own chunks for buffers. */
const struct target_conn_ops rtrs_session_ops = {
	.noun = "an RTRS session",
	.close = close_session,
	.drained = target_conn_free,
	.release = release_session,
};

static uint64_t id_key(const uint8_t *id)
{
	return hash_bytes(HASH_START, id, RTRS_ID_BYTES);
}

struct rtrs_session *rtrs_session_create(struct portal *portal, struct loop *loop,
					 const uint8_t *id, const struct address *peer)
{
	struct rtrs_server *server = container_of(portal->target, struct rtrs_server, base);
	struct target_conn *base =
		target_conn_admit_locked(portal, loop, server->service->session_bytes);

	if (!base)
		return NULL;

	struct rtrs_session *session = container_of(base, struct rtrs_session, base);

	base->peer = *peer;
	session->server = server;
	session->depth = server->depth;
	memcpy(session->id, id, sizeof(session->id));
	list_init(&session->paths);
	hash_insert(&server->by_id, &session->by_id, id_key(id));
	return session;
}

/* Returns the session's loop, or NULL. Only if that is the connection's may `*out` be used. */
static struct loop *find_session(struct rtrs_server *server, const struct fabric_conn *conn,
				 const struct rtrs_connect *request, struct rtrs_session **out)
{
	struct rtrs_session *found = NULL;

	pthread_mutex_lock(&server->base.lock);
	hash_for_each (session, &server->by_id, id_key(request->session_id), struct rtrs_session,
		       by_id)
		if (memcmp(session->id, request->session_id, sizeof(session->id)) == 0)
			found = session;
	if (!found && (request->first_conn & 1))
		found = rtrs_session_create(conn->owner, conn->loop, request->session_id,
					    &conn->peer);

	const struct portal *portal = conn->owner;
	struct loop *loop =
		found && portal->open && !server->base.stopping ? found->base.loop : NULL;

	pthread_mutex_unlock(&server->base.lock);
	*out = found;
	return loop;
}

static bool same_addresses(const struct rtrs_path *path, const struct fabric_conn *conn)
{
	return address_same_host(&path->local, &conn->local) &&
	       address_same_host(&path->peer, &conn->peer);
}

static struct refusal join_path(struct rtrs_path *path, struct fabric_conn *conn,
				const struct rtrs_connect *request)
{
	unsigned cid = from_le16(request->cid);

	if (path->state != PATH_JOINING || path->reconnects != from_le16(request->reconnects))
		return (struct refusal){ -ECONNRESET, "its path is set up already" };
	if (path->conn_count != from_le16(request->cid_num) || path->conns[cid] ||
	    !same_addresses(path, conn) || path->provider != conn->provider)
		return (struct refusal){ -ECONNRESET,
					 "it does not fit its path's other connections" };
	rtrs_path_accept(path, conn, cid);
	return (struct refusal){ 0 };
}

static struct refusal join_session(struct rtrs_session *session, struct fabric_conn *conn,
				   const struct rtrs_connect *request)
{
	unsigned count = 0;
	bool duplicate = false;

	list_for_each (path, &session->paths, struct rtrs_path, link) {
		if (memcmp(path->id, request->path_id, sizeof(path->id)) != 0) {
			duplicate |= same_addresses(path, conn);
			count++;
		} else if ((int16_t)(from_le16(request->reconnects) - path->reconnects) > 0) {
			rtrs_path_close(path, NULL); /* Its client has given up on it. */
		} else {
			return join_path(path, conn, request);
		}
	}
	if (duplicate)
		return (struct refusal){ -EEXIST,
					 "its session has a path between these addresses" };
	if (count == RTRS_PATHS_MAX)
		return (struct refusal){ -ECONNRESET, "its session has 128 paths" };

	struct rtrs_path *path = rtrs_path_create(session, conn, request);

	return path ? join_path(path, conn, request)
		    : (struct refusal){ -ENOMEM, "there is no memory for its chunks" };
}

static struct refusal admit(struct rtrs_server *server, struct fabric_conn *conn)
{
	struct rtrs_session *session;
	struct rtrs_connect request;

	memcpy(&request, conn->greeting.data, sizeof(request));
	if (conn->greeting.length < sizeof(request) || !rtrs_speaks(request.magic, request.version))
		return (struct refusal){ -ECONNRESET, "it does not speak RTRS 2" };
	if (!target_admits_address(&server->base, &conn->peer))
		return (struct refusal){ -EACCES, "--allow does not list its address" };
	if (from_le16(request.cid_num) > RTRS_CONNECTIONS_MAX ||
	    from_le16(request.cid) >= from_le16(request.cid_num))
		return (struct refusal){ -ECONNRESET, "its connection ID or count is impossible" };
	if (!conn->carries_immediates && !(request.additions & RTRS_IMMEDIATES_IN_SENDS))
		return (struct refusal){
			-EOPNOTSUPP, "Linux's RTRS needs immediate data, which iWARP does not "
				     "have; use RoCE, InfiniBand or rxe, or connect by NVMe or iSER"
		};

	struct loop *loop = find_session(server, conn, &request, &session);

	if (!loop)
		return (struct refusal){ -ENXIO, "its session is unknown" };
	if (loop != conn->loop) {
		fabric_move(conn, loop);
		return (struct refusal){ 0 };
	}
	if (session->base.closing)
		return (struct refusal){ -ECONNRESET, "its session is closing" };
	if (session->base.paused && fabric_obstacle(conn))
		return (struct refusal){ -ECONNRESET,
					 "its session is being handed to a new server" };
	session->base.outstanding++;
	struct refusal refusal = join_session(session, conn, &request);

	rtrs_session_drop(session);
	return refusal;
}

void rtrs_server_requested(struct fabric_conn *conn)
{
	const struct portal *portal = conn->owner;
	struct rtrs_server *server = container_of(portal->target, struct rtrs_server, base);
	struct refusal refusal = admit(server, conn);

	if (!refusal.error)
		return;

	struct rtrs_answer answer = rtrs_server_answer(0, refusal.error);

	log_limited("%s: rejected an RTRS connection: %s", address_text(&conn->peer).text,
		    refusal.why);
	fabric_reject(conn, &answer, sizeof(answer));
}

void rtrs_server_init(struct target *target, const struct rtrs_service *service)
{
	struct rtrs_server *server = container_of(target, struct rtrs_server, base);

	server->service = service;
	server->depth = target->config.session_depth;
}
