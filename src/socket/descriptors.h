/* Our own descriptors in somebody's program: out of its way, and known, so that it cannot close
 * them. */
#pragma once

#include "base/util.h"

#define DESCRIPTORS_MAX (1 << 20)

/* Moves `fd` to a high number, and returns that. A negative one comes back as it is. */
int descriptor_hide(int fd);

/* A hidden copy, or a negative errno. */
int descriptor_copy(int fd);
bool descriptor_hidden(int fd);

/* For one that something else will close. Returns `fd`. */
int descriptor_reveal(int fd);

/* Does nothing to a negative one. */
void descriptor_close(int fd);

/* No hidden one has been above this. */
int descriptor_highest(void);
