#include "volume/volume.h"

#include <inttypes.h>
#include <strings.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "volume/backend.h"
#include "volume/nexus.h"
#include "volume/protection.h"

#define BURST_NS (50 * NS_PER_MS) /* How far a limited volume may get ahead of its rate. */
#define DELAY_STEP_MS 100

static const struct volume_backend *backend_for(const char *source)
{
	static const struct volume_backend *const named[] = { &memory_backend, &null_backend,
							      &rbd_backend };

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
	list_init(&volume->nexuses);
	order_init(&volume->order);
	work_queue_init(&volume->record_queue, 1);
	if (volume->backend->open(volume, config->source + strlen(volume->backend->scheme), config,
				  err)) {
		if (volume->pi)
			volume_close(volume->pi);
		free(volume->portals);
		free(volume->reservations);
		free(volume);
		return error_prefix(err, config->source);
	}
	if (config->protection && !volume->protection) {
		volume_close(volume);
		return error_set(err, -EINVAL, "%s: only a file, a device or mem: can be protected",
				 config->source);
	}
	volume->discard_zeroes |= volume->protection && !volume->read_only;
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
	assert(list_empty(&volume->order.turns) && list_empty(&volume->nexuses));
	int code = volume->backend->close(volume);
	int tags_code = volume->pi ? volume_close(volume->pi) : 0;

	free(volume->reservations);
	free(volume->tallies);
	free(volume->portals);
	free(volume);
	return code ? code : tags_code;
}

int volume_resize(struct volume *volume, uint64_t size_bytes, struct error *err)
{
	if (size_bytes == volume->size_bytes)
		return 0;
	if (size_bytes < volume->size_bytes)
		return error_set(err, -EINVAL, "it has %s, and ferry does not shrink a volume",
				 text_size(volume->size_bytes).text);
	if (volume_check_size(size_bytes, volume->block_size, "try", err) ||
	    (volume->pi &&
	     volume_resize(volume->pi, MAX(pi_offset(volume, size_bytes), volume->pi->size_bytes),
			   err)) ||
	    volume->backend->grow(volume, size_bytes, err))
		return err->code;
	volume->size_bytes = size_bytes;
	volume_announce(volume, VOLUME_EVENT_RESIZED);
	return 0;
}

void volume_set_path(struct volume *volume, unsigned listener, enum path_state state)
{
	if (atomic_exchange(&volume->path_states[listener], (uint8_t)state) != state)
		volume_announce(volume, VOLUME_EVENT_PATH);
}

void volume_set_limits(struct volume *volume, uint64_t requests_per_s, uint64_t bytes_per_s)
{
	volume->request_limit.per_second = requests_per_s;
	volume->byte_limit.per_second = bytes_per_s;
}

void volume_log_bad_block(const struct volume *volume, uint64_t block)
{
	log_limited("%s: block %" PRIu64
		    " does not match its guard tag; restore it, or write it again",
		    volume->name, block);
}

static int report_failure(const struct block_io *io, int status)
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

void volume_io_finish(struct block_io *io, int status)
{
	if (io->ordered)
		order_leave(&io->volume->order, &io->turn);
	if (io->issuer.nexus)
		usage_count(&io->issuer.nexus->usage, &io->request, status,
			    io->submitted_ns ? sys->now_ns() - io->submitted_ns : 0);
	io->done(io, status);
}

void volume_io_complete(struct block_io *io, int status)
{
	volume_io_finish(io, status ? report_failure(io, status) : 0);
}

/* After the request has its turn, so that no ruling can come between this and the backend. */
static int admit(struct block_io *io)
{
	enum block_op op = io->request.op;
	unsigned needs = block_op_changes_data(op) ? DENY_WRITE : op == BLOCK_FLUSH ? 0 : DENY_READ;

	if (io->is_inner)
		return 0;
	if (nexus_ref_aborted(io->issuer))
		return -ECANCELED;
	if (volume_path(io->volume, io->issuer.nexus ? io->issuer.nexus->listener
						     : LISTENERS_MAX) >= PATH_STANDBY)
		return -ENOLINK;
	return volume_denied(io->volume, io->issuer.nexus) & needs ? -EBUSY : 0;
}

static void execute(struct block_io *io)
{
	struct volume *volume = io->volume;
	enum block_op op = io->request.op;
	bool tagged = volume->protection && !io->is_inner && op != BLOCK_FLUSH && op != BLOCK_MAP;
	int status = admit(io);

	if (status) {
		volume_io_finish(io, status);
		return;
	}
	status = tagged ? VOLUME_LATER : volume->backend->attempt(volume, io);
	if (status != VOLUME_LATER) {
		volume_io_complete(io, status);
		return;
	}
	if (io->ordered)
		order_linger(&volume->order, &io->turn);
	if (tagged)
		protection_start(io);
	else
		volume->backend->start(volume, io);
}

/* Returns when the request may go, which can be in the past. */
static uint64_t charge(struct volume_limit *limit, uint64_t amount, uint64_t now_ns)
{
	uint64_t rate = atomic_load_explicit(&limit->per_second, memory_order_relaxed), start_ns;
	uint64_t free_ns = rate ? atomic_load(&limit->free_ns) : 0;

	if (!rate)
		return 0;
	do
		start_ns = MAX(free_ns, now_ns - MIN(now_ns, BURST_NS));
	while (!atomic_compare_exchange_weak(&limit->free_ns, &free_ns,
					     start_ns + amount * NS_PER_S / rate));
	return start_ns;
}

/* In steps, so that a request whose host has gone does not hold up a removal or a ruling. */
static void await_due(struct timer *timer)
{
	struct block_io *io = container_of(timer, struct block_io, delay);
	uint64_t now_ns = io->loop->now_ns;

	if (io->due_ns <= now_ns || nexus_ref_aborted(io->issuer)) {
		execute(io);
		return;
	}
	if (io->ordered)
		order_linger(&io->volume->order, &io->turn);
	*timer = (struct timer){ .expired = await_due };
	timer_start(io->loop, timer, MIN((io->due_ns - now_ns) / NS_PER_MS + 1, DELAY_STEP_MS));
}

static void dispatch(struct task *task)
{
	struct block_io *io = container_of(task, struct block_io, task);
	const struct block_request *request = &io->request;
	struct volume *volume = io->volume;
	int status = block_request_check(request, volume->size_bytes, volume->block_size,
					 volume->read_only);

	if (status || (!request->length && request->op != BLOCK_FLUSH)) {
		volume_io_finish(io, status);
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
	io->due_ns = 0;
	if (!io->is_inner && request->op <= BLOCK_WRITE) {
		uint64_t by_count_ns = charge(&volume->request_limit, 1, io->loop->now_ns);
		uint64_t by_bytes_ns =
			charge(&volume->byte_limit, request->length, io->loop->now_ns);

		io->due_ns = MAX(by_count_ns, by_bytes_ns);
	}
	await_due(&io->delay);
}

void volume_submit(struct volume *volume, struct loop *loop, struct block_io *io)
{
	io->volume = volume;
	io->loop = loop;
	io->ordered = false;
	io->submitted_ns = usage_timed ? sys->now_ns() : 0;
	io->task = (struct task){ .run = dispatch };
	/* A batch is parsed before any of it runs, so its misses of the TLB and the cache can
	 * overlap. */
	if (io->request.op == BLOCK_READ && io->request.offset < volume->mapped_bytes)
		__builtin_prefetch(volume->mapping + io->request.offset);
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
