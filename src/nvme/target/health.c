/* The health log (NVMe 1.4 section 5.14.1.2) of one namespace, or of all, a few at a time. */
#include "nvme/target/core.h"

#define DATA_UNIT_BYTES 512000
#define NAMESPACES_PER_STEP 16
#define PAUSE_MS 1

static le64 data_units(uint64_t bytes)
{
	return to_le64((bytes + DATA_UNIT_BYTES - 1) / DATA_UNIT_BYTES);
}

static void finish(struct nvme_work *work)
{
	struct nvme_request *request = work->request;
	pthread_mutex_t *lock = &request->queue->base.target->lock;
	const _Atomic uint64_t *totals = work->health.sum.counts;
	union nvme_health_log log = { 0 };

	log.critical_warning = work->health.flush_failed ? NVME_WARNING_RELIABILITY : 0;
	if (nvme_temperature_warning(request->queue->controller))
		log.critical_warning |= NVME_WARNING_TEMPERATURE;
	log.temperature = to_le16(NVME_TEMPERATURE);
	log.available_spare = 100;
	log.data_units_read = data_units(totals[COUNT_BYTES + BLOCK_READ]);
	log.data_units_written = data_units(totals[COUNT_BYTES + BLOCK_WRITE]);
	log.host_reads = to_le64(totals[COUNT_REQUESTS + BLOCK_READ]);
	log.host_writes = to_le64(totals[COUNT_REQUESTS + BLOCK_WRITE]);
	pthread_mutex_lock(lock);
	log.media_errors = to_le64(request->queue->controller->media_errors);
	log.error_entries = request->queue->controller->last_error.count;
	pthread_mutex_unlock(lock);
	nvme_log_put(request, 0, &log, sizeof(log));
	nvme_log_complete(request, sizeof(log));
}

static void add_namespace(struct nvme_work *work, struct volume *volume)
{
	size_t count;
	struct host_usage *usages = volume_usage(volume, &count);

	while (count--)
		if (usages[count].protocol <= PROTOCOL_NVME_TCP)
			usage_add(&work->health.sum, &usages[count].usage);
	free(usages);
	work->health.flush_failed |= volume_flush_failed(volume);
}

static void step(struct timer *timer)
{
	struct nvme_work *work = container_of(timer, struct nvme_work, health.pause);
	struct nvme_queue *queue = work->request->queue;

	for (int i = 0; i < NAMESPACES_PER_STEP; i++) {
		const struct view_link *link = view_find_from(&queue->view, work->health.next_nsid);

		if (!link) {
			finish(work);
			return;
		}
		add_namespace(work, link->mapping->volume);
		work->health.next_nsid = link->mapping->number + 1;
	}
	timer_start(queue->base.loop, timer, PAUSE_MS);
}

void nvme_health_log_read(struct nvme_request *request)
{
	struct nvme_work *work = nvme_request_work(request, 0);

	memset(&work->health, 0, sizeof(work->health));
	work->health.pause.expired = step;
	if (!request->at) {
		step(&work->health.pause);
		return;
	}
	add_namespace(work, request->volume);
	finish(work);
}
