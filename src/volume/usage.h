/* What hosts have done to a volume. Each nexus counts for itself, so loops share no counter. */
#pragma once

#include "volume/block.h"

#include <stdatomic.h>

#define USAGE_BUCKETS 12

enum protocol {
	PROTOCOL_NVME_RDMA,
	PROTOCOL_NVME_TCP,
	PROTOCOL_ISER,
	PROTOCOL_ISCSI_TCP,
	PROTOCOL_RNBD,
	PROTOCOL_COUNT,
};

extern const char *const protocol_names[PROTOCOL_COUNT];

/* Whether latencies are measured, which costs two looks at the clock. */
extern atomic_bool usage_timed;

enum counter {
	COUNT_REQUESTS, /* The first of five, indexed by enum block_op. */
	COUNT_BYTES = COUNT_REQUESTS + BLOCK_ZERO + 1, /* Two: bytes read, and written. */
	COUNT_ERRORS = COUNT_BYTES + 2,
	COUNT_LATENCY_NS,
	COUNT_BUCKETS,
	COUNTERS = COUNT_BUCKETS + USAGE_BUCKETS,
};

/* One thread adds to it, and any may read. */
struct usage {
	_Atomic uint64_t counts[COUNTERS];
};

#define HOST_USAGES_MAX 64 /* For each volume. Further hosts count as one, with no name. */

struct host_usage {
	enum protocol protocol;
	char host[224];
	struct usage usage;
};

struct usage_table {
	struct host_usage *hosts;
	size_t count;
};

/* A bucket's upper bound. The last has none. */
static inline uint64_t usage_bucket_ns(unsigned bucket)
{
	return 4 * NS_PER_US << 2 * bucket;
}

/* `latency_ns` is 0 if it was not measured. */
void usage_count(struct usage *usage, const struct block_request *request, int status,
		 uint64_t latency_ns);
void usage_add(struct usage *sum, const struct usage *usage);
bool usage_is_empty(const struct usage *usage);

/* Finds or makes a host's entry. The pointer is good until the next entry is made. */
struct host_usage *usage_table_entry(struct usage_table *table, enum protocol protocol,
				     const char *host);

/* Adds to a host's entry. A host that has done nothing gets none. */
void usage_table_add(struct usage_table *table, enum protocol protocol, const char *host,
		     const struct usage *usage);
