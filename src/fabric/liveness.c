/* Asks whether a connection's peer is alive, and ends the connection if no answer comes. */
#include "fabric/provider.h"

/* The deadline is counted in steps, so that a pause of this process does not use it up. */
#define STEP_MS 15000
#define STEPS 3

static void answered(struct fabric_op *op, int status)
{
	op->done = NULL;
	timer_stop(&op->conn->deadline);
}

/* rxe (Linux 6.12) resends without end, and siw for as long as TCP does, about 15 minutes. */
static void step_ended(struct timer *timer)
{
	struct fabric_conn *conn = container_of(timer, struct fabric_conn, deadline);

	if (++conn->probe_steps < STEPS)
		timer_start(conn->loop, timer, STEP_MS);
	else
		fabric_fail(conn, FABRIC_EV_TIMEOUT, "its adapter has stopped answering");
}

void fabric_probe(struct fabric_conn *conn)
{
	if (conn->state != FABRIC_LIVE || !conn->announced || conn->probe.done)
		return;
	conn->probe = (struct fabric_op){ .key = EMPTY_STAG, .done = answered };
	if (conn->pins_memory) {
		conn->probe_steps = 0;
		conn->deadline.expired = step_ended;
		timer_start(conn->loop, &conn->deadline, STEP_MS);
	}
	if (conn->writes_unacknowledged && conn->read_depth)
		fabric_read(conn, &conn->probe);
	else
		fabric_write(conn, &conn->probe);
}
