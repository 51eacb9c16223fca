/* RDMA devices, shared by every connection and listener of the process. These calls block. */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdatomic.h>

#include "base/work_queue.h"
#include "fabric/verbs/probe.h"

/* Lives as long as an rdma_cm_id that is bound to it, which keeps `context` open. */
struct verbs_device {
	struct list link;
	struct ibv_context *context;
	struct ibv_device_attr limits;
	struct ibv_pd *pd; /* Shared by all memory that no peer can reach. */
	int numa_node;
	unsigned users;
	atomic_bool removed;

	pthread_mutex_t probe_lock;
	bool probed;
	struct fabric_abilities found; /* Constant once verbs_device_probe() has returned. */
	/* What connections have learned since, by posting. */
	atomic_bool refuses_invalidation, refuses_binding, has_bound;
};

/*
 * An rdma_cm_id. A listener's has an event channel of its own. A connection's is at home on the
 * process's parking channel, which nobody reads: reading an event changes the id and its queue
 * pair, which must not happen while a worker has them. Events follow an id to another channel.
 */
struct verbs_id {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	struct verbs_device *device; /* Set by verbs_id_attach(). */
};

/* Runs every verb that may sleep. */
extern struct work_queue verbs_work_queue;

/* If an open, adopt or attach fails, the caller must still call verbs_id_close(). */
int verbs_id_open(struct verbs_id *cm, enum rdma_port_space space, bool listens, uint8_t tos);
int verbs_id_adopt(struct verbs_id *cm, struct rdma_cm_id *requested);
int verbs_id_attach(struct verbs_id *cm); /* The id must be bound to a device. */

/* Fills in `found`, unless that has been done. */
void verbs_device_probe(struct verbs_device *device);

/* Call it after destroying everything that was made on the device for this id. */
void verbs_id_close(struct verbs_id *cm);

/*
 * Whether the device is being removed. Linux may wait for us to close it before it tells the
 * connection manager, depending on the order in which its modules were loaded.
 */
bool verbs_device_gone(struct verbs_device *device);

static inline bool verbs_is_iwarp(const struct ibv_context *context)
{
	return context->device->transport_type == IBV_TRANSPORT_IWARP;
}

static inline bool verbs_has_windows(const struct verbs_device *device)
{
	return device->found.windows && !device->refuses_binding;
}

int verbs_set_nonblocking(int fd);

/* Closes the file behind a descriptor that rdma-core owns, and leaves /dev/null in its place. */
void verbs_close_behind(int fd);

/* The negative errno of a call that has just failed, even if the library forgot to set one. */
static inline int verbs_errno(void)
{
	int code = errno;

	return code > 0 ? -code : -EIO;
}

/* Posting returns an errno, by the manual. siw's provider negates it, or returns -1 and sets it. */
static inline int verbs_post_result(int result)
{
	return result == -1 ? verbs_errno() : -abs(result);
}
