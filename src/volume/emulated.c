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
	if (is_atomic(emulated))
		volume_barrier_lower(&emulated->barrier);
	emulated->done(emulated, status);
}

static uint64_t step_bytes(const struct emulated_io *emulated)
{
	return MIN(emulated->length - emulated->done_bytes, STEP_BYTES);
}

/* A copy upwards goes from the end, so that it reads nothing that it has overwritten. */
static uint64_t step_offset(const struct emulated_io *emulated)
{
	bool backwards = emulated->op == EMULATED_COPY && emulated->source == emulated->volume &&
			 emulated->offset > emulated->source_offset;

	return backwards ? emulated->length - emulated->done_bytes - step_bytes(emulated)
			 : emulated->done_bytes;
}

static void submit(struct emulated_io *emulated, struct block_request request,
		   void (*done)(struct block_io *io, int status))
{
	bool from_source = emulated->op == EMULATED_COPY && request.op == BLOCK_READ;

	if (emulated->cancelled) {
		finish(emulated, -ECANCELED);
		return;
	}
	request.offset += from_source ? emulated->source_offset : emulated->offset;
	if (request.op == BLOCK_READ) {
		request.pi = emulated->read_pi;
		request.pi.reference +=
			emulated->volume->protection == 3
				? 0
				: (uint32_t)(step_offset(emulated) / emulated->volume->block_size);
	}
	request.fua = emulated->fua;
	emulated->io.request = request;
	emulated->io.done = done;
	emulated->io.issuer = from_source ? emulated->source_issuer : emulated->issuer;
	emulated->io.behind_barrier = is_atomic(emulated);
	volume_submit(from_source ? emulated->source : emulated->volume, emulated->loop,
		      &emulated->io);
}

static struct block_request step_request(const struct emulated_io *emulated, enum block_op op)
{
	return (struct block_request){ .op = op,
				       .offset = step_offset(emulated),
				       .length = step_bytes(emulated),
				       .data = emulated->scratch };
}

static void replaced(struct block_io *io, int status)
{
	finish(emulated_of(io), status);
}

static void step_done(struct block_io *io, int status)
{
	struct emulated_io *emulated = emulated_of(io);

	if (!status)
		emulated->done_bytes += step_bytes(emulated);
	/* The next step waits for the loop's next turn, so that other connections get theirs. */
	if (!status && emulated->done_bytes < emulated->length)
		timer_start(emulated->loop, &emulated->pause, 0);
	else if (!status && emulated->op == EMULATED_COMPARE_AND_WRITE)
		submit(emulated,
		       (struct block_request){ .op = BLOCK_WRITE,
					       .length = emulated->length,
					       .data = (void *)(emulated->data + emulated->length),
					       .pi = emulated->write_pi },
		       replaced);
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

static void have_read(struct block_io *io, int status)
{
	struct emulated_io *emulated = emulated_of(io);

	if (status || emulated->op <= EMULATED_COMPARE_AND_WRITE) {
		step_done(io, status ? status : compare(emulated));
		return;
	}
	for (size_t i = 0; emulated->op == EMULATED_OR && i < io->request.length; i++)
		emulated->scratch[i] |= emulated->data[emulated->done_bytes + i];
	submit(emulated, step_request(emulated, BLOCK_WRITE), step_done);
}

static void step(struct timer *timer)
{
	struct emulated_io *emulated = container_of(timer, struct emulated_io, pause);

	if (emulated->op == EMULATED_WRITE_SAME)
		submit(emulated, step_request(emulated, BLOCK_WRITE), step_done);
	else
		submit(emulated, step_request(emulated, BLOCK_READ), have_read);
}

static void alone(struct volume_barrier *barrier)
{
	step(&container_of(barrier, struct emulated_io, barrier)->pause);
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
		volume_barrier_raise(&emulated->barrier, emulated->volume, loop, emulated->offset,
				     emulated->length, alone);
	else
		step(&emulated->pause);
}
