/* The embedded iWARP's side of one connection. */
#pragma once

#include "fabric/iwarp/wire.h"
#include "fabric/nudge.h"
#include "fabric/provider.h"

#define FPDU_BYTES_MAX 65532 /* Of those that we send. */

/* RFC 6581's ready-to-receive message: the active side's first FPDU, which carries no data. */
enum mpa_rtr {
	MPA_RTR_NONE,
	MPA_RTR_WRITE,
	MPA_RTR_READ,
	MPA_RTR_SEND,
};

/* An STag is a slot's number above its generation, so a withdrawn one stays dead when reused. */
struct iwarp_slot {
	/* A copy of the exposed window, whose `key` is the slot's latest STag. */
	struct fabric_window window;
	bool valid;
	unsigned users; /* A Write being placed, and Read Responses that are not yet sent. */
	uint32_t next_free;
};

struct iwarp_stags {
	struct iwarp_slot *slots;
	uint32_t count;
	uint32_t first_free; /* A slot's number, counted from 1; 0 if none is free. */
};

/* Owned by the connection's loop, and freed by the provider's `destroy`. */
struct iwarp_link {
	struct fabric_conn *conn;
	struct stream stream;
	int fd; /* The accepted socket, until the stream adopts it. */
	bool crc;
	size_t fpdu_bytes;   /* The size of the largest FPDU that we send. */
	unsigned read_limit; /* Our IRD. */
	struct iwarp_stags stags;

	struct {
		struct mpa_frame frame;
		struct mpa_enhanced depths;
		bool enhanced;
	} mpa; /* The peer's frame. */

	struct {
		struct fpdu_header header;
		uint8_t trailer[3 + FPDU_CRC_BYTES];
		union {
			struct rdmap_read_request read;
			uint8_t terminate[96];
		};
		uint8_t *payload;
		size_t payload_bytes;
		void (*finish)(struct iwarp_link *link);
		uint32_t msn[DDP_QUEUE_COUNT];
		struct fabric_message *message; /* The Send that is arriving. */
		uint32_t placing;		/* The STag that is being written. */
		uint32_t response_bytes;	/* Bytes received so far for the oldest Read. */
		uint8_t *dropped; /* Room for a payload that answers an earlier server's Read. */
		struct list spare_messages;
		bool rtr_send; /* The first Send is RFC 6581's ready-to-receive message. */
		bool heard;
	} rx;

	struct {
		uint32_t msn[DDP_QUEUE_COUNT];
		struct list reads; /* Outstanding, oldest first, by their `note.link`. */
		/* Reads that wait for `rtr_read`, which counts against the peer's IRD. */
		struct list held_reads;
		struct fabric_op rtr_read;
		struct list spare_responses;
		unsigned responses;
		struct fabric_nudger nudger;
	} tx;
};

/* The sink STag of our Reads. It names no slot: a response has to match the oldest Read. */
#define IWARP_SINK_STAG UINT32_C(0xffff0001)

static inline uint64_t iwarp_sink_offset(uint32_t msn)
{
	return (uint64_t)msn << 32;
}

static inline struct iwarp_link *link_of(struct stream *stream)
{
	return container_of(stream, struct iwarp_link, stream);
}

/* iwarp.c: what the provider on shared memory has in common with the one on TCP. */
extern const struct stream_ops iwarp_stream_ops;
void iwarp_attach(struct iwarp_link *link, struct fabric_conn *conn);
void iwarp_resolve_route(struct fabric_conn *conn);
void iwarp_stop(struct fabric_conn *conn);
void iwarp_destroy(struct fabric_conn *conn);

/* mpa.c */
void mpa_send_request(struct iwarp_link *link);
void mpa_await_request(struct iwarp_link *link);
void mpa_accept(struct fabric_conn *conn);
void mpa_reject(struct fabric_conn *conn, const struct fabric_private *reason);

/* receive.c */
void iwarp_expect_fpdu(struct iwarp_link *link);
struct fabric_message *iwarp_take_message(struct fabric_conn *conn);
void iwarp_release(struct fabric_conn *conn, struct fabric_message *message);
void iwarp_receive_free(struct iwarp_link *link);

/*
 * Gives what has come of the FPDU that is arriving, as its header, payload and trailer, and each
 * queue's MSN as it was before that FPDU.
 */
void iwarp_unfinished_fpdu(const struct iwarp_link *link, struct iovec parts[3],
			   uint32_t msn[DDP_QUEUE_COUNT]);

/* transmit.c */
void iwarp_post(struct fabric_conn *conn, struct fabric_op *op);
void iwarp_speak_first(struct iwarp_link *link, enum mpa_rtr rtr);
void iwarp_finish_read(struct iwarp_link *link);
void iwarp_answer_read(struct iwarp_link *link, const struct rdmap_read_request *request,
		       uint8_t *data);
void iwarp_terminate(struct iwarp_link *link, enum terminate_reason reason, const char *why);
void iwarp_transmit_free(struct iwarp_link *link);

/* stags.c */
void iwarp_expose(struct fabric_conn *conn, struct fabric_window *window);
void iwarp_expose_region(struct fabric_conn *conn);
bool iwarp_withdraw(struct fabric_conn *conn, struct fabric_window *window);

/* The slot whose latest STag is `stag`, valid or not, or NULL. An expose may move the slot. */
struct iwarp_slot *iwarp_slot(struct iwarp_link *link, uint32_t stag);
