/*
 * RDMA connections for every protocol, on whichever provider suits the address.
 *
 * A connection belongs to one loop. No callback runs inside a call that the protocol made. Once a
 * protocol has connected or accepted, it gets `closing` and then `closed`, exactly once each,
 * whatever happens; after `closed` the connection is gone.
 */
#pragma once

#include "base/loop_pool.h"
#include "base/pool.h"
#include "fabric/lifecycle.h"
#include "net/port.h"
#include "net/stream.h"

#define FABRIC_PRIVATE_MAX 512 /* From a peer. Only 56 bytes can be sent on every transport. */
#define FABRIC_HEADER_MAX 128
#define FABRIC_READ_DEPTH_MAX 128
#define FABRIC_SETUP_MS 10000

struct fabric;
struct fabric_conn;
struct fabric_listener;
struct fabric_provider;

enum fabric_mode {
	FABRIC_AUTO,
	FABRIC_VERBS,
	FABRIC_IWARP,
	FABRIC_SHM, /* Only for sockets, so fabric_parse_mode() does not know it. */
};

struct fabric_config {
	enum fabric_mode mode;
	bool crc;		  /* Ask for CRC32C on the embedded iWARP. */
	unsigned shared_receives; /* Entries of a shared receive queue; 0 for none. */
	bool ib_ports;		  /* InfiniBand's own port space, which rules out iWARP devices. */
	const struct fabric_provider *provider; /* A test's own, in place of `mode`. */
};

enum fabric_op_kind {
	FABRIC_SEND,
	FABRIC_WRITE,
	FABRIC_READ,
	FABRIC_BIND, /* These two are a provider's own, for its keys. */
	FABRIC_UNBIND,
};

/* A received Send. It is the protocol's, and uses up a receive, until fabric_release(). */
struct fabric_message {
	struct list link; /* The protocol may use it. */
	uint8_t *data;
	uint32_t length;
	bool has_immediate; /* Then it may be a Write's, and have no length. */
	uint32_t immediate;
};

/*
 * A Send, Write or Read. It is the caller's, and stays untouched until it is done. Sends and Writes
 * take effect and finish in the order posted; a Read may be overtaken while it waits for its turn.
 *
 * `data` lies in a buffer of `conn->pool`, in the connection's region or in a message, or anywhere
 * if `conn->any_memory`.
 */
struct fabric_op {
	void *data;
	uint32_t length;
	const void
		*header; /* Sends: up to FABRIC_HEADER_MAX bytes, anywhere, sent before `data`. */
	uint32_t header_length;
	uint64_t remote_address; /* Writes and Reads. */
	uint32_t key;		 /* Those, and a Send with `invalidate`. */
	bool invalidate;
	bool unhurried; /* It may be done only with a later one that is not, which the caller owes.
			 */
	bool has_immediate; /* Writes, if `conn->carries_immediates`. It takes a receive. */
	uint32_t immediate;
	/* 0, -ECANCELED, or -EOPNOTSUPP for a Read that the peer cannot serve. May be NULL. */
	void (*done)(struct fabric_op *op, int status);

	enum fabric_op_kind kind;
	struct list link;
	struct fabric_conn *conn;
	struct stream_note note; /* The provider's. */
};

/* Memory that the peer may reach. The same rule holds for `data` as in an operation. */
struct fabric_window {
	void *data;
	uint32_t length;
	bool readable, writable;
	bool optional;	  /* It may lie anywhere, and if it can get no key then `key` is 0. */
	uint64_t address; /* Set by fabric_expose(), for the peer. */
	uint32_t key;
	void *handle; /* The provider's. */
};

/*
 * Memory that a peer may write through any of several connections, under one key. They are on one
 * loop and one device, and have no pool. It starts zeroed, and outlives them.
 */
struct fabric_region {
	uint8_t *data;
	size_t bytes;
	uint64_t address; /* For the peer, once the first connection is established. */
	uint32_t key;
};

struct fabric_conn_ops {
	void (*established)(struct fabric_conn *conn);
	void (*received)(struct fabric_conn *conn, struct fabric_message *message);
	/* See `cause` and `error`. Nothing more is received; operations are cancelled next. */
	void (*closing)(struct fabric_conn *conn);
	/* Every operation is done, every message released and every hold dropped. */
	void (*closed)(struct fabric_conn *conn);
	/*
	 * Between those two, and may be NULL: neither the peer nor the device can reach memory any
	 * more. The last moment to give back the pool's buffers, but for a hold.
	 */
	void (*stopped)(struct fabric_conn *conn);
};

struct fabric_private {
	uint8_t data[FABRIC_PRIVATE_MAX];
	size_t length; /* A peer's may be padded with zeros: test for "at least". */
};

static inline void fabric_private_set(struct fabric_private *out, const void *data, size_t length)
{
	out->length = data ? MIN(length, sizeof(out->data)) : 0;
	if (out->length)
		memcpy(out->data, data, out->length);
}

struct fabric_params {
	const struct fabric_conn_ops *ops;
	void *owner;
	unsigned receive_depth;
	uint32_t receive_bytes;
	unsigned send_depth;	      /* A wish: operations beyond what is granted wait. */
	unsigned reads_in, reads_out; /* IRD and ORD, likewise clamped. */
	bool exposes;		      /* The protocol will call fabric_expose(). */
	struct fabric_region *region; /* May be NULL. */
	struct fabric_private greeting;
	struct fabric_private refusal; /* The rejection to send if an accept cannot be funded. */
};

struct fabric_conn {
	struct loop *loop;
	void *owner;
	struct address local, peer;
	struct fabric_private greeting; /* The peer's request, acceptance or rejection. */
	unsigned depth_limit;		/* The most receives that the device can hold. */
	unsigned read_depth; /* In a request: the most that the peer allows. Then: agreed. */
	bool pins_memory;    /* Receives count against the locked-memory limit. */
	bool carries_immediates;

	/* From `established` on. */
	struct pool *pool;
	bool any_memory;
	bool can_invalidate;   /* A Send may invalidate the peer's key. */
	bool keys_invalidable; /* The peer may be invited to invalidate ours. */

	/* From `closing` on. */
	enum fabric_event cause;
	struct error error;

	/* The rest is the core's and the provider's. */
	struct fabric *fabric;
	const struct fabric_provider *provider;
	void *link;
	struct fabric_params params;
	struct loop *destination;
	void (*request)(struct fabric_conn *conn);
	enum fabric_state state;
	enum {
		DRAIN_BEGIN,
		DRAIN_STOPPING,
		DRAIN_STOPPED,
		DRAIN_WAITING,
		DRAIN_DESTROYING
	} drain;
	bool active, announced, abandoned, muted;
	unsigned send_slots, read_slots, messages_held, holds;
	struct list early, waiting, waiting_reads, posted;
	struct task arrive, advance;
	struct timer deadline;
};

struct fabric_listen_params {
	struct address address;
	struct port *port; /* The TCP listener to share with the embedded iWARP, or NULL. */
	enum {
		FABRIC_NO_DEVICES,
		FABRIC_DEVICES_BESIDE_TCP, /* InfiniBand and RoCE, whose ports are their own. */
		FABRIC_ALL_DEVICES,	   /* iWARP devices too, which take the real TCP port. */
	} devices;
	bool by_gid; /* On native InfiniBand, with AF_IB too. A GID counts as an IPv6 address. */
	void *owner; /* Outlives the listener, until fabric_idle(). */
	/* On the connection's loop, with `conn->owner` as above. Accepts or rejects, there and
	 * then. */
	void (*request)(struct fabric_conn *conn);
	void (*changed)(void *owner); /* An address came or went. On the main loop; may be NULL. */
};

int fabric_parse_mode(const char *text, enum fabric_mode *mode, struct error *err);

bool fabric_has_devices(void);

/* Listeners live on `main_loop`, and accepted connections are dealt to `loop pool`. */
struct fabric *fabric_create(struct loop *main_loop, struct loop_pool *loops,
			     const struct fabric_config *config);

/* Whether every listener and connection is gone, and all that they left to workers. */
bool fabric_idle(struct fabric *fabric);
void fabric_destroy(struct fabric *fabric);

int fabric_listen(struct fabric *fabric, const struct fabric_listen_params *params,
		  struct fabric_listener **listener, struct error *err);

/* Whether a peer can connect to this local address now. From any thread. */
bool fabric_listener_serves(struct fabric_listener *listener, const struct address *local);

/* Accepted connections stay. Close the listener before its port. */
void fabric_listener_close(struct fabric_listener *listener);

struct fabric_conn *fabric_connect(struct fabric *fabric, struct loop *loop,
				   const struct address *peer, const struct fabric_params *params);
void fabric_accept(struct fabric_conn *conn, const struct fabric_params *params);

/* The protocol hears no more of this connection. */
void fabric_reject(struct fabric_conn *conn, const void *data, size_t length);

/* Instead of either: the listener's `request` runs again, on a loop of the loop pool. */
void fabric_move(struct fabric_conn *conn, struct loop *loop);

/* For showing to a person; code tests the capabilities in the connection instead. */
const char *fabric_provider_name(const struct fabric_conn *conn);

/* For the log of a server: why a connection is closing, or NULL if either end has merely left. */
const char *fabric_failure_text(const struct fabric_conn *conn);

/* Idempotent; frees nothing. Operations that are not done may or may not take effect. */
void fabric_close(struct fabric_conn *conn);

/* Keeps a closing connection's memory, for a buffer that a backend is still using. */
void fabric_hold(struct fabric_conn *conn);
void fabric_drop(struct fabric_conn *conn);

/* None of these is ever refused, in any state before `closed`. */
void fabric_send(struct fabric_conn *conn, struct fabric_op *op);
void fabric_write(struct fabric_conn *conn, struct fabric_op *op);
void fabric_read(struct fabric_conn *conn, struct fabric_op *op);

/* The receive is back in place before any Send that is posted after this call. */
void fabric_release(struct fabric_conn *conn, struct fabric_message *message);

/* From `established` on. Windows that are left end with the connection. */
void fabric_expose(struct fabric_conn *conn, struct fabric_window *window);

/* False if the peer is still using it: the connection fails, and the memory stays until `closed`.
 */
bool fabric_withdraw(struct fabric_conn *conn, struct fabric_window *window);

/* False if there is no memory. */
bool fabric_region_create(struct fabric_region *region, size_t bytes);
void fabric_region_destroy(struct fabric_region *region);

/* The process's locked memory that is set aside for connections; SIZE_MAX without a limit. */
size_t fabric_pinned_budget(void);

/* How many more connections of this shape that budget can fund now. */
size_t fabric_pinned_room(const struct fabric_params *params);
