/* Asynchronous events (NVMe 1.4 section 5.2). None repeats until the host has read its log. */
#include "nvme/target/core.h"

static const struct {
	uint32_t enabled_by; /* A bit of the Asynchronous Event Configuration feature, or 0. */
	uint8_t type, information, page;
} events[NVME_EVENT_COUNT] = {
	[NVME_EVENT_DISCOVERY] = { NVME_DISCOVERY_EVENT_BIT, 2, 0xf0, NVME_LOG_DISCOVERY },
	[NVME_EVENT_RELIABILITY] = { NVME_WARNING_RELIABILITY, 1, 0x00, NVME_LOG_HEALTH },
	[NVME_EVENT_TEMPERATURE] = { NVME_WARNING_TEMPERATURE, 1, 0x01, NVME_LOG_HEALTH },
	[NVME_EVENT_NAMESPACES] = { NVME_NAMESPACE_EVENT_BIT, 2, 0x00,
				    NVME_LOG_CHANGED_NAMESPACES },
	[NVME_EVENT_ANA] = { NVME_ANA_EVENT_BIT, 2, 0x03, NVME_LOG_ANA },
	[NVME_EVENT_RESERVATION] = { 0, 6, 0x00, NVME_LOG_RESERVATIONS },
};

uint32_t nvme_event_result(enum nvme_event event)
{
	return events[event].type | events[event].information << 8 |
	       (uint32_t)events[event].page << 16;
}

void nvme_event_raise(struct nvme_controller *controller, enum nvme_event event)
{
	controller->events_pending |= 1U << event;
	if (controller->admin)
		loop_post(controller->admin->base.loop, &controller->wakeup);
}

void nvme_events_namespace_changed(struct view *view, unsigned nsid)
{
	struct nvme_controller *controller =
		container_of(view, struct nvme_queue, view)->controller;

	if (!nsid || nsid > NVME_NAMESPACES_MAX) /* A hand-over can name any number. */
		return;
	controller->changed_namespaces[(nsid - 1) / 8] |= (uint8_t)(1U << (nsid - 1) % 8);
	controller->ana_changes++;
	controller->events_pending |= 1U << NVME_EVENT_NAMESPACES;
}

/* A full log loses the newest, which the host can tell from the gap in their numbers. */
static void log_reservation_events(struct nvme_controller *controller, const struct view_link *link,
				   unsigned pending)
{
	static const unsigned kinds[] = { [1] = VOLUME_EVENT_REGISTRATION_PREEMPTED,
					  [2] = VOLUME_EVENT_RESERVATION_RELEASED,
					  [3] = VOLUME_EVENT_RESERVATION_PREEMPTED };

	for (uint8_t type = 1; type < (uint8_t)ARRAY_SIZE(kinds); type++) {
		if (!(pending & kinds[type]) || (link->flags & 1U << type))
			continue;
		controller->notification_count++;
		controller->events_pending |= 1U << NVME_EVENT_RESERVATION;
		if (controller->notifications_unread < NVME_NOTIFICATIONS_MAX)
			controller->notifications[controller->notifications_unread++] =
				(struct nvme_notification){ link->number, type,
							    controller->notification_count };
	}
}

void nvme_events_collect(struct view *view)
{
	struct nvme_controller *controller =
		container_of(view, struct nvme_queue, view)->controller;

	for (size_t i = 0; i < view->link_count; i++) {
		unsigned pending = atomic_exchange(&view->links[i]->nexus.events, 0);

		if (pending & (VOLUME_EVENT_RESIZED | VOLUME_EVENT_SETTINGS))
			nvme_events_namespace_changed(view, view->links[i]->number);
		if (pending & VOLUME_EVENT_PATH) {
			controller->ana_changes++;
			controller->events_pending |= 1U << NVME_EVENT_ANA;
		}
		log_reservation_events(controller, view->links[i], pending);
	}
	nvme_events_deliver(controller);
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
	return atomic_fetch_and(&controller->events_pending, ~(1U << event)) & 1U << event;
}

void nvme_events_deliver(struct nvme_controller *controller)
{
	for (unsigned event = 0, count; event < NVME_EVENT_COUNT; event++) {
		struct nvme_request *request = held_request(controller->admin, &count);

		if (!request || (controller->events_reported & 1U << event) ||
		    (~controller->features[NVME_FEATURE_EVENTS] & events[event].enabled_by) ||
		    !clear_pending(controller, event))
			continue;
		controller->events_reported |= 1U << event;
		request->completion.result = to_le64(nvme_event_result(event));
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
