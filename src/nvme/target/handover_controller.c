/* Carries a controller through an upgrade. It is at rest, so no reset or shutdown is under way. */
#include "nvme/target/handover.h"

#define WHAT "an NVMe controller"
#define NOTIFICATION_TYPE_MAX 3

/* Each event is saved as the result that its Asynchronous Event Request would have. */
static json_t *save_events(unsigned events)
{
	json_t *list = must(json_array());

	for (unsigned event = 0; event < NVME_EVENT_COUNT; event++)
		if (events & 1U << event)
			json_array_append_new(list, json_integer(nvme_event_result(event)));
	return list;
}

static unsigned load_events(struct nvme_reader *reader, const char *key)
{
	const json_t *list = nvme_load_list(reader, key, NVME_EVENT_COUNT);
	unsigned events = 0;

	for (size_t i = 0; i < json_array_size(list); i++) {
		uint64_t result = nvme_load_item(reader, list, i, UINT32_MAX);
		unsigned event = 0;

		while (event < NVME_EVENT_COUNT && nvme_event_result(event) != result)
			event++;
		reader->invalid |= event == NVME_EVENT_COUNT;
		events |= 1U << event;
	}
	return events;
}

static void save_features(const struct nvme_controller *controller, json_t *saved)
{
	const struct view *view = &controller->admin->view;
	json_t *features = must(json_array()), *namespaces = must(json_array());

	for (int fid = 0; fid < (int)ARRAY_SIZE(controller->features); fid++)
		if (controller->features[fid])
			json_array_append_new(
				features,
				json_pack("[iI]", fid, (json_int_t)controller->features[fid]));
	for (size_t i = 0; i < view->link_count; i++) {
		const struct view_link *link = view->links[i];

		if (link->flags)
			json_array_append_new(
				namespaces, json_pack("[iii]", (int)link->number,
						      (int)(link->flags & NVME_NOTIFICATION_BITS),
						      (int)(link->flags >> NVME_TIME_LIMIT_SHIFT)));
	}
	nvme_save_list(saved, "features", features);
	nvme_save_list(saved, "namespace_features", namespaces);
	handover_set_flag(saved, "vwc", controller->cache == NVME_CACHE_PRESENT);
	handover_set_flag(saved, "write_through", controller->write_through);
	handover_set_number(saved, "io_queues", controller->io_queue_limit);
	handover_set_number(saved, "over_temperature", controller->temperature_limits[0]);
	handover_set_number(saved, "under_temperature", controller->temperature_limits[1]);
}

static void load_features(struct nvme_controller *controller, struct nvme_reader *reader)
{
	const json_t *list = nvme_load_list(reader, "features", ARRAY_SIZE(controller->features));

	for (size_t i = 0; i < json_array_size(list); i++) {
		const json_t *item = json_array_get(list, i);
		size_t fid = nvme_load_item(reader, item, 0, ARRAY_SIZE(controller->features) - 1);

		controller->features[fid] = (uint32_t)nvme_load_item(reader, item, 1, UINT32_MAX);
	}
	list = nvme_load_list(reader, "namespace_features", NVME_NAMESPACES_MAX);
	for (size_t i = 0; i < json_array_size(list); i++) {
		const json_t *item = json_array_get(list, i);
		unsigned nsid = (unsigned)nvme_load_item(reader, item, 0, NVME_NAMESPACES_MAX);
		unsigned mask = (unsigned)nvme_load_item(reader, item, 1, NVME_NOTIFICATION_BITS);
		unsigned limit = (unsigned)nvme_load_item(reader, item, 2, UINT16_MAX);
		struct view_link *link = view_find(&controller->admin->view, nsid);

		if (link)
			link->flags = mask | limit << NVME_TIME_LIMIT_SHIFT;
	}
	controller->cache = nvme_load_flag(reader, "vwc") ? NVME_CACHE_PRESENT : NVME_CACHE_ABSENT;
	controller->write_through = nvme_load_flag(reader, "write_through");
	controller->io_queue_limit =
		(unsigned)nvme_load_number(reader, "io_queues", NVME_IO_QUEUES_MAX);
	controller->temperature_limits[0] =
		(uint16_t)nvme_load_number(reader, "over_temperature", UINT16_MAX);
	controller->temperature_limits[1] =
		(uint16_t)nvme_load_number(reader, "under_temperature", UINT16_MAX);
}

static void save_logs(const struct nvme_controller *controller, json_t *saved,
		      struct handover *handover)
{
	const uint8_t *changed = controller->changed_namespaces;
	size_t changed_bytes = sizeof(controller->changed_namespaces);
	json_t *notifications = must(json_array());

	for (unsigned i = 0; i < controller->notifications_unread; i++) {
		const struct nvme_notification *unread = &controller->notifications[i];

		json_array_append_new(notifications, json_pack("[Iii]", (json_int_t)unread->number,
							       unread->type, (int)unread->nsid));
	}
	nvme_save_list(saved, "notifications", notifications);
	handover_set_number(saved, "notification_count", controller->notification_count);
	if (!all_zero(changed, changed_bytes))
		nvme_save_bytes(saved, "changed_namespaces", changed, changed_bytes, handover);
	if (from_le64(controller->last_error.count))
		nvme_save_bytes(saved, "error_entry", &controller->last_error,
				sizeof(controller->last_error), handover);
	handover_set_number(saved, "media_errors", controller->media_errors);
	handover_set_number(saved, "ana_changes", controller->ana_changes);
	handover_set_flag(saved, "reported_flush_failure", controller->reported_flush_failure);
}

static void load_logs(struct nvme_controller *controller, struct nvme_reader *reader)
{
	const json_t *list = nvme_load_list(reader, "notifications", NVME_NOTIFICATIONS_MAX);

	while (controller->notifications_unread < json_array_size(list)) {
		const json_t *item = json_array_get(list, controller->notifications_unread);

		controller->notifications[controller->notifications_unread++] =
			(struct nvme_notification){
				.number = nvme_load_item(reader, item, 0, INT64_MAX),
				.type = (uint8_t)nvme_load_item(reader, item, 1,
								NOTIFICATION_TYPE_MAX),
				.nsid = (uint32_t)nvme_load_item(reader, item, 2,
								 NVME_NAMESPACES_MAX),
			};
	}
	controller->notification_count = nvme_load_number(reader, "notification_count", INT64_MAX);
	nvme_load_bytes(reader, "changed_namespaces", controller->changed_namespaces,
			sizeof(controller->changed_namespaces));
	nvme_load_bytes(reader, "error_entry", &controller->last_error,
			sizeof(controller->last_error));
	controller->media_errors = nvme_load_number(reader, "media_errors", INT64_MAX);
	controller->ana_changes = nvme_load_number(reader, "ana_changes", INT64_MAX);
	controller->reported_flush_failure = nvme_load_flag(reader, "reported_flush_failure");
}

json_t *nvme_controller_save(const struct nvme_controller *controller, struct handover *handover)
{
	json_t *saved = must(json_object());
	unsigned pending = controller->events_pending;

	if (list_linked(&controller->other_servers.changed.link))
		pending |= 1U << NVME_EVENT_DISCOVERY;
	/* A host's name need not be UTF-8, as a JSON string has to be. */
	nvme_save_bytes(saved, "hostnqn", controller->hostnqn, strlen(controller->hostnqn),
			handover);
	nvme_save_hex(saved, "hostid", controller->hostid, sizeof(controller->hostid));
	nvme_save_hex(saved, "session", controller->session_id, sizeof(controller->session_id));
	handover_set_number(saved, "cc", controller->cc);
	handover_set_number(saved, "csts", controller->csts);
	handover_set_number(saved, "kato", controller->keep_alive_ms);
	handover_set_number(saved, "keep_alive_left_ms", controller->keep_alive_left_ms);
	nvme_save_list(saved, "events_pending", save_events(pending));
	nvme_save_list(saved, "events_masked", save_events(controller->events_reported));
	save_features(controller, saved);
	save_logs(controller, saved, handover);
	return saved;
}

int nvme_controller_load(struct nvme_queue *admin, struct export *subsystem, uint16_t id,
			 const json_t *saved, struct handover *handover, struct error *err)
{
	struct nvme_reader reader = { saved, handover, !json_is_object(saved) };
	struct nvme_connect_data host = { .cntlid = to_le16(id) };
	uint32_t keep_alive_ms = (uint32_t)nvme_load_number(&reader, "kato", UINT32_MAX);

	nvme_load_bytes(&reader, "hostnqn", host.hostnqn, NVME_NQN_MAX);
	nvme_load_hex(&reader, "hostid", host.hostid, sizeof(host.hostid));
	nvme_load_hex(&reader, "session", host.session_id, sizeof(host.session_id));
	if (reader.invalid || nvme_controller_create(admin, subsystem, &host, keep_alive_ms))
		return handover_refuse(WHAT, err);

	struct nvme_controller *controller = admin->controller;

	timer_stop(&controller->keep_alive);
	controller->keep_alive_left_ms =
		nvme_load_number(&reader, "keep_alive_left_ms", UINT64_C(2) * UINT32_MAX);
	controller->cc = (uint32_t)nvme_load_number(&reader, "cc", UINT32_MAX);
	controller->csts = (uint32_t)nvme_load_number(&reader, "csts", UINT32_MAX);
	controller->takes_io_queues = controller->csts == NVME_CSTS_READY;
	controller->events_pending = load_events(&reader, "events_pending");
	controller->events_reported = load_events(&reader, "events_masked");
	if (!subsystem && nvme_target_of(admin)->upgrade_changed_discovery)
		controller->events_pending |= 1U << NVME_EVENT_DISCOVERY;
	load_features(controller, &reader);
	load_logs(controller, &reader);
	return reader.invalid || (controller->csts & NVME_CSTS_SHUTTING_DOWN)
		       ? handover_refuse(WHAT, err)
		       : 0;
}
