/* RNBD's messages, which RTRS carries. docs/rnbd.md describes them. */
#pragma once

#include "base/bytes.h"

#define RNBD_VERSION 2
#define RNBD_SECTOR_BYTES 512
#define RNBD_NAME_BYTES 255

enum rnbd_type {
	RNBD_SESSION_INFO,
	RNBD_SESSION_INFO_RESPONSE,
	RNBD_OPEN,
	RNBD_OPEN_RESPONSE,
	RNBD_IO,
	RNBD_CLOSE,
};

/* Both the request and the response. */
struct rnbd_session_info {
	le16 type, padding;
	uint8_t version;
	uint8_t reserved[31];
};
WIRE_SIZE(struct rnbd_session_info, 36);

enum rnbd_mode {
	RNBD_READ_ONLY,
	RNBD_READ_WRITE, /* The only writer. */
	RNBD_MIGRATION,	 /* One of two. */
};

struct rnbd_open {
	le16 type, padding;
	uint8_t mode, reserved;
	char name[RNBD_NAME_BYTES];
	uint8_t reserved_end[3];
};
WIRE_SIZE(struct rnbd_open, 264);

enum {
	RNBD_CACHE_FUA = 0x1,
	RNBD_CACHE_WRITE_BACK = 0x2,
};

#define RNBD_IDENTITY_MARK "ferry-id"

struct rnbd_open_response {
	le16 type, padding;
	le32 device_id;
	le64 sectors;
	le32 max_transfer_sectors, max_zero_sectors, max_discard_sectors;
	le32 discard_granularity, discard_alignment;
	le16 physical_block_size, logical_block_size;
	le16 max_segments, secure_erase;
	uint8_t obsolete, cache;
	uint8_t reserved[10];

	/* ferry's addition, for a client that leaves room for it. */
	char mark[8];
	uint8_t uuid[16], nguid[16];
	char serial[40];
};
WIRE_OFFSET(struct rnbd_open_response, mark, 56);

#define RNBD_OPEN_RESPONSE_BYTES offsetof(struct rnbd_open_response, mark)

enum rnbd_operation {
	RNBD_READ,
	RNBD_WRITE,
	RNBD_FLUSH,
	RNBD_DISCARD,
	RNBD_SECURE_ERASE,
	RNBD_WRITE_ZEROES,

	RNBD_OPERATION_MASK = 0xff,
	RNBD_FUA = 0x200,
};

struct rnbd_io {
	le16 type, padding;
	le32 device_id;
	le64 sector;
	le32 operation, length;
	le16 priority; /* Older clients' messages end before this field. */
	uint8_t padding_end[6];
};
WIRE_SIZE(struct rnbd_io, 32);

struct rnbd_close {
	le16 type, padding;
	le32 device_id;
};
WIRE_SIZE(struct rnbd_close, 8);

/* What Linux's block layer calls a reservation conflict. */
#define RNBD_RESERVED EBADE
