/* Get Log Page. Each page writes what was asked of it, and returns its whole size. */
#include "base/text.h"
#include "nvme/target/core.h"

#define DATA_UNIT_BYTES 512000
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
	const union nvme_error_entry *entry = &request->queue->controller->last_error;

	return whole(request, entry, sizeof(*entry));
}

static uint64_t health_log(struct nvme_request *request)
{
	const struct nvme_controller *asking = request->queue->controller;
	const struct nvme_subsystem *subsystem = asking->subsystem;
	union nvme_health_log log = { 0 };
	uint64_t totals[NVME_COUNTERS];

	memcpy(totals, subsystem->totals, sizeof(totals));
	list_for_each (controller, &subsystem->controllers, struct nvme_controller, link)
		list_for_each (queue, &controller->io_queues, struct nvme_queue, controller_link)
			for (int i = 0; i < NVME_COUNTERS; i++)
				totals[i] += queue->counters[i];
	for (uint32_t i = 0; i < subsystem->volume_count; i++)
		if (atomic_load(&subsystem->volumes[i]->lost_writes))
			log.critical_warning = NVME_WARNING_RELIABILITY;
	log.available_spare = 100;
	log.data_units_read =
		to_le64((totals[NVME_COUNT_BYTES_READ] + DATA_UNIT_BYTES - 1) / DATA_UNIT_BYTES);
	log.data_units_written =
		to_le64((totals[NVME_COUNT_BYTES_WRITTEN] + DATA_UNIT_BYTES - 1) / DATA_UNIT_BYTES);
	log.host_reads = to_le64(totals[NVME_COUNT_READS]);
	log.host_writes = to_le64(totals[NVME_COUNT_WRITES]);
	log.error_entries = asking->last_error.count;
	return whole(request, &log, sizeof(log));
}

static uint64_t firmware_log(struct nvme_request *request)
{
	char log[512] = { 1 }; /* Slot 1 is active. */

	text_to_field(log + 8, 8, FERRY_VERSION);
	return whole(request, log, sizeof(log));
}

/* From the tables that dispatch the commands, so it cannot claim one that does not exist. */
static uint64_t effects_log(struct nvme_request *request)
{
	le32 log[4][256] = { 0 };

	for (unsigned opcode = 0; opcode < 256; opcode++) {
		bool changes = opcode != NVME_READ && opcode != NVME_FLUSH;

		if (nvme_admin_handler((uint8_t)opcode, false))
			log[0][opcode] = to_le32(EFFECT_SUPPORTED);
		if (nvme_io_handler((uint8_t)opcode))
			log[1][opcode] =
				to_le32(EFFECT_SUPPORTED | (changes ? EFFECT_CHANGES_BLOCKS : 0));
	}
	return whole(request, log, sizeof(log));
}

/* They run with the target's lock held. */
static uint64_t (*const pages[])(struct nvme_request *request) = {
	[NVME_LOG_ERRORS] = error_log,
	[NVME_LOG_HEALTH] = health_log,
	[NVME_LOG_FIRMWARE] = firmware_log,
	[NVME_LOG_EFFECTS] = effects_log,
	[NVME_LOG_DISCOVERY] = nvme_discovery_log,
};

static uint16_t prepare(struct nvme_request *request)
{
	uint8_t page = request->command.log.lid;
	uint32_t words = from_le32(request->command.log.numd);

	if (page >= ARRAY_SIZE(pages) || !pages[page] ||
	    request->queue->controller->subsystem->is_discovery != (page == NVME_LOG_DISCOVERY))
		return nvme_final(NVME_INVALID_LOG_PAGE);
	if (words >= NVME_TRANSFER_MAX / 4 || from_le64(request->command.log.offset) % 4)
		return nvme_final(NVME_INVALID_FIELD);
	request->length = (words + 1) * 4;
	return NVME_SUCCESS;
}

static void execute(struct nvme_request *request)
{
	pthread_mutex_t *lock = &request->queue->portal->target->roster.lock;
	uint8_t page = request->command.log.lid;

	memset(request->data, 0, request->length);
	pthread_mutex_lock(lock);
	uint64_t size = pages[page](request);
	pthread_mutex_unlock(lock);
	/* The discovery log may have shrunk since the host read its header; the generation tells.
	 */
	if (page != NVME_LOG_DISCOVERY && from_le64(request->command.log.offset) > size) {
		nvme_request_complete(request, nvme_final(NVME_INVALID_FIELD));
		return;
	}
	if (!(request->command.log.lsp & NVME_LOG_RETAIN_EVENT))
		nvme_events_log_read(request->queue->controller, page);
	nvme_request_complete(request, NVME_SUCCESS);
}

const struct nvme_handler nvme_log_handler = { prepare, execute };
