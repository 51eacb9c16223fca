/* Get Features and Set Features (NVMe 1.4 sections 5.13 and 5.21). A reset clears them all. */
#include "nvme/target/core.h"

#define SAVE (UINT32_C(1) << 31)
#define EXTENDED_HOST_ID 1

/* For the features that are stored and have no effect: the bits that a host may set. */
static const struct {
	bool exists;
	uint32_t settable;
} stored[NVME_FEATURE_EVENTS + 1] = {
	[NVME_FEATURE_ARBITRATION] = { true, 0xffffff07 },
	[NVME_FEATURE_POWER] = { true, 0x000000e0 }, /* Hints, and the one power state. */
	[NVME_FEATURE_ERROR_RECOVERY] = { true, 0x0000ffff },
	[NVME_FEATURE_WRITE_ATOMICITY] = { true, 0x00000001 },
	[NVME_FEATURE_EVENTS] = { true, NVME_DISCOVERY_EVENT_BIT | NVME_NAMESPACE_EVENT_BIT |
						NVME_ANA_EVENT_BIT | 0xff },
};

static uint8_t feature_of(const struct nvme_request *request)
{
	return request->command.cdw10.bytes[0];
}

static bool is_stored(uint8_t feature)
{
	return feature < ARRAY_SIZE(stored) && stored[feature].exists;
}

void nvme_features_reset(struct nvme_controller *controller)
{
	pthread_mutex_t *lock = &controller->admin->base.target->lock;

	memset(controller->features, 0, sizeof(controller->features));
	controller->events_reported = 0;
	atomic_store(&controller->write_through, controller->cache == NVME_CACHE_ABSENT);
	pthread_mutex_lock(lock);
	controller->io_queue_limit =
		!controller->subsystem ? 0 : controller->admin->io_queues_limit;
	pthread_mutex_unlock(lock);
}

static uint16_t prepare(struct nvme_request *request)
{
	uint8_t feature = feature_of(request);
	bool setting = request->command.opcode == NVME_SET_FEATURES;

	if (!request->queue->controller->subsystem && feature != NVME_FEATURE_EVENTS &&
	    feature != NVME_FEATURE_KEEP_ALIVE)
		return nvme_final(NVME_INVALID_FIELD);
	/* NVMe 1.4 section 5.21.1.6: without a cache, the feature does not exist. */
	if (feature == NVME_FEATURE_WRITE_CACHE &&
	    request->queue->controller->cache == NVME_CACHE_ABSENT)
		return nvme_final(NVME_INVALID_FIELD);
	if (setting && (from_le32(request->command.cdw10) & SAVE))
		return nvme_final(NVME_FEATURE_NOT_SAVEABLE);
	if (feature == NVME_FEATURE_RESERVATION_MASK ||
	    feature == NVME_FEATURE_RESERVATION_PERSISTENCE)
		return nvme_request_find_volume(request);
	if (feature == NVME_FEATURE_HOST_ID) {
		if (setting) /* Connect has set it. */
			return nvme_final(NVME_SEQUENCE_ERROR);
		if (!(from_le32(request->command.cdw11) & EXTENDED_HOST_ID))
			return nvme_final(NVME_INVALID_FIELD);
		request->length = sizeof(request->queue->controller->hostid);
	}
	return NVME_SUCCESS;
}

static uint32_t queue_counts(const struct nvme_controller *controller)
{
	return (controller->io_queue_limit - 1) * 0x10001;
}

static bool persists(struct volume *volume)
{
	struct reservations *state = volume_reservations(volume);
	bool persistent = state && state->persistent;

	free(state);
	return persistent;
}

static void get(struct nvme_request *request)
{
	const struct nvme_controller *controller = request->queue->controller;
	uint8_t feature = feature_of(request);
	uint16_t status = NVME_SUCCESS;
	uint32_t value = 0;

	if (is_stored(feature))
		value = controller->features[feature];
	else if (feature == NVME_FEATURE_WRITE_CACHE)
		value = !atomic_load(&controller->write_through);
	else if (feature == NVME_FEATURE_QUEUES)
		value = queue_counts(controller);
	else if (feature == NVME_FEATURE_KEEP_ALIVE)
		value = controller->keep_alive_ms;
	else if (feature == NVME_FEATURE_RESERVATION_MASK)
		value = request->at->flags;
	else if (feature == NVME_FEATURE_RESERVATION_PERSISTENCE)
		value = persists(request->volume);
	else if (feature == NVME_FEATURE_HOST_ID)
		memcpy(request->data, controller->hostid, sizeof(controller->hostid));
	else
		status = nvme_final(NVME_INVALID_FIELD);
	request->completion.result = to_le64(value);
	nvme_request_complete(request, status);
}

static uint16_t set_queues(struct nvme_request *request, uint32_t value)
{
	struct nvme_controller *controller = request->queue->controller;
	pthread_mutex_t *lock = &request->queue->base.target->lock;
	unsigned wanted = MAX(value & 0xffff, value >> 16) + 1;

	if (wanted > 0xffff)
		return nvme_final(NVME_INVALID_FIELD);
	pthread_mutex_lock(lock);
	bool in_time = list_empty(&controller->io_queues);
	if (in_time)
		controller->io_queue_limit = MIN(wanted, request->queue->io_queues_limit);
	pthread_mutex_unlock(lock);
	request->completion.result = to_le64(queue_counts(controller));
	return in_time ? NVME_SUCCESS : nvme_final(NVME_SEQUENCE_ERROR);
}

static void set(struct nvme_request *request)
{
	struct nvme_controller *controller = request->queue->controller;
	uint32_t value = from_le32(request->command.cdw11);
	uint8_t feature = feature_of(request);
	uint16_t status = NVME_SUCCESS;

	if (is_stored(feature) &&
	    (feature == NVME_FEATURE_EVENTS || !(value & ~stored[feature].settable))) {
		controller->features[feature] = value & stored[feature].settable;
		nvme_events_deliver(controller);
	} else if (feature == NVME_FEATURE_WRITE_CACHE) {
		atomic_store(&controller->write_through, !(value & 1));
		if (!(value & 1)) { /* A host that has turned the cache off never flushes. */
			nvme_flush_all(request, nvme_request_complete);
			return;
		}
	} else if (feature == NVME_FEATURE_RESERVATION_MASK) {
		request->at->flags = value & 0x0e;
	} else if (feature == NVME_FEATURE_RESERVATION_PERSISTENCE) {
		nvme_set_persistence(request, value & 1);
		return;
	} else if (feature == NVME_FEATURE_QUEUES) {
		status = set_queues(request, value);
	} else if (feature == NVME_FEATURE_KEEP_ALIVE) {
		controller->keep_alive_ms = value;
		nvme_controller_keep_alive(controller);
	} else {
		status = nvme_final(NVME_INVALID_FIELD);
	}
	nvme_request_complete(request, status);
}

const struct nvme_handler nvme_get_features_handler = { prepare, get };
const struct nvme_handler nvme_set_features_handler = { prepare, set };
