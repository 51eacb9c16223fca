/* NVMe/TCP's framing, for both ends: headers, padding, digests and termination. */
#pragma once

#include "net/stream.h"
#include "nvme/wire.h"

enum nvme_tcp_type {
	NVME_TCP_IC_REQUEST = 0,
	NVME_TCP_IC_RESPONSE = 1,
	NVME_TCP_H2C_TERMINATE = 2,
	NVME_TCP_C2H_TERMINATE = 3,
	NVME_TCP_COMMAND = 4,
	NVME_TCP_RESPONSE = 5,
	NVME_TCP_H2C_DATA = 6,
	NVME_TCP_C2H_DATA = 7,
	NVME_TCP_R2T = 9,
};

enum {
	NVME_TCP_HEADER_DIGEST = 0x01,
	NVME_TCP_DATA_DIGEST = 0x02,
	NVME_TCP_LAST = 0x04,
	NVME_TCP_SUCCESS = 0x08,
};

enum nvme_tcp_fault {
	NVME_TCP_BAD_FIELD = 1,
	NVME_TCP_BAD_SEQUENCE = 2,
	NVME_TCP_BAD_HEADER_DIGEST = 3,
	NVME_TCP_OUT_OF_RANGE = 4,
	NVME_TCP_LIMIT_EXCEEDED = 5,
	NVME_TCP_UNSUPPORTED = 6,
};

/* In-capsule data on the admin queue, whatever IOCCSZ says. */
#define NVME_TCP_ADMIN_CAPSULE_BYTES 8192

#define NVME_TCP_PDA_MAX 31
#define NVME_TCP_PDU_PARTS 3 /* The header with its padding, the data, and the data's digest. */

/* The fields of ICReq and ICResp. */
struct nvme_tcp_ic {
	le16 pfv;
	uint8_t pda; /* The sender wants data at multiples of 4 * (pda + 1). */
	uint8_t digests;
	le32 limit; /* MAXR2T in a request, MAXH2CDATA in a response. */
};

/* The fields of H2CTermReq and C2HTermReq. */
struct nvme_tcp_termination {
	le16 fes;
	le32 fei;
};

/* The fields of H2CData, C2HData and R2T. */
struct nvme_tcp_transfer {
	le16 cccid;
	le16 ttag;
	le32 offset;
	le32 length;
};

struct nvme_tcp_header {
	uint8_t type;
	uint8_t flags;
	uint8_t hlen;
	uint8_t pdo;
	le32 plen;
	union {
		struct nvme_tcp_ic ic;
		struct nvme_tcp_termination terminate;
		struct nvme_tcp_transfer transfer;
		struct nvme_command command;
		struct nvme_completion completion;
		uint8_t rest[248]; /* Up to the largest data offset. */
	};
};
WIRE_SIZE(struct nvme_tcp_header, 256);

struct nvme_tcp_link;

struct nvme_tcp_ops {
	/*
	 * Runs for each valid header of a type that this end may receive now. If `data_bytes` is
	 * not 0, it returns where the data goes. It may call nvme_tcp_terminate() instead.
	 */
	void *(*header)(struct nvme_tcp_link *link);
	void (*data)(struct nvme_tcp_link *link, bool digest_matches);
	/* Either end has terminated. The owner goes on to close the stream. */
	void (*terminated)(struct nvme_tcp_link *link, const char *why);
};

/* Embedded by its owner, who opens and closes the stream. */
struct nvme_tcp_link {
	struct stream stream;
	const struct nvme_tcp_ops *ops;
	bool is_host;
	/* The owner sets `initialized`, `digests` and `peer_pda` after the ICReq and ICResp. */
	bool initialized;
	uint8_t digests;
	uint8_t peer_pda;

	struct nvme_tcp_header in;
	void *data;
	uint32_t data_bytes;
	le32 data_digest;
	bool ended;
};

void nvme_tcp_start(struct nvme_tcp_link *link, const struct nvme_tcp_ops *ops, bool is_host);

/* Points at what has come of the PDU that is arriving, and returns the number of its parts. */
size_t nvme_tcp_partial_pdu(const struct nvme_tcp_link *link,
			    struct iovec parts[NVME_TCP_PDU_PARTS]);

/*
 * `specific` is the header after its first 8 bytes, and is padded with zeros if it is short. `data`
 * is queued by reference, as in stream_lend().
 */
void nvme_tcp_send(struct nvme_tcp_link *link, enum nvme_tcp_type type, uint8_t flags,
		   const void *specific, size_t specific_bytes, const void *data,
		   uint32_t data_bytes);

/*
 * Sends a termination request. `field` is the offset of the bad field in the header. Always returns
 * NULL, so that the `header` callback can return its result.
 */
void *nvme_tcp_terminate(struct nvme_tcp_link *link, enum nvme_tcp_fault fault, size_t field,
			 const char *why);

#define NVME_TCP_FIELD(name) offsetof(struct nvme_tcp_header, name)
