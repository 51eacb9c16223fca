/* I/O through librbd's asynchronous calls. With no cache, a write is durable when it completes. */
#include "base/sys.h"
#include "base/text.h"
#include "base/work_queue.h"
#include "volume/backends/rbd/image.h"
#include "volume/backends/write_merging.h"

#define MAP_BYTES_MAX (256 * MIB)
#define CLIENT_PATIENCE_S 5

struct rbd_backend {
	struct block_backend backend;
	struct rbd_image *image;
	struct work_queue queue;
};

struct rbd_channel {
	struct block_channel channel;
	struct write_merger merger;
};

struct rbd_io {
	struct block_io *io;
	struct merge_piece piece;
	struct job job; /* For BLOCK_MAP, which has no asynchronous call, and to await a release. */
	int status;
};

static struct rbd_backend *backend_of(struct block_device *device)
{
	return container_of(device, struct rbd_backend, backend.device);
}

static struct write_merger *merger_of(struct block_channel *channel)
{
	return &container_of(channel, struct rbd_channel, channel)->merger;
}

static struct rbd_io *context_of(struct merge_piece *piece)
{
	return container_of(piece, struct rbd_io, piece);
}

static struct rbd_image *image_for(const struct block_io *io)
{
	return backend_of(io->holder->device)->image;
}

bool rbd_image_usable(const struct rbd_image *image)
{
	return !image->spoiled && sys->now_ns() < image->lease_ns;
}

int rbd_image_lock_client(struct rbd_image *image, struct error *err)
{
	struct timespec until = timespec_of_ns(sys->now_ns() + CLIENT_PATIENCE_S * NS_PER_S);
	bool locked = pthread_mutex_clocklock(&image->client_lock, CLOCK_MONOTONIC, &until) == 0;

	while (locked && image->is_held &&
	       !pthread_cond_clockwait(&image->released, &image->client_lock, CLOCK_MONOTONIC,
				       &until))
		continue;
	if (locked && !image->spoiled && !image->is_held)
		return 0;
	if (locked)
		pthread_mutex_unlock(&image->client_lock);
	return error_set(err, -ETIMEDOUT, "Ceph does not answer; see 'ceph status'");
}

void rbd_image_release(struct rbd_image *image)
{
	pthread_mutex_lock(&image->client_lock);
	image->is_held = false;
	pthread_cond_broadcast(&image->released);
	pthread_mutex_unlock(&image->client_lock);
}

static void finish(struct task *task)
{
	struct block_io *io = block_io_of_task(task);
	const struct rbd_io *context = block_io_context(io->holder, io);

	io->holder->loop->with_threads--;
	write_merger_finished(merger_of(io->holder), &context->piece);
	if (context->status == -ENOLINK)
		image_for(io)->interrupted(image_for(io));
	if (context->status && context->status != -ENOLINK)
		backend_fail(io->holder, io, context->status);
	else
		block_complete(io->holder, io, context->status);
}

/* Turns librbd's result into the request's status. It runs on any thread. */
static void conclude(struct rbd_io *context, int64_t result)
{
	const struct block_request *request = &context->io->request;
	struct rbd_image *image = image_for(context->io);

	if (result == -ETIMEDOUT || result == -ESHUTDOWN || (result == -EROFS && image->writable))
		image->spoiled = true;
	context->status = (int)MIN(result, 0);
	if (request->op == BLOCK_READ && result >= 0 && (uint64_t)result != request->length)
		context->status = -ENODATA;
	/* A read counts only if the lease still holds. A change that has landed counts anyway. */
	if ((context->status && image->spoiled) ||
	    (!block_op_changes_data(request->op) && !rbd_image_usable(image)))
		context->status = -ENOLINK;
	image->in_flight--;
}

/* It runs on any thread. */
static void conclude_run(struct merge_piece *piece, int64_t result)
{
	for (struct merge_piece *next; piece; piece = next) {
		struct block_io *io = context_of(piece)->io;

		next = piece->next;
		conclude(context_of(piece), result);
		loop_post(io->holder->loop, &io->task);
	}
}

static void completed(rbd_completion_t completion, void *first)
{
	int64_t result = ceph.rbd_aio_get_return_value(completion);

	ceph.rbd_aio_release(completion);
	conclude_run(first, result);
}

struct first_extent {
	uint64_t from, first_start, first_end;
};

static int keep_if_first(uint64_t offset, size_t length, int exists, void *context)
{
	struct first_extent *found = context;

	if (exists && offset + length > found->from && offset < found->first_start)
		*found = (struct first_extent){ found->from, offset, offset + length };
	return 0;
}

/* By whole objects, from the start of one: Ceph 16 reports wrong offsets otherwise. */
static void map(struct job *job)
{
	struct rbd_io *context = container_of(job, struct rbd_io, job);
	struct block_io *io = context->io;
	const struct rbd_client *client = &image_for(io)->client;
	uint64_t from = io->request.offset, end = from + MIN(io->request.length, MAP_BYTES_MAX),
		 unit = client->object_bytes;
	uint64_t start = unit ? from - from % unit : from;
	struct first_extent found = { from, unit ? end : from, end };
	int code = unit ? ceph.rbd_diff_iterate2(client->image, NULL, start, end - start, true,
						 true, keep_if_first, &found)
			: 0;
	uint64_t data = unit && found.first_start < end
				? found.first_start - found.first_start % unit
				: found.first_start;

	*(struct block_extent *)io->request.data =
		(struct block_extent){ MIN(data > from ? data
					   : unit      ? round_up(found.first_end, unit)
						       : end,
					   end) -
					       from,
				       data > from };
	conclude(context, code);
}

static void mapped(struct job *job)
{
	finish(&container_of(job, struct rbd_io, job)->io->task);
}

static int write_run(rbd_image_t image, const struct merge_piece *first,
		     rbd_completion_t completion)
{
	struct iovec pieces[MERGE_PIECES_MAX];
	int count = 0;

	for (const struct merge_piece *piece = first; piece; piece = piece->next)
		pieces[count++] = (struct iovec){ piece->request->data, piece->request->length };
	return ceph.rbd_aio_writev(image, pieces, count, first->request->offset, completion);
}

static int call(rbd_image_t image, const struct merge_piece *first, rbd_completion_t completion)
{
	const struct block_request *request = first->request;

	if (request->op == BLOCK_READ)
		return ceph.rbd_aio_read(image, request->offset, request->length, request->data,
					 completion);
	if (request->op == BLOCK_WRITE)
		return write_run(image, first, completion);
	if (request->op == BLOCK_DISCARD)
		return ceph.rbd_aio_discard(image, request->offset, request->length, completion);
	return ceph.rbd_aio_write_zeroes(
		image, request->offset, request->length, completion,
		request->may_deallocate ? 0 : RBD_WRITE_ZEROES_FLAG_THICK_PROVISION, 0);
}

static void issue(struct merge_piece *first)
{
	struct block_io *io = context_of(first)->io;
	struct rbd_image *image = image_for(io);
	rbd_completion_t completion;
	bool usable = rbd_image_usable(image);
	int code = -ENOLINK;

	if (usable && io->request.op == BLOCK_MAP) {
		job_submit(&context_of(first)->job, &backend_of(io->holder->device)->queue,
			   io->holder->loop, map, mapped);
		return;
	}
	if (usable && !(code = ceph.rbd_aio_create_completion(first, completed, &completion)) &&
	    (code = call(image->client.image, first, completion)))
		ceph.rbd_aio_release(completion);
	if (code)
		conclude_run(first, code);
}

static void await_release(struct job *job)
{
	struct rbd_image *image = image_for(container_of(job, struct rbd_io, job)->io);

	pthread_mutex_lock(&image->client_lock);
	while (image->is_held)
		pthread_cond_wait(&image->released, &image->client_lock);
	pthread_mutex_unlock(&image->client_lock);
}

static void submit(struct block_channel *channel, struct block_io *io);

static void released(struct job *job)
{
	struct block_io *io = container_of(job, struct rbd_io, job)->io;

	submit(io->holder, io);
}

static void submit(struct block_channel *channel, struct block_io *io)
{
	struct rbd_io *context = block_io_context(channel, io);

	if (io->request.op == BLOCK_FLUSH) {
		block_complete(channel, io, 0);
		return;
	}
	context->io = io;
	context->piece.request = &io->request;
	io->holder = channel;
	if (image_for(io)->is_held) {
		job_submit(&context->job, &backend_of(channel->device)->queue, channel->loop,
			   await_release, released);
		return;
	}
	io->task = (struct task){ .run = finish };
	channel->loop->with_threads++;
	image_for(io)->in_flight++;
	write_merger_submit(merger_of(channel), &context->piece);
}

static void channel_open(struct block_channel *channel)
{
	*merger_of(channel) = (struct write_merger){ .loop = channel->loop, .issue = issue };
}

static int no_progress(uint64_t offset, uint64_t total, void *context)
{
	return 0;
}

static int grow(struct block_device *device, uint64_t size_bytes, struct error *err)
{
	struct rbd_image *image = backend_of(device)->image;

	if (rbd_image_lock_client(image, err))
		return err->code;

	int code = ceph.rbd_resize2(image->client.image, size_bytes, false, no_progress, NULL);

	pthread_mutex_unlock(&image->client_lock);
	return code ? error_set(err, -EIO, "cannot grow the image: %s", strerror(-code)) : 0;
}

struct block_backend *rbd_backend_create(struct rbd_image *image)
{
	static const struct block_ops ops = { .io_context_bytes = sizeof(struct rbd_io),
					      .channel_bytes = sizeof(struct rbd_channel),
					      .submit = submit,
					      .channel_open = channel_open,
					      .grow = grow };
	struct rbd_backend *rbd = NEW(struct rbd_backend);

	rbd->backend.device.ops = &ops;
	rbd->backend.used_bytes = -1;
	rbd->image = image;
	work_queue_init(&rbd->queue, 2);
	/* BlueStore allocates 4 KiB, and librbd by default skips discards of less than 64 KiB. */
	rbd->backend.geometry = (struct geometry){ 4 * KIB, .discard_granularity = 64 * KIB };
	rbd->backend.geometry.untorn = true; /* A write within one object is a transaction. */
	return &rbd->backend;
}
