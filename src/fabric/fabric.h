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

/* The most private data accepted from a peer. Only 56 bytes can be sent on every transport. */
#define FABRIC_PRIVATE_MAX 512
#define FABRIC_HEADER_MAX 128
#define FABRIC_READ_DEPTH_MAX 128
#define FABRIC_SETUP_MS 10000

struct fabric;
struct fabric_conn;
struct fabric_listener;
struct fabric_provider;
struct queue_costs;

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
	bool ib_ports;		  /* Use InfiniBand's port space, which rules out iWARP devices. */
	struct socket_options socket;		/* They hold for devices too. */
	const struct fabric_provider *provider; /* For tests: overrides `mode`. */
};

enum fabric_op_kind {
	FABRIC_SEND,
	FABRIC_WRITE,
	FABRIC_READ,
	FABRIC_BIND, /* Bind and unbind a memory window. Only providers post them. */
	FABRIC_UNBIND,
};

/* A received Send. The protocol owns it, and it uses up a receive, until fabric_release(). */
struct fabric_message {
	struct list link; /* The protocol may use it. */
	uint8_t *data;
	uint32_t length;
	/* If set, this may be a Write with immediate data, whose `length` is 0. */
	bool has_immediate;
	uint32_t immediate;
};

/*
 * A Send, Write or Read. The caller owns it, and leaves it untouched until `done`. Sends and Writes
 * take effect and finish in the order posted; a Read may be overtaken while it waits for its turn.
 *
 * `data` lies in a buffer of `conn->pool`, in the connection's region or in a message, or anywhere
 * if `conn->any_memory`.
 */
struct fabric_op {
	void *data;
	uint32_t length;
	/* Sends: up to FABRIC_HEADER_MAX bytes, anywhere, sent before `data`. */
	const void *header;
	uint32_t header_length;
	uint64_t remote_address; /* Writes and Reads. */
	/* The remote key of a Write or Read, or the one that a Send invalidates. */
	uint32_t key;
	bool invalidate;
	/*
	 * May be posted unsignalled. It then completes only with a later operation that is not
	 * unhurried, which the caller must post.
	 */
	bool unhurried;
	/* For a Write, if `conn->carries_immediates`. It uses up one of the peer's receives. */
	bool has_immediate;
	uint32_t immediate;
	/* 0, -ECANCELED, or -EOPNOTSUPP for a Read that the peer cannot serve. May be NULL. */
	void (*done)(struct fabric_op *op, int status);

	/* Private to the fabric and its provider. */
	enum fabric_op_kind kind;
	struct list link;
	struct fabric_conn *conn;
	struct stream_note note;
};

/* Memory that the peer may access. `data` must lie where a fabric_op's `data` may. */
struct fabric_window {
	void *data;
	uint32_t length;
	bool readable, writable;
	/* `data` may lie anywhere. If no key can be made, `key` is 0 and the connection goes on. */
	bool optional;
	uint64_t address; /* Set by fabric_expose(), for the peer. */
	uint32_t key;
	void *handle; /* Private to the provider. */
};

/*
 * Memory that a peer may write through any of several connections, under one key. Those connections
 * are on one loop and one device, and have no pool. The region starts zeroed, and outlives them.
 */
struct fabric_region {
	uint8_t *data;
	size_t bytes;
	uint64_t address; /* For the peer, once the first connection is established. */
	uint32_t key;
	int fd; /* Private: the memfd behind `data`, or -1. */
};

struct fabric_conn_ops {
	void (*established)(struct fabric_conn *conn);
	void (*received)(struct fabric_conn *conn, struct fabric_message *message);
	/* See `cause` and `error`. Nothing more is received; operations are cancelled next. */
	void (*closing)(struct fabric_conn *conn);
	/* Every operation is done, every message released and every hold dropped. */
	void (*closed)(struct fabric_conn *conn);
	/*
	 * Runs between `closing` and `closed`, once neither the peer nor the device can reach
	 * memory. The pool's buffers must be returned by now, unless fabric_hold() was called. May
	 * be NULL.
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
	unsigned send_depth;	      /* A request: operations beyond the granted depth wait. */
	unsigned reads_in, reads_out; /* IRD and ORD. They may be lowered too. */
	bool exposes;		      /* The protocol will call fabric_expose(). */
	struct fabric_region *region; /* May be NULL. */
	/* The private data to connect or accept with. */
	struct fabric_private greeting;
	/* The private data to reject with if an accept runs out of resources. */
	struct fabric_private refusal;
};

struct fabric_conn {
	struct loop *loop;
	void *owner;
	struct address local, peer;
	struct fabric_private greeting; /* The peer's request, acceptance or rejection. */
	unsigned depth_limit;		/* The most receives that the device can hold. */
	/* Our ORD: in a request, the most that the peer allows; afterwards, the agreed value. */
	unsigned read_depth;
	bool pins_memory; /* Receives count against the locked-memory limit. */
	bool carries_immediates;

	/* Valid from `established` on. */
	struct pool *pool;
	bool any_memory;
	bool can_invalidate;   /* A Send may invalidate the peer's key. */
	bool keys_invalidable; /* The peer may be invited to invalidate ours. */

	/* Valid from `closing` on. */
	enum fabric_event cause;
	struct error error;

	/* Private to the fabric and its provider. */
	struct fabric *fabric;
	const struct fabric_provider *provider;
	void *link;
	const struct queue_costs *queue_costs; /* Set if `pins_memory`. */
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
	bool active, announced, abandoned, muted, paused;
	bool writes_unacknowledged; /* A Write completes before the peer's device has it. */
	bool try_again; /* The provider's set-up failed by chance, so it gets another try. */
	unsigned tries;
	int send_slots; /* A paused connection may overdraw them. */
	unsigned read_slots, messages_held, holds;
	unsigned orphans; /* So many of `posted`, from the first on, are an earlier server's Reads.
			   */
	struct list early, waiting, waiting_reads, posted;
	struct task arrive, advance;
	struct timer deadline;	/* Of the set-up's step or, once live, of the probe. */
	struct fabric_op probe; /* Its `done` is NULL unless it is under way. */
	unsigned probe_steps;
};

struct fabric_listen_params {
	struct address address;
	struct port *port; /* The TCP listener to share with the embedded iWARP, or NULL. */
	enum {
		FABRIC_NO_DEVICES,
		FABRIC_DEVICES_BESIDE_TCP, /* InfiniBand and RoCE, whose ports are their own. */
		FABRIC_ALL_DEVICES,	   /* iWARP devices too, which take the real TCP port. */
	} devices;
	bool device_may_follow; /* It succeeds although no device has the address yet. */
	bool by_gid; /* On native InfiniBand, with AF_IB too. A GID counts as an IPv6 address. */
	void *owner; /* Must stay valid until fabric_idle(), even after the listener is closed. */
	/*
	 * Runs on the connection's loop, with `conn->owner` set to `owner`. It must call
	 * fabric_accept(), fabric_reject() or fabric_move() before it returns.
	 */
	void (*request)(struct fabric_conn *conn);
	void (*changed)(void *owner); /* An address came or went. On the main loop; may be NULL. */
};

/* What a device was found able to do. */
struct fabric_abilities {
	/* Work was posted to a queue pair, which is not possible on iWARP or with no port up. */
	bool posted;
	bool invalidates;      /* Send with Invalidate. Unless `posted`, only iWARP has it. */
	bool windows;	       /* Type 2 memory windows. Unless `posted`, none has been bound. */
	bool shared_receives;  /* It makes shared receive queues. */
	bool relaxed_ordering; /* It takes the request, which a device is free to ignore. */
	unsigned inline_bytes; /* Of the 64 that we can use. */
	unsigned send_sges;    /* We need 2. */
	unsigned depth;	       /* The most entries in a queue. */
};

struct fabric_device {
	char name[64];
	char driver[64];       /* The kernel's, or "unknown". */
	const char *transport; /* "InfiniBand", "RoCE", "iWARP" or "unknown". */
	int numa_node;	       /* -1 if it has none, or the machine has only one. */
	int error; /* A negative errno if it cannot be opened. The following fields are then 0. */
	uint32_t vendor_id;
	struct fabric_abilities abilities;
	size_t connection_bytes; /* What an NVMe queue of 128 entries pins, pools aside. */
};

int fabric_parse_mode(const char *text, enum fabric_mode *mode, struct error *err);

bool fabric_has_devices(void);

/* Opens and probes each device, which blocks. Returns their number; the caller frees the array. */
size_t fabric_describe_devices(struct fabric_device **devices);

/* Listeners live on `main_loop`, and accepted connections are spread over `loops`. */
struct fabric *fabric_create(struct loop *main_loop, struct loop_pool *loops,
			     const struct fabric_config *config);

/* Whether every listener and connection is gone, and their work on worker threads has ended. */
bool fabric_idle(struct fabric *fabric);
void fabric_destroy(struct fabric *fabric);

/*
 * In an upgrade, on the main loop. A device's port cannot pass from one process to another. So on
 * standby, which has to begin before the first listener, the new server only finds out which
 * addresses it will serve. After fabric_take_over() it binds each port as soon as that is free.
 */
void fabric_stand_by(struct fabric *fabric);
void fabric_take_over(struct fabric *fabric);

/*
 * The old server's last call before _exit(), with every loop stopped. It frees the devices' ports
 * and then disconnects their peers. The exit would do both in any order, and only once it has
 * unmapped all memory and the last thread has come back from its disk.
 */
void fabric_let_go(struct fabric *fabric);

int fabric_listen(struct fabric *fabric, const struct fabric_listen_params *params,
		  struct fabric_listener **listener, struct error *err);

/* Whether a peer can connect to this local address now. Any thread may call it. */
bool fabric_listener_serves(struct fabric_listener *listener, const struct address *local);

/* Accepted connections stay. Close the listener before its port. */
void fabric_listener_close(struct fabric_listener *listener);

struct fabric_conn *fabric_connect(struct fabric *fabric, struct loop *loop,
				   const struct address *peer, const struct fabric_params *params);
void fabric_accept(struct fabric_conn *conn, const struct fabric_params *params);

/* Rejects a request with private data. No callback runs for this connection afterwards. */
void fabric_reject(struct fabric_conn *conn, const void *data, size_t length);

/* Instead of accepting or rejecting: runs the listener's `request` again, on `loop`. */
void fabric_move(struct fabric_conn *conn, struct loop *loop);

/* For showing to a person; code tests the capabilities in the connection instead. */
const char *fabric_provider_name(const struct fabric_conn *conn);

/* Why a connection is closing, for a server's log. NULL if either end merely disconnected. */
const char *fabric_failure_text(const struct fabric_conn *conn);

/* Idempotent; frees nothing. Operations that are not done may or may not take effect. */
void fabric_close(struct fabric_conn *conn);

/* Delays `closed`, until fabric_drop(), while a backend still uses one of the pool's buffers. */
void fabric_hold(struct fabric_conn *conn);
void fabric_drop(struct fabric_conn *conn);

/* Posting never fails, in any state before `closed`: errors arrive through `op->done`. */
void fabric_send(struct fabric_conn *conn, struct fabric_op *op);
void fabric_write(struct fabric_conn *conn, struct fabric_op *op);
void fabric_read(struct fabric_conn *conn, struct fabric_op *op);

/*
 * Sends an empty operation that the peer's protocol never sees, unless the last is still under way.
 * On a device, the connection ends with FABRIC_EV_TIMEOUT if the peer has not answered in 45 s. The
 * other providers leave the deadline to their sockets.
 */
void fabric_probe(struct fabric_conn *conn);

/* The receive is back in place before any Send that is posted after this call. */
void fabric_release(struct fabric_conn *conn, struct fabric_message *message);

/*
 * Gives the peer a key for `window`. Valid from `established` on. Windows that are never withdrawn
 * end with the connection.
 */
void fabric_expose(struct fabric_conn *conn, struct fabric_window *window);

/*
 * Revokes the window's key. Returns false if the peer may still be using it: the connection then
 * fails, and the memory must stay until `closed`.
 */
bool fabric_withdraw(struct fabric_conn *conn, struct fabric_window *window);

/* Returns false if there is no memory. */
bool fabric_region_create(struct fabric_region *region, size_t bytes);
void fabric_region_destroy(struct fabric_region *region);

/* The process's locked memory that is set aside for connections; SIZE_MAX without a limit. */
size_t fabric_pinned_budget(void);

/* How many more connections on this one's device, with `params`, fit in the budget now. */
size_t fabric_pinned_room(const struct fabric_conn *conn, const struct fabric_params *params);
