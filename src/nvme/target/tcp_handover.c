/*
 * Carries NVMe/TCP through an upgrade. A PDU that has arrived in part is given to the new server as
 * input again, so only whole PDUs have left their mark on what is saved.
 */
#include "nvme/target/handover.h"
#include "nvme/target/tcp.h"

static const char *obstacle(struct nvme_queue *core)
{
	return core->base.socket.tls ? "it uses TLS" : NULL;
}

static void pause_queue(struct nvme_queue *core)
{
	stream_hold(&tcp_queue_of(core)->link.stream);
}

static void save(struct nvme_queue *core, json_t *saved, struct handover *handover)
{
	const struct tcp_queue *queue = tcp_queue_of(core);
	const struct nvme_tcp_link *link = &queue->link;
	struct iovec unread[NVME_TCP_PDU_PARTS];
	size_t count = nvme_tcp_partial_pdu(link, unread);

	json_object_set_new(saved, "stream", stream_save(&link->stream, unread, count, handover));
	handover_set_flag(saved, "awaits_icreq", !link->initialized);
	handover_set_number(saved, "dgst", link->digests);
	handover_set_number(saved, "hpda", link->peer_pda);
	handover_set_number(saved, "last_ttag", queue->last_tag);
}

static struct nvme_queue *load(struct portal *portal, struct loop *loop, struct nvme_reader *reader,
			       struct error *err)
{
	struct target_conn *base = target_conn_admit(portal, loop, sizeof(struct tcp_queue));
	struct tcp_queue *queue = container_of(base, struct tcp_queue, core.base);
	struct stream *stream = &queue->link.stream;

	nvme_tcp_queue_init(queue);
	if (stream_load(stream, loop, &nvme_tcp_stream_ops,
			json_object_get(reader->object, "stream"), reader->handover, err))
		return NULL;
	base->local = stream->local;
	base->peer = stream->peer;
	target_conn_start(base, loop->pool);
	nvme_tcp_start(&queue->link, &nvme_tcp_link_ops, false);

	uint64_t digests =
		nvme_load_number(reader, "dgst", NVME_TCP_HEADER_DIGEST | NVME_TCP_DATA_DIGEST);
	uint64_t pda = nvme_load_number(reader, "hpda", NVME_TCP_PDA_MAX);

	if (!nvme_load_flag(reader, "awaits_icreq"))
		nvme_tcp_queue_agree(queue, (uint8_t)digests, (uint8_t)pda);
	queue->last_tag = (uint16_t)nvme_load_number(reader, "last_ttag", UINT16_MAX);
	return &queue->core;
}

static void resume(struct nvme_queue *core)
{
	stream_release(&tcp_queue_of(core)->link.stream);
}

static json_t *save_fetch(struct nvme_request *core, struct handover *handover)
{
	const struct tcp_request *request = tcp_request_of(core);

	if (request == tcp_queue_of(core->queue)->in_capsule)
		return NULL;

	json_t *saved = must(json_object());

	handover_set_number(saved, "ttag", request->tag);
	handover_set_number(saved, "status", request->failure);
	nvme_save_bytes(saved, "data", core->data, request->received_bytes, handover);
	return saved;
}

static void load_fetch(struct nvme_request *core, struct nvme_reader *reader, uint16_t status)
{
	struct tcp_request *request = tcp_request_of(core);

	request->tag = (uint16_t)nvme_load_number(reader, "ttag", UINT16_MAX);
	request->received_bytes =
		(uint32_t)nvme_load_bytes(reader, "data", core->data, core->length - 1);
	request->failure = status;
	list_append(&tcp_queue_of(core->queue)->fetching, &request->fetching);
}

const struct nvme_transport_handover nvme_tcp_handover = {
	.obstacle = obstacle,
	.pause = pause_queue,
	.save = save,
	.load = load,
	.resume = resume,
	.save_fetch = save_fetch,
	.load_fetch = load_fetch,
};
