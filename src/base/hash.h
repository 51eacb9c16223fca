/* Intrusive hash tables. Items may share a hash, so the caller compares the keys. */
#pragma once

#include "base/util.h"

#define HASH_START UINT64_C(0xcbf29ce484222325)

/* A zeroed link is in no table. */
struct hash_link {
	struct hash_link *next, **slot;
	uint64_t hash;
};

/* A zeroed table is empty, and an empty one owns no memory. */
struct hash_table {
	struct hash_link **buckets;
	size_t bucket_count, count;
};

/* FNV-1a. Each continues from `hash`, which begins as HASH_START. */
uint64_t hash_bytes(uint64_t hash, const void *data, size_t length);
uint64_t hash_pointer(uint64_t hash, const void *pointer);
/* Texts that differ only in the case of ASCII letters have the same hash. */
uint64_t hash_text(uint64_t hash, const char *text);

void hash_insert(struct hash_table *table, struct hash_link *link, uint64_t hash);

/* Does nothing to a link that is in no table. */
void hash_remove(struct hash_table *table, struct hash_link *link);

/* Both return NULL if no further link has that hash. */
struct hash_link *hash_first(const struct hash_table *table, uint64_t hash);
struct hash_link *hash_next(const struct hash_link *link);

/* Declares `item`, for each that has this hash. The body may neither change the table nor break. */
// NOLINTBEGIN(bugprone-macro-parentheses): a type and a declared name cannot have them.
#define hash_for_each(item, table, hash, type, member)                         \
	for (struct hash_link *item##_at = hash_first(table, hash); item##_at; \
	     item##_at = hash_next(item##_at))                                 \
		for (type *item = container_of(item##_at, type, member); item; item = NULL)
// NOLINTEND(bugprone-macro-parentheses)
