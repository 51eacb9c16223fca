/*
 * Pings a quiet initiator, and ends the session of one that stays silent, which frees what it has
 * reserved. Periods are counted and no clock is read, so a pause of the server itself ends nothing.
 */
#include "iscsi/target/core.h"

#define PERIODS_UNTIL_PING 2
#define PERIODS_UNTIL_DEAD 6

/* RFC 7143 section 11.19: the transfer tag asks for an answer, and no StatSN is used up. */
static void ping(struct iscsi_conn *conn)
{
	struct iscsi_header header = { .opcode = ISCSI_NOP_IN,
				       .flags = ISCSI_FINAL,
				       .task_tag = to_be32(ISCSI_NO_TAG),
				       .transfer_tag = to_be32(iscsi_next_transfer_tag(conn)) };
	struct iscsi_task *task = iscsi_task_take(conn);

	if (!task)
		return;
	task->request = header;
	task->state = ISCSI_TASK_RESPONDING;
	iscsi_stamp(conn, &header);
	conn->transport->respond(task, &header, NULL, 0);
}

/* A silence gets only one ping, because ib_iser keeps no more than two receives for them. */
static void period_ended(struct timer *timer)
{
	struct iscsi_conn *conn = container_of(timer, struct iscsi_conn, keepalive);

	conn->silent_periods = conn->heard ? 0 : conn->silent_periods + 1;
	conn->heard = false;
	timer_start(conn->base.loop, timer, ISCSI_KEEPALIVE_PERIOD_MS);
	if (conn->silent_periods == PERIODS_UNTIL_DEAD)
		iscsi_conn_close(conn, "it has been silent for 90 s, and has not answered a ping");
	else if (conn->silent_periods == PERIODS_UNTIL_PING && !conn->inbox.shut)
		ping(conn);
}

void iscsi_keepalive_start(struct iscsi_conn *conn, unsigned first_period_ms)
{
	conn->keepalive.expired = period_ended;
	timer_start(conn->base.loop, &conn->keepalive, first_period_ms);
}
