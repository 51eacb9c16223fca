/* MPA connection setup (RFC 5044 section 7.1). After its request and reply, only FPDUs follow. */
#include "fabric/iwarp/link.h"

#define FPDU_BYTES_MAX 65532

static_assert(MPA_PRIVATE_MAX <= FABRIC_PRIVATE_MAX, "private data is received in place");

static void refuse_frame(struct iwarp_link *link, const char *why)
{
	stream_halt(&link->stream);
	fabric_fail(link->conn, FABRIC_EV_CONNECT_ERROR, "%s", why);
}

/* The frame goes in a TCP segment of its own, or siw fails the connection. */
static void send_frame(struct iwarp_link *link, uint8_t flags, struct mpa_enhanced depths,
		       const struct fabric_private *private)
{
	bool active = link->conn->active, enhanced = active || link->mpa.enhanced;
	size_t depths_bytes = enhanced ? sizeof(depths) : 0;
	struct mpa_frame frame = {
		.flags = flags | (link->crc ? MPA_CRC : 0) | (enhanced ? MPA_ENHANCED : 0),
		.revision = active ? 2 : MIN(link->mpa.frame.revision, 2),
		.private_data_length = to_be16((uint16_t)(depths_bytes + private->length)),
	};

	memcpy(frame.key, active ? MPA_KEY_REQUEST : MPA_KEY_REPLY, sizeof(frame.key));
	stream_copy(&link->stream, &frame, sizeof(frame));
	stream_copy(&link->stream, &depths, depths_bytes);
	stream_copy(&link->stream, private->data, private->length);
	stream_end_record(&link->stream);
}

static unsigned depth_of(be16 word)
{
	return from_be16(word) & MPA_DEPTH_MASK;
}

static void establish(struct iwarp_link *link)
{
	struct fabric_conn *conn = link->conn;

	/* RFC 5044 wants an FPDU to fit a TCP segment, and adapters may rely on that. */
	link->fpdu_bytes = MIN(stream_segment_bytes(&link->stream), FPDU_BYTES_MAX) & ~(size_t)3;
	conn->send_slots = conn->params.send_depth;
	if (conn->params.region)
		iwarp_expose_region(conn);
	iwarp_expect_fpdu(link);
	fabric_report(conn, FABRIC_EV_ESTABLISHED);
}

static void reply_received(struct iwarp_link *link)
{
	struct fabric_conn *conn = link->conn;

	if (link->mpa.frame.flags & MPA_REJECTED) {
		stream_halt(&link->stream);
		fabric_report(conn, FABRIC_EV_REJECTED);
		return;
	}
	if (link->mpa.frame.flags & MPA_MARKERS) {
		refuse_frame(link, "the peer wants MPA markers, which are not supported");
		return;
	}
	/* Revision 1 carries no depths. Any peer that serves Reads at all serves one. */
	conn->read_depth = MIN(conn->params.reads_out,
			       link->mpa.enhanced ? depth_of(link->mpa.depths.ird) : 1);
	link->read_limit = conn->params.reads_in;
	establish(link);
	if (link->mpa.enhanced && depth_of(link->mpa.depths.ord) > link->read_limit)
		iwarp_terminate(link, TERMINATE_IRD, "it wants more Reads at once than we offered");
	else
		iwarp_speak_first(link);
}

static void request_received(struct iwarp_link *link)
{
	static const struct fabric_private nothing;
	struct fabric_conn *conn = link->conn;

	if (link->mpa.frame.flags & MPA_MARKERS) {
		mpa_reject(conn, &nothing);
		refuse_frame(link, "the peer wants MPA markers, which are not supported");
		return;
	}
	conn->read_depth =
		link->mpa.enhanced ? MIN(depth_of(link->mpa.depths.ird), FABRIC_READ_DEPTH_MAX) : 1;
	stream_halt(&link->stream); /* Input resumes in mpa_accept(). */
	fabric_report(conn, FABRIC_EV_REQUEST);
}

static void private_data_received(struct stream *stream)
{
	struct iwarp_link *link = link_of(stream);
	struct fabric_private *greeting = &link->conn->greeting;

	if (link->mpa.enhanced) {
		greeting->length -= sizeof(link->mpa.depths);
		memcpy(&link->mpa.depths, greeting->data, sizeof(link->mpa.depths));
		memmove(greeting->data, greeting->data + sizeof(link->mpa.depths),
			greeting->length);
	}
	link->crc |= link->mpa.frame.flags & MPA_CRC;
	if (link->conn->active)
		reply_received(link);
	else
		request_received(link);
}

static void frame_received(struct stream *stream)
{
	struct iwarp_link *link = link_of(stream);
	struct fabric_conn *conn = link->conn;
	const struct mpa_frame *frame = &link->mpa.frame;
	size_t length = from_be16(frame->private_data_length);
	const char *key = conn->active ? MPA_KEY_REPLY : MPA_KEY_REQUEST;

	link->mpa.enhanced = frame->revision >= 2 && (frame->flags & MPA_ENHANCED);
	if (memcmp(frame->key, key, sizeof(frame->key)) != 0) {
		refuse_frame(link, "the peer does not speak iWARP on this port");
	} else if (frame->revision < 1 || frame->revision > 2) {
		refuse_frame(link, "the peer's MPA revision is neither 1 nor 2");
	} else if (length > MPA_PRIVATE_MAX ||
		   (link->mpa.enhanced && length < sizeof(link->mpa.depths))) {
		refuse_frame(link, "the peer's MPA private data has an impossible length");
	} else {
		conn->greeting.length = length;
		if (length)
			stream_expect(stream, conn->greeting.data, length, private_data_received);
		else
			private_data_received(stream);
	}
}

void mpa_await_request(struct iwarp_link *link)
{
	stream_expect(&link->stream, &link->mpa.frame, sizeof(link->mpa.frame), frame_received);
}

void mpa_send_request(struct iwarp_link *link)
{
	const struct fabric_params *params = &link->conn->params;
	struct mpa_enhanced depths = {
		.ird = to_be16((uint16_t)params->reads_in),
		.ord = to_be16((uint16_t)params->reads_out),
	};

	send_frame(link, 0, depths, &params->greeting);
	stream_expect(&link->stream, &link->mpa.frame, sizeof(link->mpa.frame), frame_received);
}

void mpa_accept(struct fabric_conn *conn)
{
	struct iwarp_link *link = conn->link;
	unsigned offered_ird = from_be16(link->mpa.depths.ird);
	unsigned offered_ord = from_be16(link->mpa.depths.ord);
	unsigned ird_flags = offered_ird & MPA_IRD_PEER_TO_PEER, ord_flags = 0;

	link->read_limit = conn->params.reads_in;
	/* RFC 6581 section 9.2: pick the message by which the peer will say that it is ready. */
	if (ird_flags && (offered_ord & MPA_ORD_RTR_WRITE)) {
		ord_flags = MPA_ORD_RTR_WRITE;
	} else if (ird_flags && (offered_ord & MPA_ORD_RTR_READ)) {
		ord_flags = MPA_ORD_RTR_READ;
		link->read_limit = MAX(link->read_limit, 1);
	} else if (ird_flags) {
		ird_flags |= MPA_IRD_RTR_SEND;
		link->rx.rtr_send = true;
	}
	struct mpa_enhanced depths = {
		.ird = to_be16((uint16_t)(ird_flags | link->read_limit)),
		.ord = to_be16((uint16_t)(ord_flags | conn->read_depth)),
	};
	send_frame(link, 0, depths, &conn->params.greeting);
	conn->muted = true; /* RFC 5044 section 7.1.2: the active side sends the first FPDU. */
	establish(link);
}

void mpa_reject(struct fabric_conn *conn, const struct fabric_private *reason)
{
	send_frame(conn->link, MPA_REJECTED, (struct mpa_enhanced){ 0 }, reason);
}
