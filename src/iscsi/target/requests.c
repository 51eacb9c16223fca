/* Sorts the PDUs that arrive, keeps the command window, and answers pings. */
#include <stdio.h>

#include "iscsi/target/core.h"

#define PING_BYTES_MAX (64 * KIB)
#define DISCOVERY_IDLE_MS 120000

static struct iscsi_conn *conn_of(struct iscsi_inbox *inbox)
{
	return container_of(inbox, struct iscsi_conn, inbox);
}

static void broken(struct iscsi_inbox *inbox, const char *why)
{
	char text[160];

	snprintf(text, sizeof(text), "the initiator broke iSCSI's rules: %s", why);
	iscsi_conn_close(conn_of(inbox), text);
}

static void *ping_arrives(struct iscsi_task *task)
{
	struct iscsi_inbox *inbox = &task->conn->inbox;

	if (inbox->data_bytes > PING_BYTES_MAX)
		iscsi_inbox_break(inbox, "a ping of more than 64 KiB");
	else if (inbox->data_bytes)
		task->owned = must(malloc(inbox->data_bytes));
	return task->owned;
}

/* RFC 7143 sections 11.18 and 11.19. */
static void ping_received(struct iscsi_task *task)
{
	struct iscsi_header reply = { .opcode = ISCSI_NOP_IN,
				      .flags = ISCSI_FINAL,
				      .lun = task->request.lun,
				      .transfer_tag = to_be32(ISCSI_NO_TAG) };

	if (from_be32(task->request.task_tag) == ISCSI_NO_TAG)
		iscsi_task_end(task);
	else
		iscsi_task_reply(task, reply, task->owned,
				 MIN(task->conn->inbox.data_bytes, iscsi_peer_segment(task->conn)));
}

static void refuse(struct iscsi_task *task)
{
	if (task->conn->login)
		iscsi_login_refuse(task, ISCSI_LOGIN_INVALID_REQUEST, NULL);
	else
		iscsi_task_reject(task, iscsi_opcode_of(&task->request) <= ISCSI_LOGOUT
						? ISCSI_REJECT_PROTOCOL
						: ISCSI_REJECT_UNSUPPORTED);
}

enum {
	IN_LOGIN = 1,
	IN_DISCOVERY = 2,
	IN_SESSION = 4
};

static const struct kind {
	void *(*arrives)(struct iscsi_task *task); /* NULL: any data is dropped. */
	void (*received)(struct iscsi_task *task);
	unsigned when;
} kinds[] = {
	[ISCSI_NOP_OUT] = { ping_arrives, ping_received, IN_DISCOVERY | IN_SESSION },
	[ISCSI_COMMAND] = { iscsi_command_arrives, iscsi_command_received, IN_SESSION },
	[ISCSI_MANAGEMENT] = { NULL, iscsi_management_received, IN_SESSION },
	[ISCSI_LOGIN] = { iscsi_text_arrives, iscsi_login_received, IN_LOGIN },
	[ISCSI_TEXT] = { iscsi_text_arrives, iscsi_text_received, IN_DISCOVERY | IN_SESSION },
	[ISCSI_DATA_OUT] = { NULL, iscsi_data_out_received, IN_SESSION },
	[ISCSI_LOGOUT] = { NULL, iscsi_logout_received, IN_DISCOVERY | IN_SESSION },
};

static const struct kind *kind_of(const struct iscsi_conn *conn)
{
	static const struct kind wrong = { NULL, refuse, 0 };
	enum iscsi_opcode opcode = iscsi_opcode_of(&conn->inbox.in);
	unsigned now = conn->login ? IN_LOGIN : conn->node ? IN_SESSION : IN_DISCOVERY;

	return opcode < ARRAY_SIZE(kinds) && (kinds[opcode].when & now) ? &kinds[opcode] : &wrong;
}

static bool is_numbered(const struct iscsi_conn *conn)
{
	const struct iscsi_header *in = &conn->inbox.in;

	return !conn->login && !(in->opcode & ISCSI_IMMEDIATE) &&
	       iscsi_opcode_of(in) <= ISCSI_LOGOUT && iscsi_opcode_of(in) != ISCSI_DATA_OUT;
}

/* RFC 7143 section 4.2.2.1: what lies outside the window is dropped in silence. */
static bool is_next(struct iscsi_conn *conn)
{
	uint32_t ahead = from_be32(conn->inbox.in.cmd_sn) - conn->exp_cmd_sn;

	if (ahead >= conn->window - conn->window_used)
		return false;
	if (ahead)
		iscsi_inbox_break(&conn->inbox, "a gap in its command numbers");
	return !ahead;
}

static void *on_header(struct iscsi_inbox *inbox)
{
	struct iscsi_conn *conn = conn_of(inbox);
	const struct kind *kind = kind_of(conn);
	bool numbered = is_numbered(conn);

	assert(loop_is_current(conn->base.loop));
	conn->heard = true;
	/* The answer may end the login, and so change what this PDU means while its data arrives.
	 */
	if (conn->login && conn->text_reply) {
		iscsi_inbox_break(inbox, "another PDU before its login request was answered");
		return NULL;
	}
	if (kind == &kinds[ISCSI_DATA_OUT])
		return iscsi_data_out_arrives(conn);
	if ((numbered && !is_next(conn)) || !(conn->arriving = iscsi_task_take(conn)))
		return NULL;
	conn->arriving->in_window = numbered;
	conn->window_used += numbered;
	conn->exp_cmd_sn += numbered;
	return kind->arrives ? kind->arrives(conn->arriving) : NULL;
}

void *iscsi_request_arrives(struct iscsi_task *task)
{
	const struct kind *kind = kind_of(task->conn);

	return kind->arrives ? kind->arrives(task) : NULL;
}

void iscsi_discovery_await_request(struct iscsi_conn *conn)
{
	timer_start(conn->base.loop, &conn->base.deadline, DISCOVERY_IDLE_MS);
}

static void on_data(struct iscsi_inbox *inbox, bool digest_matches)
{
	struct iscsi_conn *conn = conn_of(inbox);
	struct iscsi_task *task = conn->arriving;

	if (!task)
		return;
	conn->arriving = NULL;
	/* RFC 7143 section 7.8. A command can fail alone; nothing else can be sent again. */
	if (!digest_matches && task->state == ISCSI_TASK_AT_DISK) {
		struct iscsi_task *rejection = iscsi_task_take(conn);

		if (rejection)
			iscsi_task_reject(rejection, ISCSI_REJECT_DATA_DIGEST);
		task->burst.outcome = SCSI_BAD_DIGEST;
	} else if (!digest_matches) {
		iscsi_inbox_break(inbox, "a wrong data digest");
		return;
	}
	kind_of(conn)->received(task);
	if (!conn->login && !conn->node && !inbox->shut)
		iscsi_discovery_await_request(conn);
}

const struct iscsi_inbox_ops iscsi_target_inbox = { on_header, on_data, broken };
