/* What a provider implements, and what it may call. Protocols do not include this. */
#pragma once

#include <stdatomic.h>

#include "fabric/handover.h"

#define FABRIC_PROVIDERS_MAX 2

struct fabric {
	struct loop *main_loop;
	struct loop_pool *loops;
	struct fabric_config config;
	/* In the order in which a client tries them; NULL after the last. */
	const struct fabric_provider *providers[FABRIC_PROVIDERS_MAX + 1];
	atomic_uint users; /* Connections, listeners, and what providers still have under way. */
	unsigned closing_listeners; /* They may still hold their ports. Only for the main loop. */
	bool is_standby;	    /* See fabric_stand_by(). Only for the main loop. */
};

/*
 * A provider keeps its side of a connection in `conn->link`, and reports through fabric_report()
 * and fabric_fail(), which it may call from inside these callbacks.
 */
struct fabric_provider {
	const char *name;

	/* Leaves `*state` NULL if it has nothing to do for these parameters. */
	int (*listen)(struct fabric *fabric, const struct fabric_listen_params *params,
		      void **state, struct error *err);
	bool (*serves)(void *state, const struct address *local);
	void (*unlisten)(void *state);
	/* For fabric_take_over() and fabric_let_go(). May be NULL. */
	void (*take_over)(struct fabric *fabric);
	void (*let_go)(struct fabric *fabric);

	/*
	 * A connection starts with `resolve_address` if it is active, and with `arrive` if it is
	 * passive. In `arrive`, `conn->link` is the link that fabric_arrive() was given.
	 */
	void (*resolve_address)(struct fabric_conn *conn);
	void (*arrive)(struct fabric_conn *conn);
	/*
	 * Detaches a requested connection from its loop. `arrive` follows on the new loop, and
	 * reports the request again.
	 */
	void (*leave)(struct fabric_conn *conn);
	void (*resolve_route)(struct fabric_conn *conn);
	/*
	 * `connect` and `accept` post the receives first, and set `send_slots` and `read_depth`
	 * before they report ESTABLISHED.
	 */
	void (*connect)(struct fabric_conn *conn);
	void (*accept)(struct fabric_conn *conn);
	void (*reject)(struct fabric_conn *conn, const struct fabric_private *reason);

	/*
	 * Called only on a live connection with a free send slot. The provider batches operations,
	 * and calls fabric_finish() for each.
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

/*
 * How a provider carries passive connections through an upgrade. The provider does not point to it,
 * so that the libraries, which have only clients, link none of it.
 */
struct fabric_handover_ops {
	const struct fabric_provider *provider;
	/* Receives nothing more, and finishes Sends and Writes without the peer. */
	void (*pause)(struct fabric_conn *conn);
	bool (*is_at_rest)(const struct fabric_conn *conn);
	json_t *(*save)(const struct fabric_conn *conn, struct handover *handover);
	/* Makes a paused link, and sets the addresses. The core's fields are loaded already. */
	int (*load)(struct fabric_conn *conn, const json_t *saved, struct handover *handover,
		    struct error *err);
	/* An empty message, as if received. */
	struct fabric_message *(*take_message)(struct fabric_conn *conn);
	void (*resume)(struct fabric_conn *conn);
};

extern const struct fabric_handover_ops iwarp_handover_ops;

extern const struct fabric_provider verbs_provider;
extern const struct fabric_provider iwarp_provider;
extern const struct fabric_provider shm_provider;

/* On the main loop: makes a passive connection, which goes on with `arrive` on `loop`. */
void fabric_arrive(struct fabric *fabric, const struct fabric_provider *provider,
		   const struct fabric_listen_params *params, struct loop *loop, void *link);

/* Applies a lifecycle event to the connection. */
void fabric_report(struct fabric_conn *conn, enum fabric_event event);

/* Applies an event that ends the connection, with details. Only the first cause is kept. */
void fabric_fail(struct fabric_conn *conn, enum fabric_event event, const char *format, ...)
	PRINTF_LIKE(3, 4);

/*
 * Passes up a received message, in any state. The core holds back or releases a message that the
 * protocol must not see.
 */
void fabric_deliver(struct fabric_conn *conn, struct fabric_message *message);

/*
 * The key of an empty Write or Read is not checked (RFC 5040 section 5.2.1), but iWARP adapters may
 * treat STag 0 specially.
 */
#define EMPTY_STAG 1

void fabric_finish(struct fabric_op *op);

/* Queues one of the provider's own operations, in order with Sends. */
void fabric_queue_local(struct fabric_conn *conn, struct fabric_op *op, enum fabric_op_kind kind);
/* Clears `conn->muted`, which the provider set, and starts the operations that waited. */
void fabric_unmute(struct fabric_conn *conn);

void fabric_stopped(struct fabric_conn *conn);
void fabric_destroyed(struct fabric_conn *conn);

/*
 * In `load`, oldest first: posts a Read that the earlier server had sent. It has no `data`, and the
 * provider drops its response. NULL if the peer allows no further Read.
 */
struct fabric_op *fabric_adopt_read(struct fabric_conn *conn, uint32_t key, uint32_t length);

/* For the core only. */
struct fabric_conn *fabric_conn_create(struct fabric *fabric,
				       const struct fabric_provider *provider, struct loop *loop);

/* For the core only. Pump starts waiting operations; cancel fails those that can never finish. */
void fabric_queue_pump(struct fabric_conn *conn);
void fabric_queue_cancel(struct fabric_conn *conn);
