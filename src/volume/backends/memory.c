/* The memory backend, and the null backend, which keeps nothing. */
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/work_queue.h"
#include "volume/backend.h"
#include "volume/backends/memory_file.h"

#define QUICK_ZERO_BYTES (128 * KIB)	  /* A longer range is zeroed by a worker. */
#define MAP_BYTES_MAX (UINT64_C(4) << 30) /* The most that one BLOCK_MAP looks at. */
#define HUGE_PAGE_WORDS (HUGE_PAGE_BYTES / GRANULE_BYTES / WORD_GRANULES)

/* What a read of a hole borrows. Nothing writes to it, so it takes no memory. */
static uint8_t zeros[1 * MIB];

struct memory {
	struct block_backend backend;
	struct memory_file file; /* The range lock orders the changes to a granule's marks. */
	uint64_t growing_to_bytes;
	atomic_uint sequence; /* Odd during an atomic write, which holds `atomic_lock`. */
	pthread_mutex_t atomic_lock;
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

static int memory_grow(struct block_device *device, uint64_t size_bytes, struct error *err)
{
	memory_of(device)->growing_to_bytes = size_bytes;
	return memory_file_extend(&memory_of(device)->file, size_bytes, err);
}

/* A file that stays longer takes no memory for that. */
static void memory_end_grow(struct block_device *device, bool keep)
{
	if (keep)
		memory_of(device)->file.size_bytes = memory_of(device)->growing_to_bytes;
}

static int memory_close(struct block_device *device)
{
	memory_file_close(&memory_of(device)->file);
	return 0;
}

enum mark {
	WRITTEN,
	ZEROED
};

/* Marks the granules that the range touches, or unmarks those that it covers. */
static inline void set_mark(struct memory *memory, const struct block_request *request,
			    enum mark mark, bool value)
{
	size_t slack = GRANULE_BYTES - 1;
	size_t first = (request->offset + (value ? 0 : slack)) / GRANULE_BYTES;
	size_t end = (request->offset + request->length + (value ? slack : 0)) / GRANULE_BYTES;

	for (size_t count; first < end; first += count) {
		struct granule_marks *marks = &memory->file.marks[first / WORD_GRANULES];
		_Atomic uint64_t *word = mark == WRITTEN ? &marks->written : &marks->zeroed;

		count = MIN(end - first, WORD_GRANULES - first % WORD_GRANULES);

		uint64_t mask = UINT64_MAX >> (WORD_GRANULES - count) << first % WORD_GRANULES;
		uint64_t bits = atomic_load_explicit(word, memory_order_relaxed) & mask;

		/* Most writes change no bit, and then leave the word in every CPU's cache. */
		if (value && bits != mask)
			atomic_fetch_or(word, mask);
		else if (!value && bits)
			atomic_fetch_and(word, ~mask);
	}
}

static inline uint64_t marks_at(const struct memory *memory, size_t granule, bool with_zeroed)
{
	const struct granule_marks *marks = &memory->file.marks[granule / WORD_GRANULES];
	uint64_t written = marks->written;

	return with_zeroed ? written | marks->zeroed : written;
}

/*
 * The holes, or the data, with which the range begins. It is no longer than the range. Without
 * `with_zeroed`, whatever has not been written counts as a hole.
 */
static inline struct block_extent extent_at(const struct memory *memory, size_t offset,
					    size_t length, bool with_zeroed)
{
	size_t at = offset / GRANULE_BYTES;
	bool hole = !(marks_at(memory, at, with_zeroed) >> at % WORD_GRANULES & 1);

	at++;
	for (uint64_t others = 0; !others && at * GRANULE_BYTES < offset + length;) {
		uint64_t word = marks_at(memory, at, with_zeroed);

		others = (hole ? word : ~word) >> at % WORD_GRANULES;
		at += others ? (size_t)__builtin_ctzll(others) : WORD_GRANULES - at % WORD_GRANULES;
	}
	return (struct block_extent){ MIN(at * GRANULE_BYTES - offset, length), hole };
}

static bool is_first_in_huge_page(const struct memory *memory, size_t offset)
{
	const struct granule_marks *marks =
		&memory->file.marks[offset / HUGE_PAGE_BYTES * HUGE_PAGE_WORDS];

	for (size_t i = 0; i < HUGE_PAGE_WORDS; i++)
		if (marks[i].written)
			return false;
	return true;
}

/* For a write to a range that has not all been written before. */
static NOINLINE void allocate(struct memory *memory, const struct block_request *request)
{
	for (size_t at = request->offset;
	     memory->file.gets_huge_pages && at < request->offset + request->length;
	     at = round_up(at + 1, HUGE_PAGE_BYTES))
		if (is_first_in_huge_page(memory, at))
			memory_file_take_huge_page(&memory->file, at);
	set_mark(memory, request, WRITTEN, true);
}

/* Swap keeps copies of pages, which nothing here can overwrite. */
static bool has_no_swap(void)
{
	struct sysinfo system;

	return !sysinfo(&system) && !system.totalswap;
}

static void overwrite(struct memory *memory, size_t start, size_t end)
{
	for (struct block_extent extent; start < end; start += extent.length) {
		extent = extent_at(memory, start, end - start, false);
		if (!extent.hole)
			memset(memory->file.data + start, 0, extent.length);
	}
}

/* Whole pages are given back to the system. */
static void zero(struct memory *memory, const struct block_request *request)
{
	size_t page = (size_t)getpagesize();
	size_t start = request->offset, end = start + request->length;
	size_t head_end = MIN(round_up(start, page), end);
	size_t tail = MAX(end / page * page, head_end);

	overwrite(memory, start, head_end);
	/* The kernel does not clear a page when it is given back. */
	if (tail > head_end && has_no_swap())
		overwrite(memory, head_end, tail);
	if (tail > head_end && madvise(memory->file.data + head_end, tail - head_end, MADV_REMOVE))
		tail = head_end;
	overwrite(memory, tail, end);
	set_mark(memory, request, ZEROED, request->op == BLOCK_ZERO && !request->may_deallocate);
	set_mark(memory, request, WRITTEN, false);
}

static void zero_work(struct job *job)
{
	const struct block_io *io = container_of(job, struct memory_io, job)->io;

	zero(memory_of(io->holder->device), &io->request);
}

static void zeroed(struct job *job)
{
	struct block_io *io = container_of(job, struct memory_io, job)->io;

	block_complete(io->holder, io, 0);
}

static inline void copy_out(const struct memory *memory, const struct block_request *request)
{
	uint8_t *out = request->data;

	for (size_t at = request->offset, end = at + request->length; at < end;) {
		struct block_extent extent = extent_at(memory, at, end - at, false);

		if (extent.hole)
			memset(out, 0, extent.length);
		else
			memcpy(out, memory->file.data + at, extent.length);
		out += extent.length;
		at += extent.length;
	}
}

/* A read takes the lock only if it has met an atomic write, and then copies again. */
static void read_data(struct memory *memory, const struct block_request *request)
{
	unsigned before = atomic_load_explicit(&memory->sequence, memory_order_acquire);

	copy_out(memory, request);
	atomic_thread_fence(memory_order_acquire);
	if (before % 2 || atomic_load_explicit(&memory->sequence, memory_order_relaxed) != before) {
		pthread_mutex_lock(&memory->atomic_lock);
		copy_out(memory, request);
		pthread_mutex_unlock(&memory->atomic_lock);
	}
}

/* A range that has both data and holes is copied after all. */
static void lend_data(struct memory *memory, struct block_request *request)
{
	struct block_extent extent = extent_at(memory, request->offset, request->length, false);

	if (extent.length < request->length || (extent.hole && extent.length > sizeof(zeros)))
		read_data(memory, request);
	else
		request->data = extent.hole ? zeros : memory->file.data + request->offset;
}

/* The range lock keeps other changes away, and a crash leaves nothing at all. */
static void write_data(struct memory *memory, const struct block_request *request)
{
	struct block_extent extent = extent_at(memory, request->offset, request->length, false);

	if (extent.hole || extent.length < request->length)
		allocate(memory, request);
	if (request->atomic) {
		pthread_mutex_lock(&memory->atomic_lock);
		memory->sequence++;
		atomic_thread_fence(memory_order_release);
	}
	memcpy(memory->file.data + request->offset, request->data, request->length);
	if (request->atomic) {
		memory->sequence++;
		pthread_mutex_unlock(&memory->atomic_lock);
	}
}

static void memory_submit(struct block_channel *channel, struct block_io *io)
{
	struct memory *memory = memory_of(channel->device);
	const struct block_request *request = &io->request;

	if (request->op == BLOCK_READ && request->may_borrow) {
		lend_data(memory, &io->request);
	} else if (request->op == BLOCK_READ) {
		read_data(memory, request);
	} else if (request->op == BLOCK_WRITE) {
		write_data(memory, request);
	} else if (request->op == BLOCK_MAP) {
		*(struct block_extent *)request->data = extent_at(
			memory, request->offset, MIN(request->length, MAP_BYTES_MAX), true);
	} else if (request->op != BLOCK_FLUSH && request->length <= QUICK_ZERO_BYTES) {
		zero(memory, request);
	} else if (request->op != BLOCK_FLUSH) {
		struct memory_io *context = block_io_context(channel, io);

		context->io = io;
		io->holder = channel;
		job_submit(&context->job, &memory->queue, channel->loop, zero_work, zeroed);
		return;
	}
	block_complete(channel, io, 0);
}

struct block_backend *memory_backend_create(const struct memory_file *file)
{
	static const struct block_ops ops = { .io_context_bytes = sizeof(struct memory_io),
					      .submit = memory_submit,
					      .grow = memory_grow,
					      .end_grow = memory_end_grow,
					      .close = memory_close };
	struct memory *memory = NEW(struct memory);

	memory->backend = (struct block_backend){ .device.ops = &ops,
						  .opened_bytes = file->size_bytes,
						  .geometry.discard_granularity = GRANULE_BYTES,
						  .discard_zeroes = true,
						  .writes_atomically = true,
						  .zero_erases = has_no_swap,
						  .mapping = file->data,
						  .mapped_bytes = file->size_bytes,
						  .used_bytes = -1 };
	memory->file = *file;
	pthread_mutex_init(&memory->atomic_lock, NULL);
	work_queue_init(&memory->queue, 2);
	return &memory->backend;
}

int memory_backend_open(struct block_backend **out, uint64_t size_bytes, struct error *err)
{
	struct memory_file file;

	if (memory_file_create(&file, size_bytes, err))
		return err->code;
	*out = memory_backend_create(&file);
	return 0;
}

const struct memory_file *memory_backend_file(struct block_backend *backend)
{
	return &memory_of(&backend->device)->file;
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
