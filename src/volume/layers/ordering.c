/*
 * Of two changes that overlap, the later waits for the earlier, whichever loops they come from. So
 * the slow write of a lost connection never lands on a later one. Reads take no part.
 */
#include "volume/layers/layers.h"
#include "volume/range_lock.h"

struct ordering {
	struct block_device device;
	struct range_lock lock;
};

struct ordered_io {
	bool holds;
	struct range_hold hold;
};

static struct range_lock *lock_of(struct block_device *device)
{
	return &container_of(device, struct ordering, device)->lock;
}

static void granted(struct task *task)
{
	struct block_io *io = block_io_of_task(task);

	block_submit_below(io->holder, io);
}

static NOINLINE void lock_and_submit(struct block_channel *channel, struct block_io *io,
				     struct range_hold *hold)
{
	io->holder = channel;
	io->task.run = granted;
	if (range_lock_take(lock_of(channel->device), hold, io->request.offset, io->request.length,
			    channel->loop, &io->task))
		block_submit_below(channel, io);
}

static void submit(struct block_channel *channel, struct block_io *io)
{
	struct ordered_io *ordered = block_io_context(channel, io);

	ordered->holds = block_op_changes_data(io->request.op) || io->request.op == BLOCK_RESERVE;
	if (ordered->holds)
		lock_and_submit(channel, io, &ordered->hold);
	else
		block_submit_below(channel, io);
}

static NOINLINE void unlock_and_complete(struct block_channel *channel, struct block_io *io,
					 int status, struct range_hold *hold)
{
	range_lock_release(lock_of(channel->device), hold);
	block_complete(channel, io, status);
}

static void completed(struct block_channel *channel, struct block_io *io, int status)
{
	struct ordered_io *ordered = block_io_context(channel, io);

	if (ordered->holds)
		unlock_and_complete(channel, io, status, &ordered->hold);
	else
		block_complete(channel, io, status);
}

static int ordering_close(struct block_device *device)
{
	range_lock_destroy(lock_of(device));
	return 0;
}

struct block_device *ordering_layer_create(struct block_device *below)
{
	static const struct block_ops ops = { .io_context_bytes = sizeof(struct ordered_io),
					      .submit = submit,
					      .completed = completed,
					      .close = ordering_close };
	struct ordering *ordering = NEW(struct ordering);

	ordering->device = (struct block_device){ &ops, below };
	return &ordering->device;
}
