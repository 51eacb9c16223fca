/* What iSCSI adds to a connection's life. */
#include "iscsi/target/core.h"

#define LOGIN_MS 15000

static struct iscsi_conn *conn_of(struct target_conn *base)
{
	return container_of(base, struct iscsi_conn, base);
}

void iscsi_conn_init(struct iscsi_conn *conn, const struct iscsi_transport *transport)
{
	conn->transport = transport;
	conn->window = ISCSI_WINDOW;
	conn->inbox = (struct iscsi_inbox){ .ops = &iscsi_target_inbox,
					    .data_limit = ISCSI_LOGIN_SEGMENT_BYTES };
	conn->review.run = iscsi_management_review;
	iscsi_terms_init(&conn->terms);
	list_init(&conn->tasks);
	list_init(&conn->spare);
	list_init(&conn->receiving);
	list_init(&conn->managing);
	iscsi_login_begin(conn);
}

void iscsi_conn_hang_up(struct iscsi_conn *conn)
{
	timer_start(conn->base.loop, &conn->base.deadline, conn->linger_ms);
}

static const char *overdue(struct target_conn *base)
{
	const struct iscsi_conn *conn = conn_of(base);

	return conn->login && !conn->inbox.shut ? "it did not log in in time" : NULL;
}

static void closing(struct target_conn *base)
{
	conn_of(base)->inbox.shut = true;
}

static void close_conn(struct target_conn *base)
{
	struct iscsi_conn *conn = conn_of(base);

	timer_stop(&conn->keepalive);
	if (conn->has_nexus)
		view_revoke(&conn->nexus.view);
	conn->transport->close(conn);
	list_for_each (task, &conn->tasks, struct iscsi_task, link) {
		if (task->state == ISCSI_TASK_AT_DISK)
			iscsi_command_abort(task);
		else if (task->state == ISCSI_TASK_IDLE)
			iscsi_task_end(task);
	}
}

static void drained(struct target_conn *base)
{
	struct iscsi_conn *conn = conn_of(base);

	task_cancel(&conn->review);
	iscsi_session_end(conn);
	conn->transport->drained(conn);
}

static void release(struct target_conn *base)
{
	struct iscsi_conn *conn = conn_of(base);
	struct iscsi_task *task;

	while ((task = list_pop(&conn->spare, struct iscsi_task, link)))
		free(task);
	free(conn->login);
	export_drop(conn->node);
	iscsi_text_free(&conn->text_in);
	iscsi_text_free(&conn->text_out);
}

const struct target_conn_ops iscsi_conn_ops = {
	.noun = "an iSCSI connection",
	.setup_ms = LOGIN_MS,
	.overdue = overdue,
	.closing = closing,
	.close = close_conn,
	.drained = drained,
	.release = release,
};
