#include "server/api/attempts.h"

#include <unistd.h>

#include "base/hash.h"
#include "base/sys.h"
#include "server/refusals.h"

#define INTERVAL_NS (ATTEMPT_INTERVAL_MS * NS_PER_MS)

void attempts_init(struct attempts *attempts)
{
	*attempts = (struct attempts){ .lock = PTHREAD_MUTEX_INITIALIZER };
	sys->random(&attempts->seed, sizeof(attempts->seed));
}

static uint64_t *slot_of(struct attempts *attempts, const struct address *peer)
{
	struct address network = address_network(peer, MIN(address_bits(peer), 64U));

	return &attempts->paid_ns[hash_text(attempts->seed, address_host_text(&network).text) %
				  ATTEMPT_SLOTS];
}

int attempts_try(struct attempts *attempts, const struct address *peer, bool is_known,
		 bool (*check)(void *context), void *context)
{
	uint64_t *paid_ns = slot_of(attempts, peer);

	pthread_mutex_lock(&attempts->lock);

	uint64_t now_ns = sys->now_ns(), owed_ns = MAX(*paid_ns, now_ns) - now_ns;
	uint64_t wait_ns = owed_ns - MIN(owed_ns, (ATTEMPT_BURST - 1) * INTERVAL_NS);
	/* Within the burst, checking and charging are one step, however many callers there are. */
	bool is_right = (!wait_ns || is_known) && check(context);
	bool has_turn = !is_right && wait_ns <= ATTEMPT_WAIT_MAX_MS * NS_PER_MS;

	if (has_turn)
		*paid_ns = now_ns + owed_ns + INTERVAL_NS;
	pthread_mutex_unlock(&attempts->lock);
	if (is_right || !wait_ns)
		return is_right ? 0 : REFUSED_TOKEN;
	if (!has_turn || is_known)
		return REFUSED_ATTEMPTS;
	usleep((useconds_t)(wait_ns / NS_PER_US));
	if (!check(context))
		return REFUSED_ATTEMPTS;
	pthread_mutex_lock(&attempts->lock);
	*paid_ns -= INTERVAL_NS;
	pthread_mutex_unlock(&attempts->lock);
	return 0;
}
