#include "base/pool_share.h"

#include <search.h>

/* With the extra unit of an idle account, a pair's limit is still below the other two. */
static const unsigned weights[SHARE_KINDS] = {
	[SHARE_PAIR] = 2,
	[SHARE_HOST] = 6,
	[SHARE_VOLUME] = 7,
};

static int by_key(const void *a, const void *b)
{
	return memcmp(&((const struct pool_share *)a)->key, &((const struct pool_share *)b)->key,
		      sizeof(struct share_key));
}

struct pool_share *pool_share_get(void **index, enum share_kind kind, uint64_t host,
				  const void *volume)
{
	struct pool_share wanted = { .weight = weights[kind],
				     .key = { kind, kind == SHARE_VOLUME ? 0 : host,
					      kind == SHARE_HOST ? 0 : (uintptr_t)volume } };
	struct pool_share **found = tfind(&wanted, index, by_key), *share;

	if (found) {
		share = *found;
	} else {
		share = NEW(struct pool_share);
		*share = wanted;
		list_init(&share->waiters[WAITER_BUSY]);
		list_init(&share->waiters[WAITER_IDLE]);
		must(tsearch(share, index, by_key));
	}
	share->references++;
	return share;
}

void pool_share_put(void **index, struct pool_share *share)
{
	if (--share->references)
		return;
	assert(!share->held_bytes && !share->heap_bytes);
	list_remove(&share->link);
	tdelete(share, index, by_key);
	free(share);
}
