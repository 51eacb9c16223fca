/* The target over NVMe/TCP (Fabrics 1.1 section 7.4). */

#include "nvme/target/tcp.h"

#include "nvme/target/handover.h"

void nvme_tcp_queue_agree(struct tcp_queue *queue, uint8_t digests, uint8_t host_pda)
{
	struct nvme_tcp_link *link = &queue->link;

	link->digests = digests;
	link->peer_pda = host_pda;
	link->initialized = true;
	/* A digest and TLS each need data that holds still. */
	queue->core.borrows = !(digests & NVME_TCP_DATA_DIGEST) && !link->stream.medium;
}

static void initialize(struct nvme_tcp_link *link)
{
	struct nvme_tcp_ic reply = {
		.digests = link->in.ic.digests & (NVME_TCP_HEADER_DIGEST | NVME_TCP_DATA_DIGEST),
		.limit = to_le32(NVME_TRANSFER_MAX),
	};

	nvme_tcp_send(link, NVME_TCP_IC_RESPONSE, 0, &reply, sizeof(reply), NULL, 0);
	nvme_tcp_queue_agree(container_of(link, struct tcp_queue, link), reply.digests,
			     link->in.ic.pda);
}

static void start_command(struct nvme_request *request, uint32_t capsule_bytes, bool sound)
{
	const struct nvme_sgl *sgl = &request->command.sgl;
	uint16_t status = NVME_SUCCESS;

	if (!sound)
		status = NVME_TRANSIENT_TRANSPORT_ERROR;
	else if (capsule_bytes && !request->buffer.data)
		status = NVME_NOT_READY;
	else if (sgl->type == NVME_SGL_IN_CAPSULE)
		status = nvme_request_use_capsule(request, request->buffer.data, capsule_bytes);
	else if (!capsule_bytes && (sgl->type == NVME_SGL_TRANSPORT || !from_le32(sgl->length)))
		request->sgl_bytes = from_le32(sgl->length);
	else
		status = nvme_final(NVME_SGL_TYPE_INVALID);
	nvme_request_start(request, status);
}

static void *command_arrived(struct tcp_queue *queue)
{
	struct nvme_tcp_link *link = &queue->link;

	if (link->data_bytes > NVME_CAPSULE_DATA_BYTES)
		return nvme_tcp_terminate(link, NVME_TCP_LIMIT_EXCEEDED, 0, "an overlong capsule");
	struct nvme_request *request = nvme_request_take(&queue->core);
	if (!request)
		return nvme_tcp_terminate(link, NVME_TCP_BAD_SEQUENCE, 0,
					  "more commands than its queue has entries");
	request->command = link->in.command;
	if (!link->data_bytes) {
		start_command(request, 0, true);
		return NULL;
	}
	queue->in_capsule = tcp_request_of(request);

	void *place = nvme_request_capsule_buffer(request, link->data_bytes);

	if (place)
		return place;
	if (!queue->sink)
		queue->sink = must(malloc(NVME_CAPSULE_DATA_BYTES));
	return queue->sink;
}

static void *data_arrived(struct tcp_queue *queue)
{
	struct nvme_tcp_link *link = &queue->link;
	const struct nvme_tcp_transfer *transfer = &link->in.transfer;

	/* Hosts answer R2Ts in order, so the first one usually matches. */
	list_for_each (request, &queue->fetching, struct tcp_request, fetching) {
		if (request->tag != from_le16(transfer->ttag) ||
		    from_le16(request->core.command.cid) != from_le16(transfer->cccid))
			continue;
		if (!link->data_bytes || from_le32(transfer->length) != link->data_bytes)
			return nvme_tcp_terminate(link, NVME_TCP_BAD_FIELD,
						  NVME_TCP_FIELD(transfer.length),
						  "data whose two lengths differ");
		if (from_le32(transfer->offset) != request->received_bytes ||
		    !range_within(request->received_bytes, link->data_bytes, request->core.length))
			return nvme_tcp_terminate(link, NVME_TCP_OUT_OF_RANGE, 0,
						  "data outside what was asked for");
		queue->solicited = request;
		return request->core.data + request->received_bytes;
	}
	return nvme_tcp_terminate(link, NVME_TCP_BAD_FIELD, NVME_TCP_FIELD(transfer.ttag),
				  "data that nobody asked for");
}

static void *on_header(struct nvme_tcp_link *link)
{
	struct tcp_queue *queue = container_of(link, struct tcp_queue, link);

	if (link->in.type == NVME_TCP_COMMAND)
		return command_arrived(queue);
	if (link->in.type == NVME_TCP_H2C_DATA)
		return data_arrived(queue);
	initialize(link);
	return NULL;
}

static void on_data(struct nvme_tcp_link *link, bool digest_matches)
{
	struct tcp_queue *queue = container_of(link, struct tcp_queue, link);
	struct tcp_request *request = queue->in_capsule;

	if (request) {
		queue->in_capsule = NULL;
		start_command(&request->core, link->data_bytes, digest_matches);
		return;
	}
	request = queue->solicited;
	if (!digest_matches)
		request->failure = NVME_TRANSIENT_TRANSPORT_ERROR;
	request->received_bytes += link->data_bytes;
	if (request->received_bytes < request->core.length)
		return;
	list_remove(&request->fetching);
	nvme_request_fetched(&request->core, request->failure);
}

static void on_terminated(struct nvme_tcp_link *link, const char *why)
{
	nvme_queue_close(&container_of(link, struct tcp_queue, link)->core, why);
}

static void fetch(struct nvme_request *core)
{
	struct tcp_queue *queue = tcp_queue_of(core->queue);
	struct tcp_request *request = tcp_request_of(core);

	request->tag = ++queue->last_tag;
	request->received_bytes = 0;
	request->failure = NVME_SUCCESS;
	list_append(&queue->fetching, &request->fetching);
	struct nvme_tcp_transfer r2t = {
		.cccid = core->command.cid,
		.ttag = to_le16(request->tag),
		.length = to_le32(core->length),
	};
	nvme_tcp_send(&queue->link, NVME_TCP_R2T, 0, &r2t, sizeof(r2t), NULL, 0);
}

static void response_left(struct stream_note *note, bool sent)
{
	nvme_request_end(&container_of(note, struct tcp_request, note)->core);
}

static void respond(struct nvme_request *core)
{
	struct nvme_tcp_link *link = &tcp_queue_of(core->queue)->link;
	struct tcp_request *request = tcp_request_of(core);
	/* With no head pointer to report, the data can say "success" itself. */
	bool implied = core->reply_bytes && !core->queue->flow_control &&
		       !from_le64(core->completion.result);

	if (core->reply_bytes) {
		struct nvme_tcp_transfer transfer = {
			.cccid = core->command.cid,
			.length = to_le32(core->reply_bytes),
		};

		nvme_tcp_send(link, NVME_TCP_C2H_DATA,
			      NVME_TCP_LAST | (implied ? NVME_TCP_SUCCESS : 0), &transfer,
			      sizeof(transfer), core->borrowed ? core->borrowed : core->data,
			      core->reply_bytes);
		if (core->borrowed)
			stream_set_spare(&link->stream, core->data);
	}
	if (!implied)
		nvme_tcp_send(link, NVME_TCP_RESPONSE, 0, &core->completion,
			      sizeof(core->completion), NULL, 0);
	request->note.done = response_left;
	stream_notify(&link->stream, &request->note);
}

static void tcp_close(struct nvme_queue *core)
{
	struct tcp_queue *queue = tcp_queue_of(core);
	struct tcp_request *request;

	stream_close(&queue->link.stream);
	if (queue->in_capsule)
		nvme_request_end(&queue->in_capsule->core);
	while ((request = list_pop(&queue->fetching, struct tcp_request, fetching)))
		nvme_request_end(&request->core);
}

static void drained(struct nvme_queue *core)
{
	free(tcp_queue_of(core)->sink);
	target_conn_free(&core->base);
}

static const struct nvme_transport transport = {

	.sgls = NVME_SGLS_SUPPORTED | NVME_SGLS_TRANSPORT,
	.request_bytes = sizeof(struct tcp_request),
	.fetch = fetch,
	.respond = respond,
	.close = tcp_close,
	.drained = drained,
	.handover = &nvme_tcp_handover,
};

static void broken(struct stream *stream, int code)
{
	nvme_queue_close(&container_of(stream, struct tcp_queue, link.stream)->core,
			 stream_failure_text(code));
}

static bool find_psk(struct stream *stream, const char *identity, struct tls_psk *psk)
{
	return nvme_find_psk(&container_of(stream, struct tcp_queue, link.stream)->core, identity,
			     psk);
}

const struct stream_ops nvme_tcp_stream_ops = { .broken = broken };
const struct nvme_tcp_ops nvme_tcp_link_ops = { on_header, on_data, on_terminated };

void nvme_tcp_queue_init(struct tcp_queue *queue)
{
	nvme_queue_init(&queue->core, &transport);
	list_init(&queue->fetching);
	queue->core.capsule_data_bytes = NVME_CAPSULE_DATA_BYTES;
	queue->core.entries = queue->core.entries_limit = NVME_ENTRIES_MAX;
	queue->core.io_queues_limit = NVME_IO_QUEUES_MAX;
	queue->core.announced_id = -1;
}

static void start(struct target_conn *base, int fd, bool tls)
{
	struct tcp_queue *queue = container_of(base, struct tcp_queue, core.base);

	nvme_tcp_queue_init(queue);
	if (!target_conn_start_stream(base, &queue->link.stream, fd, &nvme_tcp_stream_ops))
		return;
	if (tls)
		tls_accept(&queue->link.stream, find_psk);
	nvme_tcp_start(&queue->link, &nvme_tcp_link_ops, false);
}

const struct target_tcp_ops nvme_tcp_target_ops = {
	.first_byte = NVME_TCP_IC_REQUEST,
	.takes_tls = true,
	.conn_bytes = sizeof(struct tcp_queue),
	.start = start,
};
