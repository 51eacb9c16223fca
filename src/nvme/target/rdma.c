/* The target over NVMe/RDMA (Fabrics 1.1 section 7.3), on any provider of the fabric. */
#include "nvme/target/rdma.h"

#include "base/log.h"
#include "nvme/target/handover.h"

#define SEND_DEPTH_MAX 128
#define USUAL_ENTRIES 128
/* A pinned receive costs its whole size, so under a small limit write data is always fetched. */
#define PINNED_CAPSULE_DATA_BYTES (4 * KIB)
#define PINNED_BUDGET_FOR_CAPSULE_DATA (32 * MIB)
#define SHORT_TRANSFER_MAX (POOL_SLAB / 2) /* The smallest pool holds two. */
#define SHARE_OF_ONE_HOST 4 /* A controller's queues may take a quarter of what is left. */

struct rdma_request {
	struct nvme_request core;
	struct fabric_message *capsule; /* While the request's data lies in it. */
	struct fabric_op transfer, reply;
};

static struct rdma_request *request_of(struct nvme_request *core)
{
	return container_of(core, struct rdma_request, core);
}

static void release_capsule(struct rdma_request *request)
{
	if (request->capsule)
		fabric_release(rdma_queue_of(request->core.queue)->conn, request->capsule);
	request->capsule = NULL;
}

static void start_command(struct nvme_request *core, struct fabric_message *message)
{
	struct rdma_request *request = request_of(core);
	const struct nvme_sgl *sgl = &core->command.sgl;
	uint16_t status = NVME_SUCCESS;

	memcpy(&core->command, message->data, sizeof(core->command));
	if (sgl->type == NVME_SGL_KEYED || sgl->type == NVME_SGL_KEYED_INVALIDATE)
		core->sgl_bytes = nvme_sgl_keyed_length(sgl);
	else if (sgl->type == NVME_SGL_IN_CAPSULE)
		status = nvme_request_use_capsule(core, message->data + sizeof(core->command),
						  message->length - sizeof(core->command));
	else if (from_le32(sgl->length))
		status = nvme_final(NVME_SGL_TYPE_INVALID);
	request->capsule = message;
	if (!core->data)
		release_capsule(request);
	nvme_request_start(core, status);
}

static void start_early(struct task *task)
{
	struct rdma_queue *queue = container_of(task, struct rdma_queue, resume);
	struct nvme_request *request;

	while (!list_empty(&queue->early) && !queue->core.base.closing &&
	       !queue->core.base.paused && (request = nvme_request_take(&queue->core)))
		start_command(request, list_pop(&queue->early, struct fabric_message, link));
}

static void room(struct nvme_queue *core)
{
	if (!list_empty(&rdma_queue_of(core)->early))
		loop_defer(core->base.loop, &rdma_queue_of(core)->resume);
}

static void received(struct fabric_conn *conn, struct fabric_message *message)
{
	struct rdma_queue *queue = conn->owner;

	if (message->length < sizeof(struct nvme_command))
		nvme_queue_close(&queue->core, "it sent a capsule shorter than a command");
	if (queue->core.base.closing) {
		fabric_release(conn, message);
		return;
	}
	list_append(&queue->early, &message->link);
	start_early(&queue->resume);
}

static struct fabric_op *transfer_of(struct nvme_request *core)
{
	struct fabric_op *op = &request_of(core)->transfer;

	op->data = core->data;
	op->length = core->length;
	op->remote_address = from_le64(core->command.sgl.address);
	op->key = from_le32(core->command.sgl.key);
	op->done = NULL;
	return op;
}

static void fetched(struct fabric_op *op, int status)
{
	nvme_request_fetched(&container_of(op, struct rdma_request, transfer)->core,
			     status ? NVME_DATA_TRANSFER_ERROR : NVME_SUCCESS);
}

static void fetch(struct nvme_request *core)
{
	struct fabric_op *op = transfer_of(core);

	op->done = fetched;
	fabric_read(rdma_queue_of(core->queue)->conn, op);
}

static void replied(struct fabric_op *op, int status)
{
	nvme_request_end(&container_of(op, struct rdma_request, reply)->core);
}

static void respond(struct nvme_request *core)
{
	struct fabric_conn *conn = rdma_queue_of(core->queue)->conn;
	struct fabric_op *reply = &request_of(core)->reply;

	release_capsule(request_of(core)); /* First: the response lets the host send again. */
	if (core->reply_bytes)
		fabric_write(conn, transfer_of(core));
	reply->header = &core->completion;
	reply->header_length = sizeof(core->completion);
	reply->invalidate = core->command.sgl.type == NVME_SGL_KEYED_INVALIDATE &&
			    core->sgl_bytes && conn->can_invalidate;
	reply->key = from_le32(core->command.sgl.key);
	reply->done = replied;
	fabric_send(conn, reply);
}

/* The embedded iWARP has TCP's own probes instead. */
static void probe(struct nvme_queue *core)
{
	struct fabric_conn *conn = rdma_queue_of(core)->conn;

	if (conn->pins_memory)
		fabric_probe(conn);
}

static void rdma_close(struct nvme_queue *core)
{
	struct rdma_queue *queue = rdma_queue_of(core);
	struct fabric_message *message;

	task_cancel(&queue->resume);
	while ((message = list_pop(&queue->early, struct fabric_message, link)))
		fabric_release(queue->conn, message);
	fabric_close(queue->conn);
}

static void drained(struct nvme_queue *core)
{
	/* These are the requests that ended without a response. */
	list_for_each (request, &core->spare, struct rdma_request, core.link)
		release_capsule(request);
	fabric_drop(rdma_queue_of(core)->conn);
}

static const struct nvme_transport transport = {

	.sgls = NVME_SGLS_SUPPORTED | NVME_SGLS_KEYED,
	.request_bytes = sizeof(struct rdma_request),
	.fetch = fetch,
	.respond = respond,
	.close = rdma_close,
	.drained = drained,
	.room = room,
	.probe = probe,
	.handover = &nvme_rdma_handover,
};

static unsigned entries_limit(const struct fabric_conn *conn)
{
	return MIN(conn->depth_limit, NVME_ENTRIES_MAX);
}

static enum nvme_rdma_status check_request(const struct fabric_conn *conn,
					   const struct nvme_rdma_request *request)
{
	const struct portal *portal = conn->owner;
	unsigned id = from_le16(request->qid), entries = from_le16(request->hsqsize) + 1U;

	if (conn->greeting.length < sizeof(*request))
		return NVME_RDMA_BAD_LENGTH;
	if (from_le16(request->recfmt))
		return NVME_RDMA_BAD_FORMAT;
	/* A host that is not allowed gets only an admin queue, to be told why at Connect. */
	if (id > NVME_IO_QUEUES_MAX || (id && !target_admits_address(portal->target, &conn->peer)))
		return NVME_RDMA_BAD_QUEUE_ID;
	if (entries < 2 || entries > (id ? entries_limit(conn) : NVME_ADMIN_ENTRIES))
		return NVME_RDMA_BAD_HSQSIZE;
	if (!from_le16(request->hrqsize))
		return NVME_RDMA_BAD_HRQSIZE;
	return conn->read_depth ? NVME_RDMA_ACCEPTED : NVME_RDMA_BAD_IRD;
}

/*
 * The admin queue tells the limit for all of a controller's queues, and their pools do not exist
 * yet. Only without a locked-memory limit are those sure to be as large as its own.
 */
static void established(struct fabric_conn *conn)
{
	struct rdma_queue *queue = conn->owner;

	if (pool_buffer_max(conn->pool) < NVME_TRANSFER_MAX ||
	    (conn->pins_memory && fabric_pinned_budget() != SIZE_MAX))
		queue->core.transfer_max = SHORT_TRANSFER_MAX;
	target_rdma_established(conn);
}

const struct fabric_conn_ops nvme_rdma_conn_ops = { established, received, target_rdma_closing,
						    target_rdma_closed, NULL };

static struct fabric_params params_for(struct rdma_queue *queue, unsigned entries)
{
	struct nvme_rdma_accept accept = { .crqsize = to_le16((uint16_t)entries) };
	struct nvme_rdma_reject refusal = { .status = to_le16(NVME_RDMA_NO_RESOURCES) };
	struct fabric_params params = {
		.ops = &nvme_rdma_conn_ops,
		.owner = queue,
		.receive_depth = entries,
		.receive_bytes = sizeof(struct nvme_command) + queue->core.capsule_data_bytes,
		.send_depth = MIN(2 * entries, SEND_DEPTH_MAX),
		.reads_out = FABRIC_READ_DEPTH_MAX,
	};

	fabric_private_set(&params.greeting, &accept, sizeof(accept));
	fabric_private_set(&params.refusal, &refusal, sizeof(refusal));
	return params;
}

struct rdma_queue *nvme_rdma_queue_create(struct portal *portal, struct fabric_conn *conn,
					  const struct nvme_rdma_request *request)
{
	struct target_conn *base = target_conn_admit(portal, conn->loop, sizeof(struct rdma_queue));

	if (!base)
		return NULL;

	struct rdma_queue *queue = container_of(base, struct rdma_queue, core.base);
	struct nvme_queue *core = &queue->core;

	nvme_queue_init(core, &transport);
	queue->conn = conn;
	queue->resume.run = start_early;
	list_init(&queue->early);
	core->base.local = conn->local;
	core->base.peer = conn->peer;
	core->announced_id = from_le16(request->qid);
	core->entries = from_le16(request->hsqsize) + 1U;
	core->entries_limit = entries_limit(conn);
	core->capsule_data_bytes = NVME_CAPSULE_DATA_BYTES;
	core->io_queues_limit = NVME_IO_QUEUES_MAX;
	if (conn->pins_memory) {
		core->capsule_data_bytes = fabric_pinned_budget() >= PINNED_BUDGET_FOR_CAPSULE_DATA
						   ? PINNED_CAPSULE_DATA_BYTES
						   : 0;
		struct fabric_params usual = params_for(queue, USUAL_ENTRIES);
		size_t share = fabric_pinned_room(conn, &usual) / SHARE_OF_ONE_HOST;
		core->io_queues_limit = (unsigned)CLAMP(share, 1, NVME_IO_QUEUES_MAX);
	}
	return queue;
}

void nvme_rdma_requested(struct fabric_conn *conn)
{
	struct nvme_rdma_request request;

	memcpy(&request, conn->greeting.data, sizeof(request));
	enum nvme_rdma_status status = check_request(conn, &request);
	struct rdma_queue *queue =
		status ? NULL : nvme_rdma_queue_create(conn->owner, conn, &request);
	if (queue) {
		struct fabric_params params = params_for(queue, queue->core.entries);

		fabric_hold(conn);
		fabric_accept(conn, &params);
		return;
	}
	struct nvme_rdma_reject reject = {
		.status = to_le16(status ? status : NVME_RDMA_NO_RESOURCES),
	};
	log_limited("%s: rejected an NVMe connection: %s", address_text(&conn->peer).text,
		    nvme_rdma_status_text(from_le16(reject.status)));
	fabric_reject(conn, &reject, sizeof(reject));
}
