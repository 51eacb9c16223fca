/* What the layer knows about one adapter under one release of rdma-core. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#define OPCODE(name) (1U << IBV_WR_##name)
#define PAGE_BYTES 4096

/* The longest private data of each message of the connection manager, in bytes. */
struct private_limits {
	unsigned connect, accept, reject;
};

/* The bytes of each queue that count as locked memory. */
struct queue_bytes {
	size_t (*qp)(const struct ibv_qp_cap *cap);
	size_t (*cq)(size_t entries);
	size_t (*srq)(size_t entries);
};

struct profile {
	const char *name;
	bool iwarp; /* It runs over siw, and the others over rxe. */

	/* What ibv_query_device() says. A device with no max_srq_wr has no shared queues. */
	uint32_t vendor_id, flags;
	int max_qp_wr, max_cqe, max_srq_wr, max_sge, max_sge_rd, reads_in, reads_out;

	unsigned max_inline;
	bool ignores_inline; /* It accepts any max_inline_data, grants none, and ignores the flag.
			      */
	struct private_limits private_bytes;

	unsigned window_types;	  /* A bit for each enum ibv_mw_type that ibv_alloc_mw() takes. */
	unsigned opcodes;	  /* Those that work. ibv_post_send() refuses the rest, except... */
	unsigned failing_opcodes; /* ...these, which it accepts and the device then fails. */
	bool reads_first_sge;	  /* In a chain of a Write and a Send, even if num_sge is 0. */

	size_t (*cq_entries)(size_t asked); /* NULL: no more than were asked for. */
	bool purges_cq;			    /* Destroying a queue pair removes its completions. */
	const struct queue_bytes *pinned;   /* NULL: the kernel allocates the queues. */
};

/* Ends with an entry that has no name. */
extern const struct profile profiles[];
