/* Wires volumes, listeners and targets together, and takes them apart in order. */
#pragma once

#include "server/config.h"

struct served_volume {
	struct volume *volume;
	const char *source;
	char nqn[NVME_NQN_MAX + 1];
	uint32_t nsid;
};

/* Embedded by its caller, whose thread turns `home`. */
struct server {
	const struct server_config *config;
	struct loop *home;
	struct crew *crew;
	struct fabric *fabric;
	struct nvme_target *nvme;
	struct served_volume *volumes;
	size_t volume_count;
	struct port **ports;
	size_t port_count;
	int nvme_port, discovery_port; /* With what the kernel chose. */
};

/* Opens every volume, and only then listens. Whatever it returns, server_stop() is due. */
int server_start(struct server *server, const struct server_config *config, struct error *err);

/* Blocks until backend I/O has drained and every volume is flushed. Fails if a flush does. */
int server_stop(struct server *server);
