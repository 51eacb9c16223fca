/* A request, from its chunk to the service and back. Only copies of its headers are read. */
#include "rtrs/server/path.h"

static unsigned chunk_of(const struct rtrs_request *request)
{
	return (unsigned)((size_t)(request->data - request->path->chunks.data) / RTRS_CHUNK_BYTES);
}

static bool has_buffer(const struct rtrs_request *request)
{
	return request->is_read && from_le16(request->header.count) == 1;
}

static bool well_formed(const struct rtrs_request *request, uint32_t offset)
{
	size_t message_length = from_le16(request->header.message_length);

	if (message_length > MIN(offset, RTRS_MESSAGE_MAX) || request->length > RTRS_DATA_BYTES)
		return false;
	if (has_buffer(request))
		return from_le32(request->header.buffer.length) == request->length;
	return !request->is_read || (!from_le16(request->header.count) && !request->length);
}

static void start(struct rtrs_request *request, struct fabric_conn *conn, uint32_t offset)
{
	uint8_t message[RTRS_MESSAGE_MAX] = { 0 };

	memcpy(&request->header, request->data + offset, sizeof(request->header));
	unsigned type = from_le16(request->header.type);
	uint32_t message_length = from_le16(request->header.message_length);

	if (type != RTRS_READ && type != RTRS_WRITE) {
		rtrs_path_close(request->path, "it sent an unknown kind of request");
		return;
	}
	request->state = CHUNK_SERVING;
	request->conn = conn;
	request->is_read = type == RTRS_READ;
	request->length = offset - message_length;
	fabric_hold(conn);
	if (!well_formed(request, offset)) {
		rtrs_respond(request, -EINVAL);
		return;
	}
	memcpy(message, request->data + request->length, message_length);
	request->session->server->service->serve(request, message, message_length);
}

static void responded(struct rtrs_signal *signal, int status)
{
	struct rtrs_request *request = container_of(signal, struct rtrs_request, response);
	struct fabric_conn *next = request->next_conn;

	request->state = CHUNK_FREE;
	request->next_conn = NULL;
	if (next && request->path->state == PATH_LIVE)
		start(request, next, request->next_offset);
}

void rtrs_respond(struct rtrs_request *request, int status)
{
	struct fabric_conn *conn = request->conn;
	const struct rtrs_descriptor *buffer = &request->header.buffer;
	struct rtrs_transfer reply = { 0 };
	enum rtrs_signal_type type = RTRS_RESPONSE;

	if (has_buffer(request) && !status)
		reply = (struct rtrs_transfer){ request->data, request->length,
						from_le32(buffer->key),
						from_le64(buffer->address) };
	if (has_buffer(request) && (from_le16(request->header.flags) & RTRS_INVALIDATE) &&
	    conn->can_invalidate) {
		request->reply = (struct fabric_op){ .data = reply.data,
						     .length = reply.length,
						     .remote_address = reply.address,
						     .key = reply.key };
		request->invalidation =
			(struct fabric_op){ .key = from_le32(buffer->key), .invalidate = true };
		if (reply.length)
			fabric_write(conn, &request->reply);
		fabric_send(conn, &request->invalidation);
		reply = (struct rtrs_transfer){ 0 };
		type = RTRS_RESPONSE_INVALIDATED;
	}
	request->state = CHUNK_ANSWERED;
	request->response.done = responded;
	rtrs_signal_send(
		&request->response, conn, reply,
		rtrs_immediate(type, (uint32_t)-status << RTRS_ERRNO_SHIFT | chunk_of(request)));
	fabric_drop(conn);
}

static struct rtrs_request *request_at(const struct rtrs_path *path, unsigned chunk)
{
	return (struct rtrs_request *)(path->requests +
				       chunk * path->session->server->service->request_bytes);
}

void rtrs_requests_cancel(struct rtrs_path *path)
{
	const struct rtrs_server *server = path->session->server;

	for (unsigned chunk = 0; chunk < path->session->depth; chunk++)
		if (request_at(path, chunk)->state == CHUNK_SERVING)
			server->service->cancel(request_at(path, chunk));
}

bool rtrs_requests_idle(const struct rtrs_path *path)
{
	for (unsigned chunk = 0; chunk < path->session->depth; chunk++)
		if (request_at(path, chunk)->state != CHUNK_FREE)
			return false;
	return true;
}

void rtrs_request_arrived(struct rtrs_path *path, struct fabric_conn *conn, uint32_t payload)
{
	unsigned bits = rtrs_offset_bits(path->session->depth), chunk = payload >> bits;
	uint32_t offset = payload & ((1U << bits) - 1);

	assert(loop_is_current(path->session->base.loop));
	if (chunk >= path->session->depth ||
	    offset > RTRS_CHUNK_BYTES - sizeof(struct rtrs_header)) {
		rtrs_path_close(path, "it named a chunk or an offset that does not exist");
		return;
	}

	struct rtrs_request *request = request_at(path, chunk);

	request->session = path->session;
	request->path = path;
	request->data = path->chunks.data + chunk * RTRS_CHUNK_BYTES;
	if (request->state == CHUNK_FREE) {
		start(request, conn, offset);
	} else if (request->state == CHUNK_ANSWERED && !request->next_conn) {
		request->next_conn = conn;
		request->next_offset = offset;
	} else {
		rtrs_path_close(path, "it used a chunk whose request is not answered yet");
	}
}
