#include "volume/order.h"

#define STRIPE_BYTES (128 * KIB)
#define STRIPES 63
#define LISTING (UINT64_C(1) << STRIPES) /* The list has entries. */

void order_init(struct order *order)
{
	*order = (struct order){ .lock = PTHREAD_MUTEX_INITIALIZER };
	list_init(&order->turns);
}

static uint64_t stripes_of(const struct order_turn *turn)
{
	uint64_t first = turn->offset / STRIPE_BYTES;
	uint64_t count = (turn->offset + turn->length - 1) / STRIPE_BYTES - first + 1;
	uint64_t run = (UINT64_C(1) << MIN(count, STRIPES)) - 1;
	unsigned shift = (unsigned)(first % STRIPES);

	return (run << shift | run >> (STRIPES - shift)) & ~LISTING;
}

static bool overlap(const struct order_turn *a, const struct order_turn *b)
{
	return a->offset < b->offset + b->length && b->offset < a->offset + a->length;
}

/* With the lock held, like the next. */
static bool blocked(struct order *order, const struct order_turn *turn)
{
	for (const struct list *at = turn->link.prev; at != &order->turns; at = at->prev)
		if (overlap(container_of(at, struct order_turn, link), turn))
			return true;
	return atomic_load(&order->marks) & turn->stripes;
}

static void wake(struct order *order, uint64_t stripes)
{
	list_for_each (turn, &order->turns, struct order_turn, link) {
		if (turn->waiting && (turn->stripes & stripes) && !blocked(order, turn)) {
			turn->waiting = false;
			loop_post(turn->loop, turn->task);
		}
	}
}

bool order_enter(struct order *order, struct order_turn *turn)
{
	uint64_t marks = atomic_load_explicit(&order->marks, memory_order_relaxed);

	turn->stripes = stripes_of(turn);
	turn->listed = turn->waiting = false;
	while (!(marks & (turn->stripes | LISTING)))
		if (atomic_compare_exchange_weak(&order->marks, &marks, marks | turn->stripes))
			return true;

	turn->listed = true;
	pthread_mutex_lock(&order->lock);
	atomic_fetch_or(&order->marks, LISTING);
	list_append(&order->turns, &turn->link);
	bool waiting = turn->waiting = blocked(order, turn);
	pthread_mutex_unlock(&order->lock);
	return !waiting;
}

void order_linger(struct order *order, struct order_turn *turn)
{
	if (turn->listed)
		return;
	turn->listed = true;
	pthread_mutex_lock(&order->lock);
	list_prepend(&order->turns, &turn->link); /* The list was empty when it began. */
	atomic_fetch_or(&order->marks, LISTING);
	atomic_fetch_and(&order->marks, ~turn->stripes);
	wake(order, turn->stripes);
	pthread_mutex_unlock(&order->lock);
}

void order_leave(struct order *order, struct order_turn *turn)
{
	if (!turn->listed && !(atomic_fetch_and(&order->marks, ~turn->stripes) & LISTING))
		return;
	pthread_mutex_lock(&order->lock);
	if (turn->listed)
		list_remove(&turn->link);
	if (list_empty(&order->turns))
		atomic_fetch_and(&order->marks, ~LISTING);
	wake(order, turn->stripes);
	pthread_mutex_unlock(&order->lock);
}
