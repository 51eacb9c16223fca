/*
 * Atomic read-modify-write, for compare-and-write and ORWRITE. The request turns into its read and
 * then into its write, and completes as whichever of the two came last.
 */
#include "volume/layers/layers.h"

struct update_io {
	struct block_update *update; /* NULL unless its read is under way. */
};

static void submit(struct block_channel *channel, struct block_io *io)
{
	struct update_io *context = block_io_context(channel, io);

	context->update = io->request.op == BLOCK_UPDATE ? io->request.data : NULL;
	if (context->update)
		io->request = context->update->read;
	block_submit_below(channel, io);
}

static NOINLINE void modify_and_write(struct block_channel *channel, struct block_io *io,
				      struct block_update *update)
{
	int status = update->modify(update);

	if (status) {
		block_complete(channel, io, status);
		return;
	}
	io->request = update->write;
	submit(channel, io);
}

static void completed(struct block_channel *channel, struct block_io *io, int status)
{
	const struct update_io *context = block_io_context(channel, io);

	if (context->update && !status)
		modify_and_write(channel, io, context->update);
	else
		block_complete(channel, io, status);
}

struct block_device *update_layer_create(struct block_device *below)
{
	static const struct block_ops ops = { .io_context_bytes = sizeof(struct update_io),
					      .submit = submit,
					      .completed = completed };
	struct block_device *device = NEW(struct block_device);

	*device = (struct block_device){ &ops, below };
	return device;
}
