/* The RNBD client, for rnbd:// URLs. */
#pragma once

#include "initiator/initiator.h"

extern const struct initiator rnbd_initiator;
