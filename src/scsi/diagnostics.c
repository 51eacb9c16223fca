/* The disk's health: SEND DIAGNOSTIC's default self-test, and LOG SENSE. */
#include "scsi/disk.h"

#define DIAGNOSTIC_SELF_TEST 0x04
#define PAGE_SUPPORTED 0x00
#define PAGE_TEMPERATURE 0x0d
#define PAGE_EXCEPTIONS 0x2f
#define PAGE_MASK 0x3f
#define PARAMETER_IS_LIST 0x03
#define NO_TEMPERATURE 0xff
#define GENERAL_FAILURE 0x5d10 /* Hardware impending failure. */
#define ROOM_BYTES 32

static bool is_failing(const struct volume *volume)
{
	return volume_flush_failed(volume) || backing_fails_changes(volume_backing_state(volume));
}

static void tested(struct emulated_io *emulated, int status)
{
	struct scsi_task *task = container_of(emulated, struct scsi_task, emulated);
	uint32_t outcome = scsi_outcome_from_errno(status, true);

	scsi_task_finish(task, outcome == SCSI_READ_ERROR || pi_error(status)
				       ? SCSI_SELF_TEST_FAILED
				       : outcome);
}

/* The test reads the last block, unless this path has no access to the medium. */
void scsi_send_diagnostic(struct scsi_task *task)
{
	struct volume *volume = scsi_volume(task);
	bool tests = task->cdb[1] & DIAGNOSTIC_SELF_TEST;

	if (be_load(task->cdb + 3, 2)) {
		scsi_task_finish(task, scsi_bad_field(task, 3));
	} else if (tests && is_failing(volume)) {
		scsi_task_finish(task, SCSI_SELF_TEST_FAILED);
	} else if (!tests || scsi_check_ready(task->at)) {
		scsi_task_finish(task, SCSI_GOOD);
	} else {
		task->emulated = (struct emulated_io){
			.op = EMULATED_COMPARE,
			.volume = volume,
			.issuer = task->issuer,
			.offset = volume->size_bytes - volume->block_size,
			.length = volume->block_size,
			.done = tested,
		};
		scsi_task_emulated(task);
	}
}

static uint8_t *add_parameter(uint8_t *at, uint16_t code, uint8_t length, uint64_t value)
{
	be_store(at, 2, code);
	at[2] = PARAMETER_IS_LIST;
	at[3] = length;
	be_store(at + 4, length, value);
	return at + 4 + length;
}

/* Without a page that says that there is no temperature, smartctl prints 0 degrees. */
static int describe_log(struct scsi_task *task, uint8_t *out)
{
	static const uint8_t pages[] = { PAGE_SUPPORTED, PAGE_TEMPERATURE, PAGE_EXCEPTIONS };
	uint16_t first = (uint16_t)be_load(task->cdb + 5, 2);
	uint8_t code = task->cdb[2] & PAGE_MASK, *at = out + 4;

	if (!memchr(pages, code, sizeof(pages)))
		return -scsi_bad_field(task, 2);
	if (task->cdb[3])
		return -scsi_bad_field(task, 3);
	if (first > (code == PAGE_TEMPERATURE))
		return -scsi_bad_field(task, 5);
	if (code == PAGE_SUPPORTED) {
		at = mempcpy(at, pages, sizeof(pages));
	} else if (code == PAGE_TEMPERATURE) {
		for (uint16_t parameter = first; parameter < 2; parameter++)
			at = add_parameter(at, parameter, 2, NO_TEMPERATURE);
	} else {
		uint64_t sense = is_failing(scsi_volume(task)) ? GENERAL_FAILURE : 0;

		at = add_parameter(at, 0, 4, sense << 16 | NO_TEMPERATURE << 8);
	}
	out[0] = 0x80 | code; /* DS: nothing is saved. */
	be_store(out + 2, 2, (size_t)(at - out) - 4);
	return (int)(at - out);
}

void scsi_log_sense(struct scsi_task *task)
{
	scsi_task_describe(task, ROOM_BYTES, (uint32_t)be_load(task->cdb + 7, 2), describe_log);
}
