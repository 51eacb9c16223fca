/* A connection's life: deadlines, and a teardown that waits for the last task. */
#include "base/log.h"
#include "iscsi/target/core.h"

#define LOGIN_MS 15000

void iscsi_conn_close(struct iscsi_conn *conn, const char *why)
{
	if (conn->closing)
		return;
	if (why)
		log_limited("%s: closing an iSCSI connection: %s", address_text(&conn->peer).text,
			    why);
	conn->closing = conn->inbox.shut = true;
	loop_defer(conn->loop, &conn->teardown);
}

void iscsi_conn_hang_up(struct iscsi_conn *conn)
{
	timer_start(conn->loop, &conn->deadline, conn->linger_ms);
}

static void evicted(struct task *task)
{
	iscsi_conn_close(container_of(task, struct iscsi_conn, member.eviction), NULL);
}

static void overdue(struct timer *timer)
{
	struct iscsi_conn *conn = container_of(timer, struct iscsi_conn, deadline);

	iscsi_conn_close(conn,
			 conn->login && !conn->inbox.shut ? "it did not log in in time" : NULL);
}

static void stalled(struct buffer_account *account)
{
	iscsi_conn_close(container_of(account, struct iscsi_conn, account),
			 "the initiator has stopped sending or taking its data");
}

static void teardown(struct task *deferred)
{
	struct iscsi_conn *conn = container_of(deferred, struct iscsi_conn, teardown);

	if (!conn->closed) {
		conn->closed = true;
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
	if (conn->task_count)
		return;
	task_cancel(deferred);
	task_cancel(&conn->review);
	timer_stop(&conn->deadline);
	iscsi_session_end(conn);
	conn->transport->drained(conn);
}

void iscsi_conn_finish(struct iscsi_conn *conn)
{
	struct iscsi_task *task;

	while ((task = list_pop(&conn->spare, struct iscsi_task, link)))
		free(task);
	free(conn->login);
	export_drop(conn->node);
	iscsi_text_free(&conn->text_in);
	iscsi_text_free(&conn->text_out);
	buffer_account_stop(&conn->account);
	roster_leave(&conn->member);
}

bool iscsi_conn_init(struct iscsi_conn *conn, const struct iscsi_transport *transport,
		     struct iscsi_portal *portal, struct loop *loop, struct task *first)
{
	conn->transport = transport;
	conn->portal = portal;
	conn->loop = loop;
	conn->window = ISCSI_WINDOW;
	conn->inbox = (struct iscsi_inbox){ .ops = &iscsi_target_inbox,
					    .data_limit = ISCSI_LOGIN_SEGMENT_BYTES };
	conn->deadline.expired = overdue;
	conn->teardown.run = teardown;
	conn->review.run = iscsi_management_review;
	iscsi_terms_init(&conn->terms);
	list_init(&conn->tasks);
	list_init(&conn->spare);
	list_init(&conn->receiving);
	list_init(&conn->managing);
	return roster_join(&portal->target->roster, &conn->member, loop, evicted, first);
}

void iscsi_conn_start(struct iscsi_conn *conn, struct pool *pool)
{
	buffer_account_start(&conn->account, conn->loop, pool, stalled);
	iscsi_login_begin(conn);
	if (!conn->closing)
		timer_start(conn->loop, &conn->deadline, LOGIN_MS);
}
