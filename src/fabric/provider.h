/* What a provider implements, and what it may call. Protocols do not include this. */
#pragma once

#include <stdatomic.h>

#include "fabric/fabric.h"

#define FABRIC_PROVIDERS_MAX 2

struct fabric {
	struct loop *main_loop;
	struct loop_pool *loops;
	struct fabric_config config;
	/* In the order in which a client tries them; NULL after the last. */
	const struct fabric_provider *providers[FABRIC_PROVIDERS_MAX + 1];
	atomic_uint users; /* Connections, listeners, and what providers still have under way. */
};

/*
 * A provider keeps its side of a connection in `conn->link`, and reports through fabric_report()
 * and fabric_fail(), from inside these calls if it likes.
 */
struct fabric_provider {
	const char *name;

	/* Leaves `*state` NULL if it has nothing to do for these parameters. */
	int (*listen)(struct fabric *fabric, const struct fabric_listen_params *params,
		      void **state, struct error *err);
	bool (*serves)(void *state, const struct address *local);
	void (*unlisten)(void *state);

	/* One of these two comes first. `arrive` has the link that fabric_arrive() was given. */
	void (*resolve_address)(struct fabric_conn *conn);
	void (*arrive)(struct fabric_conn *conn);
	/* Lets go of the loop, after a request. `arrive` follows on another, and reports it again.
	 */
	void (*leave)(struct fabric_conn *conn);
	void (*resolve_route)(struct fabric_conn *conn);
	/* Both post the receives first, and set `send_slots` and `read_depth` before ESTABLISHED.
	 */
	void (*connect)(struct fabric_conn *conn);
	void (*accept)(struct fabric_conn *conn);
	void (*reject)(struct fabric_conn *conn, const struct fabric_private *reason);

	/* Only while live, and within the slots. The provider batches, and calls fabric_finish().
	 */
	void (*post)(struct fabric_conn *conn, struct fabric_op *op);
	void (*release)(struct fabric_conn *conn, struct fabric_message *message);
	void (*expose)(struct fabric_conn *conn, struct fabric_window *window);
	bool (*withdraw)(struct fabric_conn *conn, struct fabric_window *window);

	/*
	 * Ends all access to memory, without waiting for the peer or for completions, and then
	 * calls fabric_stopped(). The core cancels what is still posted.
	 */
	void (*stop)(struct fabric_conn *conn);
	/* Frees the link, and then calls fabric_destroyed(). */
	void (*destroy)(struct fabric_conn *conn);
};

extern const struct fabric_provider verbs_provider;
extern const struct fabric_provider iwarp_provider;
extern const struct fabric_provider shm_provider;

/* On the main loop: makes a passive connection, which goes on with `arrive` on `loop`. */
void fabric_arrive(struct fabric *fabric, const struct fabric_provider *provider,
		   const struct fabric_listen_params *params, struct loop *loop, void *link);

/* Any event of the lifecycle. */
void fabric_report(struct fabric_conn *conn, enum fabric_event event);

/* An event that ends the connection, with particulars. The first one stands. */
void fabric_fail(struct fabric_conn *conn, enum fabric_event event, const char *format, ...)
	PRINTF_LIKE(3, 4);

/* In any state; the core holds back or releases what the protocol must not see. */
void fabric_deliver(struct fabric_conn *conn, struct fabric_message *message);

void fabric_finish(struct fabric_op *op);

/* Queues one of the provider's own operations, in order with Sends. */
void fabric_queue_local(struct fabric_conn *conn, struct fabric_op *op, enum fabric_op_kind kind);
/* Lets operations go that waited because the provider had set `muted`. */
void fabric_unmute(struct fabric_conn *conn);

void fabric_stopped(struct fabric_conn *conn);
void fabric_destroyed(struct fabric_conn *conn);

/* Within the core: starts what can start, and cancels what cannot. */
void fabric_queue_pump(struct fabric_conn *conn);
void fabric_queue_cancel(struct fabric_conn *conn);
