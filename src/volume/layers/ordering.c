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

static void submit(struct block_channel *channel, struct block_io *io)
{
	struct ordered_io *ordered = block_io_context(channel, io);
	const struct block_request *request = &io->request;

	ordered->holds = block_op_changes_data(request->op) || request->op == BLOCK_RESERVE;
	if (ordered->holds) {
		io->holder = channel;
		io->task = (struct task){ .run = granted };
		if (!range_lock_take(lock_of(channel->device), &ordered->hold, request->offset,
				     request->length, channel->loop, &io->task))
			return;
	}
	block_submit_below(channel, io);
}

static void completed(struct block_channel *channel, struct block_io *io, int status)
{
	struct ordered_io *ordered = block_io_context(channel, io);

	if (ordered->holds)
		range_lock_release(lock_of(channel->device), &ordered->hold);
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
