/* A map from texts to pointers, which keeps the order in which its keys were added. */
#pragma once

#include "base/hash.h"
#include "base/list.h"

/* A zeroed dictionary is empty, and an empty one owns no memory. It must not be moved. */
struct dictionary {
	struct hash_table table;
	struct list items;
};

struct dictionary_item {
	struct hash_link by_key;
	struct list link;
	void *value;
	char key[];
};

/* NULL if there is no such key. */
void *dictionary_get(const struct dictionary *dictionary, const char *key);

/* Copies the key. A NULL value removes it. */
void dictionary_set(struct dictionary *dictionary, const char *key, void *value);

/* Empties it. `free_value` may be NULL. */
void dictionary_clear(struct dictionary *dictionary, void (*free_value)(void *value));

/* The item after `item`, or with NULL the first. NULL after the last. */
struct dictionary_item *dictionary_next(const struct dictionary *dictionary,
					const struct dictionary_item *item);

/* Declares `item`. The body may add keys, but not remove any. */
// NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot have them.
#define dictionary_for_each(item, dictionary) \
	for (struct dictionary_item *item = NULL; (item = dictionary_next(dictionary, item));)
// NOLINTEND(bugprone-macro-parentheses)
