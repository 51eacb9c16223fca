/* Describes a held stream for an upgrade, and makes one from that description. */
#include "base/sys.h"
#include "net/stream.h"

/* Segments are counted from the start of their record, of which some may have been sent. */
static json_t *save_alignment(const struct stream *stream)
{
	json_t *records = json_array();

	for (size_t cursor = 0, length; (length = stream_next_record(stream, &cursor));)
		json_array_append_new(records, json_integer((json_int_t)length));
	return must(json_pack("[IIo]", (json_int_t)stream->segment_bytes,
			      (json_int_t)(stream->sent_bytes - stream->sending_record_at),
			      records));
}

/* Queues the records that have been ended, and leaves the rest in `output` and `length`. */
static bool load_alignment(struct stream *stream, const json_t *saved, const uint8_t **output,
			   size_t *length)
{
	json_int_t segment_bytes, sent_bytes;
	json_t *records;

	if (json_unpack((json_t *)saved, "[IIo]", &segment_bytes, &sent_bytes, &records) ||
	    segment_bytes < SEGMENT_BYTES_MIN || segment_bytes > INT32_MAX || sent_bytes < 0)
		return false;
	stream->segment_bytes = (size_t)segment_bytes;
	stream->queued_bytes = stream->sent_bytes = (uint64_t)sent_bytes;
	for (size_t i = 0; i < json_array_size(records); i++) {
		uint64_t record = (uint64_t)json_integer_value(json_array_get(records, i));

		if (!record || record > *length)
			return false;
		stream_copy(stream, *output, record);
		stream_end_record(stream);
		*output += record;
		*length -= record;
	}
	return true;
}

json_t *stream_save(const struct stream *stream, const struct iovec *unread, size_t unread_count,
		    struct handover *handover)
{
	size_t unsent_bytes = stream->copies.tail - stream->copies.head, unread_bytes = 0;
	json_t *saved =
		must(json_pack("{s:o}", "socket", handover_put_fd(handover, stream->watch.fd)));

	assert(stream->held && unsent_bytes == stream->queued_bytes - stream->sent_bytes);
	for (size_t i = 0; i < unread_count; i++)
		unread_bytes += unread[i].iov_len;
	if (unsent_bytes)
		json_object_set_new(saved, "unsent",
				    handover_put_data(handover,
						      stream->copies.data + stream->copies.head,
						      unsent_bytes));
	if (unread_bytes)
		json_object_set_new(saved, "unread",
				    handover_put_bytes(handover, unread, unread_count));
	if (stream->segment_bytes)
		json_object_set_new(saved, "aligned", save_alignment(stream));
	return saved;
}

int stream_load(struct stream *stream, struct loop *loop, const struct stream_ops *ops,
		const json_t *saved, struct handover *handover, struct error *err)
{
	const json_t *unsent = json_object_get(saved, "unsent"),
		     *unread = json_object_get(saved, "unread"),
		     *aligned = json_object_get(saved, "aligned");
	size_t length;
	const uint8_t *output = handover_bytes(handover, unsent, &length);

	stream_attach(stream, loop, NULL, ops);
	stream->held = true;
	stream->watch.fd = handover_take_fd(handover, json_object_get(saved, "socket"));
	stream->unread.iov_base = (void *)handover_bytes(handover, unread, &stream->unread.iov_len);
	if (stream->watch.fd < 0 || (unsent && !output) || length > UINT32_MAX ||
	    (unread && !stream->unread.iov_base) ||
	    (aligned && !load_alignment(stream, aligned, &output, &length)))
		return handover_refuse("a socket", err);
	/* A socket that has been reset no longer names its peer. */
	if (sys->socket_names(stream->watch.fd, &stream->local.any, &stream->peer.any,
			      sizeof(struct address)))
		stream->peer = stream->local;
	stream_copy(stream, output, length);
	return 0;
}
