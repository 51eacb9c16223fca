/* The iSCSI initiator. */
#pragma once

#include "initiator/initiator.h"

extern const struct initiator iser_initiator, iscsi_initiator;
