#include "base/timer.h"

static void place(struct timer **slot, struct timer *timer)
{
	*slot = timer;
	if (timer)
		timer->slot = slot;
}

/* Joins two heaps. The caller sets the winner's sibling and slot. */
static struct timer *meld(struct timer *a, struct timer *b)
{
	if (!a || !b)
		return a ? a : b;
	struct timer *first = b->deadline_ns < a->deadline_ns ? b : a;
	struct timer *second = first == a ? b : a;
	place(&second->sibling, first->child);
	place(&first->child, second);
	return first;
}

static struct timer *meld_siblings(struct timer *next)
{
	struct timer *pairs = NULL, *heap = NULL;

	while (next) {
		struct timer *a = next, *b = a->sibling;

		next = b ? b->sibling : NULL;
		a = meld(a, b);
		a->sibling = pairs;
		pairs = a;
	}
	for (; pairs; pairs = next) {
		next = pairs->sibling;
		heap = meld(heap, pairs);
	}
	return heap;
}

void timer_insert(struct timer **root, struct timer *timer)
{
	timer->child = NULL;
	timer = meld(*root, timer);
	timer->sibling = NULL;
	place(root, timer);
}

void timer_stop(struct timer *timer)
{
	if (!timer->slot)
		return;
	/* The children are no earlier than this timer's parent, so they can take its place. */
	struct timer *children = meld_siblings(timer->child);
	if (children)
		place(&children->sibling, timer->sibling);
	place(timer->slot, children ? children : timer->sibling);
	timer->slot = NULL;
}
