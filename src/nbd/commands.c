/* Takes requests in, checks them, and queues them for replies.c. */
#include "nbd/connection.h"

/* NBD agrees on no queue depth, so with this many waiting the socket is left unread. */
#define QUEUED_MAX 1024

static void expect_request(struct stream *stream);

static void pause_input(struct nbd_conn *conn, bool paused)
{
	int code = stream_pause_input(&conn->stream, paused);

	if (code)
		nbd_close(conn, stream_failure_text(code));
}

/* Returns why a command that changes nothing is invalid, or NULL. */
static const char *check(const struct nbd_conn *conn, const struct nbd_command *command)
{
	bool is_read = command->type == NBD_CMD_READ;
	unsigned allowed = NBD_CMD_FLAG_FUA | (is_read ? NBD_CMD_FLAG_DF : NBD_CMD_FLAG_REQ_ONE);

	if (command->type == NBD_CMD_FLUSH)
		return NULL;
	if (!is_read && command->type != NBD_CMD_BLOCK_STATUS)
		return "ferry does not have this command";
	if (command->flags & ~allowed)
		return "the command has a flag that is not for it";
	if (!is_read && !conn->export.context_count)
		return "no metadata context has been selected for this export";
	if (!command->length ||
	    !range_within(command->offset, command->length, conn->export.size_bytes))
		return "the range is empty, or goes past the export's end";
	return is_read && command->length > NBD_PAYLOAD_MAX ? "a read has at most 32 MiB" : NULL;
}

static void queue_command(struct stream *stream)
{
	struct nbd_conn *conn = nbd_conn_of(stream);
	const struct nbd_request *request = &conn->input.request;
	struct nbd_command *command = NEW(struct nbd_command);

	*command = (struct nbd_command){ .cookie = request->cookie,
					 .offset = from_be64(request->offset),
					 .length = from_be32(request->length),
					 .type = from_be16(request->type),
					 .flags = from_be16(request->flags) };
	if (command->type == NBD_CMD_WRITE || command->type == NBD_CMD_TRIM ||
	    command->type == NBD_CMD_WRITE_ZEROES) {
		command->error = NBD_EPERM;
		command->refusal = "a snapshot is read-only";
	} else if ((command->refusal = check(conn, command))) {
		command->error = NBD_EINVAL;
	}
	list_append(&conn->commands, &command->link);
	loop_defer(conn->base.loop, &conn->advance);
	expect_request(stream);
	if (++conn->command_count == QUEUED_MAX)
		pause_input(conn, true);
}

void nbd_commands_pop(struct nbd_conn *conn)
{
	free(list_pop(&conn->commands, struct nbd_command, link));
	if (--conn->command_count == QUEUED_MAX / 2 && !conn->disconnecting && !conn->base.closing)
		pause_input(conn, false);
}

static void request_arrived(struct stream *stream)
{
	struct nbd_conn *conn = nbd_conn_of(stream);
	const struct nbd_request *request = &conn->input.request;
	uint16_t type = from_be16(request->type);

	if (from_be32(request->magic) != NBD_REQUEST_MAGIC) {
		nbd_close(conn, "the client has sent something that is no request");
	} else if (type == NBD_CMD_DISC) {
		/* The client may shut its side down now, and still gets its replies. */
		conn->disconnecting = true;
		stream_halt(stream);
		loop_defer(conn->base.loop, &conn->advance);
		pause_input(conn, true);
	} else {
		nbd_skip(conn, type == NBD_CMD_WRITE ? from_be32(request->length) : 0,
			 queue_command);
	}
}

static void expect_request(struct stream *stream)
{
	stream_expect(stream, &nbd_conn_of(stream)->input.request, sizeof(struct nbd_request),
		      request_arrived);
}

void nbd_commands_start(struct nbd_conn *conn)
{
	conn->is_transmitting = true;
	expect_request(&conn->stream);
}
