/* iSER's framing (RFC 7145), for both ends. */
#pragma once

#include "fabric/fabric.h"
#include "iscsi/inbox.h"

/* The private data of a request or an acceptance. Both flags say what is not used. */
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
	ISER_WRITE_KEY = 0x08, /* For the data of a SCSI write, from its first solicited byte. */
	ISER_READ_KEY = 0x04,
};

struct iser_buffer {
	be32 key;
	be64 address;
};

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
 * The caller has set `iser`, and in `op` what to invalidate and whom to tell. Data that does not
 * fit in `small_data` follows the fabric's rule for memory.
 */
void iser_send(struct fabric_conn *conn, struct iser_send *send, const struct iscsi_header *header,
	       const void *data, uint32_t length);

/* Passes a message to the inbox, with `*keys` set meanwhile, and releases it. */
void iser_deliver(struct fabric_conn *conn, struct fabric_message *message,
		  struct iscsi_inbox *inbox, struct iser_header *keys);
