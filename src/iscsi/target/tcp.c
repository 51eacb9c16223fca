/* The target over TCP: Data-In and R2T (RFC 7143 sections 11.7 and 11.8). */

#include "iscsi/target/handover.h"
#include "iscsi/tcp_pdu.h"

struct tcp_task {
	struct iscsi_task core;
	struct stream_note note;
};

/* Owned by its loop, and freed once drained. */
struct tcp_conn {
	struct iscsi_conn core;
	struct iscsi_tcp_link link;
};

static struct iscsi_tcp_link *link_of(struct iscsi_conn *core)
{
	return &container_of(core, struct tcp_conn, core)->link;
}

static struct iscsi_task *task_of(struct stream_note *note)
{
	return &container_of(note, struct tcp_task, note)->core;
}

static void notify(struct iscsi_task *task, void (*done)(struct stream_note *note, bool sent))
{
	struct stream_note *note = &container_of(task, struct tcp_task, core)->note;

	note->done = done;
	stream_notify(&link_of(task->conn)->stream, note);
}

static void solicit(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;
	struct scsi_task *scsi = &task->scsi;
	uint32_t offset = task->burst.offset, done = offset - scsi->piece.offset;
	uint32_t length = MIN(scsi->piece.length - done, conn->terms.agreed[ISCSI_MAX_BURST]);

	if (task->burst.outcome || !length) {
		scsi_task_moved(scsi, task->burst.outcome);
		return;
	}

	struct iscsi_header r2t = { .opcode = ISCSI_R2T,
				    .flags = ISCSI_FINAL,
				    .lun = task->request.lun,
				    .task_tag = task->request.task_tag,
				    .transfer_tag = to_be32(iscsi_next_transfer_tag(conn)),
				    .data_sn = to_be32(task->data_sn++),
				    .offset = to_be32(offset),
				    .desired_length = to_be32(length) };
	iscsi_stamp(conn, &r2t);
	iscsi_tcp_send(link_of(conn), &r2t, NULL, 0);
	iscsi_expect_burst(task, scsi->piece.data + done, offset, length, conn->last_transfer_tag,
			   solicit);
}

static void fetch(struct iscsi_task *task)
{
	task->burst.offset = task->scsi.piece.offset;
	solicit(task);
}

/* With a response, the last PDU carries its status. */
static void send_data(struct iscsi_task *task, const struct iscsi_header *response)
{
	struct iscsi_conn *conn = task->conn;
	const struct scsi_task *scsi = &task->scsi;
	uint32_t burst_bytes = conn->terms.agreed[ISCSI_MAX_BURST], burst_left = burst_bytes;
	struct iscsi_header header = { .opcode = ISCSI_DATA_IN,
				       .task_tag = task->request.task_tag,
				       .transfer_tag = to_be32(ISCSI_NO_TAG) };

	iscsi_stamp(conn, &header);
	header.stat_sn = to_be32(0);
	for (uint32_t at = 0, step; at < scsi->piece.length; at += step) {
		step = MIN(MIN(scsi->piece.length - at, burst_left),
			   conn->terms.agreed[ISCSI_SEGMENT]);
		burst_left -= step;

		bool last = at + step == scsi->piece.length;
		header.flags = last || !burst_left ? ISCSI_FINAL : 0;
		header.data_sn = to_be32(task->data_sn++);
		header.offset = to_be32(scsi->piece.offset + at);
		if (last && response) {
			header.flags = response->flags | ISCSI_HAS_STATUS;
			header.stat_sn = response->stat_sn;
			header.residual = response->residual;
		}
		iscsi_tcp_send(link_of(conn), &header, scsi->piece.data + at, step);
		burst_left = burst_left ? burst_left : burst_bytes;
	}
}

static void piece_left(struct stream_note *note, bool sent)
{
	iscsi_task_moved(task_of(note), sent);
}

static void send_piece(struct iscsi_task *task)
{
	send_data(task, NULL);
	notify(task, piece_left);
}

static void response_left(struct stream_note *note, bool sent)
{
	iscsi_task_delivered(task_of(note));
}

static void respond(struct iscsi_task *task, struct iscsi_header *header, const void *data,
		    uint32_t length)
{
	if (header->opcode == ISCSI_RESPONSE)
		header->data_sn = to_be32(task->data_sn);
	if (task->scsi.piece.length)
		send_data(task, header);
	else
		iscsi_tcp_send(link_of(task->conn), header, data, length);
	notify(task, response_left);
}

static void logged_in(struct iscsi_conn *core)
{
	iscsi_tcp_use_digests(link_of(core), &core->terms);
}

static void tcp_close(struct iscsi_conn *core)
{
	stream_close(&link_of(core)->stream);
}

static void drained(struct iscsi_conn *core)
{
	target_conn_free(&core->base);
}

static const struct iscsi_transport transport = {
	.task_bytes = sizeof(struct tcp_task),
	.fetch = fetch,
	.send = send_piece,
	.respond = respond,
	.logged_in = logged_in,
	.close = tcp_close,
	.drained = drained,
	.handover = &iscsi_tcp_handover,
};

static void broken(struct stream *stream, int code)
{
	iscsi_conn_close(&container_of(stream, struct tcp_conn, link.stream)->core,
			 stream_failure_text(code));
}

static const struct stream_ops stream_ops = { .broken = broken };

static struct tcp_conn *init(struct target_conn *base)
{
	struct tcp_conn *conn = container_of(base, struct tcp_conn, core.base);
	struct iscsi_conn *core = &conn->core;

	iscsi_conn_init(core, &transport);
	core->terms.ours[ISCSI_HEADER_DIGEST] = core->terms.ours[ISCSI_DATA_DIGEST] = true;
	core->terms.ours[ISCSI_INITIAL_R2T] = false;
	return conn;
}

static void start(struct target_conn *base, int fd, bool tls)
{
	struct tcp_conn *conn = init(base);

	if (target_conn_start_stream(base, &conn->link.stream, fd, &stream_ops))
		iscsi_tcp_start(&conn->link, &conn->core.inbox);
}

const struct target_tcp_ops iscsi_tcp_target_ops = {
	.first_byte = ISCSI_LOGIN | ISCSI_IMMEDIATE,
	.ignored_bits = ISCSI_IMMEDIATE,
	.conn_bytes = sizeof(struct tcp_conn),
	.start = start,
};

static void hold(struct iscsi_conn *core)
{
	stream_hold(&link_of(core)->stream);
}

static void release(struct iscsi_conn *core)
{
	stream_release(&link_of(core)->stream);
}

static json_t *save(struct iscsi_conn *core, struct handover *handover)
{
	struct iscsi_tcp_link *link = link_of(core);
	struct iscsi_tcp_position at = iscsi_tcp_position(link);

	return must(json_pack(
		"{so so* so*}", "stream",
		stream_save(&link->stream, at.taken, ARRAY_SIZE(at.taken), handover), "header",
		at.in_data ? handover_put_data(handover, &core->inbox.in, sizeof(core->inbox.in))
			   : NULL,
		"skip_bytes", at.drops ? json_integer(at.skip_bytes) : NULL));
}

static int load(struct portal *portal, struct loop *loop, struct iscsi_loading *loading)
{
	static const char what[] = "an iSCSI connection over TCP";
	struct tcp_conn *conn = init(must(target_conn_admit(portal, loop, sizeof(*conn))));
	struct iscsi_inbox *inbox = &conn->core.inbox;
	struct stream *stream = &conn->link.stream;
	struct error *err = loading->err;
	json_t *saved_stream, *header = NULL;
	int skip_bytes = -1;

	if (handover_unpack(loading->transport, what, err, "{so s?o s?i}", "stream", &saved_stream,
			    "header", &header, "skip_bytes", &skip_bytes) ||
	    stream_load(stream, loop, &stream_ops, saved_stream, loading->handover, err))
		return err->code;
	if (header && !handover_copy(loading->handover, header, &inbox->in, sizeof(inbox->in)))
		return handover_refuse(what, err);
	inbox->data_bytes = (uint32_t)be_load(inbox->in.data_length, sizeof(inbox->in.data_length));
	conn->core.base.local = stream->local;
	conn->core.base.peer = stream->peer;
	target_conn_start(&conn->core.base, loop->pool);
	if (iscsi_conn_load(&conn->core, loading))
		return err->code;
	if (!header)
		iscsi_tcp_start(&conn->link, inbox);
	else if (!loading->place != (skip_bytes >= 0) ||
		 !iscsi_tcp_start_in_data(&conn->link, inbox, loading->place,
					  (uint32_t)MAX(skip_bytes, 0)))
		return handover_refuse(what, err);
	return 0;
}

const struct iscsi_transport_handover iscsi_tcp_handover = {
	.pause = hold,
	.save = save,
	.load = load,
	.resume = release,
};
