/*
 * An SDP connection and its user, against a peer that sends whatever the input says.
 *
 * Input: 32 bytes to change the Hello with, then steps of { action, length, bytes }.
 */
#include "fuzz.h"
#include "sdp/sdp.h"

#define PEER_RECEIVES 64

enum {
	RAW,
	MESSAGE,
	READ,
	WRITE,
	OFFER,
	RETRACT,
	END,
	ACTIONS
};

static struct sdp_conn sdp;
static struct fabric_conn *peer;
static uint32_t sent, seen;
static uint8_t lent[SDP_ZERO_COPY_MIN];
static struct fabric_window window;

static void changed(struct sdp_conn *unused)
{
	assert(queue_filled(&sdp.user_in) >= 0 && queue_room(&sdp.user_out) >= 0);
	assert(sdp.source.taken_bytes <= sizeof(lent));
}

static void requested(struct fabric_conn *conn)
{
	sdp_accept(&sdp, conn);
}

static void established(struct fabric_conn *conn)
{
	window = (struct fabric_window){ lent, sizeof(lent), .readable = true };
	fabric_expose(conn, &window);
}

static void received(struct fabric_conn *conn, struct fabric_message *message)
{
	seen++;
	fabric_release(conn, message);
}

static void closing(struct fabric_conn *conn)
{
	peer = NULL;
}

/* The header is valid apart from its kind, so that the receiver looks at the body. */
static void send_message(bool raw, const uint8_t *bytes, size_t length)
{
	static struct fabric_op op;
	static struct sdp_header header;
	static uint8_t body[UINT8_MAX];

	memcpy(body, bytes, length);
	header = (struct sdp_header){ body[0],
				      body[1],
				      to_be16(PEER_RECEIVES),
				      to_be32((uint32_t)(sizeof(header) + length)),
				      to_be32(++sent),
				      to_be32(seen) };
	if (header.id == SDP_SOURCE_AVAILABLE && (header.flags & 0x80))
		*(struct sdp_source *)body =
			(struct sdp_source){ to_be32(100U * body[2]), to_be32(window.key),
					     to_be64(window.address) };
	op = (struct fabric_op){ .header = &header,
				 .header_length = raw ? 0 : sizeof(header),
				 .data = body,
				 .length = (uint32_t)length };
	fabric_send(peer, &op);
}

static void act(int action, const uint8_t *bytes, size_t length)
{
	bool may_write = sdp.source.state == SOURCE_IDLE && !sdp.words[1].ended;

	if (action <= MESSAGE)
		send_message(action == RAW, bytes, length);
	else if (action == READ)
		queue_consume(&sdp.user_in, (size_t)queue_filled(&sdp.user_in));
	else if (action == WRITE && may_write)
		queue_publish(&sdp.user_out, MIN(200 * length, (size_t)queue_room(&sdp.user_out)));
	else if (action == OFFER && may_write)
		sdp_offer(&sdp, lent, sizeof(lent));
	else if (action == RETRACT)
		sdp_retract(&sdp);
	else if (action == END)
		sdp.words[1].ended = true;
	sdp_pump(&sdp);
	fuzz_run_target();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct fabric_conn_ops ops = { established, received, closing, closing, NULL };
	struct fabric_params params = {
		&ops, NULL, PEER_RECEIVES, 64 * KIB, 4, 4, .exposes = true
	};
	struct sdp_hello hello = { .header.buffers = to_be16(PEER_RECEIVES),
				   .version = SDP_VERSION,
				   .additions = SDP_ZERO_COPY,
				   .max_adverts = 1,
				   .receive_bytes = to_be32(32 * KIB) };
	size_t at = size && !data[0] ? SDP_SHORT_HELLO_BYTES : 0;

	if (size <= at)
		return 0;
	fabric_private_set(&params.greeting, &hello, sizeof(hello));
	for (size_t i = 1; i < at; i++)
		params.greeting.data[i] ^= data[i];
	sdp = (struct sdp_conn){ .changed = changed };
	sent = seen = 0;
	fuzz_begin(FUZZ_FABRIC);
	peer = fuzz_connect(requested, &params);
	fuzz_run_target();
	for (; peer && sdp.established && at + 2 <= size && data[at + 1] <= size - at - 2;
	     at += 2 + data[at + 1])
		act(data[at] % ACTIONS, data + at + 2, data[at + 1]);
	if (sdp.memory.data)
		sdp_close(&sdp, size % 2);
	fuzz_run_target();
	if (peer)
		fabric_close(peer);
	fuzz_end();
	assert(!sdp.conn);
	sdp_destroy(&sdp);
	return 0;
}
