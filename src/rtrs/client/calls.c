/* Calls: the choice of a path, the request in its chunk, and the response. */
#include "rtrs/client/path.h"

static uint64_t cost(const struct rtrs_client_path *path, enum rtrs_policy policy)
{
	if (policy == RTRS_LOWEST_LATENCY)
		return path->heartbeat.latency_ns ? path->heartbeat.latency_ns : UINT64_MAX;
	return policy == RTRS_FEWEST_IN_FLIGHT ? path->in_flight : 0;
}

/* The live path with the lowest cost. Ties go round-robin. */
static struct rtrs_client_path *choose(struct rtrs_client *client)
{
	struct rtrs_route *best = NULL;

	for (unsigned i = 1; i <= client->route_count; i++) {
		struct rtrs_route *route =
			&client->routes[(client->last_route + i) % client->route_count];

		if (rtrs_route_live(route) &&
		    (!best || cost(route->path, client->policy) < cost(best->path, client->policy)))
			best = route;
	}
	if (!best)
		return NULL;
	client->last_route = (unsigned)(best - client->routes);
	return best->path;
}

/*
 * What we sent on a lost path may still be on its way. The fence makes the server close that path
 * before it sees anything that follows here. A path that is back has replaced its predecessor.
 */
static void send_fences(struct rtrs_client_path *path)
{
	struct rtrs_client *client = path->route->client;
	uint8_t id[16];

	for (unsigned i = 0; i < client->route_count && (path->answer.additions & RTRS_FENCES);
	     i++) {
		if (!(path->fences_owed & 1U << i) || rtrs_route_live(&client->routes[i]))
			continue;
		if (path->fences[i].busy) {
			rtrs_client_path_fail(path, -ETIMEDOUT, "it has stopped sending");
			return;
		}
		rtrs_route_id(&client->routes[i], id);
		rtrs_signal_send(&path->fences[i], path->conns[CALLS], (struct rtrs_transfer){ 0 },
				 rtrs_immediate(RTRS_FENCE, rtrs_path_tag(id)));
	}
	path->fences_owed = 0;
}

static void finish_if_whole(struct rtrs_slot *slot)
{
	struct rtrs_client_path *path = slot->path;
	struct rtrs_client *client = path->route->client;
	unsigned chunk = (unsigned)(slot - path->slots);
	struct rtrs_call *call = client->calls[chunk];

	if (!slot->answered || slot->request.busy)
		return;
	if (call->is_read && call->length && !slot->status)
		memcpy(call->data, path->buffers.data + chunk * RTRS_CHUNK_BYTES, call->length);
	slot->answered = false;
	path->in_flight--;
	client->calls[chunk] = NULL;
	client->free_chunks[client->free_count++] = chunk;
	call->done(call, slot->status);
}

static void request_left(struct rtrs_signal *signal, int status)
{
	finish_if_whole(container_of(signal, struct rtrs_slot, request));
}

static void send_call(struct rtrs_client_path *path, unsigned chunk)
{
	struct rtrs_call *call = path->route->client->calls[chunk];
	struct rtrs_slot *slot = &path->slots[chunk];
	uint8_t *buffer = path->buffers.data + chunk * RTRS_CHUNK_BYTES;
	uint32_t start = call->is_read ? call->length : 0,
		 offset = call->length + call->message_length;
	struct rtrs_header header = {
		.type = to_le16(call->is_read ? RTRS_READ : RTRS_WRITE),
		.message_length = to_le16(call->message_length),
		.count = to_le16(call->length > 0),
		.buffer = { to_le64(path->buffers.address + chunk * RTRS_CHUNK_BYTES),
			    to_le32(path->buffers.key), to_le32(call->length) },
	};
	uint32_t header_bytes = !call->is_read ? RTRS_WRITE_HEADER_BYTES
				: call->length ? sizeof(header)
					       : RTRS_READ_HEADER_BYTES;

	if (path->fences_owed)
		send_fences(path);
	if (!call->is_read && call->length)
		memcpy(buffer, call->data, call->length);
	memcpy(buffer + call->length, call->message, call->message_length);
	memcpy(buffer + offset, &header, header_bytes);
	call->path = path;
	path->in_flight++;
	slot->request.done = request_left;
	rtrs_signal_send(&slot->request, path->conns[CALLS],
			 (struct rtrs_transfer){ buffer + start, offset + header_bytes - start,
						 slot->key, slot->address + start },
			 chunk << rtrs_offset_bits(from_le16(path->answer.queue_depth)) | offset);
}

static void send_if_possible(struct rtrs_client *client, unsigned chunk)
{
	struct rtrs_client_path *path = choose(client);

	if (path)
		send_call(path, chunk);
}

void rtrs_client_call(struct rtrs_client *client, struct rtrs_call *call)
{
	assert(client->free_count && call->length <= client->data_bytes);
	unsigned chunk = client->free_chunks[--client->free_count];

	call->path = NULL;
	client->calls[chunk] = call;
	send_if_possible(client, chunk);
}

void rtrs_client_resend(struct rtrs_client *client)
{
	for (unsigned chunk = 0; chunk < client->depth; chunk++)
		if (client->calls[chunk] && !client->calls[chunk]->path)
			send_if_possible(client, chunk);
}

static bool take_new_key(struct rtrs_slot *slot, const struct fabric_message *message,
			 unsigned chunk)
{
	struct rtrs_new_key fresh;

	memcpy(&fresh, message->data, sizeof(fresh));
	slot->key = from_le32(fresh.key);
	return message->length == sizeof(fresh) && from_le16(fresh.type) == RTRS_NEW_KEY &&
	       from_le16(fresh.chunk) == chunk;
}

void rtrs_client_answered(struct rtrs_client_path *path, const struct fabric_message *message,
			  uint32_t payload)
{
	struct rtrs_client *client = path->route->client;
	unsigned chunk = payload & ((1U << RTRS_ERRNO_SHIFT) - 1);

	if (chunk >= client->depth || !client->calls[chunk] || client->calls[chunk]->path != path ||
	    path->slots[chunk].answered) {
		rtrs_client_path_fail(path, -EPROTO,
				      "the server answered a request that was not sent");
		return;
	}

	struct rtrs_slot *slot = &path->slots[chunk];

	if ((from_le32(path->answer.flags) & RTRS_NEW_KEYS) &&
	    !take_new_key(slot, message, chunk)) {
		rtrs_client_path_fail(path, -EPROTO, "the server sent no new key for a chunk");
		return;
	}
	slot->answered = true;
	slot->status = -(int)(payload >> RTRS_ERRNO_SHIFT);
	finish_if_whole(slot);
}
