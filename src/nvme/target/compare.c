/* Compare, Verify, Copy and fused Compare and Write (NVMe 1.4 section 6.2), as emulated I/O. */
#include "nvme/target/core.h"

#define COPY_FUA (UINT32_C(1) << 30)

struct copy_range {
	uint8_t reserved[8];
	le64 slba;
	le16 nlb;
	uint8_t pi[14];
};
WIRE_SIZE(struct copy_range, 32);

static struct nvme_request *request_of(struct emulated_io *emulated)
{
	return container_of(emulated, struct nvme_work, emulated)->request;
}

static struct emulated_io *describe(struct nvme_request *request, enum emulated_op op,
				    void (*done)(struct emulated_io *emulated, int status))
{
	struct emulated_io *emulated =
		&(request->work ? request->work : nvme_request_work(request, 0))->emulated;

	*emulated = (struct emulated_io){ op,
					  request->volume,
					  request->volume,
					  request->io.issuer,
					  request->io.issuer,
					  request->io.request.offset,
					  .length = request->io.request.length,
					  .data_bytes = request->io.request.length,
					  .done = done };
	return emulated;
}

/* The host's PI is checked and dropped. The stored PI is checked as it is read. */
static uint16_t strip_pi(struct nvme_request *request)
{
	struct block_request *block = &request->io.request;
	uint32_t size = request->volume->block_size;
	struct pi_run run = { request->volume->protection, size, block->offset / size, block->pi };
	size_t bad = 0;
	int code = block->pi.carried && request->length
			   ? pi_strip(&run, request->data, request->data, block->length / size,
				      NULL, &bad)
			   : 0;

	block->pi.carried = false;
	request->io.bad_block = run.first_block + bad;
	return nvme_status_of(request, &request->io, code);
}

static void compared(struct emulated_io *emulated, int code)
{
	nvme_request_complete(request_of(emulated),
			      nvme_status_of(request_of(emulated), &emulated->io, code));
}

static void execute_compare(struct nvme_request *request)
{
	uint16_t status = strip_pi(request);

	if (status) {
		nvme_request_complete(request, status);
		return;
	}

	struct emulated_io *emulated = describe(request, EMULATED_COMPARE, compared);

	emulated->data = request->length ? request->data : NULL;
	emulated->read_pi = request->io.request.pi;
	emulated_io_start(emulated, request->queue->base.loop);
}

static void cancel(struct nvme_request *request)
{
	emulated_io_cancel(&request->work->emulated);
}

const struct nvme_handler nvme_compare_handler = { nvme_prepare_range, execute_compare, cancel };

static void complete_pair(struct nvme_request *first, uint16_t of_first, uint16_t of_second)
{
	struct nvme_request *second = first->partner;

	nvme_request_complete(first, of_first);
	nvme_request_complete(second, of_second);
}

static uint16_t status_of_cancelled(const struct nvme_request *request)
{
	return request->aborted ? NVME_ABORT_REQUESTED : nvme_final(NVME_FUSED_FAILED);
}

static void pair_done(struct emulated_io *emulated, int code)
{
	struct nvme_request *first = request_of(emulated);
	uint16_t status = nvme_status_of(first, &emulated->io, code);

	if (code == -ECANCELED && (first->aborted || first->partner->aborted))
		complete_pair(first, status_of_cancelled(first),
			      status_of_cancelled(first->partner));
	else if (status && emulated->io.request.op == BLOCK_READ)
		complete_pair(first, status, nvme_final(NVME_FUSED_FAILED));
	else
		complete_pair(first, NVME_SUCCESS, status);
}

static void execute_pair(struct nvme_request *first, struct nvme_request *second)
{
	const struct block_request *expected = &first->io.request, *written = &second->io.request;
	uint16_t failed = nvme_final(NVME_FUSED_FAILED);

	first->state = second->state = NVME_REQUEST_EXECUTING;
	if (first->first_failure || second->first_failure) {
		complete_pair(first, first->first_failure ? first->first_failure : failed,
			      second->first_failure ? second->first_failure : failed);
		return;
	}
	if (first->at != second->at || expected->offset != written->offset ||
	    expected->length != written->length) {
		complete_pair(first, nvme_final(NVME_INVALID_FIELD),
			      nvme_final(NVME_INVALID_FIELD));
		return;
	}
	memcpy(nvme_request_work(first, expected->length + second->length)->data + expected->length,
	       second->work->data, second->length);

	struct emulated_io *emulated = describe(first, EMULATED_COMPARE_AND_WRITE, pair_done);

	emulated->data = first->work->data;
	emulated->fua = nvme_wants_fua(second);
	emulated->read_pi = expected->pi;
	emulated->write_pi = written->pi;
	emulated_io_start(emulated, first->queue->base.loop);
}

static bool is_first(const struct nvme_request *request)
{
	return (request->command.flags & NVME_FLAGS_FUSED) == NVME_FUSED_FIRST;
}

static void settle(struct nvme_request *request)
{
	struct nvme_request *partner = request->partner;

	if (request->state != NVME_REQUEST_HELD || request->queue->first_of_pair == request)
		return;
	if (!partner)
		nvme_request_complete(request, request->first_failure
						       ? request->first_failure
						       : nvme_final(NVME_FUSED_MISSING));
	else if (partner->state == NVME_REQUEST_HELD)
		execute_pair(is_first(request) ? request : partner,
			     is_first(request) ? partner : request);
}

void nvme_fused_arrived(struct nvme_request *request)
{
	struct nvme_queue *queue = request->queue;
	struct nvme_request *first = queue->first_of_pair;

	queue->first_of_pair = is_first(request) ? request : NULL;
	if (first && (request->command.flags & NVME_FLAGS_FUSED) == NVME_FUSED_SECOND) {
		first->partner = request;
		request->partner = first;
	} else if (first) {
		settle(first);
	}
}

/* It gives its buffer back, since the other of the pair may be waiting for one. */
void nvme_fused_ready(struct nvme_request *request, uint16_t status)
{
	if (!status && request->io.request.length >
			       (uint64_t)NVME_FUSED_BLOCKS_MAX * request->volume->block_size)
		status = nvme_final(NVME_ATOMIC_UNIT_EXCEEDED);
	if (!status && is_first(request))
		status = strip_pi(request);
	if (!status)
		memcpy(nvme_request_work(request, request->length)->data, request->data,
		       request->length);
	io_buffer_end(&request->buffer);
	request->first_failure = status;
	request->state = NVME_REQUEST_HELD;
	settle(request);
}

void nvme_fused_cancel(struct nvme_request *request)
{
	if (request->state == NVME_REQUEST_HELD)
		request->first_failure = NVME_ABORT_REQUESTED;
	else
		cancel(is_first(request) ? request : request->partner);
}

static unsigned range_count(const struct nvme_request *request)
{
	return request->command.cdw12.bytes[0] + 1U;
}

static uint16_t prepare_copy(struct nvme_request *request)
{
	if (request->command.cdw12.bytes[1] & 0x0f)
		return nvme_final(NVME_INVALID_FIELD);
	if (range_count(request) > NVME_COPY_RANGES_MAX)
		return nvme_final(NVME_COPY_TOO_LARGE);
	request->length = range_count(request) * sizeof(struct copy_range);
	if (request->sgl_bytes > request->length && request->sgl_bytes <= NVME_PAGE_BYTES)
		request->length = request->sgl_bytes; /* Some hosts describe the whole page. */
	return nvme_request_find_volume(request);
}

static bool locate(const struct volume *volume, le64 slba, uint64_t length, uint64_t *offset)
{
	return !__builtin_mul_overflow(from_le64(slba), volume->block_size, offset) &&
	       range_within(*offset, length, volume->size_bytes);
}

/* From the request's own copy of the list. Returns the range's length, or 0 if it is outside. */
static uint64_t source_range(const struct nvme_request *request, unsigned index, uint64_t *offset)
{
	const struct copy_range *range = (const struct copy_range *)request->work->data + index;
	uint64_t length = (from_le16(range->nlb) + UINT64_C(1)) * request->volume->block_size;

	return locate(request->volume, range->slba, length, offset) ? length : 0;
}

static void copy_next(struct emulated_io *emulated, int code)
{
	struct nvme_request *request = request_of(emulated);
	struct block_request *block = &request->io.request;

	if (!code && request->aborted && request->step < range_count(request)) {
		code = -ECANCELED;
		request->step++; /* The result names the first range that was not copied. */
	}
	if (code || request->step == range_count(request) || request->queue->base.closing) {
		request->completion.result = to_le64(code ? request->step - 1 : 0);
		nvme_request_complete(request, nvme_status_of(request, &emulated->io, code));
		return;
	}
	block->offset += block->length;
	describe(request, EMULATED_COPY, copy_next);
	emulated->length = block->length =
		source_range(request, request->step++, &emulated->source_offset);
	emulated->fua = (from_le32(request->command.cdw12) & COPY_FUA) ||
			request->queue->controller->write_through;
	emulated_io_start(emulated, request->queue->base.loop);
}

static void execute_copy(struct nvme_request *request)
{
	struct nvme_work *work = nvme_request_work(request, request->length);
	uint64_t total = 0, offset;
	uint16_t status = view_read_only(request->at) ? NVME_WRITE_PROTECTED : NVME_SUCCESS;

	memcpy(work->data, request->data, request->length);
	for (unsigned i = 0; i < range_count(request) && !status; i++) {
		uint64_t length = source_range(request, i, &offset);

		total += length;
		status = !length ? NVME_LBA_OUT_OF_RANGE
			 : total > (uint64_t)NVME_COPY_BLOCKS_MAX * request->volume->block_size
				 ? NVME_COPY_TOO_LARGE
				 : NVME_SUCCESS;
	}
	if (!status && !locate(request->volume, request->command.rw.slba, total, &offset))
		status = NVME_LBA_OUT_OF_RANGE;
	if (status) {
		nvme_request_complete(request, nvme_final(status));
		return;
	}
	request->io.request = (struct block_request){ .offset = offset };
	request->step = 0;
	copy_next(describe(request, EMULATED_COPY, copy_next), 0);
}

const struct nvme_handler nvme_copy_handler = { prepare_copy, execute_copy, cancel };
