#include "base/hash.h"

#define PRIME UINT64_C(0x100000001b3)
#define BUCKETS_MIN 4

uint64_t hash_bytes(uint64_t hash, const void *data, size_t length)
{
	for (size_t i = 0; i < length; i++)
		hash = (hash ^ ((const uint8_t *)data)[i]) * PRIME;
	return hash;
}

uint64_t hash_pointer(uint64_t hash, const void *pointer)
{
	uintptr_t value = (uintptr_t)pointer;

	return hash_bytes(hash, &value, sizeof(value));
}

uint64_t hash_text(uint64_t hash, const char *text)
{
	for (; *text; text++)
		hash = (hash ^
			(uint8_t)(*text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text)) *
		       PRIME;
	return hash;
}

/* FNV's low bits depend only on the low bits of each byte, so the high ones are mixed in. */
static struct hash_link **bucket_of(const struct hash_table *table, uint64_t hash)
{
	return &table->buckets[(hash ^ hash >> 32) & (table->bucket_count - 1)];
}

static void put(struct hash_table *table, struct hash_link *link)
{
	link->slot = bucket_of(table, link->hash);
	link->next = *link->slot;
	if (link->next)
		link->next->slot = &link->next;
	*link->slot = link;
}

static void grow(struct hash_table *table)
{
	struct hash_table old = *table;

	table->bucket_count = MAX(2 * old.bucket_count, BUCKETS_MIN);
	table->buckets = NEW_ARRAY(struct hash_link *, table->bucket_count);
	for (size_t i = 0; i < old.bucket_count; i++) {
		for (struct hash_link *link = old.buckets[i], *next; link; link = next) {
			next = link->next;
			put(table, link);
		}
	}
	free(old.buckets);
}

void hash_insert(struct hash_table *table, struct hash_link *link, uint64_t hash)
{
	assert(!link->slot);
	if (table->count++ == table->bucket_count)
		grow(table);
	link->hash = hash;
	put(table, link);
}

void hash_remove(struct hash_table *table, struct hash_link *link)
{
	if (!link->slot)
		return;
	*link->slot = link->next;
	if (link->next)
		link->next->slot = link->slot;
	*link = (struct hash_link){ 0 };
	if (--table->count)
		return;
	free(table->buckets);
	*table = (struct hash_table){ 0 };
}

static struct hash_link *skip_others(struct hash_link *link, uint64_t hash)
{
	while (link && link->hash != hash)
		link = link->next;
	return link;
}

struct hash_link *hash_first(const struct hash_table *table, uint64_t hash)
{
	return table->count ? skip_others(*bucket_of(table, hash), hash) : NULL;
}

struct hash_link *hash_next(const struct hash_link *link)
{
	return skip_others(link->next, link->hash);
}
