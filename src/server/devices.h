/* What `ferry doctor` is told of RDMA devices. The calls block, and need no running server. */
#pragma once

#include "fabric/lookup.h"

struct device_profile {
	char name[64];
	int error;	/* A negative errno if it cannot be opened. */
	bool posted;	/* The probe has moved data, and has not only asked. */
	char text[512]; /* Its driver, and what ferry will use on it. */
	/* What one NVMe queue of 128 entries pins, and how much of the limit has to go with it. */
	size_t queue_bytes, queue_limit_bytes;
};

/* Probes each device. Returns their number; the caller frees the array. */
size_t device_profiles(struct device_profile **profiles);
