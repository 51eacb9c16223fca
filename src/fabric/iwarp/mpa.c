/* MPA connection setup (RFC 5044 section 7.1). After its request and reply, only FPDUs follow. */
#include "fabric/iwarp/link.h"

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

/* How many Reads the peer serves at once. If it does not say, any that serves Reads serves one. */
static unsigned peer_ird(const struct iwarp_link *link)
{
	unsigned ird = depth_of(link->mpa.depths.ird);

	return link->mpa.enhanced && ird != MPA_DEPTH_UNSTATED ? ird : 1;
}

static bool is_peer_to_peer(const struct iwarp_link *link)
{
	return from_be16(link->mpa.depths.ird) & MPA_IRD_PEER_TO_PEER;
}

/* Our choice among the ready-to-receive messages that the peer's frame names. */
static enum mpa_rtr choose_rtr(const struct iwarp_link *link)
{
	unsigned ird = from_be16(link->mpa.depths.ird), ord = from_be16(link->mpa.depths.ord);

	return !is_peer_to_peer(link)	 ? MPA_RTR_NONE
	       : ord & MPA_ORD_RTR_WRITE ? MPA_RTR_WRITE
	       : ord & MPA_ORD_RTR_READ	 ? MPA_RTR_READ
	       : ird & MPA_IRD_RTR_SEND	 ? MPA_RTR_SEND
					 : MPA_RTR_NONE;
}

/* Any `rtr` but MPA_RTR_NONE also sets the flag for peer-to-peer mode. */
static struct mpa_enhanced enhanced_words(unsigned ird, unsigned ord, enum mpa_rtr rtr)
{
	static const struct {
		uint16_t ird, ord;
	} flags[] = {
		[MPA_RTR_WRITE] = { MPA_IRD_PEER_TO_PEER, MPA_ORD_RTR_WRITE },
		[MPA_RTR_READ] = { MPA_IRD_PEER_TO_PEER, MPA_ORD_RTR_READ },
		[MPA_RTR_SEND] = { MPA_IRD_PEER_TO_PEER | MPA_IRD_RTR_SEND, 0 },
	};

	return (struct mpa_enhanced){ to_be16((uint16_t)(flags[rtr].ird | ird)),
				      to_be16((uint16_t)(flags[rtr].ord | ord)) };
}

static void establish(struct iwarp_link *link)
{
	struct fabric_conn *conn = link->conn;

	/* RFC 5044 wants an FPDU to fit a TCP segment, and adapters may rely on that. */
	link->fpdu_bytes = MIN(stream_segment_bytes(&link->stream), FPDU_BYTES_MAX) & ~(size_t)3;
	/* Adapters ask for CRC, and siw (Linux 6.12) miscounts one that two segments share. */
	if (link->crc)
		stream_align_segments(&link->stream);
	conn->send_slots = (int)conn->params.send_depth;
	if (conn->params.region)
		iwarp_expose_region(conn);
	iwarp_expect_fpdu(link);
	fabric_report(conn, FABRIC_EV_ESTABLISHED);
}

static void reply_received(struct iwarp_link *link)
{
	struct fabric_conn *conn = link->conn;
	unsigned ord = depth_of(link->mpa.depths.ord);
	enum mpa_rtr rtr = choose_rtr(link);

	if (link->mpa.frame.flags & MPA_REJECTED) {
		stream_halt(&link->stream);
		fabric_report(conn, FABRIC_EV_REJECTED);
		return;
	}
	if (link->mpa.frame.flags & MPA_MARKERS) {
		refuse_frame(link, "the peer wants MPA markers, which are not supported");
		return;
	}
	conn->read_depth = MIN(conn->params.reads_out, peer_ird(link));
	link->read_limit = conn->params.reads_in;
	establish(link);
	if (ord != MPA_DEPTH_UNSTATED && ord > link->read_limit)
		iwarp_terminate(link, TERMINATE_IRD, "it wants more Reads at once than we offered");
	else if (is_peer_to_peer(link) && rtr == MPA_RTR_NONE)
		iwarp_terminate(link, TERMINATE_NO_MATCHING_RTR,
				"it names no ready-to-receive message");
	else if (rtr == MPA_RTR_READ && !peer_ird(link))
		iwarp_terminate(link, TERMINATE_NO_MATCHING_RTR,
				"it wants a Read as the ready-to-receive message, and serves none");
	else
		iwarp_speak_first(link, rtr);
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
	conn->read_depth = MIN(peer_ird(link), FABRIC_READ_DEPTH_MAX);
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

/*
 * irdma resets a connection that does not ask for peer-to-peer mode. We offer only the Read,
 * because cxgb4 (Linux 6.12), when offered both, prepares for a Write and names the Read in its
 * reply. A peer that names another message gets that one.
 */
void mpa_send_request(struct iwarp_link *link)
{
	const struct fabric_params *params = &link->conn->params;

	send_frame(link, 0,
		   enhanced_words(params->reads_in, MAX(params->reads_out, 1), MPA_RTR_READ),
		   &params->greeting);
	stream_expect(&link->stream, &link->mpa.frame, sizeof(link->mpa.frame), frame_received);
}

/* RFC 6581 section 9.2: if a peer-to-peer request offers nothing, the reply names what we take. */
static enum mpa_rtr rtr_for_reply(const struct iwarp_link *link)
{
	enum mpa_rtr rtr = choose_rtr(link);

	return is_peer_to_peer(link) && rtr == MPA_RTR_NONE ? MPA_RTR_WRITE : rtr;
}

/* RFC 6581 section 9.1: a depth that the request leaves unstated is answered in kind. */
static unsigned answer_depth(be16 requested, unsigned ours)
{
	return depth_of(requested) == MPA_DEPTH_UNSTATED ? MPA_DEPTH_UNSTATED : ours;
}

void mpa_accept(struct fabric_conn *conn)
{
	struct iwarp_link *link = conn->link;
	enum mpa_rtr rtr = rtr_for_reply(link);
	/* Under revision 1, irdma and cxgb4 begin with an empty Read that nobody agreed to. */
	bool begins_with_read = rtr == MPA_RTR_READ || !link->mpa.enhanced;

	link->read_limit = MAX(conn->params.reads_in, begins_with_read ? 1U : 0U);
	link->rx.rtr_send = rtr == MPA_RTR_SEND;
	send_frame(link, 0,
		   enhanced_words(answer_depth(link->mpa.depths.ord, link->read_limit),
				  answer_depth(link->mpa.depths.ird, conn->read_depth), rtr),
		   &conn->params.greeting);
	conn->muted = true; /* RFC 5044 section 7.1.2: the active side sends the first FPDU. */
	establish(link);
}

/* irdma negotiates before it looks at the flag, and drops the reason if that fails. */
void mpa_reject(struct fabric_conn *conn, const struct fabric_private *reason)
{
	enum mpa_rtr rtr = rtr_for_reply(conn->link);

	send_frame(conn->link, MPA_REJECTED, enhanced_words(rtr == MPA_RTR_READ, 0, rtr), reason);
}
