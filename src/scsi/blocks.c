/* The commands that read, write and compare blocks. */
#include "scsi/disk.h"

uint32_t scsi_range(struct scsi_task *task, uint64_t limit_bytes, uint64_t *length)
{
	const struct volume *volume = scsi_volume(task);
	const uint8_t *cdb = task->cdb;
	uint64_t lba, blocks;
	uint8_t field;

	if (scsi_cdb_bytes(cdb[0]) == 6) {
		lba = be_load(cdb + 1, 3);
		blocks = cdb[field = 4] ? cdb[4] : 256;
	} else if (scsi_cdb_bytes(cdb[0]) == 10) {
		lba = be_load(cdb + 2, 4);
		blocks = be_load(cdb + (field = 7), 2);
	} else if (scsi_cdb_bytes(cdb[0]) == 12) {
		lba = be_load(cdb + 2, 4);
		blocks = be_load(cdb + (field = 6), 4);
	} else {
		lba = be_load(cdb + 2, 8);
		blocks = be_load(cdb + (field = 10), 4);
	}
	*length = blocks * volume->block_size;
	if (__builtin_mul_overflow(lba, volume->block_size, &task->offset) ||
	    !range_within(task->offset, *length, volume->size_bytes))
		return SCSI_OUT_OF_RANGE;
	return *length > limit_bytes ? scsi_bad_field(task, field) : SCSI_GOOD;
}

static uint64_t transfer_max(const struct scsi_task *task)
{
	return (uint64_t)SCSI_TRANSFER_BLOCKS_MAX * scsi_volume(task)->block_size;
}

static bool wants_fua(const struct scsi_task *task)
{
	return scsi_cdb_bytes(task->cdb[0]) > 6 && (task->cdb[1] & SCSI_FUA);
}

static void name_bad_block(struct scsi_task *task, const struct block_io *io, int status)
{
	if (pi_error(status))
		task->detail = (struct scsi_detail){ .has_information = true,
						     .information = io->bad_block };
}

void scsi_request_done(struct block_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	name_bad_block(task, io, status);
	scsi_task_stepped(task,
			  status ? scsi_outcome_from_errno(status, io->request.op == BLOCK_READ)
				 : SCSI_GOOD);
}

static void emulated_done(struct emulated_io *emulated, int status)
{
	struct scsi_task *task = container_of(emulated, struct scsi_task, emulated);

	name_bad_block(task, &emulated->io, status);
	if (status == -EILSEQ)
		task->detail = (struct scsi_detail){
			.has_information = true,
			.information = task->chunk_offset +
				       (uint32_t)(emulated->done_bytes % emulated->data_bytes),
		};
	scsi_task_stepped(task, scsi_outcome_from_errno(status, emulated->op == EMULATED_COMPARE));
}

void scsi_run_emulated(struct scsi_task *task, enum emulated_op op, uint64_t length,
		       size_t data_bytes)
{
	if (!length) {
		scsi_task_stepped(task, SCSI_GOOD);
		return;
	}
	task->emulated = (struct emulated_io){
		.op = op,
		.volume = scsi_volume(task),
		.issuer = task->issuer,
		.offset = task->offset + task->chunk_offset,
		.length = length,
		.data = data_bytes ? task->buffer.data : NULL,
		.data_bytes = data_bytes,
		.fua = op != EMULATED_WRITE_SAME && wants_fua(task),
		.done = emulated_done,
	};
	scsi_task_emulated(task);
}

/* An initiator can send less than its command names. What is no whole block is then left out. */
static size_t whole_blocks(const struct scsi_task *task)
{
	return (size_t)(task->chunk_bytes / scsi_stride(task)) * scsi_volume(task)->block_size;
}

static struct block_request chunk(const struct scsi_task *task, enum block_op op, size_t length,
				  bool fua)
{
	return (struct block_request){
		.op = op,
		.fua = fua,
		.offset = task->offset + (uint64_t)(task->chunk_offset / scsi_stride(task)) *
						 scsi_volume(task)->block_size,
		.length = length,
		.data = task->buffer.data,
		.pi = task->pi
	};
}

static void transfer_range(struct scsi_task *task, bool inbound,
			   void (*step)(struct scsi_task *task))
{
	uint64_t length;
	uint32_t outcome = scsi_range(task, transfer_max(task), &length);

	if (!outcome && length > scsi_chunk_max(task) && !task->span.end &&
	    volume_writes_atomically(scsi_volume(task)))
		scsi_span_begin(task, length, false);
	if (outcome)
		scsi_task_finish(task, outcome);
	else
		scsi_task_transfer(task, inbound,
				   length / scsi_volume(task)->block_size * scsi_stride(task),
				   step);
}

static void read_chunk(struct scsi_task *task)
{
	size_t blocks = (task->chunk_bytes + scsi_stride(task) - 1) / scsi_stride(task);

	scsi_task_submit(task,
			 chunk(task, BLOCK_READ, blocks * scsi_volume(task)->block_size, false),
			 scsi_request_done);
}

static void flushed_for_read(struct block_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	if (status || task->aborted)
		scsi_request_done(io, status);
	else
		transfer_range(task, true, read_chunk);
}

void scsi_read(struct scsi_task *task)
{
	/* With FUA it promises that what it returns is on the medium. */
	if (wants_fua(task))
		scsi_task_submit(task, (struct block_request){ .op = BLOCK_FLUSH },
				 flushed_for_read);
	else
		transfer_range(task, true, read_chunk);
}

static void write_chunk(struct scsi_task *task)
{
	scsi_task_submit(task, chunk(task, BLOCK_WRITE, whole_blocks(task), wants_fua(task)),
			 scsi_request_done);
}

void scsi_write(struct scsi_task *task)
{
	transfer_range(task, false, write_chunk);
}

static void compare_chunk(struct scsi_task *task)
{
	scsi_run_emulated(task, EMULATED_COMPARE, whole_blocks(task), task->chunk_bytes);
}

static void compare_with_one_block(struct scsi_task *task)
{
	scsi_run_emulated(task, EMULATED_COMPARE, task->extent.length, task->chunk_bytes);
}

void scsi_verify(struct scsi_task *task)
{
	enum {
		NO_DATA,
		ALL_BLOCKS,
		RESERVED,
		ONE_BLOCK
	} check = task->cdb[1] >> 1 & 3;
	uint64_t *length = &task->extent.length;
	uint32_t outcome = check == RESERVED ? (uint32_t)scsi_bad_field(task, 1)
					     : scsi_range(task, transfer_max(task), length);

	if (outcome || !*length)
		scsi_task_finish(task, outcome);
	else if (check == NO_DATA)
		scsi_run_emulated(task, EMULATED_COMPARE, *length, 0);
	else if (check == ALL_BLOCKS)
		scsi_task_transfer(task, false, *length, compare_chunk);
	else
		scsi_task_take_list(task, scsi_volume(task)->block_size, compare_with_one_block);
}

static void written_for_verify(struct block_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);

	if (status || task->aborted)
		scsi_request_done(io, status);
	else
		scsi_run_emulated(task, EMULATED_COMPARE, whole_blocks(task),
				  task->cdb[1] & 0x02 ? task->chunk_bytes : 0);
}

static void write_and_verify_chunk(struct scsi_task *task)
{
	scsi_task_submit(task, chunk(task, BLOCK_WRITE, whole_blocks(task), true),
			 written_for_verify);
}

void scsi_write_and_verify(struct scsi_task *task)
{
	transfer_range(task, false, write_and_verify_chunk);
}

static void compare_then_write(struct scsi_task *task)
{
	scsi_run_emulated(task, EMULATED_COMPARE_AND_WRITE, task->chunk_bytes / 2,
			  task->chunk_bytes / 2);
}

void scsi_compare_and_write(struct scsi_task *task)
{
	const struct volume *volume = scsi_volume(task);
	uint64_t length;
	uint32_t outcome = scsi_range(
		task, (uint64_t)scsi_compare_and_write_blocks(volume) * volume->block_size,
		&length);

	if (!outcome && task->expected_out != 2 * length)
		outcome = scsi_bad_field(task, 13);
	if (outcome)
		scsi_task_finish(task, outcome);
	else
		scsi_task_transfer(task, false, 2 * length, compare_then_write);
}

static void or_chunk(struct scsi_task *task)
{
	scsi_run_emulated(task, EMULATED_OR, whole_blocks(task), task->chunk_bytes);
}

void scsi_orwrite(struct scsi_task *task)
{
	transfer_range(task, false, or_chunk);
}

/* The status is never "condition met", because the cache is the kernel's and promises nothing. */
void scsi_pre_fetch(struct scsi_task *task)
{
	uint64_t length;
	uint32_t outcome = scsi_range(task, UINT64_MAX, &length);

	if (outcome)
		scsi_task_finish(task, outcome);
	else
		scsi_run_emulated(
			task, EMULATED_COMPARE,
			MIN(length ? length : scsi_volume(task)->size_bytes - task->offset,
			    transfer_max(task)),
			0);
}

/* Even with IMMED it answers afterwards, since a later failure could not be reported. */
void scsi_synchronize_cache(struct scsi_task *task)
{
	uint64_t length;
	uint32_t outcome = scsi_range(task, UINT64_MAX, &length);

	if (outcome)
		scsi_task_finish(task, outcome);
	else
		scsi_task_submit(task, (struct block_request){ .op = BLOCK_FLUSH },
				 scsi_request_done);
}
