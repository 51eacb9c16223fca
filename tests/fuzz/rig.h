/* The three targets and one volume on a single loop, which start much faster than a server. */
#pragma once

#include "iscsi/target/target.h"
#include "nvme/target/target.h"
#include "rnbd/server.h"

#define RIG_NQN "nqn.2026-01.test:disk"
#define RIG_IQN "iqn.2026-01.test:disk"

enum rig_service {
	RIG_NVME,
	RIG_ISCSI,
	RIG_RNBD,
	RIG_SERVICES
};

extern struct rig {
	struct loop *loop; /* NULL while the rig is stopped. */
	struct loop_pool *loops;
	struct fabric *fabric;
	struct volume *volume;
	struct target *targets[RIG_SERVICES];
	struct access_list access;
	struct export *exports[RIG_SERVICES];
	struct port *ports[RIG_SERVICES];
} rig;

/* The volume is named "disk". `credentials` may be NULL. */
void rig_start(struct volume_config volume, struct credentials *credentials);
void rig_listen(enum rig_service service, uint16_t port);
void rig_export(void);
void rig_unexport(void);

/* Whatever a peer has done, this ends with nothing left open. */
void rig_stop(void);
