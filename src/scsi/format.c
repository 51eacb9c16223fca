/* FORMAT UNIT and SANITIZE. Both zero the disk and free its space, and change no format. */
#include "scsi/disk.h"

#define FORMAT_LONG_LIST 0x20
#define FORMAT_HAS_LIST 0x10
#define HEADER_OPTIONS_VALID 0x80
#define HEADER_OPTIONS 0x78
#define HEADER_PATTERN 0x08

static void give_unit_back(struct scsi_task *task)
{
	task->at->mapping->not_ready = SCSI_GOOD;
	task->abandon = NULL;
}

static void formatted(struct block_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);
	uint32_t outcome = scsi_outcome_from_errno(status, false);

	give_unit_back(task);
	scsi_task_stepped(task, outcome == SCSI_WRITE_ERROR ? SCSI_FORMAT_FAILED : outcome);
}

static void zero_next(struct block_io *io, int status)
{
	struct scsi_task *task = container_of(io, struct scsi_task, io);
	struct block_request request = {
		.op = BLOCK_ZERO,
		.may_deallocate = true,
		.offset = task->offset,
		.length = MIN(scsi_volume(task)->size_bytes - task->offset, SCSI_WRITE_SAME_MAX),
	};

	if (!status && !task->aborted && scsi_task_yields(task, give_unit_back))
		return;
	task->offset += request.length;
	if (status || task->aborted)
		formatted(io, status ? status : -ECANCELED);
	else if (request.length)
		scsi_task_submit(task, request, zero_next);
	else
		scsi_task_submit(task, (struct block_request){ .op = BLOCK_FLUSH }, formatted);
}

/* Has the LUN answer `meanwhile`. If it is being zeroed already, this ends the task. */
static bool take_unit(struct scsi_task *task, uint32_t meanwhile)
{
	unsigned outcome = SCSI_GOOD;

	if (!atomic_compare_exchange_strong(&task->at->mapping->not_ready, &outcome, meanwhile))
		scsi_task_finish(task, outcome);
	return !outcome;
}

static void start(struct scsi_task *task)
{
	if (!task->abandon) {
		task->offset = 0;
		if (!take_unit(task, SCSI_FORMATTING))
			return;
	}
	task->abandon = NULL;
	zero_next(&task->io, 0);
}

bool scsi_format_reenter(struct scsi_task *task)
{
	const struct volume *volume = scsi_volume(task);

	task->abandon = give_unit_back;
	return task->offset <= volume->size_bytes && task->offset % volume->block_size == 0 &&
	       !atomic_exchange(&task->at->mapping->not_ready, SCSI_FORMATTING);
}

/* Even with IMMED it answers afterwards, since a later failure could not be reported. */
static void take_header(struct scsi_task *task)
{
	const uint8_t *header = task->buffer.data;
	bool options_valid = header[1] & HEADER_OPTIONS_VALID;

	/* The rest of the header asks for a defect list, or for several tags in a block. */
	if (header[0] != (scsi_volume(task)->protection == 3) ||
	    (header[1] & (options_valid ? HEADER_PATTERN : HEADER_OPTIONS)) ||
	    be_load(header + 2, task->chunk_bytes - 2))
		scsi_task_finish(task, SCSI_BAD_LIST);
	else
		start(task);
}

void scsi_format_unit(struct scsi_task *task)
{
	static const uint8_t fmtpinfo[] = { 0, 2, 3, 3 }; /* By protection type. */
	uint8_t bits = task->cdb[1], protection = scsi_volume(task)->protection;

	/* Only a header tells type 3 from type 2. */
	if (bits >> 6 != fmtpinfo[protection] || (protection == 3 && !(bits & FORMAT_HAS_LIST)))
		scsi_task_finish(task, scsi_bad_field(task, 1));
	else if (bits & FORMAT_HAS_LIST)
		scsi_task_take_list(task, bits & FORMAT_LONG_LIST ? 8 : 4, take_header);
	else
		start(task);
}

/*
 * A sanitize operation has to outlive aborts, resets and its nexus. So it is one request, which
 * nothing stops once it has begun. Storage that erases cannot fail at it, so there is never a
 * failure mode to leave.
 */
void scsi_sanitize(struct scsi_task *task)
{
	struct block_request everything = { .op = BLOCK_ZERO,
					    .fua = true,
					    .may_deallocate = true,
					    .length = scsi_volume(task)->size_bytes };

	/* Five bytes are reserved, and neither service action has a parameter list. */
	for (uint8_t field = 2; field <= 8; field++) {
		if (task->cdb[field]) {
			scsi_task_finish(task, scsi_bad_field(task, MIN(field, 7)));
			return;
		}
	}
	if ((task->cdb[1] & SCSI_ACTION_MASK) == SCSI_ACTION_EXIT_FAILURE_MODE)
		scsi_task_finish(task, SCSI_GOOD);
	else if (take_unit(task, SCSI_SANITIZING))
		scsi_task_submit(task, everything, formatted);
}
