/* The NVMe-oF target: subsystems behind RDMA and TCP listeners. Call all of this on the main loop.
 */
#pragma once

#include "export/catalog.h"
#include "fabric/fabric.h"
#include "nvme/wire.h"

#define NVME_NAMESPACES_MAX 1024

struct nvme_target;

struct nvme_listen_config {
	uint8_t trtype;
	bool discovery_only;
	unsigned listener;
	struct fabric_listen_params where; /* Its address, port and devices. TCP needs the port. */
};

/* The loop pool and the fabric outlive the target. */
struct nvme_target *nvme_target_create(struct loop_pool *loops, struct fabric *fabric,
				       const struct access_list *access);

/* Its exports are the subsystems, and their units the namespaces. All go before it is destroyed. */
struct catalog *nvme_target_catalog(struct nvme_target *target);

int nvme_target_listen(struct nvme_target *target, const struct nvme_listen_config *config,
		       struct error *err);

/* Whether a host can connect to a subsystem at this address and port, over that transport. */
bool nvme_target_serves(struct nvme_target *target, uint8_t trtype, const struct address *address);

/* Closes one listener's portals, or with LISTENERS_MAX all. Connected hosts stay. */
void nvme_target_unlisten(struct nvme_target *target, unsigned listener);

/* Stops listening, and closes every connection once its backend I/O has finished. */
void nvme_target_stop(struct nvme_target *target);

bool nvme_target_idle(struct nvme_target *target);

/* Once both the target and its fabric are idle. */
void nvme_target_destroy(struct nvme_target *target);
