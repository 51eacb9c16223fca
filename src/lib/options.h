/* The "KEY=VALUE" options of ferry_open() and ferry_discover(). */
#pragma once

#include "initiator/initiator.h"

typedef int options_take_fn(void *context, int key, const char *value, struct error *err);

/* Calls `take` for each of `texts`, which may be NULL, with its key's index. */
int options_each(const char *const *texts, const char *const *names, size_t count,
		 options_take_fn *take, void *context, struct error *err);

/* Gives the defaults for whatever `texts`, which may be NULL, leaves out. */
int options_parse(struct initiator_options *options, const char *const *texts, struct error *err);
