/*
 * Rate limits. Requests of all loops wait in one line, and each is charged only as it leaves. The
 * channel of the first in line keeps a timer for it.
 *
 * Discards and zeroings cost nothing, but stand in line too, so that changes keep their order.
 */
#include "base/sys.h"
#include "volume/layers/layers.h"
#include "volume/nexus.h"

#define BURST_NS (50 * NS_PER_MS) /* How much unused time a volume may save up. */

struct rate {
	uint64_t per_second; /* 0 for no limit. */
	uint64_t paid_ns;    /* When all that has been let through is paid for. */
};

struct throttle {
	struct block_device device;
	atomic_bool limited;

	pthread_mutex_t lock; /* Protects the rates, the line, and each channel's `released`. */
	struct rate requests, bytes;
	struct list line;
};

struct throttle_channel {
	struct block_channel channel;
	unsigned held;	      /* Its requests that are in line or in `released`. */
	struct list released; /* They have left the line, and wait for this loop to pass them on. */
	struct task wakeup;
	struct timer timer;
};

struct throttled_io {
	struct list link;
	struct throttle_channel *channel;
	bool released, dropped;
};

static struct throttle *throttle_of(struct block_device *device)
{
	return container_of(device, struct throttle, device);
}

static struct throttle_channel *channel_of(struct block_channel *channel)
{
	return container_of(channel, struct throttle_channel, channel);
}

static struct block_io *io_of(struct throttled_io *waiter)
{
	return block_io_of(&waiter->channel->channel, waiter);
}

static bool is_charged(enum block_op op)
{
	return op == BLOCK_READ || op == BLOCK_WRITE || op == BLOCK_UPDATE;
}

static void charge(struct rate *rate, uint64_t amount, uint64_t now_ns)
{
	if (rate->per_second)
		rate->paid_ns = MAX(rate->paid_ns, now_ns - MIN(now_ns, BURST_NS)) +
				amount * NS_PER_S / rate->per_second;
}

/* The caller holds the lock. */
static void wake(struct throttle_channel *channel)
{
	loop_post(channel->channel.loop, &channel->wakeup);
}

/* The caller holds the lock. */
static void wake_first(struct throttle *throttle)
{
	struct throttled_io *first = list_first(&throttle->line, struct throttled_io, link);

	if (first)
		wake(first->channel);
}

/* The caller holds the lock. `running` is the channel that needs no waking, or NULL. */
static void release(struct throttled_io *waiter, const struct throttle_channel *running)
{
	list_remove(&waiter->link);
	list_append(&waiter->channel->released, &waiter->link);
	if (waiter->channel != running)
		wake(waiter->channel);
	waiter->released = true;
}

/* The caller holds the lock. Releases what is due, and sees that someone waits for the next. */
static void advance_line(struct throttle *throttle, struct throttle_channel *running)
{
	uint64_t now_ns = sys->now_ns(), due_ns = 0;
	struct throttled_io *first;
	bool moved = false;

	while ((first = list_first(&throttle->line, struct throttled_io, link))) {
		const struct block_request *request = &io_of(first)->request;

		if (is_charged(request->op)) {
			due_ns = MAX(throttle->requests.paid_ns, throttle->bytes.paid_ns);
			if (due_ns > now_ns)
				break;
			charge(&throttle->requests, 1, now_ns);
			charge(&throttle->bytes, request->length, now_ns);
		}
		release(first, running);
		moved = true;
	}
	if (first && first->channel == running)
		timer_start(running->channel.loop, &running->timer,
			    (due_ns - now_ns) / NS_PER_MS + 1);
	else if (first && moved)
		wake(first->channel);
}

static void run(struct throttle_channel *own)
{
	struct block_channel *channel = &own->channel;
	struct throttle *throttle = throttle_of(channel->device);
	struct throttled_io *waiter;
	struct list leaving;

	list_init(&leaving);
	pthread_mutex_lock(&throttle->lock);
	advance_line(throttle, own);
	while ((waiter = list_pop(&own->released, struct throttled_io, link))) {
		list_append(&leaving, &waiter->link);
		own->held--;
	}
	pthread_mutex_unlock(&throttle->lock);
	/* An idle channel may be closed from another thread, so the loop must not refer to it. */
	if (!own->held) {
		timer_stop(&own->timer);
		loop_unpost(channel->loop, &own->wakeup);
	}
	while ((waiter = list_pop(&leaving, struct throttled_io, link))) {
		if (waiter->dropped)
			block_complete(channel, block_io_of(channel, waiter), -ECANCELED);
		else
			block_submit_below(channel, block_io_of(channel, waiter));
	}
}

static void woken(struct task *task)
{
	run(container_of(task, struct throttle_channel, wakeup));
}

static void timer_expired(struct timer *timer)
{
	run(container_of(timer, struct throttle_channel, timer));
}

static NOINLINE void join_line(struct block_channel *channel, struct block_io *io)
{
	struct throttle *throttle = throttle_of(channel->device);
	struct throttled_io *waiter = block_io_context(channel, io);

	io->holder = channel;
	channel_of(channel)->held++;
	pthread_mutex_lock(&throttle->lock);
	/* Looked at under the lock, so that throttle_drop_aborted() cannot miss the request. */
	*waiter = (struct throttled_io){ .channel = channel_of(channel),
					 .dropped = block_io_aborted(io) };
	list_append(&throttle->line, &waiter->link);
	if (waiter->dropped)
		release(waiter, waiter->channel);
	pthread_mutex_unlock(&throttle->lock);
	run(channel_of(channel));
}

static void submit(struct block_channel *channel, struct block_io *io)
{
	bool limited =
		channel_of(channel)->held ||
		atomic_load_explicit(&throttle_of(channel->device)->limited, memory_order_relaxed);

	if (limited && (io->request.op == BLOCK_READ || block_op_changes_data(io->request.op)))
		join_line(channel, io);
	else
		block_submit_below(channel, io);
}

/* The caller holds the lock. */
static void drop(struct throttled_io *waiter)
{
	waiter->dropped = true;
	release(waiter, NULL);
}

static void cancel(struct block_channel *channel, struct block_io *io)
{
	struct throttle *throttle = throttle_of(channel->device);
	struct throttled_io *waiter = block_io_context(channel, io);

	pthread_mutex_lock(&throttle->lock);
	if (!waiter->released) {
		drop(waiter);
		wake_first(throttle);
	}
	pthread_mutex_unlock(&throttle->lock);
}

void throttle_drop_aborted(struct block_device *device)
{
	struct throttle *throttle = throttle_of(device);

	pthread_mutex_lock(&throttle->lock);
	list_for_each (waiter, &throttle->line, struct throttled_io, link)
		if (nexus_ref_aborted(io_of(waiter)->issuer))
			drop(waiter);
	wake_first(throttle);
	pthread_mutex_unlock(&throttle->lock);
}

/* What is still owed is paid off at the new rate, if that is the faster one. */
static void set_rate(struct rate *rate, uint64_t per_second, uint64_t now_ns)
{
	if (!per_second)
		rate->paid_ns = 0;
	else if (per_second > rate->per_second && rate->paid_ns > now_ns)
		rate->paid_ns = now_ns + (uint64_t)((double)(rate->paid_ns - now_ns) *
						    (double)rate->per_second / (double)per_second);
	rate->per_second = per_second;
}

void throttle_set_limits(struct block_device *device, uint64_t requests_per_s, uint64_t bytes_per_s)
{
	struct throttle *throttle = throttle_of(device);
	uint64_t now_ns = sys->now_ns();

	pthread_mutex_lock(&throttle->lock);
	set_rate(&throttle->requests, requests_per_s, now_ns);
	set_rate(&throttle->bytes, bytes_per_s, now_ns);
	throttle->limited = requests_per_s || bytes_per_s;
	wake_first(throttle);
	pthread_mutex_unlock(&throttle->lock);
}

static void channel_open(struct block_channel *channel)
{
	struct throttle_channel *own = channel_of(channel);

	list_init(&own->released);
	own->wakeup.run = woken;
	own->timer.expired = timer_expired;
}

struct block_device *throttle_layer_create(struct block_device *below)
{
	static const struct block_ops ops = { .io_context_bytes = sizeof(struct throttled_io),
					      .channel_bytes = sizeof(struct throttle_channel),
					      .submit = submit,
					      .cancel = cancel,
					      .channel_open = channel_open };
	struct throttle *throttle = NEW(struct throttle);

	*throttle = (struct throttle){ { &ops, below }, .lock = PTHREAD_MUTEX_INITIALIZER };
	list_init(&throttle->line);
	return &throttle->device;
}
