/* A volume that several servers offer, of which one serves it at a time. */
#pragma once

#include <jansson.h>

#include "volume/volume.h"

#define SERVER_NAME_BYTES VOLUME_NAME_BYTES

/* Where a gateway listens. */
struct remote_portal {
	enum protocol protocol;
	uint16_t port, group;
	char host[48];
};

struct availability_ops {
	json_t *(*describe)(
		struct volume *volume); /* Its role and its cluster's health. It is quick. */
	void (*announce)(struct volume *volume, const struct remote_portal *portals, size_t count);
	/* Blocks until that gateway has it; with NULL, this one. */
	int (*move)(struct volume *volume, const char *gateway, struct error *err);
};

/* NULL for a volume of one server. */
const struct availability_ops *volume_availability_ops(const struct volume *volume);

/* Those of the other gateways. The caller frees the copy; the second takes its array. */
struct remote_portal *volume_remote_portals(struct volume *volume, size_t *count);
void volume_set_portals(struct volume *volume, struct remote_portal *portals, size_t count);

/* From any thread, and tells the hosts. */
void volume_set_role(struct volume *volume, enum path_state role);
