/* The target over TCP: Data-In and R2T (RFC 7143 sections 11.7 and 11.8). */

#include "iscsi/target/core.h"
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
};

static void broken(struct stream *stream, int code)
{
	iscsi_conn_close(&container_of(stream, struct tcp_conn, link.stream)->core,
			 stream_failure_text(code));
}

static void start(struct target_conn *base, int fd, bool tls)
{
	static const struct stream_ops ops = { .broken = broken };
	struct tcp_conn *conn = container_of(base, struct tcp_conn, core.base);
	struct iscsi_conn *core = &conn->core;

	iscsi_conn_init(core, &transport);
	core->terms.ours[ISCSI_HEADER_DIGEST] = core->terms.ours[ISCSI_DATA_DIGEST] = true;
	core->terms.ours[ISCSI_INITIAL_R2T] = false;
	if (target_conn_start_stream(base, &conn->link.stream, fd, &ops))
		iscsi_tcp_start(&conn->link, &core->inbox);
}

const struct target_tcp_ops iscsi_tcp_target_ops = {
	.first_byte = ISCSI_LOGIN | ISCSI_IMMEDIATE,
	.ignored_bits = ISCSI_IMMEDIATE,
	.conn_bytes = sizeof(struct tcp_conn),
	.start = start,
};
