#include "target/connection.h"

#include <stdio.h>

#include "base/log.h"

static const struct target_conn_ops *ops_of(const struct target_conn *conn)
{
	return conn->target->ops->conn;
}

void target_conn_close(struct target_conn *conn, const char *why)
{
	assert(loop_is_current(conn->loop));
	if (conn->closing)
		return;
	if (why)
		log_limited("%s: closing %s: %s", address_text(&conn->peer).text,
			    ops_of(conn)->noun, why);
	conn->closing = true;
	if (ops_of(conn)->closing)
		ops_of(conn)->closing(conn);
	loop_defer(conn->loop, &conn->teardown);
}

static void teardown(struct task *task)
{
	struct target_conn *conn = container_of(task, struct target_conn, teardown);

	if (!conn->closed) {
		conn->closed = true;
		ops_of(conn)->close(conn);
	}
	if (conn->outstanding)
		return;
	task_cancel(task);
	timer_stop(&conn->deadline);
	/* A registered pool can go with the transport, so the account has to go first. */
	buffer_account_stop(&conn->account);
	ops_of(conn)->drained(conn);
}

void target_conn_end(struct target_conn *conn)
{
	assert(!conn->outstanding);
	target_conn_close(conn, NULL);
	teardown(&conn->teardown);
}

static void evicted(struct task *task)
{
	target_conn_close(container_of(task, struct target_conn, eviction), NULL);
}

static void overdue(struct timer *timer)
{
	struct target_conn *conn = container_of(timer, struct target_conn, deadline);

	target_conn_close(conn, ops_of(conn)->overdue(conn));
}

static void stalled(struct buffer_account *account)
{
	struct target_conn *conn = container_of(account, struct target_conn, account);

	if (conn->closing || !ops_of(conn)->stalled || !ops_of(conn)->stalled(conn))
		target_conn_close(conn, "the host has stopped sending or taking its data");
}

struct target_conn *target_conn_admit_locked(struct portal *portal, struct loop *loop, size_t bytes)
{
	struct target *target = portal->target;

	if (target->stopping || (!portal->open && !target->is_loading))
		return NULL;
	if (target->connection_count >= target->config.max_connections && !target->is_loading) {
		log_limited("refused a connection, since there are %u of its kind; raise "
			    "--max-connections",
			    target->connection_count);
		return NULL;
	}

	struct target_conn *conn = must(calloc(1, bytes));

	*conn = (struct target_conn){ .target = target,
				      .portal = portal,
				      .loop = loop,
				      .deadline.expired = overdue,
				      .eviction.run = evicted,
				      .teardown.run = teardown };
	list_append(&target->connections, &conn->link);
	target->connection_count++;
	return conn;
}

struct target_conn *target_conn_admit(struct portal *portal, struct loop *loop, size_t bytes)
{
	pthread_mutex_lock(&portal->target->lock);
	struct target_conn *conn = target_conn_admit_locked(portal, loop, bytes);
	pthread_mutex_unlock(&portal->target->lock);
	return conn;
}

void target_conn_start(struct target_conn *conn, struct pool *pool)
{
	assert(loop_is_current(conn->loop));
	if (conn->closed)
		return;
	buffer_account_start(&conn->account, conn->loop, pool, address_host_text(&conn->peer).text,
			     stalled);
	if (!conn->closing)
		timer_start(conn->loop, &conn->deadline, ops_of(conn)->setup_ms);
}

void target_conn_identify(struct target_conn *conn, const char *name, const char *id)
{
	char host[sizeof(struct address_text) + EXPORT_NAME_BYTES + HOST_NAME_BYTES];

	snprintf(host, sizeof(host), "%s %s %s", address_host_text(&conn->peer).text, name, id);
	buffer_account_set_host(&conn->account, host);
	conn->identified = true;
}

bool target_conn_start_stream(struct target_conn *conn, struct stream *stream, int fd,
			      const struct stream_ops *ops)
{
	int code = stream_adopt(stream, conn->loop, fd, ops);

	conn->local = stream->local;
	conn->peer = stream->peer;
	target_conn_start(conn, conn->loop->pool);
	if (code)
		target_conn_close(conn, stream_failure_text(code));
	return !code;
}

void target_conn_free(struct target_conn *conn)
{
	struct target *target = conn->target;

	assert(loop_is_current(conn->loop) && conn->closed && !conn->outstanding);
	ops_of(conn)->release(conn);
	pthread_mutex_lock(&target->lock);
	list_remove(&conn->link);
	loop_unpost(conn->loop, &conn->eviction);
	target->connection_count--;
	pthread_mutex_unlock(&target->lock);
	free(conn);
}

void target_rdma_established(struct fabric_conn *fabric)
{
	target_conn_start(fabric->owner, fabric->pool);
}

void target_rdma_closing(struct fabric_conn *fabric)
{
	target_conn_close(fabric->owner, fabric_failure_text(fabric));
}

void target_rdma_closed(struct fabric_conn *fabric)
{
	target_conn_free(fabric->owner);
}
