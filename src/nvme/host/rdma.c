/* The host over NVMe/RDMA. Where the fabric needs registered memory, data goes through its pool. */
#include "nvme/host/core.h"

struct rdma_command {
	struct nvme_host_command core;
	struct fabric_op send;
	struct fabric_window window; /* Exposed while its length is not 0. */
	struct pool_claim claim;
	void *buffer;
};

struct rdma_queue {
	struct nvme_host_queue core;
	struct fabric_conn *conn;
	struct pool_account account;
};

static struct rdma_queue *queue_of(struct nvme_host_queue *core)
{
	return container_of(core, struct rdma_queue, core);
}

static struct rdma_command *command_of(struct nvme_host_command *core)
{
	return container_of(core, struct rdma_command, core);
}

static void give_buffer(struct rdma_command *command)
{
	if (command->buffer)
		pool_give(&queue_of(command->core.queue)->account, command->buffer,
			  command->claim.length);
	command->buffer = NULL;
}

static void sent(struct fabric_op *op, int status)
{
	struct rdma_command *command = container_of(op, struct rdma_command, send);

	if (op->length)
		give_buffer(command);
	if (!status)
		nvme_host_command_sent(&command->core);
}

static void send_with(struct rdma_command *command, void *data)
{
	struct nvme_host_command *core = &command->core;
	struct fabric_conn *conn = queue_of(core->queue)->conn;
	struct nvme_sgl *sgl = &core->command.sgl;
	bool sends = nvme_command_sends_data(&core->command);
	bool in_capsule = core->length && sends && core->length <= core->queue->capsule_data_bytes;

	sgl->type = in_capsule ? NVME_SGL_IN_CAPSULE : NVME_SGL_KEYED;
	sgl->length = to_le32(core->length);
	if (core->length && !in_capsule) {
		command->window = (struct fabric_window){
			.data = data, .length = core->length, .readable = sends, .writable = !sends
		};
		fabric_expose(conn, &command->window);
		sgl->address = to_le64(command->window.address);
		sgl->key = to_le32(command->window.key);
		if (conn->keys_invalidable)
			sgl->type = NVME_SGL_KEYED_INVALIDATE;
	}
	command->send.header = &core->command;
	command->send.header_length = sizeof(core->command);
	command->send.data = data;
	command->send.length = in_capsule ? core->length : 0;
	command->send.done = sent;
	fabric_send(conn, &command->send);
}

static void have_buffer(struct pool_claim *claim, void *buffer)
{
	struct rdma_command *command = container_of(claim, struct rdma_command, claim);

	command->buffer = buffer;
	if (nvme_command_sends_data(&command->core.command))
		memcpy(buffer, command->core.data, command->core.length);
	send_with(command, buffer);
}

static void submit(struct nvme_host_command *core)
{
	struct rdma_queue *queue = queue_of(core->queue);
	struct rdma_command *command = command_of(core);

	core->sending = true;
	if (!core->length || queue->conn->any_memory) {
		send_with(command, core->data);
		return;
	}
	command->claim.length = core->length;
	command->claim.granted = have_buffer;
	void *buffer = pool_take(&queue->account, core->length);
	if (buffer)
		have_buffer(&command->claim, buffer);
	else
		pool_wait(&queue->account, &command->claim);
}

static void received(struct fabric_conn *conn, struct fabric_message *message)
{
	struct rdma_queue *queue = conn->owner;
	struct nvme_completion completion;
	bool whole = message->length == sizeof(completion);

	memcpy(&completion, message->data, sizeof(completion));
	fabric_release(conn, message);
	if (!whole)
		nvme_host_fail(queue->core.host, -EPROTO,
			       "the target sent a response that is cut short");
	struct nvme_host_command *core = nvme_host_command_find(&queue->core, completion.cid);
	if (!core)
		return;

	struct rdma_command *command = command_of(core);
	if (list_linked(&command->claim.link)) {
		nvme_host_fail(queue->core.host, -EPROTO,
			       "the target answered a command not yet sent");
		return;
	}
	if (command->window.length) {
		if (!fabric_withdraw(conn, &command->window))
			return;
		if (command->buffer && command->window.writable && !nvme_host_status(&completion))
			memcpy(core->data, command->buffer, core->length);
		command->window.length = 0;
		give_buffer(command);
	}
	nvme_host_command_answered(core, &completion);
}

static void established(struct fabric_conn *conn)
{
	struct rdma_queue *queue = conn->owner;

	queue->core.host->path->info.carrier = fabric_provider_name(conn);
	pool_account_init(&queue->account, conn->pool);
	nvme_host_queue_ready(&queue->core);
}

static void closing(struct fabric_conn *conn)
{
	struct rdma_queue *queue = conn->owner;
	struct nvme_rdma_reject reject = { 0 };

	if (conn->greeting.length >= sizeof(reject))
		memcpy(&reject, conn->greeting.data, sizeof(reject));
	if (conn->cause == FABRIC_EV_REJECTED)
		nvme_host_fail(queue->core.host, conn->error.code, "%s: %s", conn->error.text,
			       nvme_rdma_status_text(from_le16(reject.status)));
	else
		nvme_host_fail(queue->core.host, conn->error.code, "%s", conn->error.text);
}

static void stopped(struct fabric_conn *conn)
{
	struct rdma_queue *queue = conn->owner;

	for (unsigned i = 0; i < queue->core.entries; i++) {
		struct rdma_command *command = command_of(nvme_host_command_at(&queue->core, i));

		if (list_linked(&command->claim.link))
			pool_cancel(&queue->account, &command->claim);
		give_buffer(command);
	}
}

static void closed(struct fabric_conn *conn)
{
	nvme_host_queue_closed(&((struct rdma_queue *)conn->owner)->core);
}

static void rdma_connect(struct nvme_host_queue *core)
{
	static const struct fabric_conn_ops ops = { established, received, closing, closed,
						    stopped };
	struct path *path = core->host->path;
	struct nvme_rdma_request request = {
		.qid = to_le16(core->id),
		.hrqsize = to_le16((uint16_t)core->entries),
		.hsqsize = to_le16((uint16_t)(core->entries - 1)),
		.cntlid = to_le16(core->host->controller_id),
	};
	struct fabric_params params = {
		.ops = &ops,
		.owner = queue_of(core),
		.receive_depth = core->entries,
		.receive_bytes = sizeof(struct nvme_completion),
		.send_depth = core->entries,
		.reads_in = FABRIC_READ_DEPTH_MAX,
		.exposes = true,
	};

	fabric_private_set(&params.greeting, &request, sizeof(request));
	queue_of(core)->conn = fabric_connect(path->fabric, path->loop, &path->address, &params);
}

static void rdma_close(struct nvme_host_queue *core)
{
	fabric_close(queue_of(core)->conn);
}

const struct nvme_host_transport nvme_host_rdma = {
	.trtype = NVME_TRANSPORT_RDMA,
	.queue_bytes = sizeof(struct rdma_queue),
	.command_bytes = sizeof(struct rdma_command),
	.connect = rdma_connect,
	.submit = submit,
	.close = rdma_close,
};
