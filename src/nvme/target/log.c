/* Get Log Page (NVMe 1.4 section 5.14). Each page writes only the part that was asked for. */
#include "base/text.h"
#include "nvme/target/core.h"

#define EFFECT_SUPPORTED 0x1
#define EFFECT_CHANGES_BLOCKS 0x2

void nvme_log_put(struct nvme_request *request, uint64_t at, const void *bytes, size_t length)
{
	uint64_t wanted = from_le64(request->command.log.offset);
	uint64_t start = MAX(at, wanted);

	if (start - at < length && start - wanted < request->length)
		memcpy(request->data + (start - wanted), (const uint8_t *)bytes + (start - at),
		       MIN(length - (start - at), request->length - (start - wanted)));
}

static uint64_t whole(struct nvme_request *request, const void *page, size_t length)
{
	nvme_log_put(request, 0, page, length);
	return length;
}

static uint64_t error_log(struct nvme_request *request)
{
	pthread_mutex_t *lock = &request->queue->base.target->lock;

	pthread_mutex_lock(lock);
	union nvme_error_entry entry = request->queue->controller->last_error;
	pthread_mutex_unlock(lock);
	return whole(request, &entry, sizeof(entry));
}

static uint64_t firmware_log(struct nvme_request *request)
{
	char log[512] = { 1 }; /* Slot 1 is active. */

	text_to_field(log + 8, 8, FERRY_VERSION);
	return whole(request, log, sizeof(log));
}

/* It is made from the dispatch tables, so it cannot claim a command that does not exist. */
static uint64_t effects_log(struct nvme_request *request)
{
	le32 log[4][256] = { 0 };

	for (unsigned opcode = 0; opcode < 256; opcode++) {
		bool changes = opcode == NVME_WRITE || opcode == NVME_WRITE_ZEROES ||
			       opcode == NVME_DATASET_MANAGEMENT || opcode == NVME_COPY;

		if (nvme_admin_handler((uint8_t)opcode, false))
			log[0][opcode] = to_le32(EFFECT_SUPPORTED);
		if (nvme_io_handler((uint8_t)opcode))
			log[1][opcode] =
				to_le32(EFFECT_SUPPORTED | (changes ? EFFECT_CHANGES_BLOCKS : 0));
	}
	return whole(request, log, sizeof(log));
}

static bool retains(const struct nvme_request *request)
{
	return request->command.log.lsp & NVME_LOG_RETAIN_EVENT;
}

static uint64_t changed_namespaces_log(struct nvme_request *request)
{
	struct nvme_controller *controller = request->queue->controller;
	le32 log[NVME_NAMESPACES_MAX] = { 0 }, *next = log;

	for (uint32_t i = 0; i < NVME_NAMESPACES_MAX; i++)
		if (controller->changed_namespaces[i / 8] & 1U << i % 8)
			*next++ = to_le32(i + 1);
	if (!retains(request))
		memset(controller->changed_namespaces, 0, sizeof(controller->changed_namespaces));
	return whole(request, log, sizeof(log));
}

static uint64_t ana_log(struct nvme_request *request)
{
	static const uint8_t states[] = { [PATH_OPTIMIZED] = 1,
					  [PATH_NON_OPTIMIZED] = 2,
					  [PATH_STANDBY] = 3,
					  [PATH_UNAVAILABLE] = 3,
					  [PATH_TRANSITIONING] = 3 };
	const struct view *view = &request->queue->view;
	le64 changes = to_le64(request->queue->controller->ana_changes);
	le64 header[] = { changes, to_le64(view->link_count) };
	bool groups_only = request->command.log.lsp & 1;
	uint64_t at = whole(request, header, sizeof(header));

	for (size_t i = 0; i < view->link_count; i++) {
		le32 nsid = to_le32(view->links[i]->mapping->number);
		struct {
			le32 group, count;
			le64 changes;
			uint8_t state, reserved[15];
			le32 nsid;
		} entry = { nsid,    to_le32(!groups_only),
			    changes, states[view_path(view->links[i])],
			    { 0 },   nsid };
		size_t bytes = sizeof(entry) - (groups_only ? sizeof(nsid) : 0);

		nvme_log_put(request, at, &entry, bytes);
		at += bytes;
	}
	return at;
}

/* Reading the log removes its oldest notification. */
static uint64_t reservation_log(struct nvme_request *request)
{
	struct nvme_controller *controller = request->queue->controller;
	struct nvme_notification *oldest = controller->notifications;
	struct {
		le64 number;
		uint8_t type, more, reserved[2];
		le32 nsid;
		uint8_t reserved_too[48];
	} log = { 0 };

	if (controller->notifications_unread) {
		log.number = to_le64(oldest->number);
		log.type = oldest->type;
		log.more = (uint8_t)--controller->notifications_unread;
		log.nsid = to_le32(oldest->nsid);
		memmove(oldest, oldest + 1, log.more * sizeof(*oldest));
	}
	return whole(request, &log, sizeof(log));
}

/* A page has one of the two: `write` returns its whole size, and `start` completes by itself. */
static const struct {
	uint64_t (*write)(struct nvme_request *request);
	void (*start)(struct nvme_request *request);
} pages[] = {
	[NVME_LOG_ERRORS] = { .write = error_log },
	[NVME_LOG_HEALTH] = { .start = nvme_health_log_read },
	[NVME_LOG_FIRMWARE] = { .write = firmware_log },
	[NVME_LOG_CHANGED_NAMESPACES] = { .write = changed_namespaces_log },
	[NVME_LOG_EFFECTS] = { .write = effects_log },
	[NVME_LOG_ANA] = { .write = ana_log },
	[NVME_LOG_RESERVATIONS] = { .write = reservation_log },
	[NVME_LOG_DISCOVERY] = { .start = nvme_discovery_log_read },
};

static uint16_t prepare(struct nvme_request *request)
{
	uint8_t page = request->command.log.lid;
	uint32_t words = from_le32(request->command.log.numd);
	uint32_t nsid = from_le32(request->command.nsid);

	if (page >= ARRAY_SIZE(pages) || (!pages[page].write && !pages[page].start) ||
	    !request->queue->controller->subsystem != (page == NVME_LOG_DISCOVERY))
		return nvme_final(NVME_INVALID_LOG_PAGE);
	if (words >= NVME_TRANSFER_MAX / 4 || from_le64(request->command.log.offset) % 4)
		return nvme_final(NVME_INVALID_FIELD);
	request->length = (words + 1) * 4;
	if (page == NVME_LOG_HEALTH && nsid && nsid != NVME_ALL_NAMESPACES)
		return nvme_request_find_volume(request);
	return NVME_SUCCESS;
}

void nvme_log_complete(struct nvme_request *request, uint64_t size)
{
	uint8_t page = request->command.log.lid;

	/* The log may have shrunk since the host read its header, as the generation shows. */
	if (page != NVME_LOG_DISCOVERY && from_le64(request->command.log.offset) > size) {
		nvme_request_complete(request, nvme_final(NVME_INVALID_FIELD));
		return;
	}
	if (!retains(request) && !request->queue->base.closing)
		nvme_events_log_read(request->queue->controller, page);
	nvme_request_complete(request, NVME_SUCCESS);
}

static void execute(struct nvme_request *request)
{
	uint8_t page = request->command.log.lid;

	memset(request->data, 0, request->length);
	if (pages[page].start)
		pages[page].start(request);
	else
		nvme_log_complete(request, pages[page].write(request));
}

const struct nvme_handler nvme_log_handler = { .prepare = prepare, .execute = execute };
