/* Thin provisioning: WRITE SAME, UNMAP and GET LBA STATUS. */
#include "scsi/disk.h"

#define WRITE_SAME_NO_DATA 0x01
#define STATUS_HEADER_BYTES 8
#define STATUS_DESCRIPTOR_BYTES 16
#define STATUS_DESCRIPTORS_MAX 255

static void write_zeroes(struct scsi_task *task)
{
	struct block_request request = { .op = BLOCK_ZERO,
					 .may_deallocate = task->cdb[1] & SCSI_WRITE_SAME_UNMAP,
					 .offset = task->offset,
					 .length = task->extent.length };

	scsi_task_submit(task, request, scsi_request_done);
}

/* A pattern is written even with the UNMAP bit, since a hole would read as something else. */
static void write_pattern(struct scsi_task *task)
{
	if (all_zero(task->buffer.data, task->chunk_bytes))
		write_zeroes(task);
	else
		scsi_run_emulated(task, EMULATED_WRITE_SAME, task->extent.length,
				  task->chunk_bytes);
}

void scsi_write_same(struct scsi_task *task)
{
	uint32_t data_bytes = task->cdb[1] & WRITE_SAME_NO_DATA ? 0 : scsi_volume(task)->block_size;
	uint32_t outcome = scsi_range(task, SCSI_WRITE_SAME_MAX, &task->extent.length);

	/* Without WSNZ, a length of 0 would wipe the rest of the disk. */
	if (!outcome && !task->extent.length)
		outcome = scsi_bad_field(task, task->cdb[0] == SCSI_WRITE_SAME_10 ? 7 : 10);
	if (!outcome && task->expected_out != data_bytes)
		outcome = SCSI_BAD_COMMAND_UNIT;
	if (outcome)
		scsi_task_finish(task, outcome);
	else if (data_bytes)
		scsi_task_transfer(task, false, data_bytes, write_pattern);
	else
		write_zeroes(task);
}

static unsigned unmap_count(const struct scsi_task *task)
{
	size_t stated = be_load(task->buffer.data + 2, 2);

	return (unsigned)(MIN(stated, task->chunk_bytes - SCSI_UNMAP_HEADER_BYTES) /
			  sizeof(struct scsi_unmap_descriptor));
}

static bool unmap_range(const struct scsi_task *task, unsigned index, struct block_request *request)
{
	const struct scsi_unmap_descriptor *list =
		(const void *)(task->buffer.data + SCSI_UNMAP_HEADER_BYTES);
	const struct volume *volume = scsi_volume(task);

	*request = (struct block_request){ .op = BLOCK_DISCARD,
					   .length = (uint64_t)from_be32(list[index].blocks) *
						     volume->block_size };
	return !__builtin_mul_overflow(from_be64(list[index].lba), volume->block_size,
				       &request->offset) &&
	       range_within(request->offset, request->length, volume->size_bytes);
}

static void unmap_next(struct block_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);
	struct block_request request;

	if (status || task->aborted || task->index == unmap_count(task)) {
		scsi_task_stepped(task, scsi_outcome_from_errno(status, false));
		return;
	}
	unmap_range(task, task->index++, &request);
	scsi_task_submit(task, request, unmap_next);
}

/* One bad range refuses them all. */
static void unmap_list(struct scsi_task *task)
{
	uint32_t outcome =
		unmap_count(task) > SCSI_UNMAP_DESCRIPTORS_MAX ? SCSI_BAD_LIST : SCSI_GOOD;
	struct block_request request;
	uint64_t total = 0;

	for (unsigned i = 0; !outcome && i < unmap_count(task); i++) {
		if (!unmap_range(task, i, &request))
			outcome = SCSI_OUT_OF_RANGE;
		else if ((total += request.length) > SCSI_UNMAP_MAX)
			outcome = SCSI_BAD_LIST;
	}
	task->index = 0;
	if (outcome)
		scsi_task_finish(task, outcome);
	else
		unmap_next(&task->io, 0);
}

void scsi_unmap(struct scsi_task *task)
{
	size_t length = be_load(task->cdb + 7, 2);

	if (length && length < SCSI_UNMAP_HEADER_BYTES)
		scsi_task_finish(task, SCSI_BAD_LIST_LENGTH);
	else
		scsi_task_take_list(task, length, unmap_list);
}

static void mapped(struct block_io *io, int status);

static void map_next(struct scsi_task *task)
{
	const struct volume *volume = scsi_volume(task);
	struct block_request request = {
		.op = BLOCK_MAP,
		.offset = task->offset,
		.length = MIN(volume->size_bytes - task->offset,
			      (uint64_t)INT32_MAX * volume->block_size),
		.data = &task->extent,
	};

	scsi_task_submit(task, request, mapped);
}

static void mapped(struct block_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);
	const struct volume *volume = scsi_volume(task);
	size_t length = STATUS_HEADER_BYTES + (size_t)++task->index * STATUS_DESCRIPTOR_BYTES;
	uint8_t *out = task->buffer.data, *descriptor = out + length - STATUS_DESCRIPTOR_BYTES;

	if (status || task->aborted) {
		scsi_task_finish(task, scsi_outcome_from_errno(status, true));
		return;
	}
	be_store(descriptor, 8, task->offset / volume->block_size);
	be_store(descriptor + 8, 4, task->extent.length / volume->block_size);
	be_store(descriptor + 12, 4, (uint32_t)task->extent.hole << 24);
	task->offset += task->extent.length;
	if (task->offset < volume->size_bytes &&
	    length + STATUS_DESCRIPTOR_BYTES <= MIN(task->length, task->buffer_bytes)) {
		map_next(task);
		return;
	}
	be_store(out, 8, (uint64_t)(length - 4) << 32);
	scsi_task_replied(task, length);
}

void scsi_get_lba_status(struct scsi_task *task)
{
	const struct volume *volume = scsi_volume(task);
	uint64_t lba = be_load(task->cdb + 2, 8);

	task->offset = lba * volume->block_size;
	task->index = 0;
	if (lba >= volume->size_bytes / volume->block_size)
		scsi_task_finish(task, SCSI_OUT_OF_RANGE);
	else
		scsi_task_reply(task,
				STATUS_HEADER_BYTES +
					STATUS_DESCRIPTORS_MAX * STATUS_DESCRIPTOR_BYTES,
				(uint32_t)be_load(task->cdb + 10, 4), map_next);
}
