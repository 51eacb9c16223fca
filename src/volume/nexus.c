#include "volume/nexus.h"

#include "base/crc32c.h"
#include "volume/layers/layers.h"

void nexus_join(struct volume_nexus *nexus, struct volume *volume)
{
	nexus->volume = volume;
	nexus->flow = nexus->label ? crc32c(0, nexus->label, strlen(nexus->label)) : 0;
	pthread_mutex_lock(&volume->lock);
	list_append(&volume->nexuses, &nexus->link);
	pthread_mutex_unlock(&volume->lock);
}

void nexus_leave(struct volume_nexus *nexus)
{
	struct volume *volume = nexus->volume;

	pthread_mutex_lock(&volume->lock);
	if (list_linked(&nexus->link)) {
		list_remove(&nexus->link);
		atomic_fetch_or(&nexus->generation, GENERATION_REVOKED);
		usage_table_add(&volume->past_usage, nexus->protocol, nexus->label, &nexus->usage);
		if (volume->reservations.reserve6_holder == nexus) {
			volume->reservations.reserve6_holder = NULL;
			reservation_state_changed(&volume->reservations);
		}
		throttle_drop_aborted(volume->throttle);
	}
	pthread_mutex_unlock(&volume->lock);
}

void nexus_set_read_only(struct volume_nexus *nexus, bool read_only)
{
	pthread_mutex_lock(&nexus->volume->lock);
	if (nexus_is_read_only(nexus) != read_only) {
		atomic_fetch_xor(&nexus->generation, GENERATION_READ_ONLY);
		nexus_notify(nexus, VOLUME_EVENT_SETTINGS);
	}
	pthread_mutex_unlock(&nexus->volume->lock);
}

void nexus_notify(struct volume_nexus *nexus, unsigned events)
{
	atomic_fetch_or(&nexus->events, events);
	if (events && nexus->on_event)
		loop_post(nexus->loop, nexus->on_event);
}

void volume_announce(struct volume *volume, unsigned event)
{
	pthread_mutex_lock(&volume->lock);
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link)
		nexus_notify(nexus, event);
	pthread_mutex_unlock(&volume->lock);
}

void nexus_announce(struct volume_nexus *nexus, unsigned event)
{
	pthread_mutex_lock(&nexus->volume->lock);
	list_for_each (other, &nexus->volume->nexuses, struct volume_nexus, link)
		if (other != nexus && other->host->protocol == nexus->host->protocol)
			nexus_notify(other, event);
	pthread_mutex_unlock(&nexus->volume->lock);
}

struct host_usage *volume_usage(struct volume *volume, size_t *count)
{
	struct usage_table *past = &volume->past_usage, sum;

	pthread_mutex_lock(&volume->lock);
	/* A host that has been reported keeps its own entry, or else its counters would fall. */
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link)
		if (!usage_is_empty(&nexus->usage))
			usage_table_entry(past, nexus->protocol, nexus->label);
	sum = (struct usage_table){ NEW_ARRAY(struct host_usage, past->count), past->count };
	for (size_t i = 0; i < past->count; i++)
		sum.hosts[i] = past->hosts[i];
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link)
		usage_table_add(&sum, nexus->protocol, nexus->label, &nexus->usage);
	pthread_mutex_unlock(&volume->lock);
	*count = sum.count;
	return sum.hosts;
}
