#include "server/devices.h"

#include <stdio.h>

#include "base/text.h"
#include "fabric/fabric.h"

/* Connections get half of the locked-memory limit; see fabric/pinned.h. */
#define LIMIT_PER_PINNED_BYTE 2

static void describe(struct device_profile *profile, const struct fabric_device *device)
{
	const struct fabric_abilities *can = &device->abilities;
	char node[32] = "";

	if (device->numa_node >= 0)
		snprintf(node, sizeof(node), ", NUMA node %d", device->numa_node);
	snprintf(profile->text, sizeof(profile->text),
		 "%s, driver %s, vendor 0x%x%s; ferry uses %s, %s for each buffer, %s ordering, %u "
		 "inline bytes and queues of up to %u entries; it has %s receive queues",
		 device->transport, device->driver, device->vendor_id, node,
		 can->invalidates ? "Send with Invalidate" : "plain Send",
		 can->windows ? "a memory window" : "a registration",
		 can->relaxed_ordering ? "relaxed" : "strict", can->inline_bytes, can->depth,
		 can->shared_receives ? "shared" : "no shared");
}

size_t device_profiles(struct device_profile **profiles)
{
	struct fabric_device *devices;
	size_t count = fabric_describe_devices(&devices);

	*profiles = NEW_ARRAY(struct device_profile, count);
	for (size_t i = 0; i < count; i++) {
		struct device_profile *profile = &(*profiles)[i];

		text_copy(profile->name, sizeof(profile->name), devices[i].name);
		profile->error = devices[i].error;
		profile->posted = devices[i].abilities.posted;
		profile->queue_bytes = devices[i].connection_bytes;
		profile->queue_limit_bytes = LIMIT_PER_PINNED_BYTE * profile->queue_bytes;
		describe(profile, &devices[i]);
	}
	free(devices);
	return count;
}
