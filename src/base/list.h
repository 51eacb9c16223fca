/* Intrusive circular lists. A zeroed link is on no list; a head needs list_init(). */
#pragma once

#include "base/util.h"

struct list {
	struct list *next, *prev;
};

static inline void list_init(struct list *head)
{
	head->next = head->prev = head;
}

static inline bool list_empty(const struct list *head)
{
	return head->next == head;
}

static inline bool list_linked(const struct list *link)
{
	return link->next != NULL;
}

static inline void list_append(struct list *head, struct list *link)
{
	link->next = head;
	link->prev = head->prev;
	head->prev->next = link;
	head->prev = link;
}

static inline void list_prepend(struct list *head, struct list *link)
{
	list_append(head->next, link);
}

/* Does nothing to a link that is on no list. */
static inline void list_remove(struct list *link)
{
	if (!link->next)
		return;
	link->prev->next = link->next;
	link->next->prev = link->prev;
	link->next = link->prev = NULL;
}

static inline void *list_first_at(const struct list *head, size_t offset)
{
	return list_empty(head) ? NULL : (char *)head->next - offset;
}

static inline void *list_pop_at(struct list *head, size_t offset)
{
	struct list *link = head->next;

	if (link == head)
		return NULL;
	head->next = link->next;
	head->next->prev = head;
	link->next = link->prev = NULL;
	return (char *)link - offset;
}

/* list_first() and list_pop() give NULL for an empty list. */
#define list_first(head, type, member) ((type *)list_first_at(head, offsetof(type, member)))
#define list_pop(head, type, member) ((type *)list_pop_at(head, offsetof(type, member)))

/* Declares `item`. The body may remove `item`, but no other element. */
// NOLINTBEGIN(bugprone-macro-parentheses): a type and a declared name cannot have them.
#define list_for_each(item, head, type, member)                                           \
	for (struct list *item##_at = (head)->next, *item##_next = item##_at->next;       \
	     item##_at != (head); item##_at = item##_next, item##_next = item##_at->next) \
		for (type *item = container_of(item##_at, type, member); item; item = NULL)
// NOLINTEND(bugprone-macro-parentheses)
