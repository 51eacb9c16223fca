/* iSCSI's framing on TCP, for both ends: padding and digests. */
#pragma once

#include "iscsi/inbox.h"
#include "iscsi/keys.h"
#include "net/stream.h"

/* Embedded by its owner, who opens and closes the stream. */
struct iscsi_tcp_link {
	struct stream stream;
	struct iscsi_inbox *inbox;
	bool header_digest, data_digest;

	uint8_t *data;
	uint32_t skip_bytes;
	/* Holds additional header segments, dropped data, padding or a digest. */
	uint8_t rest[4 * UINT8_MAX + 4];
};

void iscsi_tcp_start(struct iscsi_tcp_link *link, struct iscsi_inbox *inbox);

/* Call at the end of the login. Digests take effect with the next PDU in each direction. */
static inline void iscsi_tcp_use_digests(struct iscsi_tcp_link *link,
					 const struct iscsi_terms *terms)
{
	link->header_digest = terms->agreed[ISCSI_HEADER_DIGEST];
	link->data_digest = terms->agreed[ISCSI_DATA_DIGEST];
}

/* Sets the header's data length, and sends the PDU. `data` is queued as by stream_lend(). */
void iscsi_tcp_send(struct iscsi_tcp_link *link, struct iscsi_header *header, const void *data,
		    uint32_t length);

/* How far the PDU that is arriving has come. */
struct iscsi_tcp_position {
	bool in_data; /* The inbox has had its header, and has yet to get its data. */
	bool drops;   /* The data has no place, and `skip_bytes` of it are still to come. */
	uint32_t skip_bytes;
	/* What a link has to be given again: from the PDU's start or, if `in_data`, its data's. */
	struct iovec taken[2];
};

struct iscsi_tcp_position iscsi_tcp_position(const struct iscsi_tcp_link *link);

/*
 * As iscsi_tcp_start(), but behind the header that the inbox has had. The data goes to `place`; if
 * that is NULL, `skip_bytes` are left of it. Returns false if nothing could be left of the PDU.
 */
bool iscsi_tcp_start_in_data(struct iscsi_tcp_link *link, struct iscsi_inbox *inbox, void *place,
			     uint32_t skip_bytes);
