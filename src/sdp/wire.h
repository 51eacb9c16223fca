/*
 * The Sockets Direct Protocol (InfiniBand Architecture, annex A4). docs/sdp.md describes it, and
 * where ferry departs from FreeBSD.
 */
#pragma once

#include "base/bytes.h"

#define SDP_VERSION 0x22

enum sdp_id {
	SDP_HELLO = 0x00,
	SDP_HELLO_ACK = 0x01,
	SDP_DISCONNECT = 0x02,
	SDP_ABORT = 0x03,
	SDP_SEND_SMALL = 0x04,
	SDP_READ_COMPLETE = 0x06,
	SDP_SOURCE_CANCEL = 0x08,
	SDP_RESIZE = 0x0b,
	SDP_RESIZE_ACK = 0x0c,
	SDP_SOURCE_AVAILABLE = 0xfe,
	SDP_DATA = 0xff,
};

enum {
	SDP_URGENT_PRESENT = 0x01,
	SDP_URGENT_PENDING = 0x02
};

/* The Base Sockets Direct Header (BSDH), which every message begins with. */
struct sdp_header {
	uint8_t id, flags;
	be16 buffers; /* The receives that its sender has posted. */
	be32 length;
	be32 sequence, acknowledged;
};
WIRE_SIZE(struct sdp_header, 16);

#define SDP_ZERO_COPY 0x01 /* A flag in `additions`, a byte that FreeBSD sends as 0. */

struct sdp_hello {
	struct sdp_header header;
	uint8_t version, ip_version, additions, max_adverts;
	be32 wished_bytes, receive_bytes;
	be16 port;
	uint8_t reserved[2];
	uint8_t source[16], destination[16];
	uint8_t zeros[28];
};
WIRE_SIZE(struct sdp_hello, 92);

/* The part of a Hello that fits after Linux's addressing header on InfiniBand and RoCE. */
#define SDP_SHORT_HELLO_BYTES offsetof(struct sdp_hello, source)

struct sdp_hello_ack {
	struct sdp_header header;
	uint8_t version, reserved, additions, max_adverts;
	be32 receive_bytes;
	uint8_t zeros[172];
};
WIRE_SIZE(struct sdp_hello_ack, 196);

/* The SrcAvail header. The buffer's first bytes follow it. */
struct sdp_source {
	be32 length, key;
	be64 address;
};
WIRE_SIZE(struct sdp_source, 16);
