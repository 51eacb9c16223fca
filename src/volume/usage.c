#include "volume/usage.h"

#include "base/text.h"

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

bool usage_is_empty(const struct usage *usage)
{
	for (unsigned i = 0; i < COUNTERS; i++)
		if (atomic_load_explicit(&usage->counts[i], memory_order_relaxed))
			return false;
	return true;
}

static struct host_usage *find(const struct usage_table *table, enum protocol protocol,
			       const char *host)
{
	for (size_t i = 0; i < table->count; i++)
		if (table->hosts[i].protocol == protocol && strcmp(table->hosts[i].host, host) == 0)
			return &table->hosts[i];
	return NULL;
}

struct host_usage *usage_table_entry(struct usage_table *table, enum protocol protocol,
				     const char *host)
{
	struct host_usage *entry = find(table, protocol, host);

	if (!entry && table->count >= HOST_USAGES_MAX) {
		host = "";
		entry = find(table, protocol, host);
	}
	if (entry)
		return entry;
	table->hosts = must(reallocarray(table->hosts, table->count + 1, sizeof(*entry)));
	entry = &table->hosts[table->count++];
	*entry = (struct host_usage){ .protocol = protocol };
	text_copy(entry->host, sizeof(entry->host), host);
	return entry;
}

void usage_table_add(struct usage_table *table, enum protocol protocol, const char *host,
		     const struct usage *usage)
{
	if (!usage_is_empty(usage))
		usage_add(&usage_table_entry(table, protocol, host)->usage, usage);
}
