/* A connection's operations and messages: waiting for slots, finishing, and cancelling. */
#include "fabric/provider.h"

static bool may_start(const struct fabric_conn *conn)
{
	return conn->state == FABRIC_LIVE && conn->announced && !conn->muted &&
	       (conn->send_slots > 0 || conn->paused);
}

/* A response would let the peer take back memory that an earlier server's Read still needs. */
static bool is_fenced(const struct fabric_conn *conn, const struct fabric_op *send)
{
	unsigned left = conn->orphans;

	list_for_each (read, &conn->posted, struct fabric_op, link) {
		if (!left--)
			return false;
		if (read->key == send->key)
			return true;
	}
	return false;
}

/* Whether an operation that is first in its line may take a send slot. */
static bool is_due(const struct fabric_conn *conn, const struct fabric_op *op)
{
	if (op->kind == FABRIC_READ)
		return conn->read_slots && !conn->paused;
	return !conn->orphans || conn->paused || op->kind != FABRIC_SEND || !is_fenced(conn, op);
}

static void start(struct fabric_conn *conn, struct fabric_op *op)
{
	conn->send_slots--;
	conn->read_slots -= op->kind == FABRIC_READ;
	list_append(&conn->posted, &op->link);
	conn->provider->post(conn, op);
}

void fabric_queue_pump(struct fabric_conn *conn)
{
	while (may_start(conn)) {
		struct fabric_op *op = list_first(&conn->waiting, struct fabric_op, link);

		if (!op || !is_due(conn, op))
			op = list_first(&conn->waiting_reads, struct fabric_op, link);
		if (!op || !is_due(conn, op))
			return;
		list_remove(&op->link);
		start(conn, op);
	}
}

static bool fail_first(struct list *ops, int status)
{
	struct fabric_op *op = list_pop(ops, struct fabric_op, link);

	if (op && op->done)
		op->done(op, status);
	return op != NULL;
}

void fabric_queue_cancel(struct fabric_conn *conn)
{
	if (conn->state == FABRIC_LIVE) {
		while (!conn->read_depth && fail_first(&conn->waiting_reads, -EOPNOTSUPP))
			continue;
	} else if (conn->drain >= DRAIN_STOPPED) {
		while (fail_first(&conn->posted, -ECANCELED) ||
		       fail_first(&conn->waiting, -ECANCELED) ||
		       fail_first(&conn->waiting_reads, -ECANCELED))
			continue;
	}
}

static void submit(struct fabric_conn *conn, struct fabric_op *op)
{
	bool read = op->kind == FABRIC_READ;
	struct list *line = read ? &conn->waiting_reads : &conn->waiting;

	assert(conn->state != FABRIC_CLOSED);
	op->conn = conn;
	if (may_start(conn) && list_empty(line) && is_due(conn, op)) {
		start(conn, op);
		return;
	}
	list_append(line, &op->link);
	if (conn->state == FABRIC_DRAINING || (read && !conn->read_depth))
		loop_defer(conn->loop, &conn->advance);
}

void fabric_send(struct fabric_conn *conn, struct fabric_op *op)
{
	assert(op->header_length <= FABRIC_HEADER_MAX);
	op->kind = FABRIC_SEND;
	submit(conn, op);
}

void fabric_write(struct fabric_conn *conn, struct fabric_op *op)
{
	op->kind = FABRIC_WRITE;
	submit(conn, op);
}

void fabric_read(struct fabric_conn *conn, struct fabric_op *op)
{
	op->kind = FABRIC_READ;
	submit(conn, op);
}

void fabric_queue_local(struct fabric_conn *conn, struct fabric_op *op, enum fabric_op_kind kind)
{
	op->kind = kind;
	submit(conn, op);
}

void fabric_finish(struct fabric_op *op)
{
	struct fabric_conn *conn = op->conn;

	list_remove(&op->link);
	conn->send_slots++;
	if (op->kind == FABRIC_READ) {
		conn->read_slots++;
		conn->orphans -= conn->orphans > 0; /* Reads finish in order. */
	}
	fabric_queue_pump(conn);
	if (op->done)
		op->done(op, 0);
}

void fabric_unmute(struct fabric_conn *conn)
{
	conn->muted = false;
	fabric_queue_pump(conn);
}

void fabric_deliver(struct fabric_conn *conn, struct fabric_message *message)
{
	/* A shared receive queue would let one peer take everybody's receives. */
	if (++conn->messages_held > conn->params.receive_depth)
		fabric_fail(conn, FABRIC_EV_FAULT, "the peer sent more than %u messages at once",
			    conn->params.receive_depth);
	if (conn->state == FABRIC_DRAINING)
		fabric_release(conn, message);
	else if (conn->announced && list_empty(&conn->early))
		conn->params.ops->received(conn, message);
	else
		list_append(&conn->early, &message->link);
}

void fabric_release(struct fabric_conn *conn, struct fabric_message *message)
{
	conn->provider->release(conn, message);
	if (--conn->messages_held == 0 && conn->state == FABRIC_DRAINING)
		loop_defer(conn->loop, &conn->advance);
}

void fabric_expose(struct fabric_conn *conn, struct fabric_window *window)
{
	assert(conn->params.exposes && conn->announced);
	conn->provider->expose(conn, window);
}

bool fabric_withdraw(struct fabric_conn *conn, struct fabric_window *window)
{
	if (conn->drain >= DRAIN_STOPPED || conn->provider->withdraw(conn, window))
		return true;
	fabric_fail(conn, FABRIC_EV_FAULT,
		    "the peer was still using a buffer that it was done with");
	return false;
}
