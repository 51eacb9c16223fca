#include "volume/availability.h"

#include "volume/backend.h"
#include "volume/nexus.h"

const struct availability_ops *volume_availability_ops(const struct volume *volume)
{
	return volume->backend->gateway;
}

struct remote_portal *volume_remote_portals(struct volume *volume, size_t *count)
{
	pthread_mutex_lock(&volume->lock);
	*count = volume->portal_count;

	size_t bytes = *count * sizeof(struct remote_portal);
	struct remote_portal *copy =
		bytes ? memcpy(must(malloc(bytes)), volume->portals, bytes) : NULL;

	pthread_mutex_unlock(&volume->lock);
	return copy;
}

void volume_set_portals(struct volume *volume, struct remote_portal *portals, size_t count)
{
	pthread_mutex_lock(&volume->lock);
	free(volume->portals);
	volume->portals = portals;
	volume->portal_count = count;
	pthread_mutex_unlock(&volume->lock);
}

void volume_set_role(struct volume *volume, enum path_state role)
{
	if (atomic_exchange(&volume->role, (uint8_t)role) != role)
		volume_announce(volume, VOLUME_EVENT_PATH);
}
