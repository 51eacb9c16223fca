#include "nvme/tcp_pdu.h"

#include <stdio.h>

#include "base/crc32c.h"

#define COMMON_BYTES 8
#define SHORTEST_BYTES 24
#define DIGEST_BYTES 4

static const struct pdu_kind {
	uint8_t hlen;
	bool to_host;
	bool digested;
	bool carries_data;
} kinds[] = {
	[NVME_TCP_IC_REQUEST] = { 128, false, false, false },
	[NVME_TCP_IC_RESPONSE] = { 128, true, false, false },
	[NVME_TCP_H2C_TERMINATE] = { 24, false, false, true },
	[NVME_TCP_C2H_TERMINATE] = { 24, true, false, true },
	[NVME_TCP_COMMAND] = { 72, false, true, true },
	[NVME_TCP_RESPONSE] = { 24, true, true, false },
	[NVME_TCP_H2C_DATA] = { 24, false, true, true },
	[NVME_TCP_C2H_DATA] = { 24, true, true, true },
	[NVME_TCP_R2T] = { 24, true, true, false },
};

static size_t digest_bytes(uint8_t digests, uint8_t which)
{
	return digests & which ? DIGEST_BYTES : 0;
}

void nvme_tcp_send(struct nvme_tcp_link *link, enum nvme_tcp_type type, uint8_t flags,
		   const void *specific, size_t specific_bytes, const void *data,
		   uint32_t data_bytes)
{
	const struct pdu_kind *kind = &kinds[type];
	uint8_t digests = kind->digested ? link->digests : 0;
	size_t front = kind->hlen + digest_bytes(digests, NVME_TCP_HEADER_DIGEST);

	if (!data_bytes)
		digests &= ~NVME_TCP_DATA_DIGEST;
	else if (link->peer_pda && kind->digested)
		front = round_up(front, 4 * ((size_t)link->peer_pda + 1));

	size_t total = front + data_bytes + digest_bytes(digests, NVME_TCP_DATA_DIGEST);
	uint8_t *header = stream_reserve(&link->stream, front);
	uint8_t common[] = { type, flags | digests, kind->hlen,
			     data_bytes && kind->digested ? (uint8_t)front : 0 };
	le32 word = to_le32((uint32_t)total);
	memcpy(header, common, sizeof(common));
	memcpy(header + sizeof(common), &word, sizeof(word));
	memcpy(header + COMMON_BYTES, specific, specific_bytes);
	memset(header + COMMON_BYTES + specific_bytes, 0, front - COMMON_BYTES - specific_bytes);
	if (digests & NVME_TCP_HEADER_DIGEST) {
		word = to_le32(crc32c(0, header, kind->hlen));
		memcpy(header + kind->hlen, &word, sizeof(word));
	}
	stream_lend(&link->stream, data, data_bytes);
	if (digests & NVME_TCP_DATA_DIGEST) {
		word = to_le32(crc32c(0, data, data_bytes));
		stream_copy(&link->stream, &word, sizeof(word));
	}
}

static void end(struct nvme_tcp_link *link, const char *why)
{
	link->ended = true;
	stream_halt(&link->stream);
	link->ops->terminated(link, why);
}

void *nvme_tcp_terminate(struct nvme_tcp_link *link, enum nvme_tcp_fault fault, size_t field,
			 const char *why)
{
	struct nvme_tcp_termination reason = { to_le16(fault), to_le32((uint32_t)field) };
	char text[160];

	nvme_tcp_send(link, link->is_host ? NVME_TCP_H2C_TERMINATE : NVME_TCP_C2H_TERMINATE, 0,
		      &reason, sizeof(reason), &link->in, SHORTEST_BYTES);
	snprintf(text, sizeof(text), "the peer broke NVMe/TCP's rules: %s", why);
	end(link, text);
	return NULL;
}

static struct nvme_tcp_link *link_of(struct stream *stream)
{
	return container_of(stream, struct nvme_tcp_link, stream);
}

static void start_received(struct stream *stream);

static void expect_pdu(struct nvme_tcp_link *link)
{
	if (!link->ended)
		stream_expect(&link->stream, &link->in, SHORTEST_BYTES, start_received);
}

static void digest_received(struct stream *stream)
{
	struct nvme_tcp_link *link = link_of(stream);

	link->ops->data(link,
			crc32c(0, link->data, link->data_bytes) == from_le32(link->data_digest));
	expect_pdu(link);
}

static void data_received(struct stream *stream)
{
	struct nvme_tcp_link *link = link_of(stream);

	if (link->digests & NVME_TCP_DATA_DIGEST) {
		stream_expect(stream, &link->data_digest, DIGEST_BYTES, digest_received);
		return;
	}
	link->ops->data(link, true);
	expect_pdu(link);
}

static bool header_digest_matches(const struct nvme_tcp_header *header)
{
	le32 sent;

	memcpy(&sent, (const uint8_t *)header + header->hlen, sizeof(sent));
	return crc32c(0, header, header->hlen) == from_le32(sent);
}

static void header_received(struct stream *stream)
{
	struct nvme_tcp_link *link = link_of(stream);

	if ((link->digests & NVME_TCP_HEADER_DIGEST) && !header_digest_matches(&link->in))
		nvme_tcp_terminate(link, NVME_TCP_BAD_HEADER_DIGEST, 0, "a wrong header digest");
	else if (!link->initialized && from_le16(link->in.ic.pfv))
		nvme_tcp_terminate(link, NVME_TCP_UNSUPPORTED, NVME_TCP_FIELD(ic.pfv),
				   "an unknown version");
	else if (!link->initialized && link->in.ic.pda > NVME_TCP_PDA_MAX)
		nvme_tcp_terminate(link, NVME_TCP_BAD_FIELD, NVME_TCP_FIELD(ic.pda),
				   "an impossible alignment");
	else
		link->data = link->ops->header(link);

	if (link->data_bytes && !link->ended)
		stream_expect(stream, link->data, link->data_bytes, data_received);
	else
		expect_pdu(link);
}

static size_t bad_field(struct nvme_tcp_link *link, size_t field, const char *why)
{
	nvme_tcp_terminate(link, NVME_TCP_BAD_FIELD, field, why);
	return 0;
}

/* Sets `data_bytes`, and returns the number of bytes before the data; 0 after terminating. */
static size_t measure(struct nvme_tcp_link *link)
{
	const struct nvme_tcp_header *header = &link->in;
	size_t front = header->hlen + digest_bytes(link->digests, NVME_TCP_HEADER_DIGEST);
	size_t back = digest_bytes(link->digests, NVME_TCP_DATA_DIGEST);
	size_t total = from_le32(header->plen);

	link->data_bytes = 0;
	if (header->hlen != kinds[header->type].hlen)
		return bad_field(link, NVME_TCP_FIELD(hlen), "a header of the wrong length");
	if ((header->flags ^ link->digests) & NVME_TCP_HEADER_DIGEST)
		return bad_field(link, NVME_TCP_FIELD(flags), "a header digest other than agreed");
	if (total == front)
		return front;
	if ((header->flags ^ link->digests) & NVME_TCP_DATA_DIGEST)
		return bad_field(link, NVME_TCP_FIELD(flags), "a data digest other than agreed");
	if (header->pdo && header->pdo < front)
		return bad_field(link, NVME_TCP_FIELD(pdo), "data that begins inside its header");
	front = MAX(front, header->pdo);
	if (!kinds[header->type].carries_data || total <= front + back)
		return bad_field(link, NVME_TCP_FIELD(plen), "a PDU of an impossible length");
	link->data_bytes = (uint32_t)(total - front - back);
	return front;
}

static void start_received(struct stream *stream)
{
	struct nvme_tcp_link *link = link_of(stream);
	uint8_t type = link->in.type;
	char text[96];

	if (type >= ARRAY_SIZE(kinds) || !kinds[type].hlen ||
	    kinds[type].to_host != link->is_host) {
		bad_field(link, NVME_TCP_FIELD(type), "an unknown type of PDU");
	} else if (type == NVME_TCP_H2C_TERMINATE || type == NVME_TCP_C2H_TERMINATE) {
		snprintf(text, sizeof(text),
			 "the peer terminated the connection (status %u, field %u)",
			 from_le16(link->in.terminate.fes), from_le32(link->in.terminate.fei));
		end(link, text);
	} else if (kinds[type].digested != link->initialized) {
		nvme_tcp_terminate(link, NVME_TCP_BAD_SEQUENCE, 0, "a PDU out of sequence");
	} else {
		size_t front = measure(link);

		if (front > SHORTEST_BYTES)
			stream_expect(stream, (uint8_t *)&link->in + SHORTEST_BYTES,
				      front - SHORTEST_BYTES, header_received);
		else if (front)
			header_received(stream);
	}
}

void nvme_tcp_start(struct nvme_tcp_link *link, const struct nvme_tcp_ops *ops, bool is_host)
{
	link->ops = ops;
	link->is_host = is_host;
	expect_pdu(link);
}

size_t nvme_tcp_partial_pdu(const struct nvme_tcp_link *link,
			    struct iovec parts[NVME_TCP_PDU_PARTS])
{
	const struct stream *stream = &link->stream;
	size_t back = digest_bytes(link->digests, NVME_TCP_DATA_DIGEST);
	size_t last = stream->filled == digest_received ? 2 : stream->filled == data_received;

	parts[0] = (struct iovec){ (void *)&link->in,
				   from_le32(link->in.plen) - link->data_bytes - back };
	parts[1] = (struct iovec){ link->data, link->data_bytes };
	parts[2].iov_base = (void *)&link->data_digest;
	parts[last].iov_len = (size_t)(stream->input - (uint8_t *)parts[last].iov_base);
	return last + (parts[last].iov_len != 0);
}
