/* The iSCSI target. Its exports are the target nodes, and their mappings the LUNs. */
#pragma once

#include "iscsi/wire.h"
#include "target/target.h"

#define ISCSI_LUN_MAX 1023

extern const struct target_ops iscsi_target_ops;
