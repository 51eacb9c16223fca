#include "target/handover.h"

#include "base/text.h"

static const char *const carrier_words[] = { [OVER_TCP] = "tcp", [OVER_RDMA] = "rdma" };

/* Declares `conn`, and acts as its loop. No loop can change the list meanwhile. */
// NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot have them.
#define for_each_conn(conn, target)                                            \
	list_for_each (conn, &(target)->connections, struct target_conn, link) \
		if (loop_halt_enter(conn->loop), true)
// NOLINTEND(bugprone-macro-parentheses)

static void leave_conns(const struct target *target)
{
	loop_halt_enter(target->config.main_loop);
}

/* Its loop has yet to give it its socket, so the protocol's part of it is still zeroed. */
static bool is_arriving(const struct target_conn *conn)
{
	return list_linked(&conn->socket.start.link);
}

static const char *obstacle_of(struct target_conn *conn)
{
	return conn->target->ops->handover->obstacle(conn);
}

static bool is_carried(struct target_conn *conn)
{
	return !is_arriving(conn) && !conn->closing && !obstacle_of(conn);
}

void target_list_obstacles(struct target *target, json_t *list)
{
	for_each_conn (conn, target) {
		const char *why = is_arriving(conn) || conn->closing ? NULL : obstacle_of(conn);

		if (why && conn->peer.any.sa_family)
			json_array_append_new(
				list,
				json_pack("{s:s, s:s, s:s}", "protocol",
					  protocol_names[portal_protocol(conn->portal)], "address",
					  address_host_text(&conn->peer).text, "reason", why));
	}
	leave_conns(target);
}

int target_check_ends(struct target *target, struct error *err)
{
	const struct target_handover_ops *ops = target->ops->handover;
	int code = 0;

	if (!ops->check_end)
		return 0;
	for_each_conn (conn, target)
		if (!code && !is_arriving(conn) && !conn->closing && obstacle_of(conn))
			code = ops->check_end(conn, err);
	leave_conns(target);
	return code;
}

struct target_conn *target_pause(struct target *target)
{
	const struct target_handover_ops *ops = target->ops->handover;
	struct target_conn *busy = NULL;

	for_each_conn (conn, target) {
		bool carried = is_carried(conn);

		if (carried && !conn->paused) {
			conn->paused = true;
			ops->pause(conn);
		}
		/* An eviction that is on its way would be lost. */
		if (is_arriving(conn) ||
		    (carried && (list_linked(&conn->eviction.link) || !ops->is_at_rest(conn))))
			busy = conn;
	}
	leave_conns(target);
	return busy;
}

void target_resume(struct target *target)
{
	for_each_conn (conn, target) {
		bool resumes = conn->paused && !conn->closing;

		conn->paused = false;
		if (resumes)
			target->ops->handover->resume(conn);
	}
	leave_conns(target);
}

static json_t *save_portal(const struct portal *portal)
{
	const struct portal_config *config = &portal->config;

	return json_pack("{s:s, s:s, s:i, s:b, s:i, s:i}", "carrier",
			 carrier_words[config->carrier], "address",
			 address_host_text(&config->where.address).text, "port",
			 address_port(&config->where.address), "discovery", config->discovery_only,
			 "listener", config->listener, "id", portal->id);
}

static size_t index_of(const struct target *target, const struct portal *wanted)
{
	size_t index = 0;

	list_for_each (portal, &target->portals, struct portal, link) {
		if (portal == wanted)
			return index;
		index++;
	}
	abort();
}

json_t *target_save(struct target *target, struct handover *handover)
{
	const struct target_handover_ops *ops = target->ops->handover;
	json_t *portals = json_array(), *conns = json_array();
	json_t *own = ops->save_target ? ops->save_target(target, handover) : NULL;

	list_for_each (portal, &target->portals, struct portal, link)
		json_array_append_new(portals, save_portal(portal));
	for_each_conn (conn, target)
		if (conn->paused && is_carried(conn))
			json_array_append_new(
				conns,
				must(json_pack("[iio]", (int)index_of(target, conn->portal),
					       loop_pool_index(target->config.loops, conn->loop),
					       ops->save(conn, handover))));
	leave_conns(target);
	return must(json_pack("{s:o*, s:i, s:o, s:o}", "target", own, "threads",
			      loop_pool_size(target->config.loops), "portals", portals,
			      "connections", conns));
}

/* A portal that the new settings lack is made closed, as if it had been closed while in use. */
static struct portal *load_portal(struct target *target, const json_t *saved, struct error *err)
{
	struct portal_config config = { 0 };
	const char *carrier, *address;
	int port, discovery, listener, id;

	if (handover_unpack(saved, "a portal", err, "{s:s, s:s, s:i, s:b, s:i, s:i}", "carrier",
			    &carrier, "address", &address, "port", &port, "discovery", &discovery,
			    "listener", &listener, "id", &id))
		return NULL;

	int choice = text_choice(carrier, carrier_words, CARRIER_COUNT);

	if (choice < 0 || !address_parse(&config.where.address, address) || listener < 0 ||
	    listener >= LISTENERS_MAX) {
		handover_refuse("a portal", err);
		return NULL;
	}
	config.carrier = (enum carrier)choice;
	config.discovery_only = discovery;
	config.listener = (unsigned)listener;
	address_set_port(&config.where.address, (uint16_t)port);
	return target_recall_portal(target, &config, (uint16_t)id);
}

static int load_conns(struct target *target, const json_t *portals, const json_t *conns,
		      bool same_threads, struct handover *handover, struct loop_halt *halt,
		      struct error *err)
{
	struct portal **loaded = NEW_ARRAY(struct portal *, json_array_size(portals));
	unsigned threads = loop_pool_size(target->config.loops);
	int code = 0;

	for (size_t i = 0; !code && i < json_array_size(conns); i++) {
		unsigned portal, thread;
		json_t *saved;

		if ((code = handover_unpack(json_array_get(conns, i), "a connection", err, "[iio]",
					    &portal, &thread, &saved)))
			break;
		if (portal >= json_array_size(portals)) {
			code = handover_refuse("a connection", err);
		} else if (!loaded[portal] &&
			   !(loaded[portal] =
				     load_portal(target, json_array_get(portals, portal), err))) {
			code = err->code;
		} else {
			struct loop *loop =
				loop_halt_at(halt, (same_threads ? thread : i) % threads);

			loop_halt_enter(loop);
			code = target->ops->handover->load(loaded[portal], loop, saved, handover,
							   err);
			leave_conns(target);
		}
	}
	free(loaded);
	return code;
}

int target_load(struct target *target, const json_t *saved, struct handover *handover,
		struct loop_halt *halt, struct error *err)
{
	const struct target_handover_ops *ops = target->ops->handover;
	json_t *own = NULL, *portals, *conns;
	unsigned threads;

	if (handover_unpack(saved, "a target", err, "{s?o, s:i, s:o, s:o}", "target", &own,
			    "threads", &threads, "portals", &portals, "connections", &conns))
		return err->code;
	if (own && ops->load_target && ops->load_target(target, own, handover, err))
		return err->code;
	target->is_loading = true;

	int code = load_conns(target, portals, conns,
			      threads == loop_pool_size(target->config.loops), handover, halt, err);

	target->is_loading = false;
	list_for_each (conn, &target->connections, struct target_conn, link)
		conn->paused = true;
	return code;
}
