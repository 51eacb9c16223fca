/* What is behind the public handle. */
#pragma once

#include <ferry/ferry.h>

#include "initiator/session.h"

/* Sets what ferry_error() says, and returns the code. */
int library_fail(int code, const char *why);

struct ferry_disk {
	struct session session;
	char property[256];
};
