/* The host over NVMe/TCP. */
#include "nvme/host/core.h"
#include "nvme/tcp_pdu.h"

#define H2C_DATA_MIN 4096

struct tcp_command {
	struct nvme_host_command core;
	struct stream_note note;
	uint32_t moved_bytes;
	bool corrupt;
};

struct tcp_queue {
	struct nvme_host_queue core;
	struct nvme_tcp_link link;
	uint32_t h2c_data_bytes;
	struct tcp_command *receiving;
};

static struct tcp_queue *queue_of(struct nvme_tcp_link *link)
{
	return container_of(link, struct tcp_queue, link);
}

static struct nvme_tcp_link *link_of(struct nvme_host_queue *core)
{
	return &container_of(core, struct tcp_queue, core)->link;
}

static uint8_t wanted_digests(const struct tcp_queue *queue)
{
	return queue->core.host->path->options->digests
		       ? NVME_TCP_HEADER_DIGEST | NVME_TCP_DATA_DIGEST
		       : 0;
}

static void data_left(struct stream_note *note, bool sent)
{
	if (sent)
		nvme_host_command_sent(&container_of(note, struct tcp_command, note)->core);
}

/* The command cannot finish while the stream still refers to its data, whatever the target says. */
static void await_sending(struct nvme_tcp_link *link, struct tcp_command *command)
{
	command->core.sending = true;
	command->note.done = data_left;
	list_remove(&command->note.link);
	stream_notify(&link->stream, &command->note);
}

static void submit(struct nvme_host_command *core)
{
	struct tcp_command *command = container_of(core, struct tcp_command, core);
	struct nvme_tcp_link *link = link_of(core->queue);
	bool in_capsule = core->length && nvme_command_sends_data(&core->command) &&
			  core->length <= core->queue->capsule_data_bytes;

	core->command.sgl.type = in_capsule ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT;
	core->command.sgl.length = to_le32(core->length);
	command->moved_bytes = in_capsule ? core->length : 0;
	command->corrupt = false;
	nvme_tcp_send(link, NVME_TCP_COMMAND, 0, &core->command, sizeof(core->command), core->data,
		      command->moved_bytes);
	if (in_capsule)
		await_sending(link, command);
}

static struct tcp_command *find(struct nvme_tcp_link *link, le16 cid)
{
	struct nvme_host_command *core = nvme_host_command_find(&queue_of(link)->core, cid);

	if (core)
		return container_of(core, struct tcp_command, core);
	return nvme_tcp_terminate(link, NVME_TCP_BAD_FIELD, NVME_TCP_FIELD(transfer.cccid),
				  "an unknown command");
}

static void answered(struct nvme_tcp_link *link, struct tcp_command *command,
		     struct nvme_completion completion)
{
	if (!nvme_host_status(&completion) && command->moved_bytes != command->core.length) {
		nvme_tcp_terminate(link, NVME_TCP_BAD_SEQUENCE, 0, "success before all the data");
		return;
	}
	if (command->corrupt)
		completion.status = to_le16(NVME_TRANSIENT_TRANSPORT_ERROR << 1);
	nvme_host_command_answered(&command->core, &completion);
}

/* The command whose data continues exactly where this R2T or data PDU says, or NULL. */
static struct tcp_command *find_transfer(struct nvme_tcp_link *link, bool sends)
{
	const struct nvme_tcp_transfer *transfer = &link->in.transfer;
	struct tcp_command *command = find(link, transfer->cccid);
	uint32_t length = from_le32(transfer->length);

	if (command && (nvme_command_sends_data(&command->core.command) != sends || !length ||
			(!sends && length != link->data_bytes) ||
			from_le32(transfer->offset) != command->moved_bytes ||
			!range_within(command->moved_bytes, length, command->core.length)))
		return nvme_tcp_terminate(link, NVME_TCP_OUT_OF_RANGE, 0,
					  "a transfer outside the command's data");
	return command;
}

static void send_data(struct nvme_tcp_link *link, struct tcp_command *command)
{
	struct nvme_tcp_transfer transfer = link->in.transfer;
	uint32_t end = command->moved_bytes + from_le32(transfer.length);

	while (command->moved_bytes < end) {
		uint32_t step = MIN(end - command->moved_bytes, queue_of(link)->h2c_data_bytes);
		const uint8_t *data = (const uint8_t *)command->core.data + command->moved_bytes;

		transfer.offset = to_le32(command->moved_bytes);
		transfer.length = to_le32(step);
		command->moved_bytes += step;
		nvme_tcp_send(link, NVME_TCP_H2C_DATA,
			      command->moved_bytes == end ? NVME_TCP_LAST : 0, &transfer,
			      sizeof(transfer), data, step);
	}
	await_sending(link, command);
}

static void initialized(struct tcp_queue *queue)
{
	struct nvme_tcp_link *link = &queue->link;

	queue->h2c_data_bytes = from_le32(link->in.ic.limit);
	if (link->in.ic.digests != wanted_digests(queue) || queue->h2c_data_bytes < H2C_DATA_MIN) {
		nvme_tcp_terminate(link, NVME_TCP_UNSUPPORTED, NVME_TCP_FIELD(ic.digests),
				   "other digests than we asked for, or too small a data limit");
		return;
	}
	link->digests = link->in.ic.digests;
	link->peer_pda = link->in.ic.pda;
	link->initialized = true;
	nvme_host_queue_ready(&queue->core);
}

static void *on_header(struct nvme_tcp_link *link)
{
	struct tcp_queue *queue = queue_of(link);
	struct tcp_command *command;

	switch (link->in.type) {
	case NVME_TCP_C2H_DATA:
		command = queue->receiving = find_transfer(link, false);
		return command ? (uint8_t *)command->core.data + command->moved_bytes : NULL;
	case NVME_TCP_RESPONSE:
		command = find(link, link->in.completion.cid);
		if (command)
			answered(link, command, link->in.completion);
		return NULL;
	case NVME_TCP_R2T:
		command = find_transfer(link, true);
		if (command)
			send_data(link, command);
		return NULL;
	default:
		initialized(queue);
		return NULL;
	}
}

static void on_data(struct nvme_tcp_link *link, bool digest_matches)
{
	struct tcp_command *command = queue_of(link)->receiving;

	command->corrupt |= !digest_matches;
	command->moved_bytes += link->data_bytes;
	if (link->in.flags & NVME_TCP_SUCCESS)
		answered(link, command, (struct nvme_completion){ 0 });
}

static void on_terminated(struct nvme_tcp_link *link, const char *why)
{
	nvme_host_fail(queue_of(link)->core.host, -EPROTO, "%s", why);
}

static void greet(struct stream *stream)
{
	struct tcp_queue *queue = container_of(stream, struct tcp_queue, link.stream);
	struct nvme_tcp_ic request = { .digests = wanted_digests(queue) };

	nvme_tcp_send(&queue->link, NVME_TCP_IC_REQUEST, 0, &request, sizeof(request), NULL, 0);
}

static void connected(struct stream *stream)
{
	static const struct nvme_tcp_ops ops = { on_header, on_data, on_terminated };
	struct tcp_queue *queue = container_of(stream, struct tcp_queue, link.stream);
	struct path *path = queue->core.host->path;
	struct tls_psk psk;

	nvme_tcp_start(&queue->link, &ops, true);
	if (!path->options->credentials.tls.length) {
		greet(stream);
		return;
	}
	/* Every target knows PSK identities of version 0. */
	key_derive_psk(&psk, &path->options->credentials.tls, 0, path->options->host_nqn,
		       nvme_host_subsystem_nqn(queue->core.host));
	tls_connect(stream, &psk, greet);
	path->info.carrier = "tls";
}

static void broken(struct stream *stream, int code)
{
	struct tcp_queue *queue = container_of(stream, struct tcp_queue, link.stream);
	struct error err;

	queue->core.host->path->nobody_listens = code == -ECONNREFUSED;
	path_explain_stream(&err, code, queue->link.initialized ? NULL : "NVMe/TCP");
	nvme_host_fail(queue->core.host, err.code, "%s", err.text);
}

static void tcp_connect(struct nvme_host_queue *core)
{
	static const struct stream_ops ops = { connected, broken };
	struct stream *stream = &link_of(core)->stream;
	struct path *path = core->host->path;
	int code = stream_connect(stream, path->loop, &path->address, &path->options->fabric.socket,
				  &ops);

	path->info.carrier = "tcp";
	if (code)
		broken(stream, code);
}

static void tcp_close(struct nvme_host_queue *core)
{
	stream_close(&link_of(core)->stream);
	nvme_host_queue_closed(core);
}

const struct nvme_host_transport nvme_host_tcp = {
	.trtype = NVME_TRANSPORT_TCP,
	.queue_bytes = sizeof(struct tcp_queue),
	.command_bytes = sizeof(struct tcp_command),
	.connect = tcp_connect,
	.submit = submit,
	.close = tcp_close,
};
