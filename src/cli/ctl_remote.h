/* ferry ctl --server: makes a control request through the API, and gives its reply the same form.
 */
#pragma once

#include "cli/api_client.h"

/* With `force`, a volume is deleted even while a host is connected. NULL after a failure. */
json_t *ctl_ask_remote(struct api_client *client, json_t *request, bool force, struct error *err);
