/*
 * RTRS sessions in an upgrade. A request's data has come before the request does, so each goes on
 * to its response and none is saved. What has come of later ones is in the chunks, which travel.
 */
#include "rtrs/server/path.h"

#define SESSION "an RTRS session"
#define PATH "an RTRS path"

/* Declares `conn`, for each connection that has joined the path. */
// NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot have them.
#define for_each_conn(conn, path)                            \
	for (struct fabric_conn **at = (path)->conns, *conn; \
	     at < (path)->conns + (path)->conn_count; at++)  \
		if ((conn = *at))
// NOLINTEND(bugprone-macro-parentheses)

static struct rtrs_session *session_of(struct target_conn *base)
{
	return container_of(base, struct rtrs_session, base);
}

/* A client resends the requests of a lost path on its others, so a session goes whole or not at
 * all. */
static const char *obstacle(struct target_conn *base)
{
	const char *why;

	list_for_each (path, &session_of(base)->paths, struct rtrs_path, link)
		for_each_conn (conn, path)
			if ((why = fabric_obstacle(conn)))
				return why;
	return NULL;
}

/*
 * Linux's rnbd-client (6.12) fails all I/O from the loss of its last path until it reconnects,
 * which it does after 30 s. Our own client waits instead.
 */
static int check_end(struct target_conn *base, struct error *err)
{
	const struct rtrs_session *session = session_of(base);
	char own_name[RTRS_NAME_BYTES];

	rtrs_own_session_name(own_name, session->id);
	if (!*session->name || strcmp(session->name, own_name) == 0)
		return 0;
	return error_set(
		err, -EBUSY,
		"the RNBD host %s is on an RDMA device, and its I/O would fail for the 30 s "
		"that Linux takes to reconnect; unmap its devices first",
		address_host_text(&base->peer).text);
}

/* A paused path hears nothing, and that is no fault of its client's. */
static void pause_session(struct target_conn *base)
{
	list_for_each (path, &session_of(base)->paths, struct rtrs_path, link) {
		timer_stop(&path->heartbeat.timer);
		for_each_conn (conn, path)
			fabric_pause(conn);
	}
}

static bool is_at_rest(struct target_conn *base)
{
	unsigned open = 0;

	list_for_each (path, &session_of(base)->paths, struct rtrs_path, link) {
		for_each_conn (conn, path)
			if (!fabric_is_at_rest(conn))
				return false;
		if (!rtrs_requests_idle(path))
			return false;
		open++;
	}
	/* A closed path's last write has to end before its copy on another path can begin. */
	return open == base->outstanding;
}

static void resume(struct target_conn *base)
{
	list_for_each (path, &session_of(base)->paths, struct rtrs_path, link) {
		if (path->state == PATH_LIVE)
			timer_start(base->loop, &path->heartbeat.timer, path->heartbeat.period_ms);
		for_each_conn (conn, path)
			fabric_resume(conn);
	}
}

static json_t *save_path(const struct rtrs_path *path, struct handover *handover)
{
	const struct rtrs_heartbeat *heartbeat = &path->heartbeat;
	bool live = path->state == PATH_LIVE;
	json_t *conns = json_array();

	for (unsigned cid = 0; cid < path->conn_count; cid++)
		json_array_append_new(
			conns, path->conns[cid] ? fabric_save(path->conns[cid], NULL, 0, handover)
						: json_null());
	return must(json_pack("{s:o, s:i, s:o, s:o, s:o*, s:o*}", "id",
			      handover_put_data(handover, path->id, sizeof(path->id)), "reconnects",
			      path->reconnects, "chunks",
			      fabric_region_save(&path->chunks, handover), "connections", conns,
			      "joining", live ? NULL : json_true(), "missed",
			      live && !heartbeat->heard ? json_integer(heartbeat->missed) : NULL));
}

static json_t *save(struct target_conn *base, struct handover *handover)
{
	struct rtrs_session *session = session_of(base);
	json_t *paths = json_array();

	list_for_each (path, &session->paths, struct rtrs_path, link)
		json_array_append_new(paths, save_path(path, handover));
	/* A name need not be UTF-8. */
	return must(json_pack("{s:o, s:o, s:s, s:i, s:i, s:o, s:o}", "id",
			      handover_put_data(handover, session->id, sizeof(session->id)), "name",
			      handover_put_data(handover, session->name, strlen(session->name)),
			      "peer", address_host_text(&base->peer).text, "port",
			      address_port(&base->peer), "depth", session->depth, "paths", paths,
			      "service", session->server->service->save(session, handover)));
}

static int load_conns(struct rtrs_path *path, const json_t *conns, struct handover *handover,
		      struct error *err)
{
	const struct target_conn *base = &path->session->base;
	struct fabric_params params = { &rtrs_path_conn_ops, path, .region = &path->chunks };

	for (unsigned cid = 0; cid < path->conn_count; cid++) {
		const json_t *saved = json_array_get(conns, cid);

		if (json_is_null(saved))
			continue;
		if (fabric_load(base->target->config.fabric, base->loop, &params, saved, handover,
				&path->conns[cid], err))
			return err->code;
		path->local = path->conns[cid]->local;
		path->peer = path->conns[cid]->peer;
		path->provider = path->conns[cid]->provider;
		path->conns_open++;
	}
	return 0;
}

static int load_path(struct rtrs_session *session, const json_t *saved, struct handover *handover,
		     struct error *err)
{
	json_t *id, *chunks, *conns;
	json_int_t reconnects, missed = -1;
	int joining = false;

	if (handover_unpack(saved, PATH, err, "{s:o, s:I, s:o, s:o, s?b, s?I}", "id", &id,
			    "reconnects", &reconnects, "chunks", &chunks, "connections", &conns,
			    "joining", &joining, "missed", &missed))
		return err->code;
	if (!json_array_size(conns) || json_array_size(conns) > RTRS_CONNECTIONS_MAX ||
	    reconnects < 0 || reconnects > UINT16_MAX || missed < -1 || missed >= RTRS_MISSED_MAX)
		return handover_refuse(PATH, err);

	struct rtrs_path *path = rtrs_path_add(session, (unsigned)json_array_size(conns));

	path->reconnects = (uint16_t)reconnects;
	path->state = joining ? PATH_JOINING : PATH_LIVE;
	if (fabric_region_load(&path->chunks, session->depth * RTRS_CHUNK_BYTES, chunks, handover,
			       err) ||
	    load_conns(path, conns, handover, err))
		return err->code;
	if (!handover_copy(handover, id, path->id, sizeof(path->id)) ||
	    path->conns_open < (joining ? 1 : path->conn_count))
		return handover_refuse(PATH, err);
	rtrs_path_watch(path);
	path->heartbeat.heard = missed < 0;
	path->heartbeat.missed = (unsigned)MAX(missed, 0);
	return 0;
}

static bool load_name(struct rtrs_session *session, const json_t *saved, struct handover *handover)
{
	char name[RTRS_NAME_BYTES] = "";
	size_t length;
	const void *bytes = handover_bytes(handover, saved, &length);

	if (!bytes || length >= sizeof(name))
		return false;
	memcpy(name, bytes, length);
	return !*name || rtrs_session_take_name(session, name);
}

static int load(struct portal *portal, struct loop *loop, const json_t *saved,
		struct handover *handover, struct error *err)
{
	json_t *saved_id, *name, *paths, *service;
	json_int_t port, depth;
	uint8_t id[RTRS_ID_BYTES];
	const char *host;
	struct address peer;

	if (handover_unpack(saved, SESSION, err, "{s:o, s:o, s:s, s:I, s:I, s:o, s:o}", "id",
			    &saved_id, "name", &name, "peer", &host, "port", &port, "depth", &depth,
			    "paths", &paths, "service", &service))
		return err->code;
	if (!handover_copy(handover, saved_id, id, sizeof(id)) || !address_parse(&peer, host) ||
	    port < 0 || port > UINT16_MAX || depth < 1 || depth > RTRS_DEPTH_MAX ||
	    !json_array_size(paths) || json_array_size(paths) > RTRS_PATHS_MAX)
		return handover_refuse(SESSION, err);
	address_set_port(&peer, (uint16_t)port);
	pthread_mutex_lock(&portal->target->lock);

	struct rtrs_session *session = rtrs_session_create(portal, loop, id, &peer);

	pthread_mutex_unlock(&portal->target->lock);
	if (!session || !load_name(session, name, handover))
		return handover_refuse(SESSION, err);
	session->depth = (unsigned)depth;
	for (size_t i = 0; i < json_array_size(paths); i++)
		if (load_path(session, json_array_get(paths, i), handover, err))
			return err->code;
	return session->server->service->load(session, service, handover, err);
}

const struct target_handover_ops rtrs_handover_ops = {
	.obstacle = obstacle,
	.check_end = check_end,
	.pause = pause_session,
	.is_at_rest = is_at_rest,
	.save = save,
	.load = load,
	.resume = resume,
};
