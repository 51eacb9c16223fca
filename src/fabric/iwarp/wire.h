/* MPA (RFC 5044, 6581), DDP (RFC 5041) and RDMAP (RFC 5040). */
#pragma once

#include "base/bytes.h"

#define MPA_KEY_REQUEST "MPA ID Req Frame"
#define MPA_KEY_REPLY "MPA ID Rep Frame"
#define MPA_PRIVATE_MAX 512

enum {
	MPA_MARKERS = 0x80,
	MPA_CRC = 0x40,
	MPA_REJECTED = 0x20,
	MPA_ENHANCED = 0x10,
};

/* RFC 5044 section 7.1.1: the MPA request and reply frame. */
struct mpa_frame {
	uint8_t key[16];
	uint8_t flags;
	uint8_t revision;
	be16 private_data_length;
};
WIRE_SIZE(struct mpa_frame, 20);

/* RFC 6581 section 9: the first bytes of the private data, if MPA_ENHANCED is set. */
struct mpa_enhanced {
	be16 ird;
	be16 ord;
};
WIRE_SIZE(struct mpa_enhanced, 4);

enum {
	MPA_DEPTH_MASK = 0x3fff,
	MPA_DEPTH_UNSTATED = 0x3fff, /* The sender leaves this depth to the upper layer. */
	MPA_IRD_PEER_TO_PEER = 0x8000,
	MPA_IRD_RTR_SEND = 0x4000,
	MPA_ORD_RTR_WRITE = 0x8000,
	MPA_ORD_RTR_READ = 0x4000,
};

enum {
	DDP_TAGGED = 0x80,
	DDP_LAST = 0x40,
	DDP_VERSION_MASK = 0x03,
	DDP_VERSION = 0x01,
	RDMAP_VERSION_MASK = 0xc0,
	RDMAP_VERSION = 0x40,
	RDMAP_OPCODE_MASK = 0x0f,
};

enum rdmap_opcode {
	RDMAP_WRITE,
	RDMAP_READ_REQUEST,
	RDMAP_READ_RESPONSE,
	RDMAP_SEND,
	RDMAP_SEND_INVALIDATE,
	RDMAP_SEND_SOLICITED,
	RDMAP_SEND_SOLICITED_INVALIDATE,
	RDMAP_TERMINATE,
};

enum ddp_queue {
	DDP_QUEUE_SEND,
	DDP_QUEUE_READ,
	DDP_QUEUE_TERMINATE,
	DDP_QUEUE_COUNT,
};

/*
 * The MPA length (RFC 5044 section 4.1), then the tagged or untagged DDP header (RFC 5041 sections
 * 4.2 and 4.3). A tagged header ends after `tagged_offset`.
 */
struct fpdu_header {
	be16 length; /* Counts the DDP header and the payload. */
	uint8_t ddp;
	uint8_t rdmap;
	be32 stag;
	union {
		be64 tagged_offset;
		struct {
			be32 queue;
			be32 msn;
			be32 message_offset;
		};
	};
};
WIRE_SIZE(struct fpdu_header, 20);

#define FPDU_TAGGED_BYTES 16
#define FPDU_UNTAGGED_BYTES 20
#define FPDU_LENGTH_BYTES 2
#define FPDU_CRC_BYTES 4 /* Present even when CRC is off. */

static inline size_t fpdu_header_bytes(const struct fpdu_header *header)
{
	return header->ddp & DDP_TAGGED ? FPDU_TAGGED_BYTES : FPDU_UNTAGGED_BYTES;
}

static inline size_t fpdu_pad_bytes(size_t payload_bytes)
{
	return -payload_bytes & 3;
}

/* RFC 5040 section 4.4: the RDMA Read Request header. */
struct rdmap_read_request {
	be32 sink_stag;
	be64 sink_offset;
	be32 size;
	be32 source_stag;
	be64 source_offset;
};
WIRE_SIZE(struct rdmap_read_request, 28);

/* RFC 5040 section 4.8: the layer, error type and code, as a Terminate's first two bytes. */
enum terminate_reason {
	TERMINATE_READ_STAG = 0x0100,
	TERMINATE_READ_BOUNDS = 0x0101,
	TERMINATE_ACCESS = 0x0102,
	TERMINATE_CANNOT_INVALIDATE = 0x0109,
	TERMINATE_RDMAP_VERSION = 0x0205,
	TERMINATE_OPCODE = 0x0206,
	TERMINATE_UNSPECIFIED = 0x02ff,
	TERMINATE_STAG = 0x1100,
	TERMINATE_BOUNDS = 0x1101,
	TERMINATE_TAGGED_VERSION = 0x1104,
	TERMINATE_QUEUE = 0x1201,
	TERMINATE_NO_BUFFER = 0x1202,
	TERMINATE_MSN = 0x1203,
	TERMINATE_OFFSET = 0x1204,
	TERMINATE_TOO_LONG = 0x1205,
	TERMINATE_UNTAGGED_VERSION = 0x1206,
	TERMINATE_CRC = 0x2002,
	TERMINATE_LENGTH = 0x2003,
	TERMINATE_IRD = 0x2006,
	TERMINATE_NO_MATCHING_RTR = 0x2007,
};
