/* The memory backend, and the null backend, which keeps nothing. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "base/work_queue.h"
#include "volume/backend.h"

#define QUICK_ZERO_BYTES (128 * KIB) /* A longer range is zeroed by a worker. */
#define HUGE_PAGES_FROM_BYTES (64 * MIB)

/* Readers take no lock, so the data cannot move. Addresses are set aside for it to grow into. */
#define GROWTH_MAX 64
#define RESERVED_MAX (UINT64_C(1) << 38)

struct memory {
	struct block_backend backend; /* Its `mapping` is the data. */
	size_t reserved_bytes;
	size_t size_bytes, growing_to_bytes;
	struct work_queue queue;
};

struct memory_io {
	struct job job;
	struct block_io *io;
};

static struct memory *memory_of(struct block_device *device)
{
	return container_of(device, struct memory, backend.device);
}

static int no_memory(uint64_t size_bytes, struct error *err)
{
	return error_set(err, -ENOMEM,
			 "this machine cannot provide %s of memory; ask for less, or serve a file",
			 text_size(size_bytes).text);
}

/* It is in mprotect() that the kernel refuses a size which it could never provide. */
static int memory_grow(struct block_device *device, uint64_t size_bytes, struct error *err)
{
	struct memory *memory = memory_of(device);

	if (size_bytes > memory->reserved_bytes)
		return error_set(err, -ENOMEM, "it can grow only to %s",
				 text_size(memory->reserved_bytes).text);
	memory->growing_to_bytes = size_bytes;
	return mprotect(memory->backend.mapping, size_bytes, PROT_READ | PROT_WRITE)
		       ? no_memory(size_bytes, err)
		       : 0;
}

static void memory_end_grow(struct block_device *device, bool keep)
{
	struct memory *memory = memory_of(device);
	size_t end = round_up(memory->size_bytes, (size_t)getpagesize());

	if (keep)
		memory->size_bytes = memory->growing_to_bytes;
	else if (memory->growing_to_bytes > end)
		mprotect(memory->backend.mapping + end, memory->growing_to_bytes - end, PROT_NONE);
}

static int memory_close(struct block_device *device)
{
	munmap(memory_of(device)->backend.mapping, memory_of(device)->reserved_bytes);
	return 0;
}

/* Whole pages are given back to the system. */
static void zero(uint8_t *data, const struct block_request *request)
{
	size_t page = (size_t)getpagesize();
	size_t start = request->offset, end = start + request->length;
	size_t head_end = MIN(round_up(start, page), end);
	size_t tail = MAX(end / page * page, head_end);

	memset(data + start, 0, head_end - start);
	if (tail > head_end && madvise(data + head_end, tail - head_end, MADV_DONTNEED))
		tail = head_end;
	memset(data + tail, 0, end - tail);
}

static void zero_work(struct job *job)
{
	const struct block_io *io = container_of(job, struct memory_io, job)->io;

	zero(memory_of(io->holder->device)->backend.mapping, &io->request);
}

static void zeroed(struct job *job)
{
	struct block_io *io = container_of(job, struct memory_io, job)->io;

	block_complete(io->holder, io, 0);
}

static void memory_submit(struct block_channel *channel, struct block_io *io)
{
	struct memory *memory = memory_of(channel->device);
	const struct block_request *request = &io->request;
	uint8_t *data = memory->backend.mapping;

	if (request->op == BLOCK_READ) {
		memcpy(request->data, data + request->offset, request->length);
	} else if (request->op == BLOCK_WRITE) {
		memcpy(data + request->offset, request->data, request->length);
	} else if (request->op == BLOCK_MAP) {
		/* Linux cannot tell an untouched page from one in swap, so there are no holes. */
		*(struct block_extent *)request->data =
			(struct block_extent){ request->length, false };
	} else if (request->op != BLOCK_FLUSH && request->length <= QUICK_ZERO_BYTES) {
		zero(data, request);
	} else if (request->op != BLOCK_FLUSH) {
		struct memory_io *context = block_io_context(channel, io);

		context->io = io;
		io->holder = channel;
		job_submit(&context->job, &memory->queue, channel->loop, zero_work, zeroed);
		return;
	}
	block_complete(channel, io, 0);
}

int memory_backend_open(struct block_backend **out, uint64_t size_bytes, struct error *err)
{
	static const struct block_ops ops = { .io_context_bytes = sizeof(struct memory_io),
					      .submit = memory_submit,
					      .grow = memory_grow,
					      .end_grow = memory_end_grow,
					      .close = memory_close };
	size_t reserved_bytes =
		MAX(size_bytes, MIN(size_bytes, RESERVED_MAX / GROWTH_MAX) * GROWTH_MAX);
	void *data = mmap(NULL, reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (data == MAP_FAILED)
		return no_memory(size_bytes, err);

	struct memory *memory = NEW(struct memory);

	memory->backend = (struct block_backend){ .device.ops = &ops,
						  .opened_bytes = size_bytes,
						  .geometry.discard_granularity = 4 * KIB,
						  .discard_zeroes = true,
						  .mapping = data,
						  .mapped_bytes = size_bytes,
						  .used_bytes = -1 };
	memory->size_bytes = size_bytes;
	memory->reserved_bytes = reserved_bytes;
	work_queue_init(&memory->queue, 2);
	if (size_bytes >= HUGE_PAGES_FROM_BYTES)
		madvise(data, reserved_bytes, MADV_HUGEPAGE);
	if (memory_grow(&memory->backend.device, size_bytes, err)) {
		block_device_close(&memory->backend.device);
		return err->code;
	}
	*out = &memory->backend;
	return 0;
}

static void null_submit(struct block_channel *channel, struct block_io *io)
{
	if (io->request.op == BLOCK_READ)
		memset(io->request.data, 0, io->request.length);
	if (io->request.op == BLOCK_MAP)
		*(struct block_extent *)io->request.data =
			(struct block_extent){ io->request.length, true };
	block_complete(channel, io, 0);
}

struct block_backend *null_backend_create(uint64_t size_bytes)
{
	static const struct block_ops ops = { .submit = null_submit };
	struct block_backend *backend = NEW(struct block_backend);

	*backend = (struct block_backend){ .device.ops = &ops,
					   .opened_bytes = size_bytes,
					   .discard_zeroes = true };
	return backend;
}
