/*
 * What every protocol's target has in common: a catalog of exports, portals, and a list of
 * connections. A protocol supplies one struct target_ops, and the server knows nothing else of it.
 */
#pragma once

#include "export/catalog.h"
#include "fabric/fabric.h"
#include "net/advertised.h"

struct target;
struct target_conn;

enum carrier {
	OVER_TCP,
	OVER_RDMA,
	CARRIER_COUNT,
};

/* One address at which a host can reach one volume. */
struct target_endpoint {
	const char *export_name;
	const struct volume *volume;
	enum carrier carrier;
	const struct address *address;
	const struct credentials *credentials;
};

/* How a protocol takes TCP connections from a port that it shares. */
struct target_tcp_ops {
	uint8_t first_byte, ignored_bits; /* As in struct port_service. */
	bool takes_tls;
	size_t conn_bytes; /* Of the transport's connection, which begins with a target_conn. */
	/* The first call on a new, zeroed connection, on its loop. It owns `fd`. */
	void (*start)(struct target_conn *conn, int fd, bool tls);
};

/* A protocol. target/connection.h gives the order in which a connection's hooks are called. */
struct target_ops {
	enum protocol protocols[CARRIER_COUNT];
	enum access_name host_names;

	size_t target_bytes; /* Of the protocol's target, which begins with a struct target. */
	void (*init)(struct target *target); /* May be NULL. */
	/* With the target's lock held: discovery may now give another answer. May be NULL. */
	void (*discovery_changed)(struct target *target);

	const struct target_tcp_ops *tcp; /* NULL if the protocol does not run over TCP. */
	/* As `request` of fabric_listen_params, with the portal as owner. NULL: no RDMA. */
	void (*rdma_requested)(struct fabric_conn *conn);
	bool rdma_by_gid;

	const struct target_conn_ops *conn;
	const struct target_handover_ops *handover;

	/* Whether hosts have to prove one of these secrets. NULL if the protocol has none. */
	bool (*authenticates)(const struct credentials *credentials);
	/*
	 * The shell command that connects Linux to an endpoint, as a JSON string; NULL if no host
	 * can use it. It names the variables that hold the secrets, and never a secret.
	 */
	json_t *(*connect_command)(const struct target_endpoint *endpoint);
};

/* The loops and the fabric outlive the target; `access` lasts until the catalog gets another. */
struct target_config {
	struct loop *main_loop;
	struct loop_pool *loops;
	struct fabric *fabric;
	const struct access_list *access;
	unsigned max_connections;
	unsigned session_depth; /* For a protocol whose server chooses the queue depth. */
	struct advertised advertised;
};

/* Owned by the main loop, and freed by target_destroy(). */
struct target {
	const struct target_ops *ops;
	struct target_config config;
	struct catalog catalog;

	/*
	 * Protects the fields below, and what the protocol shares between loops. It is taken before
	 * the catalog's lock, and never for I/O that succeeds.
	 */
	pthread_mutex_t lock;
	struct list portals, connections;
	unsigned connection_count;
	bool stopping;
	bool is_loading; /* It is being handed connections, and so admits any. */
};

struct portal_config {
	enum carrier carrier;
	atomic_uint listener; /* The address's number: an NVMe port, an iSCSI portal group. */
	bool discovery_only;
	struct fabric_listen_params where; /* Its address, port and devices. TCP needs the port. */
	bool shut; /* It lets no host in until target_set_listener() opens it. */
};

/* One listening address and carrier. It lasts as long as the target, so connections point to it. */
struct portal {
	struct list link;
	struct target *target;
	struct portal_config config;
	/* The target's lock protects these three. */
	uint16_t id; /* From 1. It follows from the listener's number and the carrier. */
	bool bound;
	bool open; /* It is bound, and lets hosts in. */
	struct port_service service, tls_service;
	struct fabric_listener *listener; /* NULL over TCP. */
};

/* On the main loop. */

struct target *target_create(const struct target_ops *ops, const struct target_config *config);
int target_listen(struct target *target, const struct portal_config *config, struct error *err);

/* Takes over a connection to a Unix socket, whose permissions have admitted it. */
void target_accept_local(struct target *target, int fd);

/* Gives the portals of one address their number, and has them let new hosts in or refuse them. */
void target_set_listener(struct target *target, const struct address *address, unsigned number,
			 bool open);

/* Closes the portals of one address, or with NULL all. Connected hosts stay. */
void target_unlisten(struct target *target, const struct address *address);

/* For a connection that is handed over: the portal of that address, or else a closed one. */
struct portal *target_recall_portal(struct target *target, const struct portal_config *config,
				    uint16_t id);

/* Stops listening, and closes every connection once its backend I/O has finished. */
void target_stop(struct target *target);

/* The target has been stopped, it and its fabric are idle, and its exports have been removed. */
void target_destroy(struct target *target);

/* From any thread. */

/* Whether no connection is left. */
bool target_idle(struct target *target);

/* Whether this address and port lead to exports over that carrier, once the portal is open. */
bool target_serves(struct target *target, enum carrier carrier, const struct address *address);

/* Whether a host at this address could be admitted to something, under some name. */
bool target_admits_address(struct target *target, const struct address *peer);

/* Takes the lock, and calls the protocol's `discovery_changed`. */
void target_discovery_changed(struct target *target);

/* With the target's lock held: whether the portal leads to exports at `local`, ports aside. */
bool portal_serves(const struct portal *portal, const struct address *local);

static inline enum protocol portal_protocol(const struct portal *portal)
{
	return portal->target->ops->protocols[portal->config.carrier];
}
