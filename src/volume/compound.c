#include "volume/compound.h"

#include "base/pool.h"

#define STEP_BYTES (128 * KIB)

static struct compound *compound_of(struct volume_io *io)
{
	return container_of(io, struct compound, io);
}

static bool is_atomic(const struct compound *compound)
{
	return compound->op == COMPOUND_COMPARE_AND_WRITE || compound->op == COMPOUND_OR;
}

static void finish(struct compound *compound, int status)
{
	free(compound->scratch);
	if (is_atomic(compound))
		volume_barrier_lower(&compound->barrier);
	compound->done(compound, status);
}

static uint64_t step_bytes(const struct compound *compound)
{
	return MIN(compound->length - compound->done_bytes, STEP_BYTES);
}

/* A copy upwards goes from the end, so that it reads nothing that it has overwritten. */
static uint64_t step_offset(const struct compound *compound)
{
	bool backwards = compound->op == COMPOUND_COPY && compound->source == compound->volume &&
			 compound->offset > compound->source_offset;

	return backwards ? compound->length - compound->done_bytes - step_bytes(compound)
			 : compound->done_bytes;
}

static void submit(struct compound *compound, struct block_request request,
		   void (*done)(struct volume_io *io, int status))
{
	bool from_source = compound->op == COMPOUND_COPY && request.op == BLOCK_READ;

	if (compound->cancelled) {
		finish(compound, -ECANCELED);
		return;
	}
	request.offset += from_source ? compound->source_offset : compound->offset;
	if (request.op == BLOCK_READ) {
		request.tags = compound->read_tags;
		request.tags.reference +=
			compound->volume->protection == 3
				? 0
				: (uint32_t)(step_offset(compound) / compound->volume->block_size);
	}
	request.fua = compound->fua;
	compound->io.request = request;
	compound->io.done = done;
	compound->io.pass = from_source ? compound->source_pass : compound->pass;
	compound->io.behind_barrier = is_atomic(compound);
	volume_submit(from_source ? compound->source : compound->volume, compound->loop,
		      &compound->io);
}

static struct block_request step_request(const struct compound *compound, enum block_op op)
{
	return (struct block_request){ .op = op,
				       .offset = step_offset(compound),
				       .length = step_bytes(compound),
				       .data = compound->scratch };
}

static void replaced(struct volume_io *io, int status)
{
	finish(compound_of(io), status);
}

static void step_done(struct volume_io *io, int status)
{
	struct compound *compound = compound_of(io);

	if (!status)
		compound->done_bytes += step_bytes(compound);
	/* The next step waits for the loop's next turn, so that other connections get theirs. */
	if (!status && compound->done_bytes < compound->length)
		timer_start(compound->loop, &compound->pause, 0);
	else if (!status && compound->op == COMPOUND_COMPARE_AND_WRITE)
		submit(compound,
		       (struct block_request){ .op = BLOCK_WRITE,
					       .length = compound->length,
					       .data = (void *)(compound->data + compound->length),
					       .tags = compound->write_tags },
		       replaced);
	else
		finish(compound, status);
}

static int compare(struct compound *compound)
{
	size_t length = step_bytes(compound), block = compound->volume->block_size;

	for (size_t at = 0; compound->data && at < length; at += block) {
		const uint8_t *expected =
			compound->data + (compound->done_bytes + at) % compound->data_bytes;

		if (memcmp(compound->scratch + at, expected, block) == 0)
			continue;
		for (; compound->scratch[at] == *expected; expected++)
			at++;
		compound->done_bytes += at;
		return -EILSEQ;
	}
	return 0;
}

static void have_read(struct volume_io *io, int status)
{
	struct compound *compound = compound_of(io);

	if (status || compound->op <= COMPOUND_COMPARE_AND_WRITE) {
		step_done(io, status ? status : compare(compound));
		return;
	}
	for (size_t i = 0; compound->op == COMPOUND_OR && i < io->request.length; i++)
		compound->scratch[i] |= compound->data[compound->done_bytes + i];
	submit(compound, step_request(compound, BLOCK_WRITE), step_done);
}

static void step(struct timer *timer)
{
	struct compound *compound = container_of(timer, struct compound, pause);

	if (compound->op == COMPOUND_FILL)
		submit(compound, step_request(compound, BLOCK_WRITE), step_done);
	else
		submit(compound, step_request(compound, BLOCK_READ), have_read);
}

static void alone(struct volume_barrier *barrier)
{
	step(&container_of(barrier, struct compound, barrier)->pause);
}

void compound_start(struct compound *compound, struct loop *loop)
{
	assert(compound->length && !compound->cancelled);
	compound->loop = loop;
	compound->done_bytes = 0;
	compound->pause = (struct timer){ .expired = step };

	size_t bytes = step_bytes(compound);
	compound->scratch = must(aligned_alloc(POOL_PAGE, round_up(bytes, POOL_PAGE)));
	for (size_t at = 0; compound->op == COMPOUND_FILL && at < bytes; at += compound->data_bytes)
		memcpy(compound->scratch + at, compound->data, compound->data_bytes);
	if (is_atomic(compound))
		volume_barrier_raise(&compound->barrier, compound->volume, loop, compound->offset,
				     compound->length, alone);
	else
		step(&compound->pause);
}
