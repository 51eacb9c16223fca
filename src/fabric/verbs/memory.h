/* Registered memory. Everything here blocks, so it runs on a worker. */
#pragma once

#include "fabric/provider.h"
#include "fabric/verbs/device.h"

/* A registered mapping, charged to the connections' budget. A zeroed one holds nothing. */
struct verbs_memory {
	uint8_t *base;
	size_t bytes;
	struct ibv_mr *mr;
};

/* A set of equal receive buffers: one connection's, or those of a shared receive queue. */
struct verbs_receives {
	struct list link;
	struct verbs_memory memory;
	struct fabric_message *messages;
	unsigned count;
	uint32_t bytes;

	struct ibv_srq *srq; /* The following fields are only for a shared receive queue. */
	size_t driver_bytes;
	unsigned users;
	atomic_uint doubts; /* Connections that may each have taken one receive with them. */
};

/*
 * A protection domain and a transfer pool on one loop. Who shares one follows from what a peer
 * could reach through it:
 *   nothing (InfiniBand and RoCE targets)            everyone, on the device's one PD;
 *   the sinks of our Reads (iWARP makes them remote)  the connections of one host;
 *   exposed windows                                   a single connection;
 *   a region, which stands in for the pool            the connections that name it.
 */
struct verbs_arena {
	struct list link;
	struct verbs_device *device;
	struct loop *loop;
	enum {
		ARENA_SHARED,
		ARENA_OF_HOST,
		ARENA_PRIVATE,
		ARENA_OF_REGION
	} sharing;
	struct address host;
	const struct fabric_region *region;
	unsigned users;
	struct ibv_pd *pd;
	struct pool *pool;
	struct ibv_mr *mr;
	struct list shared_receives;
};

int verbs_memory_create(struct verbs_memory *memory, const struct verbs_arena *arena, size_t bytes,
			struct error *err);
void verbs_memory_destroy(struct verbs_memory *memory);

static inline bool verbs_mr_holds(const struct ibv_mr *mr, const void *data, size_t length)
{
	return range_within((uintptr_t)data - (uintptr_t)mr->addr, length, mr->length);
}

int verbs_arena_get(struct verbs_arena **arena, struct verbs_device *device,
		    const struct fabric_conn *conn, struct error *err);
void verbs_arena_put(struct verbs_arena *arena);

/*
 * Gets a shared receive queue, already posted, if one is configured and available. Otherwise makes
 * buffers for this connection alone.
 */
int verbs_receives_get(struct verbs_receives **receives, struct verbs_arena *arena,
		       const struct fabric_conn *conn, struct error *err);
void verbs_receives_put(struct verbs_receives *receives);

/* Posts and empties a list of messages. It does not block, and any thread may post to an SRQ. */
int verbs_receives_post(struct verbs_receives *receives, struct ibv_qp *qp, struct list *messages);

/* A work request's id is a message with this bit set, or an operation. */
#define VERBS_WR_RECEIVE 1
