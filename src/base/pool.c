#include "base/pool.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#define QUOTA_MAX (4 * MIB)
#define REST_MS 2000

/*
 * The arena is a row of slabs of 64 pages, with a word of used bits each. Taking the lowest fit
 * keeps the working set small. No bookkeeping lies in the arena, which a peer may be able to write.
 */
struct pool {
	struct loop *loop;
	uint8_t *base;
	uint64_t *used;
	size_t slab_count;
	size_t first_open; /* Every slab below is full. */
	size_t touched;	   /* No slab from here on has been used since the last rest. */
	size_t ever_touched;
	size_t quota_bytes;
	bool pinned, active;
	struct list turns;
	struct task grant;
	struct timer rest;
};

static_assert(POOL_BUFFER_MAX == 64 * POOL_PAGE, "a slab is one word of pages");

static uint64_t page_mask(size_t pages)
{
	return UINT64_MAX >> (64 - pages);
}

/* Bit n is set where `pages` free pages begin at page n. */
static uint64_t fits(uint64_t used, size_t pages)
{
	uint64_t starts = ~used;

	for (size_t run = 1; run < pages && starts;) {
		size_t step = MIN(run, pages - run);

		starts &= starts >> step;
		run += step;
	}
	return starts;
}

static void rest(struct timer *timer)
{
	struct pool *pool = container_of(timer, struct pool, rest);

	if (pool->active) {
		pool->active = false;
		timer_start(pool->loop, timer, REST_MS);
		return;
	}
	pool->ever_touched = MAX(pool->ever_touched, pool->touched);
	for (size_t slab = 0; slab < pool->touched; slab++)
		if (!pool->used[slab])
			madvise(pool->base + slab * POOL_BUFFER_MAX, POOL_BUFFER_MAX,
				MADV_DONTNEED);
	while (pool->touched && !pool->used[pool->touched - 1])
		pool->touched--;
}

static void *allocate(struct pool_account *account, size_t length)
{
	struct pool *pool = account->pool;
	size_t pages = round_up(length, POOL_PAGE) / POOL_PAGE;

	for (size_t slab = pool->first_open; slab < pool->slab_count; slab++) {
		uint64_t starts = fits(pool->used[slab], pages);

		if (slab == pool->first_open && pool->used[slab] == UINT64_MAX)
			pool->first_open++;
		if (!starts)
			continue;
		size_t page = (size_t)__builtin_ctzll(starts);
		uint8_t *buffer = pool->base + slab * POOL_BUFFER_MAX + page * POOL_PAGE;
		pool->used[slab] |= page_mask(pages) << page;
		pool->touched = MAX(pool->touched, slab + 1);
		account->held_bytes += pages * POOL_PAGE;
		ASAN_UNPOISON_MEMORY_REGION(buffer, pages * POOL_PAGE);
		return buffer;
	}
	return NULL;
}

static bool within_quota(const struct pool_account *account, size_t length)
{
	return account->held_bytes + length <= account->pool->quota_bytes;
}

/* Gives the account a place in line exactly if its first claim is within its quota. */
static void line_up(struct pool_account *account)
{
	struct pool *pool = account->pool;
	struct pool_claim *claim = list_first(&account->claims, struct pool_claim, link);

	if (!claim || !within_quota(account, claim->length))
		list_remove(&account->turn);
	else if (!list_linked(&account->turn))
		list_append(&pool->turns, &account->turn);
	if (!list_empty(&pool->turns))
		loop_defer(pool->loop, &pool->grant);
}

static void grant(struct task *task)
{
	struct pool *pool = container_of(task, struct pool, grant);
	struct pool_account *account = list_first(&pool->turns, struct pool_account, turn);

	if (!account)
		return;
	struct pool_claim *claim = container_of(account->claims.next, struct pool_claim, link);
	void *buffer = allocate(account, claim->length);
	if (!buffer)
		return;
	list_remove(&claim->link);
	list_remove(&account->turn);
	line_up(account);
	claim->granted(claim, buffer);
}

struct pool *pool_create(struct loop *loop, size_t bytes, bool pinned)
{
	assert(bytes && bytes % POOL_BUFFER_MAX == 0);
	void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (base == MAP_FAILED)
		return NULL;

	struct pool *pool = NEW(struct pool);
	pool->loop = loop;
	pool->base = base;
	pool->slab_count = bytes / POOL_BUFFER_MAX;
	pool->used = NEW_ARRAY(uint64_t, pool->slab_count);
	pool->quota_bytes = CLAMP(bytes / 2, POOL_BUFFER_MAX, QUOTA_MAX);
	pool->pinned = pinned;
	pool->grant.run = grant;
	pool->rest.expired = rest;
	list_init(&pool->turns);
	return pool;
}

void pool_destroy(struct pool *pool)
{
	assert(list_empty(&pool->turns) &&
	       all_zero(pool->used, pool->slab_count * sizeof(uint64_t)));
	task_cancel(&pool->grant);
	timer_stop(&pool->rest);
	ASAN_UNPOISON_MEMORY_REGION(pool->base,
				    MAX(pool->ever_touched, pool->touched) * POOL_BUFFER_MAX);
	munmap(pool->base, pool_bytes(pool));
	free(pool->used);
	free(pool);
}

void *pool_base(const struct pool *pool)
{
	return pool->base;
}

size_t pool_bytes(const struct pool *pool)
{
	return pool->slab_count * POOL_BUFFER_MAX;
}

bool pool_starving(const struct pool *pool)
{
	return !list_empty(&pool->turns);
}

void pool_account_init(struct pool_account *account, struct pool *pool)
{
	*account = (struct pool_account){ .pool = pool };
	list_init(&account->claims);
}

void *pool_take(struct pool_account *account, size_t length)
{
	assert(length && length <= POOL_BUFFER_MAX);
	if (pool_starving(account->pool) || !list_empty(&account->claims) ||
	    !within_quota(account, length))
		return NULL;
	return allocate(account, length);
}

void pool_wait(struct pool_account *account, struct pool_claim *claim)
{
	list_append(&account->claims, &claim->link);
	line_up(account);
}

void pool_cancel(struct pool_account *account, struct pool_claim *claim)
{
	list_remove(&claim->link);
	line_up(account);
	if (list_empty(&account->pool->turns))
		task_cancel(&account->pool->grant);
}

void pool_give(struct pool_account *account, void *buffer, size_t length)
{
	struct pool *pool = account->pool;
	size_t pages = round_up(length, POOL_PAGE) / POOL_PAGE;
	size_t page = (size_t)((uint8_t *)buffer - pool->base) / POOL_PAGE;
	size_t slab = page / 64;
	uint64_t mask = page_mask(pages) << (page % 64);

	assert(slab < pool->slab_count && (pool->used[slab] & mask) == mask);
	ASAN_POISON_MEMORY_REGION(buffer, pages * POOL_PAGE);
	pool->used[slab] &= ~mask;
	pool->first_open = MIN(pool->first_open, slab);
	account->held_bytes -= pages * POOL_PAGE;
	pool->active = true;
	if (!pool->pinned && !timer_running(&pool->rest))
		timer_start(pool->loop, &pool->rest, REST_MS);
	line_up(account);
}
