#include "base/dictionary.h"

static struct dictionary_item *find(const struct dictionary *dictionary, const char *key)
{
	hash_for_each (item, &dictionary->table, hash_text(HASH_START, key), struct dictionary_item,
		       by_key)
		if (strcmp(item->key, key) == 0)
			return item;
	return NULL;
}

void *dictionary_get(const struct dictionary *dictionary, const char *key)
{
	const struct dictionary_item *item = find(dictionary, key);

	return item ? item->value : NULL;
}

static void remove_item(struct dictionary *dictionary, struct dictionary_item *item)
{
	hash_remove(&dictionary->table, &item->by_key);
	list_remove(&item->link);
	free(item);
}

void dictionary_set(struct dictionary *dictionary, const char *key, void *value)
{
	struct dictionary_item *item = find(dictionary, key);

	if (!item && value) {
		item = must(calloc(1, sizeof(*item) + strlen(key) + 1));
		memcpy(item->key, key, strlen(key) + 1);
		if (!dictionary->table.count)
			list_init(&dictionary->items);
		list_append(&dictionary->items, &item->link);
		hash_insert(&dictionary->table, &item->by_key, hash_text(HASH_START, key));
	}
	if (value)
		item->value = value;
	else if (item)
		remove_item(dictionary, item);
}

void dictionary_clear(struct dictionary *dictionary, void (*free_value)(void *value))
{
	if (!dictionary->table.count)
		return;
	list_for_each (item, &dictionary->items, struct dictionary_item, link) {
		if (free_value)
			free_value(item->value);
		remove_item(dictionary, item);
	}
}

struct dictionary_item *dictionary_next(const struct dictionary *dictionary,
					const struct dictionary_item *item)
{
	const struct list *next = item ? item->link.next : dictionary->items.next;

	return dictionary->table.count && next != &dictionary->items
		       ? container_of(next, struct dictionary_item, link)
		       : NULL;
}
