/* The NVMe-oF target. Its exports are the subsystems, and their mappings the namespaces. */
#pragma once

#include "nvme/wire.h"
#include "target/target.h"

#define NVME_NAMESPACES_MAX 1024

extern const struct target_ops nvme_target_ops;
