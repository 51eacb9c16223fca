#include "iscsi/tcp_pdu.h"

#include "base/crc32c.h"

#define DIGEST_BYTES 4

static size_t pad_bytes(size_t length)
{
	return -length & 3;
}

static void send_digest(struct iscsi_tcp_link *link, uint32_t crc)
{
	le32 digest = to_le32(crc);

	stream_copy(&link->stream, &digest, sizeof(digest));
}

void iscsi_tcp_send(struct iscsi_tcp_link *link, struct iscsi_header *header, const void *data,
		    uint32_t length)
{
	static const uint8_t padding[3];

	be_store(header->data_length, sizeof(header->data_length), length);
	stream_copy(&link->stream, header, sizeof(*header));
	if (link->header_digest)
		send_digest(link, crc32c(0, header, sizeof(*header)));
	stream_lend(&link->stream, data, length);
	stream_copy(&link->stream, padding, pad_bytes(length));
	if (link->data_digest && length)
		send_digest(link, crc32c(crc32c(0, data, length), padding, pad_bytes(length)));
}

static struct iscsi_tcp_link *link_of(struct stream *stream)
{
	return container_of(stream, struct iscsi_tcp_link, stream);
}

/* Checks the digest after the first `length` bytes of `rest`. `crc` covers what came before. */
static bool digest_matches(const struct iscsi_tcp_link *link, uint32_t crc, size_t length)
{
	le32 sent;

	memcpy(&sent, link->rest + length, sizeof(sent));
	return crc32c(crc, link->rest, length) == from_le32(sent);
}

static void basic_header_received(struct stream *stream);

static void expect_pdu(struct iscsi_tcp_link *link)
{
	stream_expect(&link->stream, &link->inbox->in, sizeof(link->inbox->in),
		      basic_header_received);
}

static void trailer_received(struct stream *stream)
{
	struct iscsi_tcp_link *link = link_of(stream);
	struct iscsi_inbox *inbox = link->inbox;
	uint32_t length = inbox->data_bytes;

	if (!inbox->shut)
		inbox->ops->data(inbox, !link->data_digest || !length || !link->data ||
						digest_matches(link, crc32c(0, link->data, length),
							       pad_bytes(length)));
	expect_pdu(link);
}

static size_t trailer_bytes(const struct iscsi_tcp_link *link)
{
	return pad_bytes(link->inbox->data_bytes) + (link->data_digest ? DIGEST_BYTES : 0);
}

static void data_received(struct stream *stream)
{
	struct iscsi_tcp_link *link = link_of(stream);
	size_t skip = MIN(link->skip_bytes, sizeof(link->rest));
	size_t trailer = trailer_bytes(link);

	link->skip_bytes -= (uint32_t)skip;
	if (skip)
		stream_expect(stream, link->rest, skip, data_received);
	else if (trailer)
		stream_expect(stream, link->rest, trailer, trailer_received);
	else
		trailer_received(stream);
}

static void header_received(struct stream *stream)
{
	struct iscsi_tcp_link *link = link_of(stream);
	struct iscsi_inbox *inbox = link->inbox;

	if (link->header_digest && !digest_matches(link, crc32c(0, &inbox->in, sizeof(inbox->in)),
						   (size_t)4 * inbox->in.extra_words))
		iscsi_inbox_break(inbox, "a wrong header digest");
	link->data = iscsi_inbox_open(inbox);
	link->skip_bytes = link->data ? 0 : inbox->data_bytes;
	if (!inbox->data_bytes)
		trailer_received(stream);
	else if (link->data)
		stream_expect(stream, link->data, inbox->data_bytes, data_received);
	else
		data_received(stream);
}

static void basic_header_received(struct stream *stream)
{
	struct iscsi_tcp_link *link = link_of(stream);
	size_t more =
		(size_t)4 * link->inbox->in.extra_words + (link->header_digest ? DIGEST_BYTES : 0);

	if (more)
		stream_expect(stream, link->rest, more, header_received);
	else
		header_received(stream);
}

void iscsi_tcp_start(struct iscsi_tcp_link *link, struct iscsi_inbox *inbox)
{
	link->inbox = inbox;
	expect_pdu(link);
}

struct iscsi_tcp_position iscsi_tcp_position(const struct iscsi_tcp_link *link)
{
	const struct stream *stream = &link->stream;
	struct iscsi_inbox *inbox = link->inbox;
	struct iscsi_tcp_position at = { .in_data = stream->filled == data_received ||
						    stream->filled == trailer_received };
	uint8_t *first = at.in_data ? link->data : (uint8_t *)&inbox->in;
	size_t first_bytes = at.in_data ? inbox->data_bytes : sizeof(inbox->in);

	at.drops = !first;
	if (stream->filled == header_received || stream->filled == trailer_received)
		at.taken[1] =
			(struct iovec){ (void *)link->rest, (size_t)(stream->input - link->rest) };
	else if (at.drops)
		at.skip_bytes = link->skip_bytes + (uint32_t)stream->input_left;
	else
		first_bytes -= stream->input_left;
	at.taken[0] = (struct iovec){ first, first ? first_bytes : 0 };
	return at;
}

bool iscsi_tcp_start_in_data(struct iscsi_tcp_link *link, struct iscsi_inbox *inbox, void *place,
			     uint32_t skip_bytes)
{
	link->inbox = inbox;
	link->data = place;
	link->skip_bytes = place ? 0 : skip_bytes;
	if (!inbox->data_bytes || skip_bytes > inbox->data_bytes ||
	    (!place && !skip_bytes && !trailer_bytes(link)))
		return false;
	if (place)
		stream_expect(&link->stream, place, inbox->data_bytes, data_received);
	else
		data_received(&link->stream);
	return true;
}
