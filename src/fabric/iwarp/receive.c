/*
 * Takes FPDUs apart. A header is checked before its payload gets a place, and a message takes
 * effect only after its trailer, so a bad CRC spoils nothing that the protocol will look at.
 */
#include "base/crc32c.h"
#include "fabric/iwarp/link.h"

/* A received Send, with its buffer. */
struct message {
	struct fabric_message public;
	uint8_t data[] __attribute__((aligned(16)));
};

static enum rdmap_opcode opcode_of(const struct iwarp_link *link)
{
	return link->rx.header.rdmap & RDMAP_OPCODE_MASK;
}

static bool is_last(const struct iwarp_link *link)
{
	return link->rx.header.ddp & DDP_LAST;
}

static bool violation(struct iwarp_link *link, enum terminate_reason reason, const char *why)
{
	iwarp_terminate(link, reason, why);
	return false;
}

/* The memory that a range of an STag names. On a violation, terminates and returns NULL. */
static uint8_t *locate(struct iwarp_link *link, uint32_t stag, uint64_t address, size_t length,
		       bool write)
{
	struct iwarp_slot *slot = iwarp_slot(link, stag);

	if (!slot || !slot->valid)
		violation(link, write ? TERMINATE_STAG : TERMINATE_READ_STAG, "an unknown STag");
	else if (!(write ? slot->window.writable : slot->window.readable))
		violation(link, TERMINATE_ACCESS, "an access that the STag does not allow");
	else if (!range_within(address - slot->window.address, length, slot->window.length))
		violation(link, write ? TERMINATE_BOUNDS : TERMINATE_READ_BOUNDS,
			  "an access outside the STag's range");
	else
		return (uint8_t *)slot->window.data + (address - slot->window.address);
	return NULL;
}

static void finish_write(struct iwarp_link *link)
{
	if (link->rx.payload_bytes)
		iwarp_slot(link, link->rx.placing)->users--;
}

static bool begin_write(struct iwarp_link *link)
{
	link->rx.finish = finish_write;
	if (!link->rx.payload_bytes)
		return true;
	link->rx.placing = from_be32(link->rx.header.stag);
	link->rx.payload = locate(link, link->rx.placing, from_be64(link->rx.header.tagged_offset),
				  link->rx.payload_bytes, true);
	if (!link->rx.payload)
		return false;
	iwarp_slot(link, link->rx.placing)->users++;
	return true;
}

static void finish_read_response(struct iwarp_link *link)
{
	link->rx.response_bytes += (uint32_t)link->rx.payload_bytes;
	if (!is_last(link))
		return;
	link->rx.response_bytes = 0;
	if (link->conn->orphans == 1) {
		free(link->rx.dropped);
		link->rx.dropped = NULL;
	}
	iwarp_finish_read(link);
}

static bool begin_read_response(struct iwarp_link *link)
{
	struct fabric_op *op = list_first(&link->tx.reads, struct fabric_op, note.link);
	size_t at = link->rx.response_bytes, end = at + link->rx.payload_bytes;

	if (!op || from_be32(link->rx.header.stag) != IWARP_SINK_STAG)
		return violation(link, TERMINATE_STAG, "a Read Response that answers no Read");
	if (from_be64(link->rx.header.tagged_offset) != op->note.position + at ||
	    end > op->length || (is_last(link) && end != op->length))
		return violation(link, TERMINATE_BOUNDS,
				 "a Read Response that does not fit its Read");
	if (!link->conn->orphans)
		link->rx.payload = op->length ? (uint8_t *)op->data + at : NULL;
	else if (link->rx.dropped)
		link->rx.payload = link->rx.dropped;
	else
		link->rx.payload = link->rx.dropped = must(malloc(UINT16_MAX));
	link->rx.finish = finish_read_response;
	return true;
}

static void finish_read_request(struct iwarp_link *link)
{
	const struct rdmap_read_request *request = &link->rx.read;
	uint32_t size = from_be32(request->size);
	uint8_t *data = NULL;

	if (link->tx.responses >= link->read_limit) {
		violation(link, TERMINATE_NO_BUFFER, "more Reads at once than were agreed");
		return;
	}
	if (size)
		data = locate(link, from_be32(request->source_stag),
			      from_be64(request->source_offset), size, false);
	if (data || !size)
		iwarp_answer_read(link, request, data);
}

static bool begin_read_request(struct iwarp_link *link)
{
	if (link->rx.payload_bytes != sizeof(link->rx.read) || !is_last(link) ||
	    from_be32(link->rx.header.message_offset))
		return violation(link, TERMINATE_UNSPECIFIED, "a Read Request of the wrong size");
	link->rx.payload = (uint8_t *)&link->rx.read;
	link->rx.finish = finish_read_request;
	return true;
}

static void finish_send(struct iwarp_link *link)
{
	struct fabric_message *message = link->rx.message;
	enum rdmap_opcode opcode = opcode_of(link);

	message->length += (uint32_t)link->rx.payload_bytes;
	if (!is_last(link))
		return;
	if (opcode == RDMAP_SEND_INVALIDATE || opcode == RDMAP_SEND_SOLICITED_INVALIDATE) {
		struct iwarp_slot *slot = iwarp_slot(link, from_be32(link->rx.header.stag));

		if (!slot) {
			violation(link, TERMINATE_CANNOT_INVALIDATE,
				  "an unknown STag to invalidate");
			return;
		}
		slot->valid = false;
	}
	bool only_ready = link->rx.rtr_send && !message->length;
	link->rx.rtr_send = false;
	link->rx.message = NULL;
	if (only_ready)
		iwarp_release(link->conn, message);
	else
		fabric_deliver(link->conn, message);
}

/* Buffers are made as they are needed, so a quiet connection has one or two. */
struct fabric_message *iwarp_take_message(struct fabric_conn *conn)
{
	struct iwarp_link *link = conn->link;
	struct message *message = list_pop(&link->rx.spare_messages, struct message, public.link);

	if (!message)
		message = must(malloc(sizeof(*message) + conn->params.receive_bytes));
	message->public = (struct fabric_message){ .data = message->data };
	return &message->public;
}

void iwarp_release(struct fabric_conn *conn, struct fabric_message *message)
{
	list_prepend(&((struct iwarp_link *)conn->link)->rx.spare_messages, &message->link);
}

static bool begin_send(struct iwarp_link *link)
{
	struct fabric_conn *conn = link->conn;

	if (!link->rx.message && conn->messages_held == conn->params.receive_depth)
		return violation(link, TERMINATE_NO_BUFFER, "a Send with no receive left for it");
	if (!link->rx.message)
		link->rx.message = iwarp_take_message(conn);

	struct fabric_message *message = link->rx.message;
	if (from_be32(link->rx.header.message_offset) != message->length)
		return violation(link, TERMINATE_OFFSET, "a gap or an overlap in a Send");
	if (!range_within(message->length, link->rx.payload_bytes, conn->params.receive_bytes))
		return violation(link, TERMINATE_TOO_LONG, "a Send longer than the receive");
	link->rx.payload = message->data + message->length;
	link->rx.finish = finish_send;
	return true;
}

static void finish_terminate(struct iwarp_link *link)
{
	/* Shown as raw bytes, because siw swaps the two halves of the first byte. */
	fabric_fail(link->conn, FABRIC_EV_FAULT, "the peer sent an iWARP Terminate (%02x %02x)",
		    link->rx.terminate[0], link->rx.terminate[1]);
}

static bool begin_terminate(struct iwarp_link *link)
{
	if (link->rx.payload_bytes > sizeof(link->rx.terminate))
		return violation(link, TERMINATE_TOO_LONG, "an overlong Terminate");
	memset(link->rx.terminate, 0, sizeof(link->rx.terminate));
	link->rx.payload = link->rx.terminate;
	link->rx.finish = finish_terminate;
	return true;
}

/* `begin` says where the payload goes and what then happens, or ends the connection. */
static const struct {
	bool (*begin)(struct iwarp_link *link);
	bool tagged;
	enum ddp_queue queue;
} kinds[RDMAP_OPCODE_MASK + 1] = {
	[RDMAP_WRITE] = { begin_write, true, 0 },
	[RDMAP_READ_REQUEST] = { begin_read_request, false, DDP_QUEUE_READ },
	[RDMAP_READ_RESPONSE] = { begin_read_response, true, 0 },
	[RDMAP_SEND... RDMAP_SEND_SOLICITED_INVALIDATE] = { begin_send, false, DDP_QUEUE_SEND },
	[RDMAP_TERMINATE] = { begin_terminate, false, DDP_QUEUE_TERMINATE },
};

/* Sends a Terminate if a check fails. RFC 5041 section 7.2 has the DDP error numbers. */
static bool check_header(struct iwarp_link *link)
{
	const struct fpdu_header *header = &link->rx.header;
	bool tagged = header->ddp & DDP_TAGGED;
	size_t length = from_be16(header->length) + FPDU_LENGTH_BYTES;
	enum rdmap_opcode opcode = opcode_of(link);
	enum ddp_queue queue = kinds[opcode].queue;

	if (length < fpdu_header_bytes(header))
		return violation(link, TERMINATE_LENGTH, "an FPDU shorter than its header");
	link->rx.payload_bytes = length - fpdu_header_bytes(header);
	if ((header->ddp & DDP_VERSION_MASK) != DDP_VERSION)
		return violation(link,
				 tagged ? TERMINATE_TAGGED_VERSION : TERMINATE_UNTAGGED_VERSION,
				 "an unknown DDP version");
	if ((header->rdmap & RDMAP_VERSION_MASK) != RDMAP_VERSION)
		return violation(link, TERMINATE_RDMAP_VERSION, "an unknown RDMAP version");
	if (!kinds[opcode].begin || kinds[opcode].tagged != tagged)
		return violation(link, TERMINATE_OPCODE, "an unknown opcode");
	if (tagged || opcode == RDMAP_TERMINATE)
		return true;
	if (from_be32(header->queue) != queue)
		return violation(link, TERMINATE_QUEUE, "a message on the wrong queue");
	if (from_be32(header->msn) != link->rx.msn[queue] + 1)
		return violation(link, TERMINATE_MSN, "a message out of sequence");
	link->rx.msn[queue] += is_last(link);
	return true;
}

static bool crc_matches(const struct iwarp_link *link)
{
	size_t pad = fpdu_pad_bytes(link->rx.payload_bytes);
	uint32_t crc = crc32c(0, &link->rx.header, fpdu_header_bytes(&link->rx.header));
	le32 sent;

	crc = crc32c(crc32c(crc, link->rx.payload, link->rx.payload_bytes), link->rx.trailer, pad);
	memcpy(&sent, link->rx.trailer + pad, sizeof(sent));
	return crc == from_le32(sent);
}

static void trailer_received(struct stream *stream)
{
	struct iwarp_link *link = link_of(stream);

	if (link->crc && !crc_matches(link)) {
		violation(link, TERMINATE_CRC, "a wrong CRC");
		return;
	}
	if (!link->rx.heard) {
		link->rx.heard = true;
		timer_stop(&link->tx.nudger.timer);
		fabric_unmute(link->conn);
	}
	link->rx.finish(link);
	iwarp_expect_fpdu(link);
}

static void payload_received(struct stream *stream)
{
	struct iwarp_link *link = link_of(stream);

	stream_expect(stream, link->rx.trailer,
		      fpdu_pad_bytes(link->rx.payload_bytes) + FPDU_CRC_BYTES, trailer_received);
}

static void header_received(struct stream *stream)
{
	struct iwarp_link *link = link_of(stream);

	if (!check_header(link) || !kinds[opcode_of(link)].begin(link))
		return;
	if (link->rx.payload_bytes)
		stream_expect(stream, link->rx.payload, link->rx.payload_bytes, payload_received);
	else
		payload_received(stream);
}

static void short_header_received(struct stream *stream)
{
	struct iwarp_link *link = link_of(stream);

	if (link->rx.header.ddp & DDP_TAGGED)
		header_received(stream);
	else
		stream_expect(stream, &link->rx.header.message_offset,
			      sizeof(link->rx.header.message_offset), header_received);
}

void iwarp_expect_fpdu(struct iwarp_link *link)
{
	if (link->conn->state == FABRIC_DRAINING)
		stream_halt(&link->stream);
	else
		stream_expect(&link->stream, &link->rx.header, FPDU_TAGGED_BYTES,
			      short_header_received);
}

void iwarp_unfinished_fpdu(const struct iwarp_link *link, struct iovec parts[3],
			   uint32_t msn[DDP_QUEUE_COUNT])
{
	const struct stream *stream = &link->stream;
	bool in_trailer = stream->filled == trailer_received;

	parts[0] = (struct iovec){ (void *)&link->rx.header, 0 };
	parts[1] = (struct iovec){ link->rx.payload, 0 };
	parts[2] = (struct iovec){ (void *)link->rx.trailer, 0 };
	memcpy(msn, link->rx.msn, sizeof(link->rx.msn));
	if (!in_trailer && stream->filled != payload_received) {
		parts[0].iov_len = (size_t)(stream->input - (const uint8_t *)&link->rx.header);
		return;
	}
	parts[0].iov_len = fpdu_header_bytes(&link->rx.header);
	parts[1].iov_len = link->rx.payload_bytes - (in_trailer ? 0 : stream->input_left);
	parts[2].iov_len = in_trailer ? (size_t)(stream->input - link->rx.trailer) : 0;
	if (!kinds[opcode_of(link)].tagged && opcode_of(link) != RDMAP_TERMINATE)
		msn[kinds[opcode_of(link)].queue] -= is_last(link);
}

void iwarp_receive_free(struct iwarp_link *link)
{
	struct message *message;

	if (link->rx.message)
		iwarp_release(link->conn, link->rx.message);
	while ((message = list_pop(&link->rx.spare_messages, struct message, public.link)))
		free(message);
	free(link->rx.dropped);
}
