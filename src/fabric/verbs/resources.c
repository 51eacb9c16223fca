/* Makes and destroys a connection's queues and buffers. */
#include "fabric/pinned.h"
#include "fabric/verbs/link.h"

static int create_queue_pair(struct verbs_link *link)
{
	struct ibv_context *context = link->cm.id->verbs;
	struct verbs_receives *receives = link->receives;
	struct ibv_comp_channel *channel = link->completions->completions;

	link->cq = ibv_create_cq(
		context, (int)pinned_completions(link->send_depth, receives->count), &link->alarm,
		channel, channel->fd % MAX(context->num_comp_vectors, 1));
	if (!link->cq || ibv_req_notify_cq(link->cq, 0))
		return verbs_errno();

	link->inline_bytes = link->cm.device->found.inline_bytes;

	struct ibv_qp_init_attr attributes = {
		.qp_context = &link->alarm,
		.send_cq = link->cq,
		.recv_cq = link->cq,
		.srq = receives->srq,
		.cap = { .max_send_wr = link->send_depth,
			 .max_recv_wr = receives->srq ? 0 : receives->count,
			 .max_send_sge = VERBS_SEND_SGES,
			 .max_recv_sge = receives->srq ? 0 : 1,
			 .max_inline_data = link->inline_bytes },
		.qp_type = IBV_QPT_RC,
	};

	return rdma_create_qp(link->cm.id, link->arena->pd, &attributes) ? verbs_errno() : 0;
}

static int create_buffers(struct verbs_link *link, struct error *err)
{
	struct fabric_conn *conn = link->conn;

	if (verbs_arena_get(&link->arena, link->cm.device, conn, err) ||
	    verbs_receives_get(&link->receives, link->arena, conn, err) ||
	    verbs_memory_create(&link->headers, link->arena,
				(size_t)link->send_depth * FABRIC_HEADER_MAX, err))
		return err->code;

	unsigned buffers = link->receives->count;
	size_t driver_bytes = pinned_driver_bytes(conn->queue_costs, link->send_depth,
						  link->receives->srq ? 0 : buffers,
						  pinned_completions(link->send_depth, buffers));

	if (pinned_charge(PINNED_CONNECTIONS, driver_bytes, err))
		return err->code;
	link->driver_bytes = driver_bytes;
	return 0;
}

int verbs_queues_create(struct verbs_link *link, struct error *err)
{
	struct fabric_conn *conn = link->conn;
	const char *device = ibv_get_device_name(link->cm.id->verbs->device);

	if (conn->params.receive_depth > conn->depth_limit)
		return error_set(err, -ENOMEM, "%s holds %u receives a queue, and %u are needed",
				 device, conn->depth_limit, conn->params.receive_depth);
	link->send_depth = MIN(conn->params.send_depth, conn->depth_limit);
	if (create_buffers(link, err))
		return err->code;

	int code = create_queue_pair(link);
	for (unsigned i = 0; !code && !link->receives->srq && i < link->receives->count; i++)
		list_append(&link->released, &link->receives->messages[i].link);
	if (!code)
		code = verbs_receives_post(link->receives, link->cm.id->qp, &link->released);
	if (code)
		return error_set(err, code, "%s cannot make a queue pair: %s", device,
				 strerror(-code));
	return 0;
}

void verbs_queues_break(struct verbs_link *link)
{
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_ERR };
	struct rdma_cm_id *id = link->cm.id;

	if (!id || !id->qp)
		return;
	rdma_disconnect(id);
	if (link->receives->srq)
		ibv_modify_qp(id->qp, &attributes, IBV_QP_STATE);
}

/* Destroying a queue pair discards its completions, and the shared receives that they name. */
static void recover_shared_receives(struct verbs_link *link)
{
	struct ibv_wc completion;
	struct list found;

	list_init(&found);
	while (ibv_poll_cq(link->cq, 1, &completion) == 1)
		if (completion.wr_id & VERBS_WR_RECEIVE)
			list_append(&found, &verbs_message_of(&completion)->link);
	verbs_receives_post(link->receives, NULL, &found);
	/* rxe (Linux 6.12) never flushes the receive of a message that was cut short. */
	if (!link->took_last_receive || link->cm.device->limits.vendor_id == VERBS_VENDOR_RXE)
		link->receives->doubts++;
}

void verbs_queues_destroy(struct verbs_link *link)
{
	struct rdma_cm_id *id = link->cm.id;

	/* Only destroying the queue pair is relied on: a disconnect may fail, and flush nothing. */
	if (id && id->qp) {
		if (link->receives->srq)
			recover_shared_receives(link);
		verbs_keys_revoke(link); /* A queue pair with a bound window cannot be destroyed. */
		rdma_destroy_qp(id);
	}
	if (link->cq)
		ibv_destroy_cq(link->cq);
}

void verbs_buffers_destroy(struct verbs_link *link)
{
	verbs_keys_free(link);
	pinned_refund(PINNED_CONNECTIONS, link->driver_bytes);
	verbs_memory_destroy(&link->headers);
	if (link->receives)
		verbs_receives_put(link->receives);
	if (link->arena)
		verbs_arena_put(link->arena);
}
