/* What a server is to do, whichever way it was told. Each setter checks the text that it is given.
 */
#pragma once

#include <limits.h>

#include "nvme/target/target.h"

enum protocol {
	PROTOCOL_NVME_RDMA,
	PROTOCOL_NVME_TCP,
	PROTOCOL_COUNT,
};

#define PORT_NONE (-1)

struct server_volume_config {
	char name[VOLUME_NAME_BYTES];
	char *source;
};

struct server_config {
	struct server_volume_config *volumes;
	size_t volume_count;
	struct volume_config each; /* What all volumes have in common. */
	char state_dir[PATH_MAX];
	char nqn[NVME_NQN_MAX + 1];
	bool one_subsystem; /* `nqn` holds every volume. */

	struct address *addresses;
	size_t address_count;
	bool ipv6_optional; /* The IPv6 address was implied, so a machine may lack it. */
	struct access_list access;
	bool protocols[PROTOCOL_COUNT];
	int nvme_port, discovery_port, verbs_port; /* 0 lets the kernel choose. */
	struct fabric_config fabric;
	unsigned threads;
};

void config_init(struct server_config *config);
void config_free(struct server_config *config);

/* "[NAME=]SOURCE". */
int config_add_volume(struct server_config *config, const char *text, struct error *err);
int config_add_address(struct server_config *config, const char *text, struct error *err);
int config_set_protocols(struct server_config *config, const char *list, struct error *err);

/* Fills in the defaults, and checks the whole. */
int config_finish(struct server_config *config, struct error *err);
