#include "volume/usage.h"

const char *const protocol_names[PROTOCOL_COUNT] = { "nvme-rdma", "nvme-tcp", "iser", "iscsi",
						     "rnbd" };

atomic_bool usage_timed;

static void add(struct usage *usage, unsigned counter, uint64_t amount)
{
	amount += atomic_load_explicit(&usage->counts[counter], memory_order_relaxed);
	atomic_store_explicit(&usage->counts[counter], amount, memory_order_relaxed);
}

void usage_count(struct usage *usage, const struct block_request *request, int status,
		 uint64_t latency_ns)
{
	unsigned bucket = 0;

	if (status)
		add(usage, COUNT_ERRORS, 1);
	if (status || request->op > BLOCK_ZERO)
		return;
	add(usage, COUNT_REQUESTS + request->op, 1);
	if (request->op <= BLOCK_WRITE)
		add(usage, COUNT_BYTES + request->op, request->length);
	if (!latency_ns)
		return;
	while (bucket < USAGE_BUCKETS - 1 && latency_ns > usage_bucket_ns(bucket))
		bucket++;
	add(usage, COUNT_BUCKETS + bucket, 1);
	add(usage, COUNT_LATENCY_NS, latency_ns);
}

void usage_add(struct usage *sum, const struct usage *usage)
{
	for (unsigned i = 0; i < COUNTERS; i++)
		add(sum, i, atomic_load_explicit(&usage->counts[i], memory_order_relaxed));
}
