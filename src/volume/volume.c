#include "volume/volume.h"

#include <inttypes.h>
#include <strings.h>

#include "base/log.h"
#include "base/text.h"
#include "volume/backend.h"
#include "volume/users.h"

static const struct volume_backend *backend_for(const char *source)
{
	static const struct volume_backend *const named[] = { &memory_backend, &null_backend };

	for (size_t i = 0; i < ARRAY_SIZE(named); i++)
		if (strncasecmp(source, named[i]->scheme, strlen(named[i]->scheme)) == 0)
			return named[i];
	return &file_backend;
}

bool volume_source_has_scheme(const char *source)
{
	return *backend_for(source)->scheme;
}

int volume_open(struct volume **out, const struct volume_config *config, struct error *err)
{
	struct volume *volume = NEW(struct volume);

	text_copy(volume->name, sizeof(volume->name), config->name);
	volume->block_size = config->block_size;
	volume->read_only = config->read_only;
	volume->backend = backend_for(config->source);
	pthread_mutex_init(&volume->lock, NULL);
	list_init(&volume->users);
	order_init(&volume->order);
	lane_init(&volume->record_lane, 1);
	if (volume->backend->open(volume, config->source + strlen(volume->backend->scheme), config,
				  err)) {
		free(volume);
		return error_prefix(err, config->source);
	}
	*out = volume;
	return 0;
}

int volume_check_size(uint64_t size_bytes, uint32_t block_size, const char *remedy,
		      struct error *err)
{
	if (size_bytes && size_bytes % block_size == 0)
		return 0;
	return error_set(err, -EINVAL, "its size, %" PRIu64 " bytes, is %s; %s %zu", size_bytes,
			 !size_bytes	     ? "less than a block"
			 : block_size == 512 ? "no multiple of the 512-byte block"
					     : "no multiple of the 4096-byte block",
			 remedy, size_bytes ? round_up(size_bytes, block_size) : 1024 * MIB);
}

int volume_close(struct volume *volume)
{
	assert(list_empty(&volume->order.turns) && list_empty(&volume->users));
	int code = volume->backend->close(volume);
	free(volume->reservations);
	free(volume);
	return code;
}

static int report_failure(const struct volume_io *io, int status)
{
	static const char *const verbs[] = { "read", "write", "flush", "discard", "zero", "map" };
	const struct block_request *request = &io->request;
	bool full = status == -ENOSPC || status == -EDQUOT;

	if (request->op != BLOCK_FLUSH)
		log_limited("%s: cannot %s %" PRIu64 " bytes at %" PRIu64 ": %s", io->volume->name,
			    verbs[request->op], request->length, request->offset,
			    status == -ENODATA ? "the file has been cut short" : strerror(-status));
	return full ? -ENOSPC : -EIO;
}

static void finish(struct volume_io *io, int status)
{
	if (io->ordered)
		order_leave(&io->volume->order, &io->turn);
	io->done(io, status);
}

void volume_io_complete(struct volume_io *io, int status)
{
	finish(io, status ? report_failure(io, status) : 0);
}

/* After the request has its turn, so that no ruling can come between this and the backend. */
static int admit(struct volume_io *io)
{
	enum block_op op = io->request.op;
	unsigned needs = block_op_changes_data(op) ? DENY_WRITE : op == BLOCK_FLUSH ? 0 : DENY_READ;

	if (volume_pass_expired(io->pass))
		return -ECANCELED;
	return volume_denied(io->volume, io->pass.user) & needs ? -EBUSY : 0;
}

static void dispatch(struct task *task)
{
	struct volume_io *io = container_of(task, struct volume_io, task);
	const struct block_request *request = &io->request;
	struct volume *volume = io->volume;
	int status = block_request_check(request, volume->size_bytes, volume->block_size,
					 volume->read_only);

	if (status || (!request->length && request->op != BLOCK_FLUSH)) {
		finish(io, status);
		return;
	}
	if (block_op_changes_data(request->op) && !io->ordered && !io->behind_barrier) {
		io->ordered = true;
		io->turn = (struct order_turn){ .offset = request->offset,
						.length = request->length,
						.loop = io->loop,
						.task = task };
		if (!order_enter(&volume->order, &io->turn))
			return;
	}
	status = admit(io);
	if (status) {
		finish(io, status);
		return;
	}
	status = volume->backend->attempt(volume, io);
	if (status != VOLUME_LATER) {
		volume_io_complete(io, status);
		return;
	}
	if (io->ordered)
		order_linger(&volume->order, &io->turn);
	volume->backend->start(volume, io);
}

void volume_submit(struct volume *volume, struct loop *loop, struct volume_io *io)
{
	io->volume = volume;
	io->loop = loop;
	io->ordered = false;
	io->task = (struct task){ .run = dispatch };
	loop_defer(loop, &io->task);
}

static void barrier_drained(struct task *task)
{
	struct volume_barrier *barrier = container_of(task, struct volume_barrier, task);

	barrier->drained(barrier);
}

/* From a task, like a request, so that it falls in with those that were submitted before it. */
static void barrier_enter(struct task *task)
{
	struct volume_barrier *barrier = container_of(task, struct volume_barrier, task);

	task->run = barrier_drained;
	if (!order_enter(&barrier->volume->order, &barrier->turn))
		return;
	order_linger(&barrier->volume->order, &barrier->turn);
	barrier->drained(barrier);
}

void volume_barrier_raise(struct volume_barrier *barrier, struct volume *volume, struct loop *loop,
			  uint64_t offset, uint64_t length,
			  void (*drained)(struct volume_barrier *))
{
	*barrier = (struct volume_barrier){
		.volume = volume,
		.drained = drained,
		.turn = { .offset = offset,
			  .length = length,
			  .loop = loop,
			  .task = &barrier->task },
		.task.run = barrier_enter,
	};
	loop_defer(loop, &barrier->task);
}

void volume_barrier_lower(struct volume_barrier *barrier)
{
	order_leave(&barrier->volume->order, &barrier->turn);
}
