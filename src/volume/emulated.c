#include "volume/emulated.h"

#include "base/pool.h"

#define STEP_BYTES (128 * KIB)

static struct emulated_io *emulated_of(struct block_io *io)
{
	return container_of(io, struct emulated_io, io);
}

static bool is_atomic(const struct emulated_io *emulated)
{
	return emulated->op == EMULATED_COMPARE_AND_WRITE || emulated->op == EMULATED_OR;
}

static void finish(struct emulated_io *emulated, int status)
{
	free(emulated->scratch);
	emulated->done(emulated, status);
}

/* An atomic command is one step. It is no longer than the data that came with it. */
static uint64_t step_bytes(const struct emulated_io *emulated)
{
	uint64_t left = emulated->length - emulated->done_bytes;

	return is_atomic(emulated) ? left : MIN(left, STEP_BYTES);
}

/* A copy upwards goes from the end, so that it reads nothing that it has overwritten. */
static uint64_t step_offset(const struct emulated_io *emulated)
{
	bool backwards = emulated->op == EMULATED_COPY && emulated->source == emulated->volume &&
			 emulated->offset > emulated->source_offset;

	return backwards ? emulated->length - emulated->done_bytes - step_bytes(emulated)
			 : emulated->done_bytes;
}

static bool is_from_source(const struct emulated_io *emulated, enum block_op op)
{
	return emulated->op == EMULATED_COPY && op == BLOCK_READ;
}

static struct block_request step_request(const struct emulated_io *emulated, enum block_op op)
{
	uint64_t start = is_from_source(emulated, op) ? emulated->source_offset : emulated->offset;
	struct block_request request = { .op = op,
					 .fua = emulated->fua,
					 .offset = start + step_offset(emulated),
					 .length = step_bytes(emulated),
					 .data = emulated->scratch };

	if (op == BLOCK_READ)
		request.pi = emulated->read_pi;
	if (op == BLOCK_READ && emulated->volume->protection != 3)
		request.pi.reference +=
			(uint32_t)(step_offset(emulated) / emulated->volume->block_size);
	return request;
}

static void submit(struct emulated_io *emulated, enum block_op op,
		   void (*done)(struct block_io *io, int status))
{
	bool from_source = is_from_source(emulated, op);

	if (emulated->cancelled) {
		finish(emulated, -ECANCELED);
		return;
	}
	emulated->io.request = step_request(emulated, op);
	if (op == BLOCK_UPDATE)
		emulated->io.request.data = &emulated->update;
	emulated->io.done = done;
	emulated->io.issuer = from_source ? emulated->source_issuer : emulated->issuer;
	volume_submit(from_source ? emulated->source : emulated->volume, emulated->loop,
		      &emulated->io);
}

static void step_done(struct block_io *io, int status)
{
	struct emulated_io *emulated = emulated_of(io);

	if (!status)
		emulated->done_bytes += step_bytes(emulated);
	/* The next step waits for the loop's next turn, so that other connections get theirs. */
	if (!status && emulated->done_bytes < emulated->length)
		timer_start(emulated->loop, &emulated->pause, 0);
	else
		finish(emulated, status);
}

static int compare(struct emulated_io *emulated)
{
	size_t length = step_bytes(emulated), block = emulated->volume->block_size;

	for (size_t at = 0; emulated->data && at < length; at += block) {
		const uint8_t *expected =
			emulated->data + (emulated->done_bytes + at) % emulated->data_bytes;

		if (memcmp(emulated->scratch + at, expected, block) == 0)
			continue;
		for (; emulated->scratch[at] == *expected; expected++)
			at++;
		emulated->done_bytes += at;
		return -EILSEQ;
	}
	return 0;
}

static int modify(struct block_update *update)
{
	struct emulated_io *emulated = container_of(update, struct emulated_io, update);

	if (emulated->op == EMULATED_COMPARE_AND_WRITE)
		return compare(emulated);
	for (size_t i = 0; i < emulated->length; i++)
		emulated->scratch[i] |= emulated->data[i];
	return 0;
}

static void start_update(struct emulated_io *emulated)
{
	struct block_update *update = &emulated->update;

	*update = (struct block_update){ step_request(emulated, BLOCK_READ),
					 step_request(emulated, BLOCK_WRITE), modify };
	if (emulated->op == EMULATED_COMPARE_AND_WRITE) {
		update->write.data = (void *)(emulated->data + emulated->length);
		update->write.pi = emulated->write_pi;
	}
	submit(emulated, BLOCK_UPDATE, step_done);
}

static void have_read(struct block_io *io, int status)
{
	struct emulated_io *emulated = emulated_of(io);

	if (status || emulated->op == EMULATED_COMPARE)
		step_done(io, status ? status : compare(emulated));
	else
		submit(emulated, BLOCK_WRITE, step_done);
}

static void step(struct timer *timer)
{
	struct emulated_io *emulated = container_of(timer, struct emulated_io, pause);

	if (emulated->op == EMULATED_WRITE_SAME)
		submit(emulated, BLOCK_WRITE, step_done);
	else
		submit(emulated, BLOCK_READ, have_read);
}

void emulated_io_start(struct emulated_io *emulated, struct loop *loop)
{
	assert(emulated->length && !emulated->cancelled);
	emulated->loop = loop;
	emulated->done_bytes = 0;
	emulated->pause = (struct timer){ .expired = step };

	size_t bytes = step_bytes(emulated);

	emulated->scratch = must(aligned_alloc(POOL_PAGE, round_up(bytes, POOL_PAGE)));
	for (size_t at = 0; emulated->op == EMULATED_WRITE_SAME && at < bytes;
	     at += emulated->data_bytes)
		memcpy(emulated->scratch + at, emulated->data, emulated->data_bytes);
	if (is_atomic(emulated))
		start_update(emulated);
	else
		step(&emulated->pause);
}

void emulated_io_cancel(struct emulated_io *emulated)
{
	emulated->cancelled = true;
	if (!timer_running(&emulated->pause))
		volume_cancel(&emulated->io);
}
