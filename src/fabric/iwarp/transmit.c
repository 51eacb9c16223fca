/* Turns messages into FPDUs. Messages never interleave, because siw allows little of that. */
#include "base/crc32c.h"
#include "fabric/iwarp/link.h"

#define NUDGE_MS 50
#define NUDGES 4

/* A Read Response that refers to a window's memory until it has left. */
struct response {
	struct stream_note note;
	struct iwarp_link *link;
	uint32_t stag; /* 0 for a zero-length Read. */
};

/* Copies `prefix`, and queues `data` by reference. */
static void send_fpdu(struct iwarp_link *link, struct fpdu_header *header, const void *prefix,
		      size_t prefix_bytes, const void *data, size_t data_bytes)
{
	size_t header_bytes = fpdu_header_bytes(header), payload = prefix_bytes + data_bytes;
	size_t pad = fpdu_pad_bytes(payload);
	uint8_t trailer[3 + FPDU_CRC_BYTES] = { 0 };

	header->length = to_be16((uint16_t)(header_bytes - FPDU_LENGTH_BYTES + payload));
	if (link->crc) {
		uint32_t crc = crc32c(crc32c(0, header, header_bytes), prefix, prefix_bytes);
		le32 sum = to_le32(crc32c(crc32c(crc, data, data_bytes), trailer, pad));

		memcpy(trailer + pad, &sum, sizeof(sum));
	}
	stream_copy(&link->stream, header, header_bytes);
	stream_copy(&link->stream, prefix, prefix_bytes);
	stream_lend(&link->stream, data, data_bytes);
	stream_copy(&link->stream, trailer, pad + FPDU_CRC_BYTES);
	/* siw (Linux 6.12) miscounts a CRC that is split between two TCP segments. */
	if (link->crc)
		stream_end_record(&link->stream);
}

static void send_tagged(struct iwarp_link *link, enum rdmap_opcode opcode, uint32_t stag,
			uint64_t offset, const uint8_t *data, size_t length)
{
	struct fpdu_header header = { .rdmap = RDMAP_VERSION | opcode, .stag = to_be32(stag) };
	size_t room = link->fpdu_bytes - FPDU_TAGGED_BYTES - FPDU_CRC_BYTES, done = 0;

	do {
		size_t step = MIN(length - done, room);

		header.ddp = DDP_TAGGED | DDP_VERSION | (done + step == length ? DDP_LAST : 0);
		header.tagged_offset = to_be64(offset + done);
		send_fpdu(link, &header, NULL, 0, step ? data + done : NULL, step);
		done += step;
	} while (done < length);
}

static void send_untagged(struct iwarp_link *link, enum rdmap_opcode opcode, enum ddp_queue queue,
			  const struct fabric_op *op)
{
	struct fpdu_header header = {
		.rdmap = RDMAP_VERSION | opcode,
		.stag = to_be32(op->invalidate ? op->key : 0),
		.queue = to_be32(queue),
		.msn = to_be32(++link->tx.msn[queue]),
	};
	size_t room = link->fpdu_bytes - FPDU_UNTAGGED_BYTES - FPDU_CRC_BYTES;
	size_t prefix = op->header_length, done = 0;

	do {
		size_t step = MIN(op->length - done, room - prefix);

		header.ddp = DDP_VERSION | (done + step == op->length ? DDP_LAST : 0);
		header.message_offset = to_be32((uint32_t)(op->header_length - prefix + done));
		send_fpdu(link, &header, op->header, prefix,
			  step ? (uint8_t *)op->data + done : NULL, step);
		prefix = 0;
		done += step;
	} while (done < op->length);
}

static void send_read_request(struct iwarp_link *link, struct fabric_op *op)
{
	op->note.position = iwarp_sink_offset(link->tx.msn[DDP_QUEUE_READ] + 1);
	struct rdmap_read_request request = {
		.sink_stag = to_be32(IWARP_SINK_STAG),
		.sink_offset = to_be64(op->note.position),
		.size = to_be32(op->length),
		.source_stag = to_be32(op->key),
		.source_offset = to_be64(op->remote_address),
	};

	send_untagged(link, RDMAP_READ_REQUEST, DDP_QUEUE_READ,
		      &(struct fabric_op){ .header = &request, .header_length = sizeof(request) });
	list_append(&link->tx.reads, &op->note.link);
}

static void op_left(struct stream_note *note, bool sent)
{
	if (sent)
		fabric_finish(container_of(note, struct fabric_op, note));
}

void iwarp_post(struct fabric_conn *conn, struct fabric_op *op)
{
	struct iwarp_link *link = conn->link;

	if (op->kind == FABRIC_READ) {
		send_read_request(link, op);
		return;
	}
	if (op->kind == FABRIC_WRITE)
		send_tagged(link, RDMAP_WRITE, op->key, op->remote_address, op->data, op->length);
	else
		send_untagged(link, op->invalidate ? RDMAP_SEND_INVALIDATE : RDMAP_SEND,
			      DDP_QUEUE_SEND, op);
	op->note.done = op_left;
	stream_notify(&link->stream, &op->note);
}

static void response_left(struct stream_note *note, bool sent)
{
	struct response *response = container_of(note, struct response, note);
	struct iwarp_link *link = response->link;

	if (response->stag)
		iwarp_slot(link, response->stag)->users--;
	link->tx.responses--;
	list_prepend(&link->tx.spare_responses, &note->link);
}

void iwarp_answer_read(struct iwarp_link *link, const struct rdmap_read_request *request,
		       uint8_t *data)
{
	struct response *response = list_pop(&link->tx.spare_responses, struct response, note.link);
	uint32_t size = from_be32(request->size);

	if (!response)
		response = NEW(struct response);
	*response = (struct response){
		.note.done = response_left,
		.link = link,
		.stag = size ? from_be32(request->source_stag) : 0,
	};
	if (size)
		iwarp_slot(link, response->stag)->users++;
	link->tx.responses++;
	send_tagged(link, RDMAP_READ_RESPONSE, from_be32(request->sink_stag),
		    from_be64(request->sink_offset), data, size);
	stream_notify(&link->stream, &response->note);
}

/*
 * A zero-length Write lets the passive side speak. It is repeated while nothing comes back, because
 * a passive siw (Linux 6.12) can overlook what arrives just behind its reply until more follows.
 */
static void nudge(struct timer *timer)
{
	struct iwarp_link *link = container_of(timer, struct iwarp_link, tx.nudge);

	if (link->rx.heard || link->conn->state != FABRIC_LIVE)
		return;
	send_tagged(link, RDMAP_WRITE, 1, 0, NULL, 0); /* Adapters may treat STag 0 specially. */
	if (link->tx.nudges < NUDGES)
		timer_start(link->conn->loop, timer, (uint64_t)NUDGE_MS << 2 * link->tx.nudges++);
}

void iwarp_speak_first(struct iwarp_link *link)
{
	link->tx.nudge.expired = nudge;
	nudge(&link->tx.nudge);
}

void iwarp_terminate(struct iwarp_link *link, enum terminate_reason reason, const char *why)
{
	be32 control = to_be32((uint32_t)reason << 16);

	send_untagged(link, RDMAP_TERMINATE, DDP_QUEUE_TERMINATE,
		      &(struct fabric_op){ .header = &control, .header_length = sizeof(control) });
	stream_halt(&link->stream);
	fabric_fail(link->conn, FABRIC_EV_FAULT, "the peer broke iWARP's rules: %s", why);
}

void iwarp_transmit_free(struct iwarp_link *link)
{
	struct response *response;

	while ((response = list_pop(&link->tx.spare_responses, struct response, note.link)))
		free(response);
}
