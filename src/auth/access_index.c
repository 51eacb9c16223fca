#include "auth/access_index.h"

#include <ctype.h>

#define KEY_BYTES 256 /* More than any name that an entry can have. */

/* A pattern as bytes: its type, then a name's kind and text, or a network's sizes and prefix. */
struct key {
	size_t length;
	uint8_t bytes[KEY_BYTES];
};

struct node {
	struct hash_link link;
	const void *value;
	unsigned count;
	size_t length;
	uint8_t bytes[];
};

/* A host states its own name, so ignoring case admits nobody who could not get in anyway. */
static void make_key(struct key *key, struct access_pattern pattern)
{
	uint8_t *at = key->bytes;

	*at++ = (uint8_t)pattern.type;
	if (pattern.type == ACCESS_NAME) {
		*at++ = (uint8_t)pattern.kind;
		for (const char *name = pattern.name; *name && at < key->bytes + KEY_BYTES; name++)
			*at++ = (uint8_t)tolower((uint8_t)*name);
	} else if (pattern.type == ACCESS_NETWORK) {
		const struct address *network = pattern.network;
		const void *host = network->any.sa_family == AF_INET6
					   ? (const void *)&network->v6.sin6_addr
					   : &network->v4.sin_addr;

		*at++ = (uint8_t)network->any.sa_family;
		*at++ = (uint8_t)pattern.bits;
		at = mempcpy(at, host, (pattern.bits + 7) / 8);
		if (pattern.bits % 8)
			at[-1] &= (uint8_t)(0xff << (8 - pattern.bits % 8));
	}
	key->length = (size_t)(at - key->bytes);
}

static uint64_t hash_of(const struct key *key)
{
	return hash_bytes(HASH_START, key->bytes, key->length);
}

static struct node *find(const struct access_index *index, struct access_pattern pattern)
{
	struct key key;

	make_key(&key, pattern);
	hash_for_each (node, &index->keys, hash_of(&key), struct node, link)
		if (node->length == key.length && memcmp(node->bytes, key.bytes, key.length) == 0)
			return node;
	return NULL;
}

void access_index_add(struct access_index *index, struct access_pattern pattern, const void *value)
{
	struct node *node = find(index, pattern);
	struct key key;

	if (!node) {
		make_key(&key, pattern);
		node = must(calloc(1, sizeof(*node) + key.length));
		node->value = value;
		node->length = key.length;
		memcpy(node->bytes, key.bytes, key.length);
		hash_insert(&index->keys, &node->link, hash_of(&key));
	}
	node->count++;
	if (pattern.type == ACCESS_NAME)
		index->name_counts[pattern.kind]++;
	else if (pattern.type == ACCESS_NETWORK)
		index->prefix_lengths[pattern.bits / 64] |= UINT64_C(1) << pattern.bits % 64;
}

void access_index_remove(struct access_index *index, struct access_pattern pattern)
{
	struct node *node = find(index, pattern);

	assert(node);
	if (pattern.type == ACCESS_NAME)
		index->name_counts[pattern.kind]--;
	if (--node->count)
		return;
	hash_remove(&index->keys, &node->link);
	free(node);
}

static const struct node *find_network(const struct access_index *index, const struct address *peer)
{
	for (int word = ARRAY_SIZE(index->prefix_lengths) - 1; word >= 0; word--) {
		for (uint64_t left = index->prefix_lengths[word]; left;) {
			int bit = 63 - __builtin_clzll(left);
			struct access_pattern pattern = { .type = ACCESS_NETWORK,
							  .network = peer,
							  .bits = (unsigned)(64 * word + bit) };
			const struct node *node =
				pattern.bits <= address_bits(peer) ? find(index, pattern) : NULL;

			if (node)
				return node;
			left &= ~(UINT64_C(1) << bit);
		}
	}
	return NULL;
}

bool access_index_find(const struct access_index *index, const struct address *peer,
		       enum access_name kind, const char *name, const void **value)
{
	const struct node *node = NULL;

	if (name && index->name_counts[kind])
		node = find(index, (struct access_pattern){
					   .type = ACCESS_NAME, .kind = kind, .name = name });
	if (!node)
		node = find_network(index, peer);
	if (!node)
		node = find(index, (struct access_pattern){ .type = ACCESS_ANY });
	if (value)
		*value = node ? node->value : NULL;
	return node || (!name && index->name_counts[kind]);
}
