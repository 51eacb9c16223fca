/* Large writes by SrcAvail: the sink reads the source's own buffer into its receive queue. */
#include "sdp/core.h"

/* After this long without progress, the SrcAvail is cancelled and the bytes are buffered. */
#define PATIENCE_MS 50
#define RETRACT_MS 5000
#define READ_BYTES_MIN (32 * KIB)
#define READ_BYTES_MAX (256 * KIB)

bool sdp_sink_offered(struct sdp_conn *sdp, const struct sdp_source *source, size_t inline_bytes)
{
	if (from_be32(source->length) < inline_bytes || sdp->sink.unreported_bytes)
		return false;
	sdp->sink.key = from_be32(source->key);
	sdp->sink.address = from_be64(source->address) + inline_bytes;
	sdp->sink.left_bytes = from_be32(source->length) - (uint32_t)inline_bytes;
	sdp->sink.declining = sdp->sink.left_bytes && !sdp->conn->read_depth;
	return true;
}

static void have_read(struct fabric_op *op, int status)
{
	struct sdp_conn *sdp = container_of(op, struct sdp_conn, sink.read);

	sdp->sink.reading = false;
	if (status)
		return;
	queue_publish(&sdp->in, op->length);
	sdp->sink.address += op->length;
	sdp->sink.left_bytes -= op->length;
	sdp->sink.unreported_bytes += op->length;
	sdp_pump(sdp);
	sdp->changed(sdp);
}

void sdp_sink_pump(struct sdp_conn *sdp)
{
	if (sdp->sink.reading)
		return;
	if (sdp->sink.unreported_bytes && sdp_can_send(sdp, SDP_CONTROL_CREDITS)) {
		be32 bytes = to_be32(sdp->sink.unreported_bytes);

		sdp->sink.unreported_bytes = 0;
		sdp_send_control(sdp, SDP_READ_COMPLETE, &bytes, sizeof(bytes));
	}
	if (!sdp->sink.left_bytes)
		return;
	if (sdp->sink.declining) {
		if (!sdp->sink.unreported_bytes && sdp_can_send(sdp, SDP_CONTROL_CREDITS)) {
			sdp->sink.left_bytes = 0;
			sdp_send_control(sdp, SDP_SEND_SMALL, NULL, 0);
		}
		return;
	}

	size_t length =
		MIN((size_t)queue_room(&sdp->in), MIN(sdp->sink.left_bytes, READ_BYTES_MAX));

	if (sdp->rx.held_count || length < MIN(sdp->sink.left_bytes, READ_BYTES_MIN))
		return;

	void *data = queue_span(&sdp->in, sdp->in.at, &length);

	sdp->sink.read = (struct fabric_op){ .data = data,
					     .length = (uint32_t)length,
					     .remote_address = sdp->sink.address,
					     .key = sdp->sink.key,
					     .done = have_read };
	sdp->sink.reading = true;
	fabric_read(sdp->conn, &sdp->sink.read);
}

static bool offer_stands(const struct sdp_conn *sdp)
{
	return sdp->source.state != SOURCE_IDLE && sdp->source.state != SOURCE_STUCK;
}

static void source_timed_out(struct timer *timer)
{
	struct sdp_conn *sdp = container_of(timer, struct sdp_conn, source.patience);

	if (sdp->source.urgent) {
		sdp_reset(sdp, "it did not let go of a buffer");
		return;
	}
	sdp->source.state = SOURCE_CANCELLING;
	sdp_pump(sdp);
}

bool sdp_offer(struct sdp_conn *sdp, const void *data, size_t length)
{
	struct fabric_window *window = &sdp->source.window;
	struct {
		struct sdp_source source;
		uint8_t first[SDP_INLINE_BYTES];
	} body;

	if (!sdp->tx.zero_copy || length < SDP_ZERO_COPY_MIN || sdp->source.state != SOURCE_IDLE ||
	    sdp->tx.position != sdp->user_out.at || !sdp_can_send(sdp, sdp->tx.data_credits))
		return false;
	*window = (struct fabric_window){ (void *)data, (uint32_t)MIN(length, SDP_ZERO_COPY_MAX),
					  .readable = true, .optional = true };
	fabric_expose(sdp->conn, window);
	sdp->tx.zero_copy = window->key; /* After one failed registration, stop trying. */
	if (!window->key)
		return false;
	body.source = (struct sdp_source){ to_be32(window->length), to_be32(window->key),
					   to_be64(window->address) };
	memcpy(body.first, data, sizeof(body.first));
	sdp_send_control(sdp, SDP_SOURCE_AVAILABLE, &body, sizeof(body));
	sdp->source.state = SOURCE_OFFERED;
	sdp->source.sequence = sdp->tx.sequence;
	sdp->source.taken_bytes = sizeof(body.first);
	sdp->source.urgent = false;
	sdp->source.patience.expired = source_timed_out;
	timer_start(sdp->conn->loop, &sdp->source.patience, PATIENCE_MS);
	return true;
}

void sdp_retract(struct sdp_conn *sdp)
{
	if (!offer_stands(sdp) || sdp->source.urgent || sdp->over)
		return;
	if (sdp->source.state == SOURCE_OFFERED)
		sdp->source.state = SOURCE_CANCELLING;
	sdp->source.urgent = true;
	timer_start(sdp->conn->loop, &sdp->source.patience, RETRACT_MS);
	sdp_pump(sdp);
}

void sdp_source_pump(struct sdp_conn *sdp)
{
	if (sdp->source.state == SOURCE_CANCELLING && sdp_can_send(sdp, SDP_CONTROL_CREDITS)) {
		sdp->source.state = SOURCE_CANCELLED;
		sdp_send_control(sdp, SDP_SOURCE_CANCEL, NULL, 0);
	}
}

bool sdp_source_answered(struct sdp_conn *sdp, const struct sdp_header *header, uint32_t bytes)
{
	struct fabric_window *window = &sdp->source.window;

	/* It answers an earlier SrcAvail. */
	if (!offer_stands(sdp) ||
	    !sdp_sequence_reached(from_be32(header->acknowledged), sdp->source.sequence))
		return true;
	if (header->id == SDP_READ_COMPLETE) {
		if (bytes > window->length - sdp->source.taken_bytes)
			return false;
		sdp->source.taken_bytes += bytes;
		if (sdp->source.state == SOURCE_OFFERED)
			timer_start(sdp->conn->loop, &sdp->source.patience, PATIENCE_MS);
		if (sdp->source.taken_bytes < window->length)
			return true;
	}
	timer_stop(&sdp->source.patience);
	sdp->source.state = fabric_withdraw(sdp->conn, window) ? SOURCE_IDLE : SOURCE_STUCK;
	return true;
}
