/* Wires volumes, listeners and targets together, and takes them apart in order. */
#pragma once

#include <jansson.h>

#include "server/config.h"

struct served_volume {
	struct volume *volume;
	const char *source;
	char names[SERVICE_COUNT][SERVICE_NAME_BYTES];
	unsigned numbers[SERVICE_COUNT];
	struct export *exports[SERVICE_COUNT]; /* Those that it is the first volume of. */
};

/* Embedded by its caller, whose thread turns `home`. */
struct server {
	const struct server_config *config;
	struct loop *home;
	struct crew *crew;
	struct fabric *fabric;
	struct nvme_target *nvme;
	struct iscsi_target *iscsi;
	struct rnbd_server rnbd;
	struct catalog *catalogs[SERVICE_COUNT];
	struct control *control; /* NULL if another server has the state directory's. */
	struct served_volume *volumes;
	size_t volume_count;
	struct port **ports;
	size_t port_count;
	int port_numbers[SERVICE_COUNT],
		discovery_port; /* With what the kernel chose, or PORT_NONE. */
};

/* Opens every volume, and only then listens. Whatever it returns, server_stop() is due. */
int server_start(struct server *server, const struct server_config *config, struct error *err);

/* Blocks until backend I/O has drained and every volume is flushed. Fails if a flush does. */
int server_stop(struct server *server);

/* requests.c: does what a control request asks, on a worker. The caller owns the reply. */
bool server_request_changes(const json_t *request);
json_t *server_answer(struct server *server, json_t *request);

/* listeners.c */
int server_listen(struct server *server, struct error *err);
/* Whether a host can reach volumes at this address and port, in that way. */
bool server_serves(const struct server *server, enum service service, bool rdma,
		   const struct address *address);
