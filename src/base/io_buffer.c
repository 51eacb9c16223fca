#include "base/io_buffer.h"

#define CHECK_MS 1000
#define LARGE_BYTES (64 * KIB)
/* How long a host may sit on a buffer: as long as it waits itself, or less if others need one. */
#define STALL_NS (30 * NS_PER_S)
#define STALL_WHILE_STARVING_NS (5 * NS_PER_S)

static void check(struct timer *timer)
{
	struct buffer_account *account = container_of(timer, struct buffer_account, watch);
	const struct io_buffer *oldest = list_first(&account->on_peer, struct io_buffer, on_peer);
	uint64_t patience_ns =
		pool_starving(account->pool_account.pool) ? STALL_WHILE_STARVING_NS : STALL_NS;

	if (oldest && oldest->since_ns + patience_ns < account->loop->now_ns)
		account->stalled(account);
	else if (oldest)
		timer_start(account->loop, timer, CHECK_MS);
}

void buffer_account_start(struct buffer_account *account, struct loop *loop, struct pool *pool,
			  void (*stalled)(struct buffer_account *account))
{
	assert(loop_is_current(loop));
	*account =
		(struct buffer_account){ .loop = loop, .watch.expired = check, .stalled = stalled };
	pool_account_init(&account->pool_account, pool);
	list_init(&account->on_peer);
}

void buffer_account_stop(struct buffer_account *account)
{
	timer_stop(&account->watch);
}

static void claim_granted(struct pool_claim *claim, void *data)
{
	struct io_buffer *buffer = container_of(claim, struct io_buffer, claim);

	buffer->data = data;
	buffer->granted(buffer);
}

static bool try_pool(struct io_buffer *buffer, struct buffer_account *account, size_t length)
{
	buffer->account = account;
	buffer->claim.length = length;
	buffer->data = pool_take(&account->pool_account, length);
	return buffer->data;
}

bool io_buffer_take(struct io_buffer *buffer, struct buffer_account *account, size_t length,
		    void (*granted)(struct io_buffer *buffer))
{
	/* In line, it is served once the one before has been sent, and so gets a buffer that is
	 * warm. */
	bool takes_its_turn =
		length >= LARGE_BYTES && account->pool_account.held_bytes >= LARGE_BYTES;

	assert(loop_is_current(account->loop));
	buffer->account = account;
	buffer->claim.length = length;
	if (!takes_its_turn && try_pool(buffer, account, length))
		return true;
	buffer->granted = granted;
	buffer->claim.granted = claim_granted;
	pool_wait(&account->pool_account, &buffer->claim);
	return false;
}

void io_buffer_take_now(struct io_buffer *buffer, struct buffer_account *account, size_t wanted,
			size_t needed)
{
	assert(loop_is_current(account->loop));
	buffer->account = account;
	if (wanted && try_pool(buffer, account, wanted))
		return;
	buffer->claim.length = 0;
	buffer->data = must(malloc(needed));
}

void io_buffer_end(struct io_buffer *buffer)
{
	io_buffer_peer_done(buffer);
	if (list_linked(&buffer->claim.link))
		pool_cancel(&buffer->account->pool_account, &buffer->claim);
	else if (buffer->data && buffer->claim.length)
		pool_give(&buffer->account->pool_account, buffer->data, buffer->claim.length);
	else if (buffer->data)
		free(buffer->data);
	buffer->data = NULL;
}

void io_buffer_await_peer(struct io_buffer *buffer)
{
	struct buffer_account *account = buffer->account;

	if (!buffer->data)
		return;
	io_buffer_peer_done(buffer);
	buffer->since_ns = account->loop->now_ns;
	list_append(&account->on_peer, &buffer->on_peer);
	if (!timer_running(&account->watch))
		timer_start(account->loop, &account->watch, CHECK_MS);
}
