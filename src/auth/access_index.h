/* A set of access entries, in which a host is found in the same time however many there are. */
#pragma once

#include "base/hash.h"
#include "net/address.h"

enum access_name {
	ACCESS_NQN,
	ACCESS_IQN,
	ACCESS_NAMELESS, /* The protocol gives its hosts no name. */
	ACCESS_NAME_KINDS,
};

enum access_type {
	ACCESS_ANY,
	ACCESS_NETWORK,
	ACCESS_NAME,
};

/* Whom one entry admits. */
struct access_pattern {
	enum access_type type;
	const struct address *network;
	unsigned bits;
	enum access_name kind;
	const char *name;
};

/* A zeroed index is empty, and an empty one owns no memory. */
struct access_index {
	struct hash_table keys;
	uint64_t prefix_lengths[3]; /* A bit for each that a network has had, from 0 to 128. */
	unsigned name_counts[ACCESS_NAME_KINDS];
};

/* A pattern stays until it has been removed as often as added, and keeps its first `value`. */
void access_index_add(struct access_index *index, struct access_pattern pattern, const void *value);
void access_index_remove(struct access_index *index, struct access_pattern pattern);

/*
 * Whether a pattern matches the host. `value`, unless NULL, gets that of the closest: a name comes
 * before a network, a small network before a large one, and "any" last. A NULL name matches every
 * name of its kind, and gets no value from one.
 */
bool access_index_find(const struct access_index *index, const struct address *peer,
		       enum access_name kind, const char *name, const void **value);
