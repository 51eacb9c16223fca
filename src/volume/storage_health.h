/* What is known to have gone wrong with a volume's storage, for an upgrade. Neither call blocks. */
#pragma once

#include <jansson.h>

#include "volume/volume.h"

/* NULL if all is well. */
json_t *storage_health_save(struct volume *volume);

/* It only adds to what this server has found. Returns false if `saved` is not valid. */
bool storage_health_load(struct volume *volume, const json_t *saved);
