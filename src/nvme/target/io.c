/* The NVM command set, on volumes. */
#include "nvme/target/core.h"

static struct nvme_request *request_of(struct volume_io *io)
{
	return container_of(io, struct nvme_request, io);
}

static struct nvme_subsystem *subsystem_of(const struct nvme_request *request)
{
	return request->queue->controller->subsystem;
}

static bool writes_through(const struct nvme_request *request)
{
	return atomic_load_explicit(&request->queue->controller->write_through,
				    memory_order_relaxed);
}

/* Only this loop writes its counters, so they need no locked instruction. */
static void count(struct nvme_queue *queue, enum nvme_counter counter, uint64_t amount)
{
	amount += atomic_load_explicit(&queue->counters[counter], memory_order_relaxed);
	atomic_store_explicit(&queue->counters[counter], amount, memory_order_relaxed);
}

static uint16_t status_of(struct nvme_request *request, int code)
{
	struct nvme_target *target = request->queue->portal->target;

	if (code && atomic_load(&request->io.volume->lost_writes)) {
		pthread_mutex_lock(&target->roster.lock);
		nvme_event_raise(subsystem_of(request), NVME_EVENT_RELIABILITY);
		pthread_mutex_unlock(&target->roster.lock);
	}
	return nvme_status_from_errno(code, request->io.request.op == BLOCK_READ);
}

static void submit(struct nvme_request *request, void (*done)(struct volume_io *io, int status))
{
	request->io.done = done;
	volume_submit(request->volume, request->queue->loop, &request->io);
}

static void io_done(struct volume_io *io, int code)
{
	struct nvme_request *request = request_of(io);
	bool read = io->request.op == BLOCK_READ;

	if (!code && request->length) {
		count(request->queue, read ? NVME_COUNT_READS : NVME_COUNT_WRITES, 1);
		count(request->queue, read ? NVME_COUNT_BYTES_READ : NVME_COUNT_BYTES_WRITTEN,
		      request->length);
	}
	nvme_request_complete(request, status_of(request, code));
}

static uint16_t find_volume(struct nvme_request *request)
{
	request->volume =
		nvme_subsystem_volume(subsystem_of(request), from_le32(request->command.nsid));
	return request->volume ? NVME_SUCCESS : nvme_final(NVME_INVALID_NAMESPACE);
}

static uint16_t set_range(struct nvme_request *request, enum block_op op, le64 slba,
			  uint64_t blocks)
{
	const struct volume *volume = request->volume;
	struct block_request *block = &request->io.request;

	*block = (struct block_request){ .op = op, .length = blocks * volume->block_size };
	int code = __builtin_mul_overflow(from_le64(slba), volume->block_size, &block->offset)
			   ? -ERANGE
			   : block_request_check(block, volume->size_bytes, volume->block_size,
						 volume->read_only);
	return nvme_status_from_errno(code, false);
}

static uint16_t prepare_range(struct nvme_request *request)
{
	const struct nvme_command *command = &request->command;
	enum block_op op = command->opcode == NVME_READ	   ? BLOCK_READ
			   : command->opcode == NVME_WRITE ? BLOCK_WRITE
							   : BLOCK_ZERO;
	uint16_t status = find_volume(request);

	if (!status)
		status = set_range(request, op, command->rw.slba, from_le16(command->rw.nlb) + 1U);
	if (!status && op != BLOCK_ZERO)
		request->length = (uint32_t)request->io.request.length;
	return status;
}

static void execute_range(struct nvme_request *request)
{
	struct block_request *block = &request->io.request;
	uint16_t control = from_le16(request->command.rw.control);

	block->data = request->data;
	block->fua = (control & NVME_RW_FUA) || writes_through(request);
	block->may_deallocate = control & NVME_RW_DEALLOCATE;
	submit(request, io_done);
}

static void flush_next(struct volume_io *io, int code)
{
	struct nvme_request *request = request_of(io);

	if (code && !request->first_failure)
		request->first_failure = status_of(request, code);
	request->volume = nvme_subsystem_volume(subsystem_of(request), ++request->step);
	if (request->volume)
		submit(request, flush_next);
	else
		request->then(request, request->first_failure);
}

void nvme_flush_all(struct nvme_request *request,
		    void (*then)(struct nvme_request *request, uint16_t status))
{
	request->then = then;
	request->step = request->first_failure = 0;
	request->io.request = (struct block_request){ .op = BLOCK_FLUSH };
	flush_next(&request->io, 0);
}

static void execute_flush(struct nvme_request *request)
{
	request->io.request = (struct block_request){ .op = BLOCK_FLUSH };
	if (from_le32(request->command.nsid) == NVME_ALL_NAMESPACES)
		nvme_flush_all(request, nvme_request_complete);
	else if (find_volume(request))
		nvme_request_complete(request, nvme_final(NVME_INVALID_NAMESPACE));
	else
		submit(request, io_done);
}

static unsigned range_count(const struct nvme_request *request)
{
	return request->command.cdw10.bytes[0] + 1U;
}

static uint16_t load_range(struct nvme_request *request, unsigned index)
{
	struct nvme_dsm_range range;

	memcpy(&range, request->data + index * sizeof(range), sizeof(range));
	return set_range(request, BLOCK_DISCARD, range.slba, from_le32(range.blocks));
}

static uint16_t prepare_dsm(struct nvme_request *request)
{
	request->length = range_count(request) * sizeof(struct nvme_dsm_range);
	/* Some hosts describe the whole page that holds their ranges. */
	if (request->sgl_bytes > request->length && request->sgl_bytes <= NVME_PAGE_BYTES)
		request->length = request->sgl_bytes;
	return find_volume(request);
}

static void discard_next(struct volume_io *io, int code)
{
	struct nvme_request *request = request_of(io);
	uint16_t status = status_of(request, code);
	/* A host that has lost this connection may be writing these blocks over another by now. */
	bool more = request->step < range_count(request) && !request->queue->closing;

	if (!status && more)
		status = load_range(request, request->step++);
	if (status || !more) {
		nvme_request_complete(request, status);
		return;
	}
	io->request.fua = writes_through(request);
	submit(request, discard_next);
}

static void execute_dsm(struct nvme_request *request)
{
	bool deallocate = from_le32(request->command.cdw11) & NVME_DSM_DEALLOCATE;
	uint16_t status = NVME_SUCCESS;

	/* One bad range refuses them all. The other attributes are hints. */
	for (unsigned i = 0; deallocate && !status && i < range_count(request); i++)
		status = load_range(request, i);
	request->step = 0;
	if (status || !deallocate)
		nvme_request_complete(request, status);
	else
		discard_next(&request->io, 0);
}

const struct nvme_handler *nvme_io_handler(uint8_t opcode)
{
	static const struct nvme_handler handlers[] = {
		[NVME_FLUSH] = { NULL, execute_flush },
		[NVME_WRITE] = { prepare_range, execute_range },
		[NVME_READ] = { prepare_range, execute_range },
		[NVME_WRITE_ZEROES] = { prepare_range, execute_range },
		[NVME_DATASET_MANAGEMENT] = { prepare_dsm, execute_dsm },
	};

	return opcode < ARRAY_SIZE(handlers) && handlers[opcode].execute ? &handlers[opcode] : NULL;
}
