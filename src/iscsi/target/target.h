/* The iSCSI target: nodes behind iSER and TCP listeners. Call all of this on the main loop. */
#pragma once

#include "export/catalog.h"
#include "fabric/fabric.h"
#include "iscsi/wire.h"

struct iscsi_target;

struct iscsi_listen_config {
	bool iser;
	unsigned listener;		   /* Each is a portal group, and a SCSI target port. */
	struct fabric_listen_params where; /* Its address, port and devices. TCP needs the port. */
};

/* The loop pool and the fabric outlive the target. */
struct iscsi_target *iscsi_target_create(struct loop_pool *loops, struct fabric *fabric,
					 const struct access_list *access);

/* Its exports are the nodes, and their units the LUNs. All are removed before it is destroyed. */
struct catalog *iscsi_target_catalog(struct iscsi_target *target);

int iscsi_target_listen(struct iscsi_target *target, const struct iscsi_listen_config *config,
			struct error *err);

/* Whether an initiator can log in at this address and port, in that way. */
bool iscsi_target_serves(struct iscsi_target *target, bool iser, const struct address *address);

/* Closes one listener's portals, or with LISTENERS_MAX all. Connected hosts stay. */
void iscsi_target_unlisten(struct iscsi_target *target, unsigned listener);

/* Stops listening, and closes every connection once its backend I/O has finished. */
void iscsi_target_stop(struct iscsi_target *target);
bool iscsi_target_idle(struct iscsi_target *target);

/* Once both the target and its fabric are idle. */
void iscsi_target_destroy(struct iscsi_target *target);
