/* Sets a path up: two connections, one after the other, and then the info exchange. */
#include "rtrs/client/path.h"

#include "base/text.h"

#include <stdio.h>

#define DESCRIPTORS_MAX 4096
#define CONTROL_RECEIVES 4
#define BUDGET_FOR_FULL_DEPTH (64 * MIB)
#define HEADER_BYTES_MIN 512

static unsigned slots_wanted(void)
{
	return fabric_pinned_budget() >= BUDGET_FOR_FULL_DEPTH ? RTRS_CLIENT_DEPTH_MAX : RTRS_DEPTH;
}

void rtrs_route_id(const struct rtrs_route *route, uint8_t id[16])
{
	memcpy(id, route->client->session_id, 16);
	id[3] ^= (uint8_t)(route - route->client->routes + 1);
}

void rtrs_client_path_fail(struct rtrs_client_path *path, int code, const char *why)
{
	if (path->state == PATH_CLOSING)
		return;
	path->state = PATH_CLOSING;
	error_format(&path->error, code, "%s", why);
	timer_stop(&path->deadline);
	timer_stop(&path->heartbeat.timer);
	for (int cid = 0; cid < CONNECTIONS; cid++)
		if (path->conns[cid])
			fabric_close(path->conns[cid]);
}

static void fell_silent(struct rtrs_heartbeat *heartbeat)
{
	rtrs_client_path_fail(container_of(heartbeat, struct rtrs_client_path, heartbeat),
			      -ETIMEDOUT, "the server stopped answering heartbeats");
}

static void never_joined(struct timer *timer)
{
	rtrs_client_path_fail(container_of(timer, struct rtrs_client_path, deadline), -ETIMEDOUT,
			      "the server did not answer in time");
}

static uint64_t chunk_bytes(const struct rtrs_answer *answer)
{
	return (uint64_t)from_le32(answer->max_io_size) + from_le32(answer->max_hdr_size);
}

static bool take_chunks(struct rtrs_client_path *path, const struct fabric_message *message)
{
	uint64_t each = chunk_bytes(&path->answer), chunk = 0;
	struct rtrs_info_response response;
	struct rtrs_descriptor descriptor;

	memcpy(&response, message->data, sizeof(response));
	size_t count = from_le16(response.count);

	if (message->length < sizeof(response) + count * sizeof(descriptor) ||
	    from_le16(response.type) != RTRS_INFO_RESPONSE)
		return false;
	for (size_t i = 0; i < count; i++) {
		memcpy(&descriptor, message->data + sizeof(response) + i * sizeof(descriptor),
		       sizeof(descriptor));
		uint64_t held = from_le32(descriptor.length) / each;

		if (!held || from_le32(descriptor.length) % each)
			return false;
		for (uint64_t at = 0; at < held && chunk + at < path->slot_count; at++)
			path->slots[chunk + at] = (struct rtrs_slot){
				path, .address = from_le64(descriptor.address) + at * each,
				.key = from_le32(descriptor.key)
			};
		chunk += held;
	}
	return chunk == from_le16(path->answer.queue_depth);
}

static void joined(struct rtrs_client_path *path)
{
	path->state = PATH_LIVE;
	path->was_live = true;
	timer_stop(&path->deadline);
	rtrs_heartbeat_start(&path->heartbeat, path->conns[CONTROL],
			     path->route->client->heartbeat_ms, fell_silent);
	rtrs_heartbeat_probe(&path->heartbeat);
	rtrs_client_path_up(path);
}

static void received(struct fabric_conn *conn, struct fabric_message *message)
{
	struct rtrs_client_path *path = conn->owner;
	uint32_t immediate;

	path->heartbeat.heard = true;
	if (path->state == PATH_JOINING) {
		if (conn == path->conns[CONTROL] && path->info_op.length &&
		    take_chunks(path, message))
			joined(path);
		else
			rtrs_client_path_fail(path, -EPROTO, "the server's chunks do not add up");
	} else if (!rtrs_signal_read(conn, message, &immediate)) {
		rtrs_client_path_fail(path, -EPROTO, "the server sent a message with no immediate");
	} else if (immediate >> RTRS_PAYLOAD_BITS == RTRS_RESPONSE) {
		rtrs_client_answered(path, message, immediate & RTRS_PAYLOAD_MASK);
	} else if (!rtrs_heartbeat_take(&path->heartbeat, immediate)) {
		rtrs_client_path_fail(path, -EPROTO,
				      "the server sent an unknown kind of immediate");
	}
	fabric_release(conn, message);
}

/* Takes the server's connect response. Returns what is wrong with it, or NULL. */
static const char *take_answer(struct rtrs_client_path *path, const struct fabric_conn *conn)
{
	struct rtrs_answer *answer = &path->answer;

	memcpy(answer, conn->greeting.data, sizeof(*answer));
	unsigned depth = from_le16(answer->queue_depth);

	if (conn->greeting.length < sizeof(*answer) ||
	    !rtrs_speaks(answer->magic, answer->version) || from_le16(answer->error))
		return "the peer does not speak RTRS 2 on this port";
	if (!conn->carries_immediates && !(answer->additions & RTRS_IMMEDIATES_IN_SENDS))
		return "Linux's RTRS needs immediate data, which iWARP does not have; use RoCE, "
		       "InfiniBand or rxe";
	if (!depth || from_le32(answer->max_io_size) < 4 * KIB ||
	    from_le32(answer->max_hdr_size) < HEADER_BYTES_MIN ||
	    chunk_bytes(answer) > 1U << rtrs_offset_bits(depth))
		return "the server's chunks have an impossible size or number";
	path->slot_count = MIN(path->slot_count, depth);
	return NULL;
}

static void ask_for_chunks(struct rtrs_client_path *path)
{
	struct rtrs_info_request *request = (struct rtrs_info_request *)path->buffers.data;

	request->type = to_le16(RTRS_INFO_REQUEST);
	rtrs_own_session_name(request->name, path->route->client->session_id);
	path->info_op = (struct fabric_op){ .data = request, .length = sizeof(*request) };
	fabric_send(path->conns[CONTROL], &path->info_op);
}

static void dial(struct rtrs_client_path *path, uint16_t cid);

static void established(struct fabric_conn *conn)
{
	struct rtrs_client_path *path = conn->owner;

	if (conn == path->conns[CALLS]) {
		ask_for_chunks(path);
		return;
	}

	const char *fault = take_answer(path, conn);

	if (fault)
		rtrs_client_path_fail(path, -EPROTO, fault);
	else
		dial(path, CALLS);
}

static void rejected(struct rtrs_client_path *path, const struct fabric_conn *conn)
{
	struct rtrs_answer answer = { 0 };
	struct error err;

	memcpy(&answer, conn->greeting.data, MIN(conn->greeting.length, sizeof(answer)));
	int error = -(int16_t)from_le16(answer.error);

	error_format(&err, error == EACCES ? -EACCES : -ECONNREFUSED, "%s: %s", conn->error.text,
		     !rtrs_speaks(answer.magic, answer.version) ? "it does not serve RNBD there"
		     : error == EACCES ? "it does not admit this address; see its --allow"
		     : error == EEXIST ? "another path joins the same two addresses"
		     : error == ENXIO  ? "it does not know the session"
		     : error == ENOMEM ? "it is short of memory; see its log"
				       : "it still has the path's earlier connections");
	rtrs_client_path_fail(path, err.code, err.text);
}

static void closing(struct fabric_conn *conn)
{
	if (conn->cause == FABRIC_EV_REJECTED)
		rejected(conn->owner, conn);
	else
		rtrs_client_path_fail(conn->owner, conn->error.code, conn->error.text);
}

static void closed(struct fabric_conn *conn)
{
	struct rtrs_client_path *path = conn->owner;
	struct rtrs_client *client = path->route->client;

	if (--path->conns_open)
		return;
	for (unsigned chunk = 0; chunk < client->depth; chunk++)
		if (client->calls[chunk] && client->calls[chunk]->path == path)
			client->calls[chunk]->path = NULL;
	rtrs_client_path_down(path->route, path->was_live, &path->error);
	fabric_region_destroy(&path->buffers);
	free(path);
}

static void dial(struct rtrs_client_path *path, uint16_t cid)
{
	static const struct fabric_conn_ops ops = { established, received, closing, closed, NULL };
	struct rtrs_client *client = path->route->client;
	struct fabric_params params = {
		.ops = &ops,
		.owner = path,
		.receive_depth = cid == CONTROL ? CONTROL_RECEIVES : path->slot_count,
		.receive_bytes = cid == CONTROL
					 ? sizeof(struct rtrs_info_response) +
						   DESCRIPTORS_MAX * sizeof(struct rtrs_descriptor)
					 : RTRS_SIGNAL_BYTES,
		.send_depth = cid == CONTROL ? CONTROL_RECEIVES : 2 * path->slot_count,
		.region = &path->buffers,
	};

	path->greeting.cid = to_le16(cid);
	fabric_private_set(&params.greeting, &path->greeting, sizeof(path->greeting));
	path->conns_open++;
	path->conns[cid] =
		fabric_connect(client->fabric, client->loop, &path->route->address, &params);
}

void rtrs_route_connect(struct rtrs_route *route)
{
	struct rtrs_client *client = route->client;
	struct rtrs_client_path *path = NEW(struct rtrs_client_path);

	path->route = route;
	path->slot_count = slots_wanted();
	path->greeting = (struct rtrs_connect){
		.magic = to_le16(RTRS_MAGIC),
		.version = to_le16(RTRS_VERSION),
		.cid_num = to_le16(CONNECTIONS),
		.reconnects = to_le16((*client->reconnects)++),
		/*
		 * Only a new session may be created: a server that forgot it also forgot its open
		 * devices.
		 */
		.first_conn = !client->is_ready,
		.additions = RTRS_IMMEDIATES_IN_SENDS,
	};
	memcpy(path->greeting.session_id, client->session_id, sizeof(path->greeting.session_id));
	rtrs_route_id(route, path->greeting.path_id);
	if (!fabric_region_create(&path->buffers, path->slot_count * RTRS_CHUNK_BYTES)) {
		free(path);
		rtrs_client_path_down(
			route, false,
			&(struct error){ -ENOMEM, "there is no memory for a path's buffers" });
		return;
	}
	route->path = path;
	path->deadline.expired = never_joined;
	timer_start(client->loop, &path->deadline, RTRS_SETUP_MS);
	dial(path, CONTROL);
}
