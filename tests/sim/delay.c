/* A layer to insert into a live volume. It delays some requests, so that others overtake them. */
#include "sim.h"

#define DELAY_MS_MAX 8

struct delay_channel {
	struct block_channel channel;
	struct list waiting; /* Requests, by the links of their tasks. */
	struct timer timer;
};

static struct delay_channel *channel_of(struct block_channel *channel)
{
	return container_of(channel, struct delay_channel, channel);
}

static void pass_first(struct timer *timer)
{
	struct delay_channel *own = container_of(timer, struct delay_channel, timer);
	struct block_io *io = list_pop(&own->waiting, struct block_io, task.link);

	if (!list_empty(&own->waiting))
		timer_start(own->channel.loop, timer, draw(DELAY_MS_MAX));
	block_submit_below(&own->channel, io);
}

static void submit(struct block_channel *channel, struct block_io *io)
{
	struct delay_channel *own = channel_of(channel);

	assert(loop_is_current(channel->loop));
	if (one_in(2)) {
		block_submit_below(channel, io);
		return;
	}
	io->holder = channel;
	list_append(&own->waiting, &io->task.link);
	if (!timer_running(&own->timer))
		timer_start(channel->loop, &own->timer, draw(DELAY_MS_MAX));
}

static void channel_open(struct block_channel *channel)
{
	list_init(&channel_of(channel)->waiting);
	channel_of(channel)->timer.expired = pass_first;
}

static void channel_close(struct block_channel *channel)
{
	if (!list_empty(&channel_of(channel)->waiting))
		violation("a channel was closed with a request in it");
}

/* The context is unused. It moves the contexts of the devices below to other offsets. */
static const struct block_ops ops = { .io_context_bytes = 8,
				      .channel_bytes = sizeof(struct delay_channel),
				      .submit = submit,
				      .channel_open = channel_open,
				      .channel_close = channel_close };

struct block_device *delay_layer_create(void)
{
	struct block_device *layer = NEW(struct block_device);

	layer->ops = &ops;
	return layer;
}

bool delay_layer_is(const struct block_device *device)
{
	return device->ops == &ops;
}
