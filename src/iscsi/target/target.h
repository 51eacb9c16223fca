/* The iSCSI target: nodes behind iSER and TCP listeners. Call all of this on the home loop. */
#pragma once

#include "auth/access.h"
#include "auth/chap.h"
#include "fabric/fabric.h"
#include "iscsi/wire.h"
#include "volume/volume.h"

struct iscsi_target;

struct iscsi_listen_config {
	bool iser;
	uint16_t group; /* The portal group tag, which is the SCSI target port too. */
	struct fabric_listen_params where; /* Its address, port and devices. TCP needs the port. */
};

/* All four outlive the target. */
struct iscsi_target *iscsi_target_create(struct crew *crew, struct fabric *fabric,
					 const struct access_list *access,
					 const struct chap_config *chap);

/* Before any listener. The volumes, which outlive the target, are LUNs 0, 1 and so on. */
void iscsi_target_add_node(struct iscsi_target *target, const char *name,
			   struct volume *const *volumes, size_t count);

int iscsi_target_listen(struct iscsi_target *target, const struct iscsi_listen_config *config,
			struct error *err);

/* Whether an initiator can log in at this address and port, in that way. */
bool iscsi_target_serves(struct iscsi_target *target, bool iser, const struct address *address);

/* Stops listening, and closes every connection once its backend I/O has finished. */
void iscsi_target_stop(struct iscsi_target *target);
bool iscsi_target_idle(struct iscsi_target *target);

/* Once both the target and its fabric are idle. */
void iscsi_target_destroy(struct iscsi_target *target);
