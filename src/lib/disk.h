/* What is behind the public handle. */
#pragma once

#include <ferry/ferry.h>

#include "initiator/session.h"

struct ferry_disk {
	struct session session;
	char property[256];
};
