/*
 * The embedded iWARP in an upgrade. Its state is saved as of the last whole FPDU. What has come of
 * the next goes back into the stream, and what we owe the peer is in the stream's output already.
 */
#include "fabric/iwarp/link.h"

#define WHAT "an iWARP connection"
#define FPDU_BYTES_MIN 256

static void iwarp_pause(struct fabric_conn *conn)
{
	stream_hold(&((struct iwarp_link *)conn->link)->stream);
}

static bool is_at_rest(const struct fabric_conn *conn)
{
	return !((const struct iwarp_link *)conn->link)->tx.responses;
}

static void resume(struct fabric_conn *conn)
{
	stream_release(&((struct iwarp_link *)conn->link)->stream);
}

static json_t *save_reads(const struct iwarp_link *link)
{
	json_t *reads = list_empty(&link->tx.reads) ? NULL : json_array();

	list_for_each (op, &link->tx.reads, struct fabric_op, note.link)
		json_array_append_new(
			reads, json_pack("[I, I]", (json_int_t)op->key, (json_int_t)op->length));
	return reads;
}

static json_t *save(const struct fabric_conn *conn, struct handover *handover)
{
	const struct iwarp_link *link = conn->link;
	const struct fabric_message *send = link->rx.message;
	struct iovec unfinished[3];
	uint32_t received[DDP_QUEUE_COUNT];

	iwarp_unfinished_fpdu(link, unfinished, received);

	json_t *saved = must(json_pack(
		"{s:o, s:i, s:[I, I, I, I], s:o*, s:o*}", "stream",
		stream_save(&link->stream, unfinished, ARRAY_SIZE(unfinished), handover),
		"fpdu_bytes", (int)link->fpdu_bytes, "msn", (json_int_t)received[DDP_QUEUE_SEND],
		(json_int_t)received[DDP_QUEUE_READ], (json_int_t)link->tx.msn[DDP_QUEUE_SEND],
		(json_int_t)link->tx.msn[DDP_QUEUE_READ], "send",
		send ? handover_put_data(handover, send->data, send->length) : NULL, "reads",
		save_reads(link)));

	handover_set_number(saved, "ird", link->read_limit);
	handover_set_number(saved, "response_bytes", link->rx.response_bytes);
	handover_set_flag(saved, "crc", link->crc);
	handover_set_flag(saved, "unheard", !link->rx.heard);
	handover_set_flag(saved, "rtr_send", link->rx.rtr_send);
	handover_set_flag(saved, "region_invalidated",
			  conn->params.region && !link->stags.slots[0].valid);
	return saved;
}

/* Reads an array of just `count` numbers of 32 bits. */
static bool load_words(const json_t *saved, uint32_t *const words[], size_t count)
{
	for (size_t i = 0; i < count; i++) {
		const json_t *word = json_array_get(saved, i);

		*words[i] = (uint32_t)json_integer_value(word);
		if (!json_is_integer(word) || *words[i] != json_integer_value(word))
			return false;
	}
	return json_array_size(saved) == count;
}

static bool load_msns(struct iwarp_link *link, const json_t *saved)
{
	uint32_t *const msns[] = { &link->rx.msn[DDP_QUEUE_SEND], &link->rx.msn[DDP_QUEUE_READ],
				   &link->tx.msn[DDP_QUEUE_SEND], &link->tx.msn[DDP_QUEUE_READ] };

	return load_words(saved, msns, ARRAY_SIZE(msns));
}

/* The outstanding Reads are the last that were sent, so their MSNs give their sink offsets. */
static bool load_reads(struct iwarp_link *link, const json_t *reads, json_int_t response_bytes)
{
	uint32_t msn = link->tx.msn[DDP_QUEUE_READ] - (uint32_t)json_array_size(reads), key, length;

	if (reads && !json_is_array(reads))
		return false;
	for (size_t i = 0; i < json_array_size(reads); i++) {
		if (!load_words(json_array_get(reads, i), (uint32_t *const[]){ &key, &length }, 2))
			return false;

		struct fabric_op *op = fabric_adopt_read(link->conn, key, length);

		if (!op)
			return false;
		op->note.position = iwarp_sink_offset(++msn);
		list_append(&link->tx.reads, &op->note.link);
	}

	const struct fabric_op *oldest = list_first(&link->tx.reads, struct fabric_op, note.link);

	link->rx.response_bytes = (uint32_t)response_bytes;
	return response_bytes >= 0 && response_bytes <= (oldest ? oldest->length : 0);
}

static bool load_send(struct iwarp_link *link, const json_t *saved, struct handover *handover)
{
	size_t length;
	const void *data = handover_bytes(handover, saved, &length);

	if (!data || length > link->conn->params.receive_bytes)
		return false;
	link->rx.message = iwarp_take_message(link->conn);
	link->rx.message->length = (uint32_t)length;
	memcpy(link->rx.message->data, data, length);
	return true;
}

/* A window's address does not depend on where its memory is, so the peer's stays good. */
static bool load_region(struct iwarp_link *link, bool invalidated)
{
	const struct fabric_region *region = link->conn->params.region;
	uint64_t address = region->address;

	iwarp_expose_region(link->conn);
	link->stags.slots[0].valid = !invalidated;
	return iwarp_slot(link, region->key) && region->address == address;
}

static int load(struct fabric_conn *conn, const json_t *saved, struct handover *handover,
		struct error *err)
{
	json_t *stream, *msns, *send = NULL, *reads = NULL;
	json_int_t fpdu_bytes, ird = 0, response_bytes = 0;
	int crc = false, unheard = false, rtr_send = false, invalidated = false;
	int code = handover_unpack(
		saved, WHAT, err, "{s:o, s:I, s?I, s:o, s?b, s?b, s?b, s?b, s?o, s?o, s?I}",
		"stream", &stream, "fpdu_bytes", &fpdu_bytes, "ird", &ird, "msn", &msns, "crc",
		&crc, "unheard", &unheard, "rtr_send", &rtr_send, "region_invalidated",
		&invalidated, "send", &send, "reads", &reads, "response_bytes", &response_bytes);

	if (code)
		return code;

	struct iwarp_link *link = NEW(struct iwarp_link);

	iwarp_attach(link, conn);
	link->crc = crc;
	link->fpdu_bytes = (size_t)fpdu_bytes;
	link->read_limit = (unsigned)ird;
	link->rx.heard = !unheard;
	link->rx.rtr_send = rtr_send;
	conn->muted = unheard;
	if (fpdu_bytes < FPDU_BYTES_MIN || fpdu_bytes > FPDU_BYTES_MAX || ird < 0 ||
	    ird > FABRIC_READ_DEPTH_MAX || !load_msns(link, msns) ||
	    !load_reads(link, reads, response_bytes) ||
	    (send && !load_send(link, send, handover)) ||
	    (conn->params.region && !load_region(link, invalidated)))
		return handover_refuse(WHAT, err);
	code = stream_load(&link->stream, conn->loop, &iwarp_stream_ops, stream, handover, err);
	if (code)
		return code;
	conn->local = link->stream.local;
	conn->peer = link->stream.peer;
	iwarp_expect_fpdu(link);
	return 0;
}

const struct fabric_handover_ops iwarp_handover_ops = {
	.provider = &iwarp_provider,
	.pause = iwarp_pause,
	.is_at_rest = is_at_rest,
	.save = save,
	.load = load,
	.take_message = iwarp_take_message,
	.resume = resume,
};
