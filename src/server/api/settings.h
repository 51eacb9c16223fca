/*
 * The settings of a volume that a caller may give, and the server's words for them. None is a path,
 * names another volume's subsystem or target, or gives an identity.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* Each takes a body whose keys its route has checked. The caller owns the result. NULL after a
 * failure. */

/* A description for `create`, without its name. */
json_t *api_settings_for_creation(const json_t *fields, struct error *err);

/* The arguments of `set`, `resize` and `rename` under those words, as far as each is needed. */
json_t *api_settings_for_change(const json_t *fields, struct error *err);

/* The other way, for a client: a body from a description, or from what `set` is given. */
json_t *api_settings_as_fields(const json_t *description, struct error *err);
