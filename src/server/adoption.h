/* Adopts the restored disks of a state directory, whether or not a server runs on it. */
#pragma once

#include <jansson.h>

#include "base/util.h"

/*
 * Blocks, and changes the working directory. Appends the `source` and `uuid` of each disk that it
 * adopts, or in a dry run would, to `disks`. It logs each failure, and then returns false.
 */
bool adoption_run(const char *state_dir, bool dry_run, json_t *disks);
