/*
 * A cached read or write costs a microsecond as a plain call, and tens through a worker. So they
 * run on the loop while they are quick. What would block goes to io_uring where the kernel can do
 * it without a thread, and otherwise to the volume's own work queues.
 */
#include <fcntl.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/pool.h"
#include "base/sys.h"
#include "volume/backends/file.h"

#define SLOW_NS (2 * NS_PER_MS)
#define SLOW_FOR_NS (1 * NS_PER_S)
#define COLDNESS_MAX 64
#define HIT_WEIGHT 2
#define COLD_TRIES_ONE_IN 16

static struct block_io *io_of(struct job *job)
{
	return container_of(job, struct block_io, job);
}

static void *buffer_of(const struct block_io *io)
{
	return io->bounce ? io->bounce : io->request.data;
}

static int transfer(const struct file_volume *file, const struct block_io *io)
{
	const struct block_request *request = &io->request;

	if (request->op == BLOCK_READ)
		return file_read_all(file->fd, buffer_of(io), request->length, request->offset);

	int status = file_write_all(file->fd, buffer_of(io), request->length, request->offset);

	file_map_changed(io->volume, request);
	return status;
}

static int timed_transfer(struct file_volume *file, const struct block_io *io, uint64_t start_ns)
{
	int status = transfer(file, io);
	uint64_t end_ns = sys->now_ns();

	if (end_ns - start_ns > SLOW_NS)
		atomic_store_explicit(&file->slow_until_ns[io->request.op], end_ns + SLOW_FOR_NS,
				      memory_order_relaxed);
	return status;
}

static bool wants_sync(const struct block_request *request)
{
	return request->op == BLOCK_FLUSH || (request->fua && block_op_changes_data(request->op));
}

/*
 * Filling the page cache costs more than the read itself. So while nearly all reads of a large file
 * miss, most go round the cache, and the rest still let it learn what is wanted. A read that
 * follows on from the last always tries it, for the read-ahead. The counts are hints, and may be
 * raced on.
 */
static int try_cache(struct file_volume *file, struct block_io *io)
{
	static _Thread_local uint64_t reads, last_end;
	const struct block_request *request = &io->request;
	unsigned coldness = atomic_load_explicit(&file->coldness, memory_order_relaxed);
	bool follows_on = request->offset == last_end;

	last_end = request->offset + request->length;
	io->direct =
		coldness > COLDNESS_MAX / 2 && file->direct_fd >= 0 && !follows_on &&
		(request->offset | request->length | (uintptr_t)request->data) % POOL_PAGE == 0 &&
		++reads % COLD_TRIES_ONE_IN;
	if (io->direct)
		return VOLUME_LATER;

	bool hit = (uint64_t)sys->file_read(file->fd, request->data, request->length,
					    request->offset, RWF_NOWAIT) == request->length;

	if (coldness || !hit)
		atomic_store_explicit(&file->coldness,
				      hit ? coldness - MIN(coldness, HIT_WEIGHT)
					  : MIN(coldness + 1, COLDNESS_MAX),
				      memory_order_relaxed);
	return hit ? 0 : VOLUME_LATER;
}

static int attempt(struct volume *volume, struct block_io *io)
{
	struct file_volume *file = volume->state;
	const struct block_request *request = &io->request;

	io->direct = false;
	io->bounce = NULL;
	if (request->op == BLOCK_FLUSH && volume->read_only)
		return 0;
	if (request->op > BLOCK_WRITE || wants_sync(request) || file->direct_unit)
		return VOLUME_LATER;
	if (file->in_memory)
		return request->op == BLOCK_READ && file_map_read(volume, request)
			       ? 0
			       : transfer(file, io);
	if (request->op == BLOCK_READ && file->reads_nowait)
		return try_cache(file, io);
	uint64_t now_ns = sys->now_ns();
	if (now_ns <
		    atomic_load_explicit(&file->slow_until_ns[request->op], memory_order_relaxed) ||
	    work_queue_stuck(&file->io_queue, now_ns, SLOW_NS))
		return VOLUME_LATER;
	return timed_transfer(file, io, now_ns);
}

/* After a failure the kernel forgets the pages that it could not write, so none may succeed. */
static int sync_now(struct volume *volume)
{
	struct file_volume *file = volume->state;

	if (file->sync_failure)
		return file->sync_failure;
	atomic_fetch_add(&file->syncs_begun, 1);
	file->sync_failure = sys->file_sync(file->fd);
	if (file->sync_failure) {
		atomic_store(&volume->health.flush_failed, true);
		log_line("%s: cannot flush: %s; writes since the last flush may be lost, and every "
			 "flush fails from now on; repair the storage, then restart ferry",
			 volume->name, strerror(-file->sync_failure));
	}
	return file->sync_failure;
}

static void sync_work(struct job *job)
{
	struct block_io *io = io_of(job);
	struct file_volume *file = io->volume->state;

	/* Any sync that began after this request did has covered it. */
	io->status = atomic_load(&file->syncs_begun) > io->ticket ? file->sync_failure
								  : sync_now(io->volume);
}

static void synced(struct job *job)
{
	volume_io_complete(io_of(job), io_of(job)->status);
}

static void start_sync(struct block_io *io)
{
	struct file_volume *file = io->volume->state;

	io->ticket = atomic_load(&file->syncs_begun);
	job_submit(&io->job, &file->sync_queue, io->loop, sync_work, synced);
}

static int discard(const struct volume *volume, uint64_t offset, uint64_t length)
{
	const struct file_volume *file = volume->state;

	if (volume->discard_zeroes)
		return file_zero(file->fd, offset, length, true);
	int status = file->is_device ? sys->device_discard(file->fd, offset, length) : 0;
	return status == -EOPNOTSUPP || status == -EINVAL ? 0 : status; /* It is only a hint. */
}

/* A block is a hole only if all of it is. Where the file system cannot say, nothing is. */
static struct block_extent map(const struct volume *volume, const struct block_request *request)
{
	const struct file_volume *file = volume->state;
	int64_t data =
		file->is_device ? -EINVAL : sys->file_seek(file->fd, request->offset, SEEK_DATA);

	if (data < 0)
		return (struct block_extent){ request->length, data == -ENXIO };

	uint64_t gap = ((uint64_t)data - request->offset) & ~(uint64_t)(volume->block_size - 1);
	if (gap)
		return (struct block_extent){ MIN(gap, request->length), true };

	int64_t hole = sys->file_seek(file->fd, (uint64_t)data, SEEK_HOLE);
	uint64_t run = hole > data ? round_up((uint64_t)hole - request->offset, volume->block_size)
				   : request->length;
	return (struct block_extent){ MIN(run, request->length), false };
}

static void work(struct job *job)
{
	struct block_io *io = io_of(job);
	struct file_volume *file = io->volume->state;
	const struct block_request *request = &io->request;

	if (request->op == BLOCK_MAP) {
		*(struct block_extent *)request->data = map(io->volume, request);
		io->status = 0;
	} else if (request->op == BLOCK_DISCARD) {
		io->status = discard(io->volume, request->offset, request->length);
	} else if (request->op == BLOCK_ZERO) {
		io->status = file_zero(file->fd, request->offset, request->length,
				       request->may_deallocate);
	} else {
		io->status = timed_transfer(file, io, sys->now_ns());
	}
	if (request->op == BLOCK_DISCARD || request->op == BLOCK_ZERO)
		file_map_changed(io->volume, request);
}

static void worked(struct job *job)
{
	struct block_io *io = io_of(job);

	if (io->bounce && !io->status && io->request.op == BLOCK_READ)
		memcpy(io->request.data, io->bounce, io->request.length);
	free(io->bounce);
	io->bounce = NULL;
	if (!io->status && wants_sync(&io->request))
		start_sync(io);
	else
		volume_io_complete(io, io->status);
}

static void start_work(struct block_io *io)
{
	job_submit(&io->job, &((struct file_volume *)io->volume->state)->io_queue, io->loop, work,
		   worked);
}

static void ring_done(struct ring_io *ring, int result)
{
	struct block_io *io = container_of(ring, struct block_io, ring);

	io->status = MIN(result, 0);
	/* A worker does again what was cut short, and finds out why. */
	if (result >= 0 ? (uint64_t)result != io->request.length
			: result == -EAGAIN || result == -EINTR || result == -EINVAL)
		start_work(io);
	else
		worked(&io->job);
}

static void start(struct volume *volume, struct block_io *io)
{
	struct file_volume *file = volume->state;
	const struct block_request *request = &io->request;
	bool write = request->op == BLOCK_WRITE;

	if (request->op == BLOCK_FLUSH) {
		start_sync(io);
		return;
	}
	if (request->op <= BLOCK_WRITE && (file->direct_unit || (!write && file->reads_nowait))) {
		if (file->direct_unit && (uintptr_t)request->data % file->direct_unit) {
			io->bounce = must(
				aligned_alloc(POOL_PAGE, round_up(request->length, POOL_PAGE)));
			if (write)
				memcpy(io->bounce, request->data, request->length);
		}
		io->ring.done = ring_done;
		if (ring_submit(io->loop, &io->ring, write, io->direct ? file->direct_fd : file->fd,
				buffer_of(io), request->length, request->offset))
			return;
	}
	start_work(io);
}

static int file_close(struct volume *volume)
{
	struct file_volume *file = volume->state;
	int status = volume->read_only ? 0 : sync_now(volume);

	file_map_close(volume);
	if (file->direct_fd >= 0)
		close(file->direct_fd);
	close(file->fd);
	free(file->record_path);
	free(file->source);
	free(file);
	return status;
}

const struct volume_backend file_backend = {
	.scheme = "",
	.open = file_volume_open,
	.attempt = attempt,
	.start = start,
	.save = file_volume_save,
	.close = file_close,
	.grow = file_volume_grow,
};
