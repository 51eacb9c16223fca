/* The RNBD server, over RTRS. Each export is a device, with its volume as mapping 0. */
#pragma once

#include "rtrs/server/server.h"

extern const struct target_ops rnbd_target_ops;
