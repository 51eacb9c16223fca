/*
 * A connection's life, for every protocol:
 *
 *   target_conn_admit() > target_conn_start() > target_conn_close() > `closing`
 *     > in a task of its own, `close` > once no request is outstanding, `drained`
 *     > target_conn_free() > `release`
 */
#pragma once

#include "base/io_buffer.h"
#include "target/target.h"

struct target_conn_ops {
	const char *noun;  /* For the log: "an NVMe connection". */
	unsigned setup_ms; /* How long a host has to log in, from target_conn_start(). */
	/* `deadline` has passed. Returns the reason to log, or NULL. */
	const char *(*overdue)(struct target_conn *conn);
	/* The peer sits on buffers. Returns true if it has freed them by other means. May be NULL.
	 */
	bool (*stalled)(struct target_conn *conn);
	/* Runs inside target_conn_close(), so it may only set flags. May be NULL. */
	void (*closing)(struct target_conn *conn);
	/* Ends the transport, and every request that is not at a volume. */
	void (*close)(struct target_conn *conn);
	/* No request is left. Leads to target_conn_free(), now or once the transport has closed. */
	void (*drained)(struct target_conn *conn);
	/* Frees what the protocol's connection owns. */
	void (*release)(struct target_conn *conn);
};

/*
 * An NVMe queue, an iSCSI or NBD connection or an RTRS session, each of which begins with one. It
 * belongs to `loop`, and target_conn_free() frees it.
 */
struct target_conn {
	struct target *target;
	struct portal *portal;
	struct loop *loop;
	struct address local, peer;

	struct buffer_account account; /* From target_conn_start() on. */
	struct timer deadline;	       /* The protocol stops it when the host has logged in. */
	unsigned outstanding;	       /* The requests that teardown waits for. */
	bool closing, closed;
	bool paused;		/* For an upgrade; see target/handover.h. */
	atomic_bool identified; /* target_conn_identify() has been called. */

	struct list link; /* In `target->connections`, under the target's lock. */
	struct task eviction, teardown;
	struct {
		struct task start;
		int fd;
		bool tls;
	} socket;
};

/*
 * From any thread. Returns a connection of `bytes`, zeroed behind its target_conn; or NULL if the
 * portal is not open, or the target is stopping or has --max-connections of them.
 */
struct target_conn *target_conn_admit(struct portal *portal, struct loop *loop, size_t bytes);

/* target_conn_admit(), for a caller that holds the target's lock. */
struct target_conn *target_conn_admit_locked(struct portal *portal, struct loop *loop,
					     size_t bytes);

/* Closes a connection from its own loop, or from any thread that holds the target's lock. */
static inline void target_conn_evict(struct target_conn *conn)
{
	loop_post(conn->loop, &conn->eviction);
}

/* The remaining calls are for the connection's own loop. */

/* The transport is up: opens the buffer account, and starts the deadline for the login. */
void target_conn_start(struct target_conn *conn, struct pool *pool);

/* Gives the socket to `stream` and starts the connection. False: it is closing instead. */
bool target_conn_start_stream(struct target_conn *conn, struct stream *stream, int fd,
			      const struct stream_ops *ops);

/*
 * The host has logged in. To the buffer pool, a host is its address together with `name` and `id`,
 * so neither hosts behind one address nor the paths of one host hold each other up.
 */
void target_conn_identify(struct target_conn *conn, const char *name, const char *id);

/* Idempotent, and frees nothing. `why` is logged, unless NULL. */
void target_conn_close(struct target_conn *conn, const char *why);

/* Closes a connection that has nothing outstanding, and runs `close` and `drained` at once. */
void target_conn_end(struct target_conn *conn);

void target_conn_free(struct target_conn *conn);

/* Counts the end of an outstanding request. Returns false if the connection is closing. */
static inline bool target_conn_request_ended(struct target_conn *conn)
{
	conn->outstanding--;
	if (conn->closing)
		loop_defer(conn->loop, &conn->teardown);
	return !conn->closing;
}

/* For the fabric_conn_ops of a fabric connection whose owner is a target_conn. */
void target_rdma_established(struct fabric_conn *fabric);
void target_rdma_closing(struct fabric_conn *fabric);
void target_rdma_closed(struct fabric_conn *fabric);
