/* The iSCSI target. Its exports are the target nodes, and their mappings the LUNs. */
#pragma once

#include "iscsi/wire.h"
#include "target/target.h"

extern const struct target_ops iscsi_target_ops;
