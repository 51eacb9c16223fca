/* Between the target's one core and its transports. Everything here runs on the queue's loop. */
#pragma once

#include "export/view.h"
#include "nvme/target/target.h"
#include "target/connection.h"
#include "volume/emulated.h"

#define NVME_TRANSFER_MAX POOL_LONG_MAX
#define NVME_ENTRIES_MAX 256
#define NVME_IO_QUEUES_MAX 128
#define NVME_CAPSULE_DATA_BYTES (16 * KIB) /* Where receive buffers cost nothing while unused. */

struct nvme_queue;
struct nvme_request;
struct nvme_transport_handover;

struct nvme_transport {

	uint32_t sgls;	      /* For Identify. */
	size_t request_bytes; /* Its own request, which begins with the core's. */

	/* Brings `length` bytes from the host to `data`, and calls nvme_request_fetched(). */
	void (*fetch)(struct nvme_request *request);
	/* Sends `reply_bytes` of `data`, then the completion, and calls nvme_request_end(). */
	void (*respond)(struct nvme_request *request);
	/* Ends the connection. Whatever is being fetched or sent then ends too, now or soon. */
	void (*close)(struct nvme_queue *queue);
	/* No request is left. The transport calls target_conn_free(), now or later. */
	void (*drained)(struct nvme_queue *queue);
	/* A request has ended, so nvme_request_take() may work again. May be NULL. */
	void (*room)(struct nvme_queue *queue);
	/* Sends something that the host ignores, so that a dead one is noticed. May be NULL. */
	void (*probe)(struct nvme_queue *queue);

	const struct nvme_transport_handover *handover;
};

/* One connection. The transport's own queue begins with it. */
struct nvme_queue {
	struct target_conn base;
	const struct nvme_transport *transport;

	/* The transport sets these before the first command. */

	uint32_t capsule_data_bytes; /* The most in-capsule data on an I/O queue. */
	uint32_t transfer_max;	     /* A power of two, which its pool can grant. */
	unsigned entries_limit;	     /* The most entries of an I/O queue. */
	unsigned io_queues_limit;    /* What a controller on it can be granted. */
	bool borrows;		     /* It can send a read's data from the volume's own memory. */
	int announced_id;	     /* What the Connect has to match; -1 for anything. */
	unsigned entries;	     /* Before Connect: the most that it may ask for. */

	char *secured_for; /* With TLS, its key's two NQNs, each ending in a NUL. Else NULL. */

	struct nvme_controller *controller; /* NULL before Connect. */
	struct dhchap *exchange;	    /* NULL until the host begins one. */
	bool must_authenticate;
	struct view view;		    /* Open after Connect, unless it is for discovery. */
	struct nvme_request *first_of_pair; /* A fused command whose second has to come next. */
	uint16_t id, head;
	bool flow_control;
	struct list active, spare;
	uint64_t deadline_left_ms; /* While it is paused: of the stopped `base.deadline`, or 0. */

	struct list controller_link; /* Protected by the target's lock. */
};

struct nvme_work {
	struct nvme_request *request;
	union {
		struct emulated_io emulated;
		struct reservation_request reservation;
		struct {
			struct timer pause;
			struct usage sum;
			unsigned next_nsid;
			bool flush_failed;
		} health;
		struct list awaiting_discovery;
		struct {
			struct task journey; /* To the victim's loop, and then back. */
			struct loop *loop;   /* The victim's, which owns this struct in between. */
			struct nvme_request *victim;
			struct timer patience;
		} abort;
	};
	uint8_t data[]; /* A fused command's own copy. */
};

/* One command. It belongs to its queue. */
struct nvme_request {
	struct list link;
	struct nvme_queue *queue;
	enum {
		NVME_REQUEST_FETCHING,	 /* Waits for the host, to send data. */
		NVME_REQUEST_CLAIMING,	 /* Waits for a buffer. */
		NVME_REQUEST_EXECUTING,	 /* Waits for a volume, a log, or I/O queues to close. */
		NVME_REQUEST_HELD,	 /* Waits for an event, or for the other of a fused pair. */
		NVME_REQUEST_RESPONDING, /* Waits for the host, to take the response. */
	} state;

	/* The transport sets these before nvme_request_start(). */
	struct nvme_command command;
	uint32_t sgl_bytes;
	uint8_t *data; /* The data that came in the capsule, or NULL. */

	const struct nvme_handler *handler;
	uint32_t length;
	uint32_t reply_bytes;
	const uint8_t *borrowed; /* If not NULL, the reply is here, and `data` is spare. */
	struct nvme_completion completion;
	struct io_buffer buffer;
	struct view_link *at; /* Its namespace, which it holds. */
	struct volume *volume;
	struct block_io io;
	uint64_t error_lba;
	struct nvme_work *work; /* On the heap, for the commands that are not one request. */
	struct nvme_request *partner;
	unsigned step;
	uint16_t first_failure;
	bool aborted;		 /* An Abort has named it, so it goes no further than it must. */
	struct nvme_work *abort; /* The Abort that still waits for its end, or NULL. */
	void (*then)(struct nvme_request *request, uint16_t status);
};

extern const struct target_conn_ops nvme_queue_ops;
extern const struct target_tcp_ops nvme_tcp_target_ops;
void nvme_rdma_requested(struct fabric_conn *conn);

void nvme_queue_init(struct nvme_queue *queue, const struct nvme_transport *transport);

static inline void nvme_queue_close(struct nvme_queue *queue, const char *why)
{
	target_conn_close(&queue->base, why);
}

/* NULL while every entry of the queue is in use. */
struct nvme_request *nvme_request_take(struct nvme_queue *queue);

/* For data that is arriving in the capsule, and so cannot wait. NULL if there is no room. */
void *nvme_request_capsule_buffer(struct nvme_request *request, size_t length);

/* With a `status` other than success, the command fails with it and is not executed. */
void nvme_request_start(struct nvme_request *request, uint16_t status);
void nvme_request_fetched(struct nvme_request *request, uint16_t status);
void nvme_request_end(struct nvme_request *request);

/* Points the request at the part of a capsule's data that its descriptor names. Gives a status. */
uint16_t nvme_request_use_capsule(struct nvme_request *request, uint8_t *data, size_t length);
