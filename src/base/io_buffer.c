#include "base/io_buffer.h"

#include "base/hash.h"

#define CHECK_MS 1000
#define LARGE_BYTES (64 * KIB)
/* How long a host may sit on a buffer: as long as it waits itself, or less if others need one. */
#define STALL_NS (30 * NS_PER_S)
#define STALL_WHILE_CONTENDED_NS (5 * NS_PER_S)

static bool has_stalled(const struct buffer_account *account)
{
	list_for_each (buffer, &account->on_peer, struct io_buffer, on_peer) {
		uint64_t waited_ns = account->loop->now_ns - buffer->since_ns;

		if (waited_ns <= STALL_WHILE_CONTENDED_NS)
			break;
		if (waited_ns > STALL_NS || pool_account_contended(&buffer->account->pool_account))
			return true;
	}
	return false;
}

static void check(struct timer *timer)
{
	struct buffer_account *account = container_of(timer, struct buffer_account, watch);

	if (has_stalled(account))
		account->stalled(account);
	else if (!list_empty(&account->on_peer))
		timer_start(account->loop, timer, CHECK_MS);
}

static struct buffer_subaccount *subaccount_create(struct buffer_account *account,
						   const void *volume)
{
	struct buffer_subaccount *subaccount = NEW(struct buffer_subaccount);

	subaccount->owner = account;
	subaccount->volume = volume;
	pool_account_init(&subaccount->pool_account, account->pool);
	pool_account_join(&subaccount->pool_account, account->host, volume);
	return subaccount;
}

static void subaccount_free(struct buffer_subaccount *subaccount)
{
	if (subaccount)
		pool_account_leave(&subaccount->pool_account);
	free(subaccount);
}

void buffer_account_start(struct buffer_account *account, struct loop *loop, struct pool *pool,
			  const char *host, void (*stalled)(struct buffer_account *account))
{
	*account =
		(struct buffer_account){ loop, pool, .watch.expired = check, .stalled = stalled };
	list_init(&account->on_peer);
	buffer_account_set_host(account, host);
}

void buffer_account_set_host(struct buffer_account *account, const char *host)
{
	assert(loop_is_current(account->loop) && !account->before_login && !account->number_count);
	account->host = hash_text(HASH_START, host); /* Hosts that collide only share limits. */
	account->before_login = account->general;
	account->general = subaccount_create(account, NULL);
}

void buffer_account_stop(struct buffer_account *account)
{
	assert(!account->loop || loop_is_current(account->loop));
	timer_stop(&account->watch);
	subaccount_free(account->general);
	subaccount_free(account->before_login);
	for (unsigned i = 0; i < account->number_count; i++)
		subaccount_free(account->by_number[i]);
	free(account->by_number);
}

struct buffer_subaccount *buffer_account_bind(struct buffer_account *account, unsigned number,
					      const void *volume)
{
	assert(loop_is_current(account->loop));
	if (number >= account->number_count) {
		account->by_number = must(reallocarray(account->by_number, number + 1,
						       sizeof(struct buffer_subaccount *)));
		while (account->number_count <= number)
			account->by_number[account->number_count++] = NULL;
	}

	struct buffer_subaccount **slot = &account->by_number[number];

	/* A number that has passed to another volume changes shares when its buffers are back. */
	if (!*slot || pool_account_unused(&(*slot)->pool_account)) {
		subaccount_free(*slot);
		*slot = subaccount_create(account, volume);
	}
	return *slot;
}

static void claim_granted(struct pool_claim *claim, void *data)
{
	struct io_buffer *buffer = container_of(claim, struct io_buffer, claim);

	buffer->data = data;
	buffer->granted(buffer);
}

bool io_buffer_take(struct io_buffer *buffer, struct buffer_subaccount *account, size_t length,
		    void (*granted)(struct io_buffer *buffer))
{
	/* In line it is served once the one before has been sent, and so gets a warm buffer. */
	bool takes_its_turn =
		length >= LARGE_BYTES && account->pool_account.held_bytes >= LARGE_BYTES;

	buffer->account = account;
	buffer->claim.length = length;

	if (!takes_its_turn && (buffer->data = pool_take(&account->pool_account, length)))
		return true;
	buffer->granted = granted;
	buffer->claim.granted = claim_granted;
	pool_wait(&account->pool_account, &buffer->claim);
	return false;
}

void io_buffer_take_now(struct io_buffer *buffer, struct buffer_subaccount *account, size_t wanted,
			size_t needed)
{

	buffer->account = account;
	buffer->claim.length = wanted;
	if (wanted && (buffer->data = pool_take(&account->pool_account, wanted)))
		return;
	buffer->claim.length = 0;
	buffer->heap_bytes = needed;
	buffer->data = pool_take_heap(&buffer->account->pool_account, needed);
}

void io_buffer_end(struct io_buffer *buffer)
{
	io_buffer_peer_done(buffer);
	if (list_linked(&buffer->claim.link))
		pool_cancel(&buffer->account->pool_account, &buffer->claim);
	else if (buffer->data && !io_buffer_on_heap(buffer))
		pool_give(&buffer->account->pool_account, buffer->data, buffer->claim.length);
	else if (buffer->data)
		pool_give_heap(&buffer->account->pool_account, buffer->data, buffer->heap_bytes);
	buffer->data = NULL;
}

void io_buffer_await_peer(struct io_buffer *buffer)
{
	if (!buffer->data)
		return;

	struct buffer_account *account = buffer->account->owner;

	io_buffer_peer_done(buffer);
	buffer->since_ns = account->loop->now_ns;
	list_append(&account->on_peer, &buffer->on_peer);
	if (!timer_running(&account->watch))
		timer_start(account->loop, &account->watch, CHECK_MS);
}
