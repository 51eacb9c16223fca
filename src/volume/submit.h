/* The top of a volume's stack, for volume.c. */
#pragma once

#include "volume/volume.h"

extern const struct block_ops volume_top_ops;

/* From any thread, once no request is in flight. */
void volume_close_channels(struct volume *volume);
