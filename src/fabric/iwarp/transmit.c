/* Turns messages into FPDUs. Messages never interleave, because siw allows little of that. */
#include "base/crc32c.h"
#include "fabric/iwarp/link.h"

/* A message of up to this size is never cut. That covers Read Requests and Terminates. */
#define UNCUT_BYTES_MAX 64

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
}

/*
 * How many of a message's `left` bytes its next FPDU takes, behind `front` bytes of header. On an
 * aligned stream the FPDU is cut to fill its TCP segment, so that one send can hold many segments
 * and each still begins with an FPDU.
 */
static size_t next_step(struct iwarp_link *link, size_t front, size_t left)
{
	size_t overhead = front + FPDU_CRC_BYTES;
	size_t least = overhead + (left <= UNCUT_BYTES_MAX ? left : 4);
	size_t room = stream_segment_room(&link->stream, least + fpdu_pad_bytes(least));
	size_t step = MIN(left, (MIN(room, link->fpdu_bytes) & ~(size_t)3) - overhead);

	/*
	 * TCP's options can shorten segments by some multiple of 4. A cut between a pad and its CRC
	 * would mislead siw, so a padded FPDU starts a segment, where it is least likely to be cut.
	 */
	if (link->crc && fpdu_pad_bytes(front + step))
		stream_end_record(&link->stream);
	return step;
}

static void send_tagged(struct iwarp_link *link, enum rdmap_opcode opcode, uint32_t stag,
			uint64_t offset, const uint8_t *data, size_t length)
{
	struct fpdu_header header = { .rdmap = RDMAP_VERSION | opcode, .stag = to_be32(stag) };
	size_t done = 0;

	do {
		size_t step = next_step(link, FPDU_TAGGED_BYTES, length - done);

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
	size_t length = (size_t)op->header_length + op->length, done = 0;

	do {
		size_t step = next_step(link, FPDU_UNTAGGED_BYTES, length - done);
		size_t prefix = done < op->header_length ? MIN(step, op->header_length - done) : 0;

		header.ddp = DDP_VERSION | (done + step == length ? DDP_LAST : 0);
		header.message_offset = to_be32((uint32_t)done);
		send_fpdu(link, &header, prefix ? (const uint8_t *)op->header + done : NULL, prefix,
			  step > prefix ? (uint8_t *)op->data + (done + prefix - op->header_length)
					: NULL,
			  step - prefix);
		done += step;
	} while (done < length);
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

void iwarp_finish_read(struct iwarp_link *link)
{
	struct fabric_op *op = list_pop(&link->tx.reads, struct fabric_op, note.link);

	if (op != &link->tx.rtr_read) {
		fabric_finish(op);
		return;
	}
	while ((op = list_pop(&link->tx.held_reads, struct fabric_op, note.link)))
		send_read_request(link, op);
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
		if (list_linked(&link->tx.rtr_read.note.link))
			list_append(&link->tx.held_reads, &op->note.link);
		else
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

static void send_empty_write(struct fabric_conn *conn)
{
	send_tagged(conn->link, RDMAP_WRITE, EMPTY_STAG, 0, NULL, 0);
}

/* Outside peer-to-peer mode an empty Write goes first too, since it lets the passive side speak. */
void iwarp_speak_first(struct iwarp_link *link, enum mpa_rtr rtr)
{
	if (link->conn->state != FABRIC_LIVE)
		return;
	if (rtr == MPA_RTR_READ) {
		link->tx.rtr_read.key = EMPTY_STAG;
		send_read_request(link, &link->tx.rtr_read);
	} else if (rtr == MPA_RTR_SEND) {
		send_untagged(link, RDMAP_SEND, DDP_QUEUE_SEND, &(struct fabric_op){ 0 });
	} else {
		send_empty_write(link->conn);
	}
	stream_end_record(&link->stream);
	fabric_nudger_start(&link->tx.nudger, link->conn, send_empty_write);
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
