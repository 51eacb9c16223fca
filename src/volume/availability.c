#include "volume/availability.h"

#include "volume/nexus.h"
#include "volume/source.h"

const struct availability_ops *volume_availability_ops(const struct volume *volume)
{
	return volume->source->availability;
}

struct remote_portal *volume_remote_portals(struct volume *volume, size_t *count)
{
	pthread_mutex_lock(&volume->lock);
	*count = volume->availability.portal_count;

	size_t bytes = *count * sizeof(struct remote_portal);
	struct remote_portal *copy =
		bytes ? memcpy(must(malloc(bytes)), volume->availability.portals, bytes) : NULL;

	pthread_mutex_unlock(&volume->lock);
	return copy;
}

void volume_set_portals(struct volume *volume, struct remote_portal *portals, size_t count)
{
	pthread_mutex_lock(&volume->lock);
	free(volume->availability.portals);
	volume->availability.portals = portals;
	volume->availability.portal_count = count;
	pthread_mutex_unlock(&volume->lock);
}

static void set_state(struct volume *volume, atomic_uchar *place, enum path_state state)
{
	if (atomic_exchange(place, (uint8_t)state) != state)
		volume_announce(volume, VOLUME_EVENT_PATH);
}

void volume_set_path(struct volume *volume, unsigned listener, enum path_state state)
{
	set_state(volume, &volume->availability.path_states[listener], state);
}

void volume_set_role(struct volume *volume, enum path_state role)
{
	set_state(volume, &volume->availability.role, role);
}
