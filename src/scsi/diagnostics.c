/* The disk's health: SEND DIAGNOSTIC's default self-test, and LOG SENSE. */
#include "scsi/disk.h"

#define DIAGNOSTIC_SELF_TEST 0x04
#define PAGE_SUPPORTED 0x00
#define PAGE_TEMPERATURE 0x0d
#define PAGE_SELF_TESTS 0x10
#define PAGE_EXCEPTIONS 0x2f
#define PAGE_MASK 0x3f
#define PARAMETER_IS_LIST 0x03
#define NO_TEMPERATURE 0xff
#define SELF_TEST_ENTRIES 20
#define SELF_TEST_ENTRY_BYTES 16
#define ROOM_BYTES (4 + SELF_TEST_ENTRIES * (4 + SELF_TEST_ENTRY_BYTES))

bool scsi_is_failing(const struct volume *volume)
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
	} else if (tests && scsi_is_failing(volume)) {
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

/* Returns where the next one goes. Its value, which is zeroed, lies just before that. */
static uint8_t *add_parameter(uint8_t *at, uint16_t code, uint8_t length)
{
	be_store(at, 2, code);
	at[2] = PARAMETER_IS_LIST;
	at[3] = length;
	return at + 4 + length;
}

/* Without the temperature page smartctl prints 0 degrees, and without the self-tests it fails. */
static int describe_log(struct scsi_task *task, uint8_t *out)
{
	static const uint8_t pages[] = { PAGE_SUPPORTED, PAGE_TEMPERATURE, PAGE_SELF_TESTS,
					 PAGE_EXCEPTIONS };
	uint16_t parameter = (uint16_t)be_load(task->cdb + 5, 2);
	uint8_t code = task->cdb[2] & PAGE_MASK, *at = out + 4;

	if (!memchr(pages, code, sizeof(pages)))
		return -scsi_bad_field(task, 2);
	if (task->cdb[3])
		return -scsi_bad_field(task, 3);
	if (code == PAGE_TEMPERATURE) {
		for (; parameter < 2; parameter++) { /* The current one, and the limit. */
			at = add_parameter(at, parameter, 2);
			at[-1] = NO_TEMPERATURE;
		}
	} else if (code == PAGE_SELF_TESTS) {
		/* The default self-test is never logged, so all entries stay unused. */
		for (parameter = MAX(parameter, 1); parameter <= SELF_TEST_ENTRIES; parameter++)
			at = add_parameter(at, parameter, SELF_TEST_ENTRY_BYTES);
	} else if (code == PAGE_EXCEPTIONS && !parameter) {
		at = add_parameter(at, 0, 4);
		be_store(at - 4, 2, scsi_is_failing(scsi_volume(task)) ? SCSI_FAILING : 0);
		at[-2] = at[-1] = NO_TEMPERATURE;
	} else if (!parameter) {
		at = mempcpy(at, pages, sizeof(pages));
	}
	if (at == out + 4)
		return -scsi_bad_field(task, 5);
	out[0] = 0x80 | code; /* DS: nothing is saved. */
	be_store(out + 2, 2, (size_t)(at - out) - 4);
	return (int)(at - out);
}

void scsi_log_sense(struct scsi_task *task)
{
	scsi_task_describe(task, ROOM_BYTES, (uint32_t)be_load(task->cdb + 7, 2), describe_log);
}
