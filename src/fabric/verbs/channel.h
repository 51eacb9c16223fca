/*
 * The descriptors that a loop's connections share: one for the connection manager's events, and one
 * for each device's completion events. Only the loop gets, reads and puts its channels.
 */
#pragma once

#include "fabric/verbs/device.h"

struct verbs_channel {
	struct list link;
	struct loop *loop;
	struct ibv_context *context; /* NULL for the connection manager's. */
	struct rdma_event_channel *events;
	struct ibv_comp_channel *completions;
	struct watch watch;
	unsigned users;
};

/* `ready` is the same for all users of a kind of channel. Returns 0 or a negative errno. */
int verbs_channel_get(struct verbs_channel **channel, struct loop *loop,
		      struct ibv_context *context, void (*ready)(struct watch *, uint32_t));

/* Moves an id, with the events that it has, to the connection manager's channel. */
int verbs_channel_take_id(struct verbs_channel *channel, struct rdma_cm_id *id);

/* Call it once the user's id or completion queue is destroyed. Does nothing with NULL. */
void verbs_channel_put(struct verbs_channel *channel);

/* Disconnects the peers of all loops, which are stopped for good. */
void verbs_channels_let_go(void);
