#include "support.h"
#include "volume/range_lock.h"

struct taker {
	struct range_hold hold;
	struct task granted;
	enum {
		FREE,
		WAITING,
		HOLDING
	} state;
	unsigned number; /* In the order of asking. */
};

static struct range_lock lock;
static struct taker takers[64];

static void granted(struct task *task)
{
	struct taker *taker = container_of(task, struct taker, granted);

	assert_int_equal(taker->state, WAITING);
	taker->state = HOLDING;
}

static bool must_wait(const struct taker *taker)
{
	for (const struct taker *other = takers; other < takers + ARRAY_SIZE(takers); other++)
		if (other->state != FREE && other->number < taker->number &&
		    other->hold.offset < taker->hold.end && taker->hold.offset < other->hold.end)
			return true;
	return false;
}

static void take_something(struct taker *taker, unsigned number)
{
	static const uint64_t lengths[] = { 512, 4096, 256 * KIB, 3 * MIB, 100 * MIB };
	/* The second term gives ranges that are far apart and still share buckets. */
	uint64_t offset = 512 * (uint64_t)seeded(number % 2000 < 1000 ? 4096 : 100000) +
			  (uint64_t)seeded(3) * 251 * 256 * KIB;
	uint64_t length = lengths[seeded(8) ? seeded(3) : seeded(5)];

	*taker = (struct taker){ .granted.run = granted, .state = WAITING, .number = number };
	if (range_lock_take(&lock, &taker->hold, offset, length, test_loop, &taker->granted))
		taker->state = HOLDING;
}

static void a_hold_waits_exactly_while_an_earlier_one_overlaps_it(void **state)
{
	unsigned waits = 0, in_use = 0;

	for (unsigned step = 0; step < 20000 || in_use; step++) {
		struct taker *taker = &takers[seeded(ARRAY_SIZE(takers))];

		if (taker->state == HOLDING) {
			range_lock_release(&lock, &taker->hold);
			taker->state = FREE;
			in_use--;
			settle();
		} else if (taker->state == FREE && step < 20000) {
			take_something(taker, step);
			waits += taker->state == WAITING;
			in_use++;
		}
		for (taker = takers; taker < takers + ARRAY_SIZE(takers); taker++)
			if (taker->state != FREE)
				assert_int_equal(taker->state == WAITING, must_wait(taker));
	}
	assert_true(waits > 500);
	range_lock_destroy(&lock);
}

TEST_MAIN(TEST(a_hold_waits_exactly_while_an_earlier_one_overlaps_it))
