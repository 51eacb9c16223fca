/* The "KEY=VALUE" options of ferry_open() and ferry_discover(). */
#pragma once

#include "initiator/initiator.h"

/* Gives the defaults for whatever `texts`, which may be NULL, leaves out. */
int options_parse(struct initiator_options *options, const char *const *texts, struct error *err);
