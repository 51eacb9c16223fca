/* Listeners, and the session and the path that a new connection belongs to. */
#include "base/log.h"
#include "base/text.h"
#include "rtrs/server/path.h"

struct portal {
	struct list link;
	struct fabric_listener *listener;
	struct address address;
};

/* Why a connection is rejected. */
struct refusal {
	int error;
	const char *why;
};

struct rtrs_answer rtrs_server_answer(const struct rtrs_server *server, int error)
{
	struct rtrs_answer answer = { to_le16(RTRS_MAGIC), to_le16(RTRS_VERSION),
				      .error = to_le16((uint16_t)error) };

	if (!error) {
		answer.queue_depth = to_le16((uint16_t)server->depth);
		answer.max_io_size = to_le32(RTRS_DATA_BYTES);
		answer.max_hdr_size = to_le32(RTRS_HEADER_BYTES);
	}
	return answer;
}

bool rtrs_session_take_name(struct rtrs_session *session, const char *name)
{
	struct roster *roster = &session->server->roster;
	bool available = !*session->name || strcmp(session->name, name) == 0;

	pthread_mutex_lock(&roster->lock);
	list_for_each (other, &roster->members, struct rtrs_session, member.link)
		available &= other == session || strcmp(other->name, name) != 0;
	if (available)
		text_copy(session->name, sizeof(session->name), name);
	pthread_mutex_unlock(&roster->lock);
	return available;
}

void rtrs_session_drop(struct rtrs_session *session)
{
	if (--session->users)
		return;
	session->server->service->ended(session);
	roster_leave(&session->member);
	free(session);
}

static void evicted(struct task *task)
{
	struct rtrs_session *session = container_of(task, struct rtrs_session, member.eviction);

	list_for_each (path, &session->paths, struct rtrs_path, link)
		rtrs_path_close(path, NULL);
}

/* Returns the session's loop, or NULL. Only if that is the connection's may `*out` be used. */
static struct loop *find_session(struct rtrs_server *server, const struct fabric_conn *conn,
				 const struct rtrs_connect *request, struct rtrs_session **out)
{
	struct rtrs_session *found = NULL;

	pthread_mutex_lock(&server->roster.lock);
	list_for_each (session, &server->roster.members, struct rtrs_session, member.link)
		if (memcmp(session->id, request->session_id, sizeof(session->id)) == 0)
			found = session;
	if (!found && (request->first_conn & 1)) {
		found = must(calloc(1, server->service->session_bytes));
		found->server = server;
		found->peer = conn->peer;
		memcpy(found->id, request->session_id, sizeof(found->id));
		list_init(&found->paths);
		if (!roster_join_locked(&server->roster, &found->member, conn->loop, evicted)) {
			free(found);
			found = NULL;
		}
	}
	struct loop *loop = found && !server->roster.stopping ? found->member.loop : NULL;

	pthread_mutex_unlock(&server->roster.lock);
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
	if (!server->service->admits(server, &conn->peer))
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
	session->users++;
	struct refusal refusal = join_session(session, conn, &request);

	rtrs_session_drop(session);
	return refusal;
}

static void requested(struct fabric_conn *conn)
{
	struct rtrs_server *server = conn->owner;
	struct refusal refusal = admit(server, conn);

	if (!refusal.error)
		return;

	struct rtrs_answer answer = rtrs_server_answer(server, refusal.error);

	log_limited("%s: rejected an RTRS connection: %s", address_text(&conn->peer).text,
		    refusal.why);
	fabric_reject(conn, &answer, sizeof(answer));
}

void rtrs_server_init(struct rtrs_server *server, const struct rtrs_service *service,
		      struct fabric *fabric, unsigned depth)
{
	*server = (struct rtrs_server){ .service = service, .fabric = fabric, .depth = depth };
	roster_init(&server->roster);
	list_init(&server->portals);
}

int rtrs_server_listen(struct rtrs_server *server, const struct fabric_listen_params *where,
		       struct error *err)
{
	struct fabric_listen_params params = *where;
	struct portal *portal = NEW(struct portal);

	params.by_gid = true;
	params.owner = server;
	params.request = requested;
	if (fabric_listen(server->fabric, &params, &portal->listener, err)) {
		free(portal);
		return err->code;
	}
	portal->address = where->address;
	list_append(&server->portals, &portal->link);
	return 0;
}

bool rtrs_server_serves(const struct rtrs_server *server, const struct address *address)
{
	list_for_each (portal, &server->portals, struct portal, link)
		if (address_port(&portal->address) == address_port(address) &&
		    fabric_listener_serves(portal->listener, address))
			return true;
	return false;
}

void rtrs_server_unlisten(struct rtrs_server *server, const struct address *address)
{
	list_for_each (portal, &server->portals, struct portal, link) {
		if (address && !address_same_host(address, &portal->address))
			continue;
		list_remove(&portal->link);
		fabric_listener_close(portal->listener);
		free(portal);
	}
}

void rtrs_server_stop(struct rtrs_server *server)
{
	roster_stop(&server->roster);
	rtrs_server_unlisten(server, NULL);
}
