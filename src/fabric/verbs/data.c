/* The data path: one chain of work requests a batch, and completions by polling while busy. */
#include "fabric/verbs/link.h"

#define POST_BATCH 32
#define POLL_BATCH 64

static struct ibv_sge data_buffer(const struct verbs_link *link, const struct fabric_op *op)
{
	const struct ibv_mr *mr = link->arena->mr;

	if (!verbs_mr_holds(mr, op->data, op->length))
		mr = link->receives->memory.mr;
	assert(verbs_mr_holds(mr, op->data, op->length));
	return (struct ibv_sge){ (uintptr_t)op->data, op->length, mr->lkey };
}

static struct ibv_sge header_buffer(struct verbs_link *link, const struct fabric_op *op)
{
	uint8_t *slot = link->headers.base + (size_t)link->next_header * FABRIC_HEADER_MAX;

	link->next_header = (link->next_header + 1) % link->send_depth;
	memcpy(slot, op->header, op->header_length);
	return (struct ibv_sge){ (uintptr_t)slot, op->header_length, link->headers.mr->lkey };
}

static void describe(struct verbs_link *link, struct fabric_op *op, struct ibv_send_wr *request,
		     struct ibv_sge *buffers)
{
	bool invalidate = op->invalidate && link->conn->can_invalidate;

	/* cxgb4's provider looks at the first buffer even of a request that has none. */
	buffers[0] = (struct ibv_sge){ 0 };
	*request = (struct ibv_send_wr){
		.wr_id = (uintptr_t)op,
		.sg_list = buffers,
		/* siw's provider (rdma-core 44) looks here for the key to invalidate, too. */
		.wr.rdma = { op->remote_address, op->key },
	};
	if (op->kind == FABRIC_SEND && op->header_length)
		buffers[request->num_sge++] = header_buffer(link, op);
	if (op->length)
		buffers[request->num_sge++] = data_buffer(link, op);
	/* siw (Linux 6.12) takes a Read's length from its first buffer, even if it has none. */
	else if (op->kind == FABRIC_READ && verbs_is_iwarp(link->cm.id->verbs))
		buffers[request->num_sge++] = (struct ibv_sge){ (uintptr_t)link->arena->mr->addr, 0,
								link->arena->mr->lkey };

	if (op->kind == FABRIC_READ) {
		request->opcode = IBV_WR_RDMA_READ;
		request->send_flags = IBV_SEND_SIGNALED;
	} else if (op->kind == FABRIC_WRITE) {
		request->opcode =
			op->has_immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
		request->imm_data = htobe32(op->immediate);
	} else {
		request->opcode = invalidate ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND;
		request->invalidate_rkey = invalidate ? op->key : 0;
		/* siw (Linux 6.12) refuses a Send that is both inline and invalidating. */
		if (request->num_sge && op->header_length + op->length <= link->inline_bytes &&
		    !(invalidate && verbs_is_iwarp(link->cm.id->verbs)))
			request->send_flags = IBV_SEND_INLINE;
	}
}

static struct fabric_op *next_op(const struct fabric_op *op)
{
	return op->link.next == &op->conn->posted
		       ? NULL
		       : container_of(op->link.next, struct fabric_op, link);
}

static struct fabric_op *op_of(uint64_t wr_id)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr): an id is all that verbs hands back. */
	return (struct fabric_op *)(uintptr_t)wr_id;
}

/* The device could not do this operation, so later connections do without its kind. */
static void remember_refusal(struct verbs_device *device, const struct fabric_op *op)
{
	if (op->kind >= FABRIC_BIND)
		device->refuses_binding = true;
	else if (op->kind == FABRIC_SEND && op->invalidate)
		device->refuses_invalidation = true;
}

/* Arranges to go on from a request that the provider refused, if there is a plainer way. */
static bool degrade(struct verbs_link *link, const struct ibv_send_wr *refused)
{
	struct fabric_op *op = op_of(refused->wr_id);

	remember_refusal(link->cm.device, op);
	if (op->kind == FABRIC_BIND && op->done) { /* A trial, on which nothing depends. */
		link->unposted = next_op(op);
	} else if (refused->opcode == IBV_WR_SEND_WITH_INV) {
		link->conn->can_invalidate = false;
		link->unposted = op;
	} else if (refused->send_flags & IBV_SEND_INLINE) {
		link->inline_bytes = 0;
		link->unposted = op;
	} else {
		return false;
	}
	for (const struct ibv_send_wr *request = refused; request; request = request->next)
		if (op_of(request->wr_id)->kind == FABRIC_SEND &&
		    op_of(request->wr_id)->header_length)
			link->next_header =
				(link->next_header + link->send_depth - 1) % link->send_depth;
	if (op->kind == FABRIC_BIND)
		fabric_finish(op);
	return true;
}

static int post_requests(struct verbs_link *link, struct ibv_send_wr *requests)
{
	struct ibv_send_wr *refused = NULL;
	int code = verbs_post_result(ibv_post_send(link->cm.id->qp, requests, &refused));

	if (!code)
		link->awaited = false;
	if ((code == -EINVAL || code == -EOPNOTSUPP) && refused && degrade(link, refused))
		return 0;
	return code;
}

/* Signals Reads and the end of a chain: a completion implies those of the requests before it. */
static int post_chain(struct verbs_link *link)
{
	struct ibv_send_wr requests[POST_BATCH];
	struct ibv_sge buffers[POST_BATCH][VERBS_SEND_SGES];

	for (size_t i = 0;; i++) {
		if (link->unposted->kind >= FABRIC_BIND)
			verbs_describe_key(link, link->unposted, &requests[i]);
		else
			describe(link, link->unposted, &requests[i], buffers[i]);
		/*
		 * siw lends TCP the pages of an unsignalled request, and completes the next while
		 * they still wait there. So reusing the buffer would change what the peer gets.
		 */
		if (link->cm.device->limits.vendor_id == VERBS_VENDOR_SIW && link->unposted->length)
			requests[i].send_flags |= IBV_SEND_SIGNALED;
		link->awaited |= !link->unposted->unhurried;
		link->unposted = next_op(link->unposted);
		if (!link->unposted || i + 1 == POST_BATCH) {
			requests[i].send_flags |= link->awaited ? IBV_SEND_SIGNALED : 0;
			return post_requests(link, requests);
		}
		requests[i].next = &requests[i + 1];
	}
}

static void flush(struct task *task)
{
	struct verbs_link *link = container_of(task, struct verbs_link, flush);

	if (link->conn->state == FABRIC_DRAINING)
		return;
	int code = verbs_receives_post(link->receives, link->cm.id->qp, &link->released);
	while (!code && link->unposted)
		code = post_chain(link);
	if (code)
		fabric_fail(link->conn, FABRIC_EV_FAULT, "cannot post work: %s", strerror(-code));
}

void verbs_post(struct fabric_conn *conn, struct fabric_op *op)
{
	struct verbs_link *link = conn->link;

	if (!link->unposted)
		link->unposted = op;
	loop_defer_late(conn->loop, &link->flush);
}

/* The loop's other connections need these receives, however long this one takes to close. */
static void return_shared_receives(struct verbs_link *link)
{
	if (link->receives && link->receives->srq)
		verbs_receives_post(link->receives, NULL, &link->released);
}

void verbs_release(struct fabric_conn *conn, struct fabric_message *message)
{
	struct verbs_link *link = conn->link;

	list_append(&link->released, &message->link);
	if (conn->state == FABRIC_DRAINING)
		return_shared_receives(link);
	else
		loop_defer_late(conn->loop, &link->flush);
}

/* A Read is done only by its own completion: siw (Linux 6.12) completes later Sends before it. */
static void finish_through(struct fabric_conn *conn, uint64_t wr_id)
{
	struct list *kept = &conn->posted;

	for (bool reached = false; !reached;) {
		assert(kept->next != &conn->posted);

		struct fabric_op *op = container_of(kept->next, struct fabric_op, link);
		reached = (uintptr_t)op == wr_id;
		if (reached || op->kind != FABRIC_READ)
			fabric_finish(op);
		else
			kept = kept->next;
	}
}

static void complete(struct verbs_link *link, const struct ibv_wc *completion)
{
	struct fabric_conn *conn = link->conn;

	/* On siw, a flushed receive can overtake the rejection that carries the reason. */
	if (completion->status == IBV_WC_WR_FLUSH_ERR && conn->state == FABRIC_CONNECTING) {
		list_append(&link->released, &verbs_message_of(completion)->link);
		return;
	}
	if ((completion->status == IBV_WC_LOC_QP_OP_ERR ||
	     completion->status == IBV_WC_MW_BIND_ERR) &&
	    conn->state == FABRIC_LIVE && !(completion->wr_id & VERBS_WR_RECEIVE))
		remember_refusal(link->cm.device, op_of(completion->wr_id));
	if (completion->status == IBV_WC_WR_FLUSH_ERR)
		fabric_report(conn, FABRIC_EV_DISCONNECTED);
	else if (completion->status != IBV_WC_SUCCESS)
		fabric_fail(conn, FABRIC_EV_FAULT, "%s", ibv_wc_status_str(completion->status));

	if (completion->wr_id & VERBS_WR_RECEIVE) {
		struct fabric_message *message = verbs_message_of(completion);

		/* A Write with immediate data uses a receive too, and reports its own length. */
		bool is_send =
			completion->status == IBV_WC_SUCCESS && completion->opcode == IBV_WC_RECV;
		message->length = is_send ? MIN(completion->byte_len, link->receives->bytes) : 0;
		message->has_immediate = completion->status == IBV_WC_SUCCESS &&
					 (completion->wc_flags & IBV_WC_WITH_IMM);
		message->immediate = be32toh(completion->imm_data);
		timer_stop(&link->nudger.timer);
		fabric_deliver(conn, message);
	} else if (conn->state == FABRIC_LIVE) {
		finish_through(conn, completion->wr_id);
	}
}

static bool poll_completions(struct poller *poller)
{
	struct verbs_link *link = container_of(poller, struct verbs_link, poller);
	struct ibv_wc completions[POLL_BATCH];
	int count = ibv_poll_cq(link->cq, POLL_BATCH, completions);

	if (count < 0)
		fabric_fail(link->conn, FABRIC_EV_FAULT, "cannot read the completion queue");
	for (int i = 0; i < count; i++)
		complete(link, &completions[i]);
	return count > 0;
}

void verbs_poll_now(struct verbs_link *link)
{
	while (link->polling && link->conn->state != FABRIC_DRAINING &&
	       poll_completions(&link->poller))
		continue;
}

/* Arm, look once more for what came in between, and only then sleep. */
static void rest(struct poller *poller)
{
	struct verbs_link *link = container_of(poller, struct verbs_link, poller);

	if (ibv_req_notify_cq(link->cq, 0))
		fabric_fail(link->conn, FABRIC_EV_FAULT, "cannot arm the completion queue");
	else if (poll_completions(poller))
		loop_poll(link->conn->loop, poller);
}

/* Destroying a completion queue waits for the acknowledgement, and its link outlives it. */
void verbs_completions_ready(struct watch *watch, uint32_t events)
{
	struct verbs_channel *channel = container_of(watch, struct verbs_channel, watch);
	struct ibv_cq *cq;
	void *alarm;

	if (ibv_get_cq_event(channel->completions, &cq, &alarm) == 0) {
		struct verbs_link *link = container_of(alarm, struct verbs_link, alarm);

		ibv_ack_cq_events(cq, 1);
		if (link->polling)
			loop_poll(channel->loop, &link->poller);
	} else if (errno != EAGAIN && errno != EINTR) {
		loop_watch(channel->loop, watch, 0);
		verbs_alarm_device_failed(channel->context);
	}
}

void verbs_data_start(struct verbs_link *link)
{
	link->flush.run = flush;
	link->poller.poll = poll_completions;
	link->poller.rest = rest;
	link->polling = true;
	loop_poll(link->conn->loop, &link->poller); /* Its first event may have come and gone. */
}

void verbs_data_stop(struct verbs_link *link)
{
	link->polling = false;
	list_remove(&link->poller.link);
	task_cancel(&link->flush);
	timer_stop(&link->nudger.timer);
	return_shared_receives(link);
}
