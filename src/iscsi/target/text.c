/* Text requests and responses of any length (RFC 7143 sections 11.10 and 11.11). */

#include "iscsi/target/core.h"

void *iscsi_text_arrives(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;

	if (conn->text_reply) {
		iscsi_inbox_break(&conn->inbox, "two text requests at once");
		return NULL;
	}
	if (!conn->login && conn->text_in.length + conn->inbox.data_bytes > ISCSI_TEXT_MAX) {
		iscsi_inbox_break(&conn->inbox, "a text of more than 32 KiB");
		return NULL;
	}
	return iscsi_text_extend(&conn->text_in, conn->inbox.data_bytes);
}

uint32_t iscsi_text_piece(struct iscsi_task *task, uint32_t limit, const void **data)
{
	struct iscsi_conn *conn = task->conn;
	size_t length = MIN(conn->text_out.length - conn->text_sent, limit);

	*data = length ? conn->text_out.bytes + conn->text_sent : NULL;

	const char *end = length ? memrchr(*data, '\0', length) : NULL;
	if (end)
		length = (size_t)(end - (const char *)*data) + 1;
	conn->text_sent += length;
	conn->text_reply = task;
	return (uint32_t)length;
}

/* Of the login's keys, only the length that the initiator takes can change afterwards. */
static void answer_keys(struct iscsi_conn *conn)
{

	uint32_t bytes;

	conn->text_sent = conn->text_out.length = 0;
	for (const char *pair = NULL; (pair = iscsi_text_next(&conn->text_in, pair));) {
		if (iscsi_value_number(iscsi_pair_value(pair, "MaxRecvDataSegmentLength"), 512,
				       0xffffff, &bytes))
			conn->terms.agreed[ISCSI_SEGMENT] = bytes;
		else if (!iscsi_pair_value(pair, "SendTargets") &&
			 !iscsi_pair_value(pair, "InitiatorAlias"))
			iscsi_text_add(&conn->text_out, "%.*s=NotUnderstood",
				       (int)strcspn(pair, "="), pair);
	}
}

void iscsi_text_respond(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;
	struct iscsi_header header = { .opcode = ISCSI_TEXT_RESPONSE, .lun = task->request.lun };
	bool whole = !(task->request.flags & ISCSI_CONTINUE);
	const void *data;
	uint32_t length = iscsi_text_piece(task, iscsi_peer_segment(conn), &data);
	bool more = conn->text_sent < conn->text_out.length;
	if (!more && whole && (task->request.flags & ISCSI_FINAL)) {
		header.flags = ISCSI_FINAL;
		header.transfer_tag = to_be32(ISCSI_NO_TAG);
	} else if (length && ((const char *)data)[length - 1]) {
		header.flags = ISCSI_CONTINUE;
	}
	iscsi_task_reply(task, header, data, length);
}

void iscsi_text_received(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;

	if (from_be32(task->request.transfer_tag) == ISCSI_NO_TAG)
		conn->text_sent = conn->text_out.length = 0;
	if ((task->request.flags & ISCSI_CONTINUE) || !conn->text_in.length) {
		iscsi_text_respond(task);
		return;
	}
	if (!iscsi_text_valid(&conn->text_in)) {
		conn->text_in.length = 0;
		iscsi_task_reject(task, ISCSI_REJECT_FIELD);
		return;
	}

	const char *which = iscsi_text_find(&conn->text_in, "SendTargets");

	answer_keys(conn);
	if (which)
		iscsi_send_targets(task, which);
	else
		iscsi_text_respond(task);
	conn->text_in.length = 0;
}
