#include "base/lease.h"

#define CHECK_MS 1000
#define LARGE_BYTES (64 * KIB)
/* How long a host may sit on a buffer: as long as it waits itself, or less if others need one. */
#define STALL_NS (30 * NS_PER_S)
#define STALL_WHILE_STARVING_NS (5 * NS_PER_S)

static void check(struct timer *timer)
{
	struct lessee *lessee = container_of(timer, struct lessee, watch);
	const struct lease *oldest = list_first(&lessee->on_peer, struct lease, on_peer);
	uint64_t patience_ns =
		pool_starving(lessee->account.pool) ? STALL_WHILE_STARVING_NS : STALL_NS;

	if (oldest && oldest->since_ns + patience_ns < lessee->loop->now_ns)
		lessee->stalled(lessee);
	else if (oldest)
		timer_start(lessee->loop, timer, CHECK_MS);
}

void lessee_start(struct lessee *lessee, struct loop *loop, struct pool *pool,
		  void (*stalled)(struct lessee *lessee))
{
	*lessee = (struct lessee){ .loop = loop, .watch.expired = check, .stalled = stalled };
	pool_account_init(&lessee->account, pool);
	list_init(&lessee->on_peer);
}

void lessee_stop(struct lessee *lessee)
{
	timer_stop(&lessee->watch);
}

static void claim_granted(struct pool_claim *claim, void *buffer)
{
	struct lease *lease = container_of(claim, struct lease, claim);

	lease->buffer = buffer;
	lease->granted(lease);
}

static bool try_pool(struct lease *lease, struct lessee *lessee, size_t length)
{
	lease->lessee = lessee;
	lease->claim.length = length;
	lease->buffer = pool_take(&lessee->account, length);
	return lease->buffer;
}

bool lease_take(struct lease *lease, struct lessee *lessee, size_t length,
		void (*granted)(struct lease *lease))
{
	/* In line, it is served once the one before has been sent, and so gets a buffer that is
	 * warm. */
	bool takes_its_turn = length >= LARGE_BYTES && lessee->account.held_bytes >= LARGE_BYTES;

	lease->lessee = lessee;
	lease->claim.length = length;
	if (!takes_its_turn && try_pool(lease, lessee, length))
		return true;
	lease->granted = granted;
	lease->claim.granted = claim_granted;
	pool_wait(&lessee->account, &lease->claim);
	return false;
}

void lease_take_now(struct lease *lease, struct lessee *lessee, size_t wanted, size_t needed)
{
	lease->lessee = lessee;
	if (wanted && try_pool(lease, lessee, wanted))
		return;
	lease->claim.length = 0;
	lease->buffer = must(malloc(needed));
}

void lease_end(struct lease *lease)
{
	lease_peer_done(lease);
	if (list_linked(&lease->claim.link))
		pool_cancel(&lease->lessee->account, &lease->claim);
	else if (lease->buffer && lease->claim.length)
		pool_give(&lease->lessee->account, lease->buffer, lease->claim.length);
	else if (lease->buffer)
		free(lease->buffer);
	lease->buffer = NULL;
}

void lease_await_peer(struct lease *lease)
{
	struct lessee *lessee = lease->lessee;

	if (!lease->buffer)
		return;
	lease_peer_done(lease);
	lease->since_ns = lessee->loop->now_ns;
	list_append(&lessee->on_peer, &lease->on_peer);
	if (!timer_running(&lessee->watch))
		timer_start(lessee->loop, &lessee->watch, CHECK_MS);
}
