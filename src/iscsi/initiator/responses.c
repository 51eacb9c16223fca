/* Sorts the PDUs that the target sends, and keeps up pings in both directions. */
#include "iscsi/initiator/core.h"

#define PING_EVERY_MS 10000
#define LOGIN_TEXT_MAX (64 * KIB)
#define LISTING_MAX (16 * MIB)
#define PONGS_MAX (ISCSI_SPARE_ENTRIES - 2)
#define EVENT_SCSI 0
#define EVENT_VENDOR 255

static struct iscsi_path_conn *conn_of(struct iscsi_inbox *inbox)
{
	return container_of(inbox, struct iscsi_path_conn, inbox);
}

static void broken(struct iscsi_inbox *inbox, const char *why)
{
	iscsi_fail(conn_of(inbox)->client, -EPROTO, "the target broke iSCSI's rules: %s", why);
}

static void *wrong(struct iscsi_inbox *inbox, const char *why)
{
	iscsi_inbox_break(inbox, why);
	return NULL;
}

static bool is_unasked(const struct iscsi_header *in)
{
	enum iscsi_opcode opcode = iscsi_opcode_of(in);

	return opcode == ISCSI_ASYNC || opcode == ISCSI_REJECT ||
	       (opcode == ISCSI_NOP_IN && from_be32(in->task_tag) == ISCSI_NO_TAG);
}

static void *on_header(struct iscsi_inbox *inbox)
{
	struct iscsi_path_conn *conn = conn_of(inbox);
	const struct iscsi_initiator_transport *transport = conn->client->transport;
	enum iscsi_opcode opcode = iscsi_opcode_of(&inbox->in);
	struct iscsi_entry *entry = conn->arriving = iscsi_entry_find(conn, inbox->in.task_tag);

	conn->heard = true;
	if (is_unasked(&inbox->in))
		return conn->state == CONN_LOGGING_IN ? wrong(inbox, "another PDU during the login")
						      : NULL;
	if (!entry)
		return wrong(inbox, "an answer to a request that we did not send");
	if ((opcode == ISCSI_DATA_IN || opcode == ISCSI_R2T) && iscsi_entry_is_command(entry) &&
	    transport->data_header)
		return transport->data_header(entry);
	if (opcode != (iscsi_opcode_of(&entry->header) | ISCSI_NOP_IN))
		return wrong(inbox, "an answer of the wrong kind");
	if (opcode == ISCSI_RESPONSE)
		return inbox->data_bytes <= sizeof(conn->sense)
			       ? conn->sense
			       : wrong(inbox, "overlong sense data");
	if (opcode != ISCSI_LOGIN_RESPONSE && opcode != ISCSI_TEXT_RESPONSE)
		return NULL;
	if (conn->text_in.length > (opcode == ISCSI_TEXT_RESPONSE ? LISTING_MAX : LOGIN_TEXT_MAX))
		return wrong(inbox, "a text that does not end");
	conn->reply = inbox->in;
	return iscsi_text_extend(&conn->text_in, inbox->data_bytes);
}

static void take_status(struct iscsi_path_conn *conn, struct iscsi_entry *entry)
{
	const struct iscsi_header *in = &conn->inbox.in;
	bool is_response = iscsi_opcode_of(in) == ISCSI_RESPONSE;
	size_t sense_bytes = is_response ? MAX(conn->inbox.data_bytes, 2) - 2 : 0;
	uint32_t missing =
		in->flags & ISCSI_UNDERFLOW ? MIN(from_be32(in->residual), entry->length) : 0;

	entry->outcome = is_response && in->response
				 ? SCSI_DATA_PHASE_ERROR
				 : scsi_outcome_parse(in->status, conn->sense + 2, sense_bytes);
	/* On iSER we cannot count the bytes moved, so the residual is all that we know. */
	if (!conn->client->transport->data_header || entry->moved_bytes > entry->length - missing)
		entry->moved_bytes = entry->length - missing;
}

static void take_unasked(struct iscsi_path_conn *conn)
{
	const struct iscsi_header *in = &conn->inbox.in;
	struct iscsi_header pong = { .opcode = ISCSI_NOP_OUT | ISCSI_IMMEDIATE,
				     .flags = ISCSI_FINAL,
				     .lun = in->lun,
				     .transfer_tag = in->transfer_tag };

	if (iscsi_opcode_of(in) == ISCSI_REJECT)
		iscsi_fail(conn->client, -EPROTO, "the target rejected a request, for reason %u",
			   in->response);
	else if (iscsi_opcode_of(in) == ISCSI_ASYNC && in->event != EVENT_SCSI &&
		 in->event != EVENT_VENDOR)
		iscsi_fail(conn->client, -ECONNRESET, "the target asked us to leave (event %u)",
			   in->event);
	else if (iscsi_opcode_of(in) == ISCSI_NOP_IN &&
		 from_be32(in->transfer_tag) != ISCSI_NO_TAG && conn->pongs < PONGS_MAX) {
		conn->pongs++;
		iscsi_entry_submit(iscsi_entry_take(conn, pong, NULL));
	}
}

static void on_data(struct iscsi_inbox *inbox, bool digest_matches)
{
	struct iscsi_path_conn *conn = conn_of(inbox);
	const struct iscsi_header *in = &inbox->in;
	enum iscsi_opcode opcode = iscsi_opcode_of(in);
	bool answers = !is_unasked(in) && opcode != ISCSI_R2T &&
		       (opcode != ISCSI_DATA_IN || (in->flags & ISCSI_HAS_STATUS));

	if (!digest_matches) {
		iscsi_inbox_break(inbox, "a wrong data digest");
		return;
	}
	if (answers || opcode == ISCSI_ASYNC)
		conn->exp_stat_sn = from_be32(in->stat_sn) + 1;
	/* RFC 7143 section 4.2.2.1: ignore a MaxCmdSN that is stale, or below ExpCmdSN - 1. */
	if (iscsi_before(conn->max_cmd_sn, from_be32(in->max_cmd_sn)) &&
	    !iscsi_before(from_be32(in->max_cmd_sn) + 1, from_be32(in->exp_cmd_sn)))
		conn->max_cmd_sn = from_be32(in->max_cmd_sn);
	if (is_unasked(in))
		take_unasked(conn);
	if (answers && iscsi_entry_is_command(conn->arriving))
		take_status(conn, conn->arriving);
	if (answers)
		iscsi_entry_answered(conn->arriving);
	iscsi_entries_issue(conn);
}

const struct iscsi_inbox_ops iscsi_initiator_inbox = { on_header, on_data, broken };

static void pinged(struct iscsi_entry *entry)
{
	entry->conn->ping_unanswered = false;
}

static void ping(struct timer *timer)
{
	struct iscsi_path_conn *conn = container_of(timer, struct iscsi_path_conn, timer);
	struct path *path = conn->client->path;
	struct iscsi_header header = { .opcode = ISCSI_NOP_OUT | ISCSI_IMMEDIATE,
				       .flags = ISCSI_FINAL,
				       .transfer_tag = to_be32(ISCSI_NO_TAG) };

	if (conn->ping_unanswered && !conn->heard) {
		iscsi_fail(conn->client, -ETIMEDOUT, "a ping got no answer in time");
		return;
	}
	if (!conn->heard) {
		conn->ping_unanswered = true;
		iscsi_entry_submit(iscsi_entry_take(conn, header, pinged));
	}
	conn->heard = false;
	timer_start(
		path->loop, timer,
		MAX(MIN(PING_EVERY_MS, path->options->timeout_ms), path->options->timeout_ms / 3));
}

void iscsi_start_pings(struct iscsi_path_conn *conn)
{
	conn->timer.expired = ping;
	ping(&conn->timer);
}
