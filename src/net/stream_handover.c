/* Describes a held stream for an upgrade, and makes one from that description. */
#include "base/sys.h"
#include "net/stream.h"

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
	return saved;
}

int stream_load(struct stream *stream, struct loop *loop, const struct stream_ops *ops,
		const json_t *saved, struct handover *handover, struct error *err)
{
	const json_t *unsent = json_object_get(saved, "unsent"),
		     *unread = json_object_get(saved, "unread");
	size_t length;
	const void *output = handover_bytes(handover, unsent, &length);

	stream_attach(stream, loop, NULL, ops);
	stream->held = true;
	stream->watch.fd = handover_take_fd(handover, json_object_get(saved, "socket"));
	stream->unread.iov_base = (void *)handover_bytes(handover, unread, &stream->unread.iov_len);
	if (stream->watch.fd < 0 || (unsent && !output) || length > UINT32_MAX ||
	    (unread && !stream->unread.iov_base))
		return handover_refuse("a socket", err);
	/* A socket that has been reset no longer names its peer. */
	if (sys->socket_names(stream->watch.fd, &stream->local.any, &stream->peer.any,
			      sizeof(struct address)))
		stream->peer = stream->local;
	stream_copy(stream, output, length);
	return 0;
}
