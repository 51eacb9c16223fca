/* mem:SIZE keeps its data in memory. null:SIZE reads as zeros and drops what is written. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "volume/backend.h"
#include "volume/protection.h"

#define QUICK_ZERO_BYTES (1 * MIB)
#define HUGE_PAGES_FROM_BYTES (64 * MIB)

#define GROWTH_MAX 64 /* Readers take no lock, so it cannot move: it has addresses set aside. */
#define RESERVED_MAX (UINT64_C(1) << 38)

struct memory {
	uint8_t *data;
	size_t reserved_bytes;
	struct work_queue work_queue;
};

static int null_open(struct volume *volume, const char *location,
		     const struct volume_config *config, struct error *err)
{
	uint64_t size_bytes;

	if (text_parse_size(location, &size_bytes, err) ||
	    volume_check_size(size_bytes, volume->block_size, "try", err))
		return err->code;
	volume->size_bytes = size_bytes;
	if (!uuid_is_null(config->adopt))
		return error_set(err, -EINVAL, "it starts empty, so it cannot adopt an identity");
	identity_generate(&volume->identity);
	volume->discard_zeroes = true;
	return 0;
}

static int null_attempt(struct volume *volume, struct block_io *io)
{
	if (io->request.op == BLOCK_READ)
		memset(io->request.data, 0, io->request.length);
	if (io->request.op == BLOCK_MAP)
		*(struct block_extent *)io->request.data =
			(struct block_extent){ io->request.length, true };
	return 0;
}

static int null_close(struct volume *volume)
{
	return 0;
}

static int null_grow(struct volume *volume, uint64_t size_bytes, struct error *err)
{
	return 0;
}

static int no_memory(uint64_t size_bytes, struct error *err)
{
	return error_set(err, -ENOMEM,
			 "this machine cannot provide %s of memory; ask for less, or serve a file",
			 text_size(size_bytes).text);
}

/* Here the kernel refuses a size that it could never provide. */
static int memory_grow(struct volume *volume, uint64_t size_bytes, struct error *err)
{
	struct memory *memory = volume->state;

	if (size_bytes > memory->reserved_bytes)
		return error_set(err, -ENOMEM, "it can grow only to %s",
				 text_size(memory->reserved_bytes).text);
	return mprotect(memory->data, size_bytes, PROT_READ | PROT_WRITE)
		       ? no_memory(size_bytes, err)
		       : 0;
}

static int memory_close(struct volume *volume)
{
	struct memory *memory = volume->state;

	munmap(memory->data, memory->reserved_bytes);
	free(memory);
	return 0;
}

static int memory_open(struct volume *volume, const char *location,
		       const struct volume_config *config, struct error *err)
{
	if (null_open(volume, location, config, err))
		return err->code;

	uint64_t size_bytes = volume->size_bytes;
	size_t reserved_bytes =
		MAX(size_bytes, MIN(size_bytes, RESERVED_MAX / GROWTH_MAX) * GROWTH_MAX);
	void *data = mmap(NULL, reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (data == MAP_FAILED)
		return no_memory(size_bytes, err);

	struct memory *memory = volume->state = NEW(struct memory);

	memory->data = volume->mapping = data;
	volume->mapped_bytes = size_bytes;
	if (size_bytes >= HUGE_PAGES_FROM_BYTES)
		madvise(data, reserved_bytes, MADV_HUGEPAGE);
	memory->reserved_bytes = reserved_bytes;
	work_queue_init(&memory->work_queue, 2);
	volume->protection = config->protection;
	if (memory_grow(volume, size_bytes, err) ||
	    (volume->protection && pi_open_memory(volume, err))) {
		memory_close(volume);
		return err->code;
	}
	return 0;
}

static void zero(struct job *job)
{
	struct block_io *io = container_of(job, struct block_io, job);
	uint8_t *data = ((struct memory *)io->volume->state)->data;
	size_t page = (size_t)getpagesize();
	size_t start = io->request.offset, end = start + io->request.length;
	size_t head_end = MIN(round_up(start, page), end);
	size_t tail = MAX(end / page * page, head_end);

	memset(data + start, 0, head_end - start);
	if (tail > head_end && madvise(data + head_end, tail - head_end, MADV_DONTNEED))
		tail = head_end;
	memset(data + tail, 0, end - tail);
}

static int memory_attempt(struct volume *volume, struct block_io *io)
{
	const struct block_request *request = &io->request;
	uint8_t *data = ((struct memory *)volume->state)->data;

	if (request->op == BLOCK_FLUSH)
		return 0;
	if (request->op == BLOCK_READ)
		memcpy(request->data, data + request->offset, request->length);
	else if (request->op == BLOCK_WRITE)
		memcpy(data + request->offset, request->data, request->length);
	else if (request->op ==
		 BLOCK_MAP) /* Linux cannot tell an untouched page from one in swap. */
		*(struct block_extent *)request->data =
			(struct block_extent){ request->length, false };
	else if (request->length <= QUICK_ZERO_BYTES)
		zero(&io->job);
	else
		return VOLUME_LATER;
	return 0;
}

static void zeroed(struct job *job)
{
	volume_io_complete(container_of(job, struct block_io, job), 0);
}

static void memory_start(struct volume *volume, struct block_io *io)
{
	job_submit(&io->job, &((struct memory *)volume->state)->work_queue, io->loop, zero, zeroed);
}

const struct volume_backend memory_backend = {
	.scheme = "mem:",
	.open = memory_open,
	.attempt = memory_attempt,
	.start = memory_start,
	.close = memory_close,
	.grow = memory_grow,
};

const struct volume_backend null_backend = {
	.scheme = "null:",
	.open = null_open,
	.attempt = null_attempt,
	.close = null_close,
	.grow = null_grow,
};
