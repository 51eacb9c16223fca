/* RTRS, version 2.0. docs/rnbd.md describes it, and ferry's two additions. */
#pragma once

#include "base/bytes.h"
#include "base/text.h"

#define RTRS_PORT 1234
#define RTRS_MAGIC 0x1bbd
#define RTRS_VERSION 0x0200
#define RTRS_NAME_BYTES 255
#define RTRS_ID_BYTES 16
#define RTRS_CONNECTIONS_MAX 4096
#define RTRS_PATHS_MAX 128

/* Flags in `additions`. Linux sends zeros there, and ignores what it receives. */
enum {
	RTRS_IMMEDIATES_IN_SENDS = 0x1,
	RTRS_FENCES = 0x2,
};

struct rtrs_connect {
	uint8_t cm_version[2];
	le16 magic, version;
	le16 cid, cid_num;
	le16 reconnects;
	uint8_t path_id[RTRS_ID_BYTES], session_id[RTRS_ID_BYTES];
	uint8_t first_conn; /* Bit 0: the server may create the session. */
	uint8_t additions;
	uint8_t reserved[10];
};
WIRE_SIZE(struct rtrs_connect, 56);

#define RTRS_NEW_KEYS 0x2

/* The private data of an accept or a reject. */
struct rtrs_answer {
	le16 magic, version;
	le16 error; /* A negative errno. */
	le16 queue_depth;
	le32 max_io_size, max_hdr_size;
	le32 flags;
	uint8_t additions;
	uint8_t reserved[35];
};
WIRE_SIZE(struct rtrs_answer, 56);

static inline bool rtrs_speaks(le16 magic, le16 version)
{
	return from_le16(magic) == RTRS_MAGIC && from_le16(version) >> 8 == RTRS_VERSION >> 8;
}

enum rtrs_type {
	RTRS_INFO_REQUEST,
	RTRS_INFO_RESPONSE,
	RTRS_WRITE,
	RTRS_READ,
	RTRS_NEW_KEY,
};

struct rtrs_info_request {
	le16 type;
	char name[RTRS_NAME_BYTES];
	uint8_t reserved[15];
};
WIRE_SIZE(struct rtrs_info_request, 272);

struct rtrs_descriptor {
	le64 address;
	le32 key, length;
};
WIRE_SIZE(struct rtrs_descriptor, 16);

/* `count` descriptors follow it. */
struct rtrs_info_response {
	le16 type, count;
	uint8_t reserved[4];
};
WIRE_SIZE(struct rtrs_info_response, 8);

#define RTRS_INVALIDATE 0x1

/* Follows a request's data and message. For a write, it ends after `message_length`. */
struct rtrs_header {
	le16 type, message_length;
	le16 flags, count;
	struct rtrs_descriptor buffer; /* If `count` is 1. */
};
WIRE_SIZE(struct rtrs_header, 24);

#define RTRS_WRITE_HEADER_BYTES offsetof(struct rtrs_header, flags)
#define RTRS_READ_HEADER_BYTES offsetof(struct rtrs_header, buffer)

struct rtrs_new_key {
	le16 type, chunk;
	le32 key;
};
WIRE_SIZE(struct rtrs_new_key, 8);

/* The top four bits of an immediate. */
enum rtrs_signal_type {
	RTRS_REQUEST = 0,
	RTRS_RESPONSE = 1,
	RTRS_RESPONSE_INVALIDATED = 2,
	RTRS_PROBE = 8,
	RTRS_PROBE_ANSWER = 9,
	RTRS_FENCE = 10,
};

#define RTRS_PAYLOAD_BITS 28
#define RTRS_PAYLOAD_MASK ((1U << RTRS_PAYLOAD_BITS) - 1)
#define RTRS_ERRNO_SHIFT 19

static inline uint32_t rtrs_immediate(enum rtrs_signal_type type, uint32_t payload)
{
	return (uint32_t)type << RTRS_PAYLOAD_BITS | payload;
}

/* How many bits of a request's payload are the offset, below the chunk's number. */
static inline unsigned rtrs_offset_bits(unsigned queue_depth)
{
	return RTRS_PAYLOAD_BITS -
	       (queue_depth > 1 ? 32 - (unsigned)__builtin_clz(queue_depth - 1) : 0);
}

/* The payload by which a fence names a path. */
static inline uint32_t rtrs_path_tag(const uint8_t *path_id)
{
	return (uint32_t)be_load(path_id, 4) & RTRS_PAYLOAD_MASK;
}

/* What ferry's client calls its session, by which ferry's server knows it. */
static inline void rtrs_own_session_name(char name[RTRS_NAME_BYTES], const uint8_t session_id[16])
{
	text_copy(name, RTRS_NAME_BYTES, "ferry-");
	text_hex(name + strlen(name), session_id, 8);
}
