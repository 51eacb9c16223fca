#include "volume/volume.h"

#include <inttypes.h>
#include <strings.h>

#include "base/log.h"
#include "base/text.h"
#include "volume/backend.h"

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
	list_init(&volume->changing);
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
	assert(list_empty(&volume->changing));
	int code = volume->backend->close(volume);
	free(volume);
	return code;
}

static bool overlap(const struct block_request *a, const struct block_request *b)
{
	return a->offset < b->offset + b->length && b->offset < a->offset + a->length;
}

/* With the lock held. `io` is on the list. */
static bool behind_another(const struct volume_io *io)
{
	for (const struct list *at = io->order.prev; at != &io->volume->changing; at = at->prev)
		if (overlap(&container_of(at, struct volume_io, order)->request, &io->request))
			return true;
	return false;
}

/* Returns whether the change may go ahead. If not, its task is posted when it may. */
static bool join_order(struct volume_io *io)
{
	struct volume *volume = io->volume;

	io->ordered = true;
	pthread_mutex_lock(&volume->lock);
	list_append(&volume->changing, &io->order);
	atomic_fetch_add(&volume->changing_count, 1);
	bool clear = !behind_another(io);
	io->held_back = !clear;
	pthread_mutex_unlock(&volume->lock);
	return clear;
}

static void leave_order(struct volume_io *io)
{
	struct volume *volume = io->volume;

	pthread_mutex_lock(&volume->lock);
	list_remove(&io->order);
	atomic_fetch_sub(&volume->changing_count, 1);
	list_for_each (other, &volume->changing, struct volume_io, order) {
		if (other->held_back && overlap(&other->request, &io->request) &&
		    !behind_another(other)) {
			other->held_back = false;
			loop_post(other->loop, &other->task);
		}
	}
	pthread_mutex_unlock(&volume->lock);
}

static int report_failure(const struct volume_io *io, int status)
{
	static const char *const verbs[] = { "read", "write", "flush", "discard", "zero" };
	const struct block_request *request = &io->request;
	bool full = status == -ENOSPC || status == -EDQUOT;

	if (request->op != BLOCK_FLUSH)
		log_limited("%s: cannot %s %" PRIu64 " bytes at %" PRIu64 ": %s", io->volume->name,
			    verbs[request->op], request->length, request->offset,
			    status == -ENODATA ? "the file has been cut short" : strerror(-status));
	return full ? -ENOSPC : -EIO;
}

void volume_io_complete(struct volume_io *io, int status)
{
	if (io->ordered)
		leave_order(io);
	io->done(io, status ? report_failure(io, status) : 0);
}

static void dispatch(struct task *task)
{
	struct volume_io *io = container_of(task, struct volume_io, task);
	struct volume *volume = io->volume;
	int status = block_request_check(&io->request, volume->size_bytes, volume->block_size,
					 volume->read_only);
	bool changes = block_op_changes_data(io->request.op);

	if (status || (!io->request.length && io->request.op != BLOCK_FLUSH)) {
		io->done(io, status);
		return;
	}
	/* While every change is quick, the list stays empty and nobody takes the lock. */
	if (changes && !io->ordered &&
	    atomic_load_explicit(&volume->changing_count, memory_order_acquire) && !join_order(io))
		return;
	status = volume->backend->attempt(volume, io);
	if (status != VOLUME_LATER)
		volume_io_complete(io, status);
	else if (!changes || io->ordered || join_order(io))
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
