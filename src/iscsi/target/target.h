/* The iSCSI target. Its exports are the target nodes, and their mappings the LUNs. */
#pragma once

#include "iscsi/wire.h"
#include "scsi/wire.h"
#include "target/target.h"

#define ISCSI_LUN_MAX SCSI_LUN_MAX

extern const struct target_ops iscsi_target_ops;
