/* Faults in the state directory of faulty_ferry. faulty_state.c says how a test orders them. */
#pragma once

#include "base/sys.h"

/* Counts a call on `name` in the folder `fd`, or on `fd` if that is "". Returns its errno, negated,
 * or 0. */
int state_fault(const char *call, int fd, const char *name, bool needs_room);
