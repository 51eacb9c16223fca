/* Asynchronous events. One is not repeated until the host has read its log. */
#include "nvme/target/core.h"

static const struct {
	uint32_t enabled_by; /* A bit of the Asynchronous Event Configuration feature. */
	uint8_t type, information, page;
} events[NVME_EVENT_COUNT] = {
	[NVME_EVENT_DISCOVERY] = { NVME_DISCOVERY_EVENT_BIT, 2, 0xf0, NVME_LOG_DISCOVERY },
	[NVME_EVENT_RELIABILITY] = { NVME_WARNING_RELIABILITY, 1, 0x00, NVME_LOG_HEALTH },
};

void nvme_event_raise(struct nvme_subsystem *subsystem, enum nvme_event event)
{
	list_for_each (controller, &subsystem->controllers, struct nvme_controller, link) {
		controller->events_pending |= 1U << event;
		if (controller->admin)
			loop_post(controller->admin->loop, &controller->poke);
	}
}

static struct nvme_request *held_request(const struct nvme_queue *admin, unsigned *count)
{
	struct nvme_request *first = NULL;

	*count = 0;
	list_for_each (request, &admin->active, struct nvme_request, link)
		if (request->state == NVME_REQUEST_HELD && ++*count == 1)
			first = request;
	return first;
}

/* Returns whether the event was pending. */
static bool clear_pending(struct nvme_controller *controller, unsigned event)
{
	pthread_mutex_t *lock = &controller->admin->portal->target->roster.lock;

	pthread_mutex_lock(lock);
	bool pending = controller->events_pending & 1U << event;
	controller->events_pending &= ~(1U << event);
	pthread_mutex_unlock(lock);
	return pending;
}

void nvme_events_deliver(struct nvme_controller *controller)
{
	for (unsigned event = 0, count; event < NVME_EVENT_COUNT; event++) {
		struct nvme_request *request = held_request(controller->admin, &count);

		if (!request || (controller->events_reported & 1U << event) ||
		    !(controller->features[NVME_FEATURE_EVENTS] & events[event].enabled_by) ||
		    !clear_pending(controller, event))
			continue;
		controller->events_reported |= 1U << event;
		request->completion.result =
			to_le64(events[event].type | events[event].information << 8 |
				(uint32_t)events[event].page << 16);
		nvme_request_complete(request, NVME_SUCCESS);
	}
}

void nvme_event_request(struct nvme_request *request)
{
	unsigned count;

	held_request(request->queue, &count);
	if (count == NVME_EVENT_REQUESTS) {
		nvme_request_complete(request, nvme_final(NVME_EVENT_LIMIT_EXCEEDED));
		return;
	}
	request->state = NVME_REQUEST_HELD;
	nvme_events_deliver(request->queue->controller);
}

void nvme_events_log_read(struct nvme_controller *controller, uint8_t page)
{
	for (unsigned event = 0; event < NVME_EVENT_COUNT; event++)
		if (events[event].page == page)
			controller->events_reported &= ~(1U << event);
	nvme_events_deliver(controller);
}
