/* iSER's framing (RFC 7145), for both ends. */
#pragma once

#include "fabric/fabric.h"
#include "iscsi/inbox.h"

/* The private data of a connect request or an accept. Each flag says that a feature is unused. */
struct iser_greeting {
	uint8_t flags, reserved[3];
};

enum {
	ISER_NO_ZERO_BASED = 0x80,
	ISER_NO_INVALIDATE = 0x40,
};

enum {
	ISER_KIND_MASK = 0xf0,
	ISER_CONTROL = 0x10,
	/* The write STag is valid. It starts at the first solicited byte of a SCSI write. */
	ISER_WRITE_KEY = 0x08,
	ISER_READ_KEY = 0x04,
};

struct iser_buffer {
	be32 key;
	be64 address;
};

/* RFC 7145 section 9.2: the iSER header of an iSCSI control-type PDU. */
struct iser_header {
	uint8_t flags, reserved[3];
	struct iser_buffer write, read;
};
WIRE_SIZE(struct iser_header, 28);

#define ISER_HEADERS_BYTES (sizeof(struct iser_header) + sizeof(struct iscsi_header))
#define ISER_RECEIVE_BYTES (ISER_HEADERS_BYTES + ISCSI_LOGIN_SEGMENT_BYTES)

/* One Send. It stays untouched until `op` is done. */
struct iser_send {
	struct fabric_op op;
	struct iser_header iser;
	struct iscsi_header iscsi;
	uint8_t small_data[FABRIC_HEADER_MAX - ISER_HEADERS_BYTES];
};

/*
 * Sends a PDU. The caller has set `send->iser`, and in `send->op` the key to invalidate and `done`.
 * Data that does not fit in `small_data` must lie where a fabric_op's `data` may.
 */
void iser_send(struct fabric_conn *conn, struct iser_send *send, const struct iscsi_header *header,
	       const void *data, uint32_t length);

/* Copies a message's iSER header to `*keys`, passes its PDU to the inbox, and releases it. */
void iser_deliver(struct fabric_conn *conn, struct fabric_message *message,
		  struct iscsi_inbox *inbox, struct iser_header *keys);
