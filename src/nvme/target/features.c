/* Get Features and Set Features (NVMe 1.4 sections 5.13 and 5.21). A reset clears them all. */
#include <limits.h>

#include "nvme/target/core.h"

#define SAVE (UINT32_C(1) << 31)
#define SELECT 0x700
#define EXTENDED_HOST_ID 1

#define ALL_SENSORS 0xf

/* For the features that are stored and have no effect: the bits that a host may set. */
static const struct {
	bool exists;
	uint32_t settable;
} stored[NVME_FEATURE_EVENTS + 1] = {
	[NVME_FEATURE_ARBITRATION] = { true, 0xffffff07 },
	[NVME_FEATURE_POWER] = { true, 0x000000e0 }, /* Hints, and the one power state. */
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

static bool is_of_controller(uint8_t feature)
{
	return is_stored(feature) || feature == NVME_FEATURE_TEMPERATURE ||
	       feature == NVME_FEATURE_WRITE_CACHE || feature == NVME_FEATURE_QUEUES ||
	       feature == NVME_FEATURE_KEEP_ALIVE || feature == NVME_FEATURE_HOST_ID;
}

static bool is_of_namespace(uint8_t feature)
{
	return feature == NVME_FEATURE_ERROR_RECOVERY || feature == NVME_FEATURE_RESERVATION_MASK ||
	       feature == NVME_FEATURE_RESERVATION_PERSISTENCE;
}

static bool names_one_namespace(const struct nvme_request *request)
{
	uint8_t feature = feature_of(request);
	uint32_t nsid = from_le32(request->command.nsid);

	/* Tools ask a controller for this one too. They get what was last set for all. */
	if (feature == NVME_FEATURE_ERROR_RECOVERY)
		return nsid && nsid != NVME_ALL_NAMESPACES;
	return request->command.opcode == NVME_GET_FEATURES || nsid != NVME_ALL_NAMESPACES;
}

/* NVMe 1.4 section 8.20.4: a namespace's features are out of reach where the namespace is. */
static uint16_t find_namespaces(struct nvme_request *request)
{
	const struct view *view = &request->queue->view;

	if (names_one_namespace(request)) {
		uint16_t status = nvme_request_find_volume(request);

		return !status && view_path(request->at) >= PATH_STANDBY ? NVME_ANA_INACCESSIBLE
									 : status;
	}
	if (request->command.opcode == NVME_SET_FEATURES)
		for (size_t i = 0; i < view->link_count; i++)
			if (view_path(view->links[i]) >= PATH_STANDBY)
				return NVME_ANA_INACCESSIBLE;
	return NVME_SUCCESS;
}

/* NVMe 1.4 section 7.8: a controller's feature can be read through a namespace, but not set. */
static uint16_t check_controller_nsid(const struct nvme_request *request)
{
	uint32_t nsid = from_le32(request->command.nsid);

	if (!nsid || nsid == NVME_ALL_NAMESPACES)
		return NVME_SUCCESS;
	if (nsid > NVME_NAMESPACES_MAX)
		return nvme_final(NVME_INVALID_NAMESPACE);
	return request->command.opcode == NVME_SET_FEATURES
		       ? nvme_final(NVME_FEATURE_NOT_PER_NAMESPACE)
		       : NVME_SUCCESS;
}

/* Replaces these bits of one link's flags, or of every link's if `only` is NULL. */
static void set_flags(struct view *view, struct view_link *only, unsigned bits, unsigned value)
{
	for (size_t i = 0; i < view->link_count; i++)
		if (!only || view->links[i] == only)
			view->links[i]->flags = (view->links[i]->flags & ~bits) | (value & bits);
}

bool nvme_temperature_warning(const struct nvme_controller *controller)
{
	return NVME_TEMPERATURE >= controller->temperature_limits[0] ||
	       NVME_TEMPERATURE <= controller->temperature_limits[1];
}

/* NULL unless the command names a threshold of the composite temperature, the only one. */
static uint16_t *temperature_limit(const struct nvme_request *request)
{
	uint8_t sensor = request->command.cdw11.bytes[2] & 0x0f;
	uint8_t kind = request->command.cdw11.bytes[2] >> 4 & 3;

	if (kind > 1 ||
	    (sensor && (sensor != ALL_SENSORS || request->command.opcode != NVME_SET_FEATURES)))
		return NULL;
	return &request->queue->controller->temperature_limits[kind];
}

static void set_temperature_limit(struct nvme_request *request, uint16_t kelvins)
{
	struct nvme_controller *controller = request->queue->controller;

	*temperature_limit(request) = kelvins;
	if (nvme_temperature_warning(controller))
		controller->events_pending |= 1U << NVME_EVENT_TEMPERATURE;
	else
		controller->events_pending &= ~(1U << NVME_EVENT_TEMPERATURE);
	nvme_events_deliver(controller);
}

void nvme_features_reset(struct nvme_controller *controller)
{
	pthread_mutex_t *lock = &controller->admin->base.target->lock;

	memset(controller->features, 0, sizeof(controller->features));
	set_flags(&controller->admin->view, NULL, UINT_MAX, 0);
	controller->temperature_limits[0] = NVME_TEMPERATURE_WARNING;
	controller->temperature_limits[1] = 0;
	controller->events_pending &= ~(1U << NVME_EVENT_TEMPERATURE);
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
	/* ONCS does not offer default, saved or possible values. */
	if ((!setting && (from_le32(request->command.cdw10) & SELECT)) ||
	    (feature == NVME_FEATURE_TEMPERATURE && !temperature_limit(request)))
		return nvme_final(NVME_INVALID_FIELD);
	if (is_of_namespace(feature))
		return find_namespaces(request);
	if (!is_of_controller(feature))
		return nvme_final(NVME_INVALID_FIELD);
	if (feature == NVME_FEATURE_HOST_ID) {
		if (setting) /* Connect has set it. */
			return nvme_final(NVME_SEQUENCE_ERROR);
		if (!(from_le32(request->command.cdw11) & EXTENDED_HOST_ID))
			return nvme_final(NVME_INVALID_FIELD);
		request->length = sizeof(request->queue->controller->hostid);
	}
	return check_controller_nsid(request);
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
	uint32_t value = 0;

	if (is_stored(feature))
		value = controller->features[feature];
	else if (feature == NVME_FEATURE_WRITE_CACHE)
		value = !atomic_load(&controller->write_through);
	else if (feature == NVME_FEATURE_QUEUES)
		value = queue_counts(controller);
	else if (feature == NVME_FEATURE_KEEP_ALIVE)
		value = (uint32_t)MIN(nvme_keep_alive_ms(controller), UINT32_MAX);
	else if (feature == NVME_FEATURE_RESERVATION_MASK)
		value = request->at->flags & NVME_NOTIFICATION_BITS;
	else if (feature == NVME_FEATURE_ERROR_RECOVERY)
		value = request->at ? request->at->flags >> NVME_TIME_LIMIT_SHIFT
				    : controller->features[feature];
	else if (feature == NVME_FEATURE_TEMPERATURE)
		value = *temperature_limit(request);
	else if (feature == NVME_FEATURE_RESERVATION_PERSISTENCE)
		value = persists(request->volume);
	else if (feature == NVME_FEATURE_HOST_ID)
		memcpy(request->data, controller->hostid, sizeof(controller->hostid));
	request->completion.result = to_le64(value);
	nvme_request_complete(request, NVME_SUCCESS);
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
		set_flags(&request->queue->view, request->at, NVME_NOTIFICATION_BITS, value);
	} else if (feature == NVME_FEATURE_ERROR_RECOVERY && value <= UINT16_MAX) {
		set_flags(&request->queue->view, request->at, UINT_MAX << NVME_TIME_LIMIT_SHIFT,
			  value << NVME_TIME_LIMIT_SHIFT);
		if (!request->at)
			controller->features[feature] = value;
	} else if (feature == NVME_FEATURE_TEMPERATURE) {
		set_temperature_limit(request, (uint16_t)value);
	} else if (feature == NVME_FEATURE_RESERVATION_PERSISTENCE) {
		nvme_set_persistence(request);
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

const struct nvme_handler nvme_get_features_handler = { .prepare = prepare, .execute = get };
const struct nvme_handler nvme_set_features_handler = { .prepare = prepare, .execute = set };
