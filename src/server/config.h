/* What a server is to do, whichever way it was told. Each setter checks the text that it is given.
 */
#pragma once

#include <limits.h>

#include "iscsi/target/target.h"
#include "nvme/target/target.h"
#include "rnbd/server.h"

/* A family of protocols, which share a port and a name for each volume. */
enum service {
	SERVICE_NVME,
	SERVICE_ISCSI,
	SERVICE_RNBD,
	SERVICE_COUNT,
};

enum {
	OVER_TCP,
	OVER_RDMA
};

struct service_kind {
	const char *protocols[2], *schemes[2]; /* Over TCP, and over RDMA. */
	int default_port;
	const char *port_option, *name_option, *group_option;
	const char *name_prefix; /* Of a default name. Hosts store those, so it never changes. */
	unsigned first_number;
	int (*parse_name)(char *out, const char *text, struct error *err);
	const char *port_key, *name_key, *number_key; /* In JSON. */
};

/* RNBD knows a volume by the volume's own name, so it has no fields for names and numbers. */
#define NAMED_SERVICES SERVICE_RNBD

extern const struct service_kind services[SERVICE_COUNT];

#define SERVICE_NAME_BYTES 224
#define GROUP_VOLUMES_MAX NVME_NAMESPACES_MAX
#define PORT_NONE (-1)

struct service_config {
	bool carried[2];
	int port, verbs_port; /* 0 lets the kernel choose. */
	char name[SERVICE_NAME_BYTES];
	bool grouped; /* `name` holds every volume. */
};

struct server_volume_config {
	char name[VOLUME_NAME_BYTES];
	char *source;
};

struct server_config {
	struct server_volume_config *volumes;
	size_t volume_count;
	struct volume_config each; /* What all volumes have in common. */
	char state_dir[PATH_MAX];

	struct address *addresses;
	size_t address_count;
	bool ipv6_optional; /* The IPv6 address was implied, so a machine may lack it. */
	struct access_list access;
	struct credentials credentials;
	struct service_config services[SERVICE_COUNT];
	int discovery_port;
	struct fabric_config fabric;
	unsigned threads, rtrs_depth;
};

void config_init(struct server_config *config);
void config_free(struct server_config *config);

/* "[NAME=]SOURCE". */
int config_add_volume(struct server_config *config, const char *text, struct error *err);
int config_add_address(struct server_config *config, const char *text, struct error *err);
int config_set_protocols(struct server_config *config, const char *list, struct error *err);

int config_set_name(struct server_config *config, enum service service, const char *text,
		    bool grouped, struct error *err);

static inline bool config_serves(const struct server_config *config, enum service service)
{
	return config->services[service].carried[OVER_TCP] ||
	       config->services[service].carried[OVER_RDMA];
}

/* Leaves `out` empty if there is no home folder. */
void config_default_state_dir(char *out, size_t size);

/* Fills in the defaults, and checks the whole. */
int config_finish(struct server_config *config, struct error *err);
