/* mem:SIZE keeps its data in memory. null:SIZE reads as zeros and drops what is written. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "volume/backend.h"

#define QUICK_ZERO_BYTES (1 * MIB)

struct memory {
	uint8_t *data;
	struct lane lane;
};

static int null_open(struct volume *volume, const char *location,
		     const struct volume_config *config, struct error *err)
{
	if (text_parse_size(location, &volume->size_bytes, err) ||
	    volume_check_size(volume->size_bytes, volume->block_size, "try", err))
		return err->code;
	if (!uuid_is_null(config->adopt))
		return error_set(err, -EINVAL, "it starts empty, so it cannot adopt an identity");
	identity_generate(&volume->identity);
	volume->discard_zeroes = true;
	return 0;
}

static int null_attempt(struct volume *volume, struct volume_io *io)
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

static int memory_open(struct volume *volume, const char *location,
		       const struct volume_config *config, struct error *err)
{
	if (null_open(volume, location, config, err))
		return err->code;
	/* Without MAP_NORESERVE, so that the kernel refuses a size that it could never provide. */
	void *data = mmap(NULL, volume->size_bytes, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (data == MAP_FAILED)
		return error_set(err, -ENOMEM,
				 "this machine cannot provide %s of memory; ask for less, or serve "
				 "a file",
				 text_size(volume->size_bytes).text);

	struct memory *memory = NEW(struct memory);
	memory->data = data;
	lane_init(&memory->lane, 2);
	volume->state = memory;
	return 0;
}

static void zero(struct job *job)
{
	struct volume_io *io = container_of(job, struct volume_io, job);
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

static int memory_attempt(struct volume *volume, struct volume_io *io)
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
	volume_io_complete(container_of(job, struct volume_io, job), 0);
}

static void memory_start(struct volume *volume, struct volume_io *io)
{
	job_submit(&io->job, &((struct memory *)volume->state)->lane, io->loop, zero, zeroed);
}

static int memory_close(struct volume *volume)
{
	struct memory *memory = volume->state;

	munmap(memory->data, volume->size_bytes);
	free(memory);
	return 0;
}

const struct volume_backend memory_backend = {
	.scheme = "mem:",
	.open = memory_open,
	.attempt = memory_attempt,
	.start = memory_start,
	.close = memory_close,
};

const struct volume_backend null_backend = {
	.scheme = "null:",
	.open = null_open,
	.attempt = null_attempt,
	.close = null_close,
};
