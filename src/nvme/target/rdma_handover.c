/*
 * Carries NVMe/RDMA through an upgrade. The new server reads a command's data again, and gets the
 * capsules that had no entry yet as if they had just come.
 */
#include "fabric/handover.h"
#include "nvme/target/handover.h"
#include "nvme/target/rdma.h"

static const char *obstacle(struct nvme_queue *core)
{
	return fabric_obstacle(rdma_queue_of(core)->conn);
}

static void pause_queue(struct nvme_queue *core)
{
	fabric_pause(rdma_queue_of(core)->conn);
}

static bool is_at_rest(struct nvme_queue *core)
{
	return fabric_is_at_rest(rdma_queue_of(core)->conn);
}

static void save(struct nvme_queue *core, json_t *saved, struct handover *handover)
{
	const struct rdma_queue *queue = rdma_queue_of(core);
	struct iovec capsules[NVME_ENTRIES_MAX]; /* No queue has more receives. */
	size_t count = 0;

	list_for_each (message, &queue->early, struct fabric_message, link)
		capsules[count++] = (struct iovec){ message->data, message->length };
	json_object_set_new(saved, "rdma", fabric_save(queue->conn, capsules, count, handover));
}

static struct nvme_queue *load(struct portal *portal, struct loop *loop, struct nvme_reader *reader,
			       struct error *err)
{
	struct fabric_params params = { .ops = &nvme_rdma_conn_ops, .owner = portal };
	struct nvme_rdma_request request;
	struct fabric_conn *conn;

	if (fabric_load(portal->target->config.fabric, loop, &params,
			json_object_get(reader->object, "rdma"), reader->handover, &conn, err))
		return NULL;
	if (conn->greeting.length < sizeof(request) ||
	    conn->params.receive_depth > NVME_ENTRIES_MAX) {
		handover_refuse("an NVMe/RDMA queue", err);
		return NULL;
	}
	memcpy(&request, conn->greeting.data, sizeof(request));

	struct rdma_queue *queue = nvme_rdma_queue_create(portal, conn, &request);

	conn->owner = queue;
	fabric_hold(conn);
	nvme_rdma_conn_ops.established(conn);
	return &queue->core;
}

static void resume(struct nvme_queue *core)
{
	struct rdma_queue *queue = rdma_queue_of(core);

	fabric_resume(queue->conn);
	core->transport->room(core);
}

const struct nvme_transport_handover nvme_rdma_handover = {
	.obstacle = obstacle,
	.pause = pause_queue,
	.is_at_rest = is_at_rest,
	.save = save,
	.load = load,
	.resume = resume,
};
