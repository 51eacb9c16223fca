/* What the control socket says of pools, and how it keeps a request within them. */
#pragma once

#include "server/requests.h"

request_step_fn request_pools, request_volumes, request_volume;

/* Refuses a volume, by its name as typed, that is missing or in no pool. */
int request_check_confined(struct request *request, const char *name);

/* Returns an object whose keys are the names of the pools' volumes. */
json_t *request_pool_volumes(struct request *request);
