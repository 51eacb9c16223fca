/* The "KEY=VALUE" options of ferry_open() and ferry_discover(). */
#pragma once

#include "initiator/initiator.h"

typedef int options_take_fn(void *context, int key, const char *value, struct error *err);

/* Calls `take` for each of `texts`, with its key's index in `names`. `texts` may be NULL. */
int options_each(const char *const *texts, const char *const *names, size_t count,
		 options_take_fn *take, void *context, struct error *err);

/* Parses `texts`, which may be NULL, and fills in defaults for the missing options. */
int options_parse(struct initiator_options *options, const char *const *texts, struct error *err);
