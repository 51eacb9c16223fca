/*
 * I/O on a protected volume. A change makes its new tags durable beside the old ones, then its
 * data, and then drops the old tags. So whatever a crash leaves of a block has a tag that fits it.
 */
#include "volume/protection.h"

#include "base/pool.h"
#include "volume/backend.h"

#define STEP_BYTES (4 * MIB) /* Of a long range of zeros. No transfer is longer. */

struct operation {
	struct block_io *outer, inner;
	struct volume_barrier barrier;
	bool alone;
	void (*then)(struct operation *operation);

	struct pi_run run; /* Of this step. */
	uint64_t offset;
	size_t count;
	uint8_t *old_data;
	struct pi_tuple *fresh;
	struct pi_entry entries[];
};

static void finish(struct operation *operation, int status)
{
	struct block_io *outer = operation->outer;

	if (operation->alone)
		volume_barrier_lower(&operation->barrier);
	free(operation->old_data);
	free(operation->fresh);
	free(operation);
	volume_io_finish(outer, status);
}

static void fail_at(struct operation *operation, size_t index, int status)
{
	operation->outer->bad_block = operation->run.first_block + index;
	finish(operation, status);
}

static void inner_done(struct block_io *io, int status)
{
	struct operation *operation = container_of(io, struct operation, inner);

	if (status)
		finish(operation, status);
	else
		operation->then(operation);
}

static void submit(struct operation *operation, struct volume *volume, struct block_request request,
		   void (*then)(struct operation *operation))
{
	operation->then = then;
	operation->inner.request = request;
	volume_submit(volume, operation->outer->loop, &operation->inner);
}

static void on_entries(struct operation *operation, enum block_op op, bool fua,
		       void (*then)(struct operation *operation))
{
	struct volume *volume = operation->outer->volume;

	submit(operation, volume->pi,
	       (struct block_request){ op, fua, true, pi_offset(volume, operation->offset),
				       operation->count * sizeof(struct pi_entry),
				       .data = operation->entries },
	       then);
}

static void on_data(struct operation *operation, enum block_op op, void *data,
		    void (*then)(struct operation *operation))
{
	const struct block_request *outer = &operation->outer->request;

	submit(operation, operation->outer->volume,
	       (struct block_request){ op, op != BLOCK_READ,
				       outer->may_deallocate || outer->op == BLOCK_DISCARD,
				       operation->offset,
				       operation->count * operation->run.block_size, .data = data },
	       then);
}

/* The one of an entry's tags that fits the data, or NULL. */
static const struct pi_tuple *fitting(const struct pi_entry *entry, uint16_t guard)
{
	return from_be16(entry->now.guard) == guard	 ? &entry->now
	       : from_be16(entry->before.guard) == guard ? &entry->before
							 : NULL;
}

static void read_entries(struct operation *operation);

static void now_alone(struct volume_barrier *barrier)
{
	read_entries(container_of(barrier, struct operation, barrier));
}

/* A read is not ordered with writes, so it believes a mismatch only once it has the range alone. */
static void mismatch(struct operation *operation, size_t index)
{
	struct block_io *outer = operation->outer;

	if (operation->alone || outer->behind_barrier) {
		volume_log_bad_block(outer->volume, operation->run.first_block + index);
		fail_at(operation, index, -PI_GUARD_ERROR);
		return;
	}
	operation->alone = true;
	volume_barrier_raise(&operation->barrier, outer->volume, outer->loop, outer->request.offset,
			     outer->request.length, now_alone);
}

static void check_read(struct operation *operation)
{
	const struct pi_run *run = &operation->run;
	uint8_t *data = operation->outer->request.data;
	size_t size = run->block_size;

	for (size_t i = 0; i < operation->count; i++) {
		uint16_t guard = pi_guard(data + i * size, run->block_size);
		const struct pi_tuple *stored = fitting(&operation->entries[i], guard);

		if (!stored) {
			mismatch(operation, i);
			return;
		}
		if (!run->terms.checks && !run->terms.carried)
			continue;

		struct pi_tuple tag = pi_inverted(*stored);
		int code = pi_check(run, i, tag, guard);

		if (code) {
			fail_at(operation, i, code);
			return;
		}
		if (all_zero(stored, sizeof(*stored)))
			tag.guard = to_be16(UINT16_MAX); /* An unwritten block's tag is all ones. */
		operation->entries[i].now = tag;
	}
	/* From the last block down, so that making room for a tag overwrites nothing. */
	for (size_t i = run->terms.carried ? operation->count : 0; i--;) {
		memmove(data + i * (size + PI_BYTES), data + i * size, size);
		memcpy(data + i * (size + PI_BYTES) + size, &operation->entries[i].now, PI_BYTES);
	}
	finish(operation, 0);
}

static void begin_step(struct operation *operation, uint64_t offset);

static void step_done(struct operation *operation)
{
	const struct block_request *request = &operation->outer->request;
	uint64_t next = operation->offset + operation->count * operation->run.block_size;

	if (next == request->offset + request->length)
		finish(operation, 0);
	else
		begin_step(operation, next);
}

static void drop_old_tags(struct operation *operation)
{
	for (size_t i = 0; i < operation->count; i++)
		operation->entries[i].before = operation->entries[i].now;
	on_entries(operation, operation->fresh ? BLOCK_WRITE : BLOCK_ZERO, false, step_done);
}

static void write_data(struct operation *operation)
{
	on_data(operation, operation->fresh ? BLOCK_WRITE : BLOCK_ZERO,
		operation->outer->request.data, drop_old_tags);
}

static void write_both_tags(struct operation *operation)
{
	uint32_t size = operation->run.block_size;

	for (size_t i = 0; i < operation->count; i++) {
		struct pi_entry *entry = &operation->entries[i];
		const struct pi_tuple *old =
			operation->old_data
				? fitting(entry, pi_guard(operation->old_data + i * size, size))
				: NULL;

		entry->before = old ? *old : entry->now;
		entry->now = operation->fresh ? pi_inverted(operation->fresh[i])
					      : (struct pi_tuple){ 0 };
	}
	free(operation->old_data);
	operation->old_data = NULL;
	if (!operation->fresh &&
	    all_zero(operation->entries, operation->count * sizeof(struct pi_entry)))
		write_data(operation);
	else
		on_entries(operation, BLOCK_WRITE, true, write_data);
}

static void read_old_data(struct operation *operation)
{
	operation->old_data = must(aligned_alloc(
		POOL_PAGE, round_up(operation->count * operation->run.block_size, POOL_PAGE)));
	on_data(operation, BLOCK_READ, operation->old_data, write_both_tags);
}

static void have_entries(struct operation *operation)
{
	if (operation->outer->request.op == BLOCK_READ) {
		on_data(operation, BLOCK_READ, operation->outer->request.data, check_read);
		return;
	}
	for (size_t i = 0; i < operation->count; i++) {
		/* An earlier change broke off here. What it left has to be durable before it
		 * counts. */
		if (memcmp(&operation->entries[i].now, &operation->entries[i].before, PI_BYTES) !=
		    0) {
			submit(operation, operation->outer->volume,
			       (struct block_request){ .op = BLOCK_FLUSH }, read_old_data);
			return;
		}
	}
	write_both_tags(operation);
}

static void read_entries(struct operation *operation)
{
	on_entries(operation, BLOCK_READ, false, have_entries);
}

static void begin_step(struct operation *operation, uint64_t offset)
{
	const struct block_request *request = &operation->outer->request;

	operation->offset = offset;
	operation->count = MIN(request->offset + request->length - offset, STEP_BYTES) /
			   operation->run.block_size;
	read_entries(operation);
}

void protection_start(struct block_io *io)
{
	const struct block_request *request = &io->request;
	uint32_t size = io->volume->block_size;
	size_t count = MIN(request->length, STEP_BYTES) / size, bad;
	struct operation *operation =
		must(malloc(sizeof(*operation) + count * sizeof(struct pi_entry)));
	uint8_t *data = request->data;

	assert(request->op > BLOCK_WRITE || request->length <= STEP_BYTES);
	*operation = (struct operation){
		io, .inner = { .is_inner = true, .behind_barrier = true, .done = inner_done },
		.run = { io->volume->protection, size, request->offset / size, request->pi }
	};
	if (request->op == BLOCK_WRITE) {
		operation->fresh = NEW_ARRAY(struct pi_tuple, count);

		int code = request->pi.carried ? pi_strip(&operation->run, data, data, count,
							  operation->fresh, &bad)
					       : 0;

		if (code) {
			fail_at(operation, bad, code);
			return;
		}
		for (size_t i = 0; i < count && !request->pi.carried; i++)
			operation->fresh[i] =
				pi_make(&operation->run, i, pi_guard(data + i * size, size));
	}
	begin_step(operation, request->offset);
}
