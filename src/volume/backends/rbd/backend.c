/* rbd: volumes, on librbd's asynchronous calls. With no cache, a write is durable when it
 * completes. */
#include "base/sys.h"
#include "base/text.h"
#include "volume/backends/rbd/rbd.h"
#include "volume/gather.h"

#define MAP_BYTES_MAX (256 * MIB)

static int rbd_volume_open(struct volume *volume, const char *location,
			   const struct volume_config *config, struct error *err)
{
	struct gateway *gateway = NEW(struct gateway);

	*gateway = (struct gateway){ .client_lock = PTHREAD_MUTEX_INITIALIZER,
				     .lock = PTHREAD_MUTEX_INITIALIZER,
				     .volume = volume };
	sem_init(&gateway->wake, 0, 0);
	work_queue_init(&gateway->work_queue, 2);
	text_copy(gateway->name, sizeof(gateway->name), config->server_name);
	text_copy(gateway->label, sizeof(gateway->label), volume->name);
	volume->state = gateway;

	int code = rbd_source_parse(&gateway->source, location, err);

	volume->read_only |= *gateway->source.snapshot != '\0';
	gateway->takes_turns = !volume->read_only;
	if (!code &&
	    !(code = rbd_client_open(&gateway->client, &gateway->source, volume->read_only, err)) &&
	    !(code = rbd_state_join(gateway, config, err)))
		code = gateway_start(gateway, err);
	if (code) {
		rbd_client_close(&gateway->client);
		gateway_free(gateway);
		return code;
	}
	volume->server_number = gateway->number;
	return 0;
}

static int rbd_volume_close(struct volume *volume)
{
	gateway_stop(volume->state);
	return 0;
}

static bool lease_holds(const struct gateway *gateway)
{
	return !gateway->spoiled && sys->now_ns() < gateway->lease_ns;
}

static void finish(struct task *task)
{
	struct block_io *io = container_of(task, struct block_io, job.finish);
	struct gateway *gateway = io->volume->state;

	io->loop->with_threads--;
	if (io->status != -ENOLINK) {
		volume_io_complete(io, io->status);
		return;
	}
	/* The gateway's thread may be waiting for Ceph. Once it is back, it says how things stand.
	 */
	if (io->volume->role == PATH_OPTIMIZED)
		volume_set_role(io->volume, PATH_TRANSITIONING);
	sem_post(&gateway->wake);
	volume_io_finish(io, -ENOLINK);
}

/* On any thread. */
static void conclude(struct block_io *io, int64_t result)
{
	struct gateway *gateway = io->volume->state;

	if (result == -ETIMEDOUT || result == -ESHUTDOWN ||
	    (result == -EROFS && gateway->takes_turns))
		gateway->spoiled = true;
	io->status = (int)MIN(result, 0);
	if (io->request.op == BLOCK_READ && result >= 0 && (uint64_t)result != io->request.length)
		io->status = -ENODATA;
	/* A draining hand-over has ended the lease, and a change that has landed has landed. */
	if ((io->status && gateway->spoiled) ||
	    (!block_op_changes_data(io->request.op) && !lease_holds(gateway)))
		io->status = -ENOLINK;
	gateway->in_flight--;
}

/* On any thread. */
static void conclude_run(struct block_io *io, int64_t result)
{
	for (struct block_io *behind; io; io = behind) {
		behind = io->behind;
		conclude(io, result);
		loop_post(io->loop, &io->job.finish);
	}
}

static void completed(rbd_completion_t completion, void *first)
{
	int64_t result = ceph.rbd_aio_get_return_value(completion);

	ceph.rbd_aio_release(completion);
	conclude_run(first, result);
}

struct survey {
	uint64_t from, first_start, first_end;
};

static int note_extent(uint64_t offset, size_t length, int exists, void *context)
{
	struct survey *survey = context;

	if (exists && offset + length > survey->from && offset < survey->first_start)
		*survey = (struct survey){ survey->from, offset, offset + length };
	return 0;
}

/* By whole objects, from the start of one: Ceph 16 reports wrong offsets otherwise. */
static void map(struct job *job)
{
	struct block_io *io = container_of(job, struct block_io, job);
	const struct rbd_client *client = &((struct gateway *)io->volume->state)->client;
	uint64_t from = io->request.offset, end = from + MIN(io->request.length, MAP_BYTES_MAX),
		 unit = client->object_bytes;
	uint64_t start = unit ? from - from % unit : from;
	struct survey survey = { from, unit ? end : from, end };
	int code = unit ? ceph.rbd_diff_iterate2(client->image, NULL, start, end - start, true,
						 true, note_extent, &survey)
			: 0;
	uint64_t data = unit && survey.first_start < end
				? survey.first_start - survey.first_start % unit
				: survey.first_start;

	*(struct block_extent *)io->request.data =
		(struct block_extent){ MIN(data > from ? data
					   : unit      ? round_up(survey.first_end, unit)
						       : end,
					   end) -
					       from,
				       data > from };
	conclude(io, code);
}

static void mapped(struct job *job)
{
	finish(&job->finish);
}

static int attempt(struct volume *volume, struct block_io *io)
{
	return io->request.op == BLOCK_FLUSH ? 0 : VOLUME_LATER;
}

static int write_run(rbd_image_t image, const struct block_io *first, rbd_completion_t completion)
{
	struct iovec pieces[GATHER_PIECES_MAX];
	int count = 0;

	for (const struct block_io *io = first; io; io = io->behind)
		pieces[count++] = (struct iovec){ io->request.data, io->request.length };
	return ceph.rbd_aio_writev(image, pieces, count, first->request.offset, completion);
}

static int call(rbd_image_t image, const struct block_io *first, rbd_completion_t completion)
{
	const struct block_request *request = &first->request;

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

static void issue(struct block_io *first)
{
	struct gateway *gateway = first->volume->state;
	rbd_completion_t completion;
	bool may = lease_holds(gateway);
	int code = -ENOLINK;

	if (may && first->request.op == BLOCK_MAP) {
		job_submit(&first->job, &gateway->work_queue, first->loop, map, mapped);
		return;
	}
	if (may && !(code = ceph.rbd_aio_create_completion(first, completed, &completion)) &&
	    (code = call(gateway->client.image, first, completion)))
		ceph.rbd_aio_release(completion);
	if (code)
		conclude_run(first, code);
}

static void start(struct volume *volume, struct block_io *io)
{
	struct gateway *gateway = volume->state;

	io->job.finish = (struct task){ .run = finish };
	io->loop->with_threads++;
	gather_submit(io, gateway->in_flight++ > 0, issue);
}

static int no_progress(uint64_t offset, uint64_t total, void *context)
{
	return 0;
}

static int grow(struct volume *volume, uint64_t size_bytes, struct error *err)
{
	struct gateway *gateway = volume->state;

	if (gateway_lock_client(gateway, err))
		return err->code;

	int code = ceph.rbd_resize2(gateway->client.image, size_bytes, false, no_progress, NULL);

	pthread_mutex_unlock(&gateway->client_lock);
	return code ? error_set(err, -EIO, "cannot grow the image: %s", strerror(-code)) : 0;
}

static json_t *describe(struct volume *volume)
{
	struct gateway *gateway = volume->state;
	bool serves = volume->role == PATH_OPTIMIZED && lease_holds(gateway);
	char trouble[sizeof(gateway->trouble.text)];

	pthread_mutex_lock(&gateway->lock);
	text_escape(trouble, sizeof(trouble), gateway->trouble.text);

	json_t *facts =
		must(json_pack("{s:s, s:s, s:s?, s:s, s:s?}", "role",
			       serves			      ? "active"
			       : volume->role == PATH_STANDBY ? "standby"
							      : "transitioning",
			       "gateway", gateway->name, "active_gateway",
			       *gateway->holder ? gateway->holder : NULL, "cluster_health",
			       gateway->health, "cluster_problem", *trouble ? trouble : NULL));

	pthread_mutex_unlock(&gateway->lock);
	return facts;
}

static void announce(struct volume *volume, const struct remote_portal *portals, size_t count)
{
	struct gateway *gateway = volume->state;
	json_t *list = json_array();

	for (size_t i = 0; i < count; i++)
		json_array_append_new(list, json_pack("{s:s, s:s, s:i, s:i}", "protocol",
						      protocol_names[portals[i].protocol], "host",
						      portals[i].host, "port", portals[i].port,
						      "group", portals[i].group));
	pthread_mutex_lock(&gateway->lock);
	json_decref(gateway->portals);
	gateway->portals = list;
	pthread_mutex_unlock(&gateway->lock);
	sem_post(&gateway->wake);
}

static const struct availability_ops availability_ops = { describe, announce, gateway_move };

const struct volume_backend rbd_backend = {
	.scheme = "rbd:",
	.open = rbd_volume_open,
	.attempt = attempt,
	.start = start,
	.save = rbd_state_save,
	.close = rbd_volume_close,
	.grow = grow,
	.gateway = &availability_ops,
};
