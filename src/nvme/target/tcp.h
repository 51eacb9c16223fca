/* The objects of the target over NVMe/TCP, for tcp.c and tcp_handover.c. */
#pragma once

#include "nvme/target/core.h"
#include "nvme/tcp_pdu.h"

struct tcp_request {
	struct nvme_request core;
	struct stream_note note;
	struct list fetching;
	uint16_t tag;
	uint32_t received_bytes;
	uint16_t failure; /* The status to end with once its data has come, or 0. */
};

/* Owned by its loop, and freed once drained. */
struct tcp_queue {
	struct nvme_queue core;
	struct nvme_tcp_link link;

	struct tcp_request *in_capsule; /* The command whose data is arriving behind it. */
	struct tcp_request *solicited;	/* The command that the arriving data PDU is for. */
	struct list fetching;
	uint16_t last_tag;
	uint8_t *sink; /* For capsule data that there is no room to keep. NULL until then. */
};

static inline struct tcp_queue *tcp_queue_of(struct nvme_queue *core)
{
	return container_of(core, struct tcp_queue, core);
}

static inline struct tcp_request *tcp_request_of(struct nvme_request *core)
{
	return container_of(core, struct tcp_request, core);
}

extern const struct stream_ops nvme_tcp_stream_ops;
extern const struct nvme_tcp_ops nvme_tcp_link_ops;

void nvme_tcp_queue_init(struct tcp_queue *queue);

/* Applies what the ICReq and the ICResp have settled. */
void nvme_tcp_queue_agree(struct tcp_queue *queue, uint8_t digests, uint8_t host_pda);
