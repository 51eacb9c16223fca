/* Finds out what a device can do by trying it, since its flags and limits are often wrong. */
#pragma once

#include <infiniband/verbs.h>

#include "fabric/pinned.h"

#define VERBS_VENDOR_RXE 0xffffff
#define VERBS_VENDOR_SIW 0x626d74
#define VERBS_SEND_SGES 2 /* A header, and data. */

/* It blocks for some milliseconds, and sends nothing out of the device. */
void verbs_probe(struct ibv_pd *pd, const struct ibv_device_attr *limits,
		 struct fabric_abilities *found);

/* What the device's provider pins for a queue pair and its completion queue. */
const struct queue_costs *verbs_queue_costs(const struct ibv_device_attr *limits);
