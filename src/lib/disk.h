/* What is behind the public handle. */
#pragma once

#include <ferry/ferry.h>

#include "initiator/session.h"

/* Sets the text that ferry_error() returns, and returns `code`. */
int library_fail(int code, const char *why);

struct ferry_disk {
	struct session session;
	char property[256];
};
