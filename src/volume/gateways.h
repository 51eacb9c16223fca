/* A volume that several servers offer, of which one serves it at a time. */
#pragma once

#include <jansson.h>

#include "volume/volume.h"

#define GATEWAY_NAME_BYTES VOLUME_NAME_BYTES

/* Where a gateway listens. */
struct gateway_portal {
	enum protocol protocol;
	uint16_t port, group;
	char host[48];
};

struct gateway_calls {
	json_t *(*describe)(
		struct volume *volume); /* Its role and its cluster's health. It is quick. */
	void (*announce)(struct volume *volume, const struct gateway_portal *portals, size_t count);
	/* Blocks until that gateway has it; with NULL, this one. */
	int (*move)(struct volume *volume, const char *gateway, struct error *err);
};

/* NULL for a volume of one server. */
const struct gateway_calls *volume_gateway_calls(const struct volume *volume);

/* Those of the other gateways. The caller frees the copy; the second takes its array. */
struct gateway_portal *volume_portals(struct volume *volume, size_t *count);
void volume_set_portals(struct volume *volume, struct gateway_portal *portals, size_t count);

/* From any thread, and tells the hosts. */
void volume_set_role(struct volume *volume, enum path_state role);
