/* The table of commands. It drives both their dispatch and REPORT SUPPORTED OPERATION CODES. */
#include "scsi/disk.h"

#define CONTROL_NACA_AND_LINK 0x05
#define TIMEOUTS_BYTES 12

#define FF2 0xff, 0xff
#define FF4 FF2, FF2
#define FF8 FF4, FF4
#define READS DENY_READ
#define WRITES (DENY_WRITE | SCSI_CHANGES_DATA)
/* Commands with a range of blocks, and these bits in their second byte. */
#define RANGE_10(opcode, bits)            \
	{                                 \
		opcode, bits, FF4, 0, FF2 \
	}
#define RANGE_12(opcode, bits)         \
	{                              \
		opcode, bits, FF4, FF4 \
	}
#define RANGE_16(opcode, bits)         \
	{                              \
		opcode, bits, FF8, FF4 \
	}
#define RESERVE_IN(action)                                                                     \
	{                                                                                      \
		{ SCSI_PERSISTENT_RESERVE_IN, action, [7] = FF2 }, scsi_persistent_reserve_in, \
			SCSI_HAS_ACTIONS | SCSI_ANY_PATH                                       \
	}
#define RESERVE_OUT(action)                                                    \
	{                                                                      \
		{ SCSI_PERSISTENT_RESERVE_OUT, action, 0xff, [5] = FF4 },      \
			scsi_persistent_reserve_out,                           \
			SCSI_HAS_ACTIONS | SCSI_ANY_PATH | SCSI_AFFECTS_OTHERS \
	}
#define SANITIZE(action)                                                      \
	{                                                                     \
		{ SCSI_SANITIZE, 0xa0 | (action), [7] = FF2 }, scsi_sanitize, \
			WRITES | SCSI_HAS_ACTIONS | SCSI_IF_ERASABLE          \
	}

static void report_opcodes(struct scsi_task *task);

/* It is searched from the top, so the busiest come first. */
static const struct scsi_command commands[] = {
	{ RANGE_10(SCSI_READ_10, 0x1a), scsi_read, READS | SCSI_TAKES_PI },
	{ RANGE_16(SCSI_READ_16, 0x1a), scsi_read, READS | SCSI_TAKES_PI },
	{ RANGE_10(SCSI_WRITE_10, 0x1a), scsi_write, WRITES | SCSI_TAKES_PI },
	{ RANGE_16(SCSI_WRITE_16, 0x1a), scsi_write, WRITES | SCSI_TAKES_PI },
	{ RANGE_10(SCSI_SYNCHRONIZE_CACHE_10, 0x06), scsi_synchronize_cache, DENY_WRITE },
	{ RANGE_16(SCSI_SYNCHRONIZE_CACHE_16, 0x06), scsi_synchronize_cache, DENY_WRITE },
	{ { SCSI_COMPARE_AND_WRITE, 0x1a, FF8, [13] = 0xff }, scsi_compare_and_write, WRITES },
	{ { SCSI_READ_6, 0x1f, FF2, 0xff }, scsi_read, READS },
	{ RANGE_12(SCSI_READ_12, 0x1a), scsi_read, READS | SCSI_TAKES_PI },
	{ { SCSI_WRITE_6, 0x1f, FF2, 0xff }, scsi_write, WRITES },
	{ RANGE_12(SCSI_WRITE_12, 0x1a), scsi_write, WRITES | SCSI_TAKES_PI },
	{ RANGE_10(SCSI_VERIFY_10, 0x16), scsi_verify, READS },
	{ RANGE_12(SCSI_VERIFY_12, 0x16), scsi_verify, READS },
	{ RANGE_16(SCSI_VERIFY_16, 0x16), scsi_verify, READS },
	{ RANGE_10(SCSI_WRITE_AND_VERIFY_10, 0x12), scsi_write_and_verify, WRITES },
	{ RANGE_12(SCSI_WRITE_AND_VERIFY_12, 0x12), scsi_write_and_verify, WRITES },
	{ RANGE_16(SCSI_WRITE_AND_VERIFY_16, 0x12), scsi_write_and_verify, WRITES },
	{ RANGE_16(SCSI_WRITE_ATOMIC_16, 0x18), scsi_write_atomic, WRITES | SCSI_IF_ATOMIC },
	{ RANGE_16(SCSI_ORWRITE, 0x1a), scsi_orwrite, WRITES },
	{ RANGE_10(SCSI_PRE_FETCH_10, 0x02), scsi_pre_fetch, READS },
	{ RANGE_16(SCSI_PRE_FETCH_16, 0x02), scsi_pre_fetch, READS },
	{ RANGE_10(SCSI_WRITE_SAME_10, 0x08), scsi_write_same, WRITES },
	{ RANGE_16(SCSI_WRITE_SAME_16, 0x09), scsi_write_same, WRITES },
	{ { SCSI_UNMAP, [7] = FF2 }, scsi_unmap, WRITES },
	{ RANGE_16(SCSI_SERVICE_ACTION_IN, SCSI_ACTION_GET_LBA_STATUS), scsi_get_lba_status,
	  READS | SCSI_HAS_ACTIONS },
	{ { SCSI_SERVICE_ACTION_IN, SCSI_ACTION_READ_CAPACITY_16, [10] = FF4 },
	  scsi_read_capacity,
	  SCSI_HAS_ACTIONS | SCSI_ANY_PATH },
	{ { SCSI_READ_CAPACITY_10 }, scsi_read_capacity, SCSI_ANY_PATH },
	{ { SCSI_TEST_UNIT_READY }, scsi_test_unit_ready, DENY_USE },
	{ { SCSI_REQUEST_SENSE, 0x01, [4] = 0xff }, scsi_request_sense, SCSI_ANY_STATE },
	{ { SCSI_INQUIRY, 0x01, 0xff, FF2 }, scsi_inquiry, SCSI_ANY_STATE },
	{ { SCSI_REPORT_LUNS, 0, 0xff, [6] = FF4 }, scsi_report_luns, SCSI_ANY_STATE },
	{ { SCSI_MODE_SENSE_6, 0x08, FF2, 0xff }, scsi_mode_sense, READS | SCSI_ANY_PATH },
	{ { SCSI_MODE_SENSE_10, 0x18, FF2, [7] = FF2 }, scsi_mode_sense, READS | SCSI_ANY_PATH },
	{ { SCSI_MODE_SELECT_6, 0x10, [4] = 0xff },
	  scsi_mode_select,
	  DENY_WRITE | SCSI_AFFECTS_OTHERS | SCSI_ANY_PATH },
	{ { SCSI_MODE_SELECT_10, 0x10, [7] = FF2 },
	  scsi_mode_select,
	  DENY_WRITE | SCSI_AFFECTS_OTHERS | SCSI_ANY_PATH },
	{ { SCSI_START_STOP_UNIT, 0x01, [4] = 0xf7 },
	  scsi_start_stop_unit,
	  DENY_USE | SCSI_ANY_MEDIUM },
	{ { SCSI_PREVENT_ALLOW, [4] = 0x03 },
	  scsi_prevent_allow,
	  SCSI_ANY_PATH | SCSI_IF_REMOVABLE },
	{ { SCSI_FORMAT_UNIT, 0xff }, scsi_format_unit, WRITES },
	SANITIZE(SCSI_ACTION_BLOCK_ERASE),
	SANITIZE(SCSI_ACTION_EXIT_FAILURE_MODE),
	{ { SCSI_SEND_DIAGNOSTIC, 0x17, 0, FF2 },
	  scsi_send_diagnostic,
	  DENY_WRITE | SCSI_ANY_PATH },
	{ { SCSI_LOG_SENSE, 0, FF2, 0, FF2, FF2 }, scsi_log_sense, DENY_USE | SCSI_ANY_PATH },
	{ { SCSI_READ_DEFECT_DATA_10, 0, 0x1f, [7] = FF2 }, scsi_read_defect_data, READS },
	{ { SCSI_READ_DEFECT_DATA_12, 0x1f, [6] = FF4 }, scsi_read_defect_data, READS },
	{ { SCSI_RESERVE_6 }, scsi_reserve, SCSI_AFFECTS_OTHERS | SCSI_ANY_MEDIUM },
	{ { SCSI_RESERVE_10 }, scsi_reserve, SCSI_AFFECTS_OTHERS | SCSI_ANY_MEDIUM },
	{ { SCSI_RELEASE_6 }, scsi_release, SCSI_ANY_MEDIUM },
	{ { SCSI_RELEASE_10 }, scsi_release, SCSI_ANY_MEDIUM },
	RESERVE_IN(0),
	RESERVE_IN(1),
	RESERVE_IN(2),
	RESERVE_IN(3),
	RESERVE_OUT(0),
	RESERVE_OUT(1),
	RESERVE_OUT(2),
	RESERVE_OUT(3),
	RESERVE_OUT(4),
	RESERVE_OUT(5),
	RESERVE_OUT(6),
	RESERVE_OUT(7),
	{ { SCSI_EXTENDED_COPY, 0, [10] = FF4 },
	  scsi_extended_copy,
	  DENY_WRITE | SCSI_HAS_ACTIONS },
	{ { SCSI_RECEIVE_COPY_RESULTS, 0, 0xff, [10] = FF4 },
	  scsi_receive_copy_status,
	  READS | SCSI_HAS_ACTIONS },
	{ { SCSI_RECEIVE_COPY_RESULTS, 3, [10] = FF4 },
	  scsi_receive_copy_parameters,
	  READS | SCSI_HAS_ACTIONS },
	{ { SCSI_MAINTENANCE_IN, SCSI_ACTION_REPORT_OPCODES, 0x87, 0xff, FF2, FF4 },
	  report_opcodes,
	  READS | SCSI_HAS_ACTIONS | SCSI_ANY_PATH },
	{ { SCSI_MAINTENANCE_IN, 0x20 | SCSI_ACTION_REPORT_PORT_GROUPS, [6] = FF4 },
	  scsi_report_port_groups,
	  SCSI_HAS_ACTIONS | SCSI_ANY_PATH },
};

static bool is_offered(const struct scsi_task *task, const struct scsi_command *command)
{
	if (command->flags & SCSI_IF_REMOVABLE)
		return task->at && scsi_volume(task)->removable;
	if (command->flags & SCSI_IF_ERASABLE)
		return task->at && volume_zero_erases(scsi_volume(task));
	if (command->flags & SCSI_IF_ATOMIC)
		return task->at && volume_writes_atomically(scsi_volume(task));
	return true;
}

/* With a negative action, any command of that code. */
static const struct scsi_command *find(const struct scsi_task *task, uint8_t opcode, int action)
{
	for (const struct scsi_command *command = commands;
	     command < commands + ARRAY_SIZE(commands); command++)
		if (command->usage[0] == opcode &&
		    (action < 0 || !(command->flags & SCSI_HAS_ACTIONS) ||
		     (command->usage[1] & SCSI_ACTION_MASK) == action))
			return is_offered(task, command) ? command : NULL;
	return NULL;
}

static uint8_t protect_bits(const struct scsi_task *task, const struct scsi_command *command)
{
	return (command->flags & SCSI_TAKES_PI) && scsi_volume(task)->protection ? SCSI_PROTECT_MASK
										 : 0;
}

/* SBC-3 tables 40 and 97. Type 2 has its reference tags only in the 32-byte commands. */
static uint32_t take_protect_field(struct scsi_task *task, const struct scsi_command *command)
{
	static const uint8_t checks[] = { [1] = PI_GUARD | PI_REFERENCE,
					  [2] = PI_REFERENCE,
					  [4] = PI_GUARD,
					  [5] = PI_GUARD | PI_REFERENCE };
	unsigned field = (task->cdb[1] & protect_bits(task, command)) >> 5;

	if (!field)
		return SCSI_GOOD;
	if (scsi_volume(task)->protection == 2)
		return SCSI_BAD_OPCODE;
	if (field >= ARRAY_SIZE(checks))
		return scsi_bad_field(task, 1);
	task->pi = (struct pi_params){ .carried = true, .checks = checks[field] };
	return SCSI_GOOD;
}

static uint32_t check(struct scsi_task *task, const struct scsi_command *command)
{
	const uint8_t *cdb = task->cdb;

	if (!command || !(command->flags & SCSI_ANY_STATE)) {
		uint32_t outcome = task->at ? scsi_take_attention(task->at) : SCSI_NO_SUCH_UNIT;

		if (outcome)
			return outcome;
	}
	if (!command)
		return find(task, cdb[0], -1) ? scsi_bad_field(task, 1) : SCSI_BAD_OPCODE;
	if (!(command->flags & (SCSI_ANY_STATE | SCSI_ANY_PATH))) {
		uint32_t outcome = scsi_check_ready(task->at);

		if (outcome && !(outcome == SCSI_NO_MEDIUM && (command->flags & SCSI_ANY_MEDIUM)))
			return outcome;
	}
	if ((command->flags & (DENY_READ | DENY_WRITE | DENY_USE)) &&
	    (volume_denied(scsi_volume(task), &task->at->nexus) & command->flags))
		return SCSI_CONFLICT;
	if ((command->flags & SCSI_AFFECTS_OTHERS) && nexus_is_read_only(&task->at->nexus))
		return SCSI_WRITE_PROTECTED;

	/* Its second byte and its last ask for behaviour. Other unknown bits are hints. */
	uint8_t control = (uint8_t)(scsi_cdb_bytes(cdb[0]) - 1);
	if (cdb[1] & ~(command->usage[1] | protect_bits(task, command)))
		return scsi_bad_field(task, 1);
	if (cdb[control] & CONTROL_NACA_AND_LINK)
		return scsi_bad_field(task, control);
	uint32_t outcome = take_protect_field(task, command);

	return !outcome && (command->flags & SCSI_CHANGES_DATA) ? scsi_check_writable(task->at)
								: outcome;
}

/* An upgrade can have taken the LUN away, or the command. */
static uint32_t check_again(struct scsi_task *task, const struct scsi_command *command)
{
	if (!command || (!task->at && !(command->flags & SCSI_ANY_STATE)))
		return SCSI_TASK_ABORTED;
	return task->at ? take_protect_field(task, command) : SCSI_GOOD;
}

void scsi_dispatch(struct scsi_task *task)
{
	const struct scsi_command *command =
		find(task, task->cdb[0], task->cdb[1] & SCSI_ACTION_MASK);
	uint32_t outcome = task->continues ? check_again(task, command) : check(task, command);

	task->state = SCSI_TASK_WORKING;
	if (outcome)
		scsi_task_finish(task, outcome);
	else
		command->execute(task);
}

/* A descriptor that states no time-outs. */
static uint8_t *add_timeouts(uint8_t *at, bool wanted)
{
	if (wanted)
		be_store(at, 2, TIMEOUTS_BYTES - 2);
	return wanted ? at + TIMEOUTS_BYTES : at;
}

static int describe_all(const struct scsi_task *task, uint8_t *out, bool timeouts)
{
	uint8_t *at = out + 4;

	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		bool has_actions = commands[i].flags & SCSI_HAS_ACTIONS;

		if (!is_offered(task, &commands[i]))
			continue;
		at[0] = commands[i].usage[0];
		at[3] = has_actions ? commands[i].usage[1] & SCSI_ACTION_MASK : 0;
		at[5] = (timeouts ? 0x02 : 0) | has_actions;
		at[7] = (uint8_t)scsi_cdb_bytes(at[0]);
		at = add_timeouts(at + 8, timeouts);
	}
	be_store(out, 4, (size_t)(at - out) - 4);
	return (int)(at - out);
}

static int describe_opcodes(struct scsi_task *task, uint8_t *out)
{
	enum {
		ALL,
		BY_CODE,
		BY_ACTION,
		BY_EITHER
	};
	enum {
		UNSUPPORTED = 1,
		SUPPORTED = 3
	};
	const uint8_t *cdb = task->cdb;
	const struct scsi_command *command = find(task, cdb[3], -1);
	bool timeouts = cdb[2] & 0x80, has_actions = command && (command->flags & SCSI_HAS_ACTIONS);
	int option = cdb[2] & 0x07, action = (int)be_load(cdb + 4, 2);

	if (option == ALL)
		return describe_all(task, out, timeouts);
	if (option > BY_EITHER || (command && option == (has_actions ? BY_CODE : BY_ACTION)))
		return -scsi_bad_field(task, 2);
	command = option == BY_EITHER && !has_actions && action ? NULL : find(task, cdb[3], action);
	out[1] = command ? (timeouts ? 0x80 : 0) | SUPPORTED : UNSUPPORTED;
	if (!command)
		return 4;
	out[3] = (uint8_t)scsi_cdb_bytes(cdb[3]);
	memcpy(out + 4, command->usage, out[3]);
	out[5] |= protect_bits(task, command);
	return (int)(add_timeouts(out + 4 + out[3], timeouts) - out);
}

static void report_opcodes(struct scsi_task *task)
{
	scsi_task_describe(task, 4 + ARRAY_SIZE(commands) * (8 + TIMEOUTS_BYTES),
			   (uint32_t)be_load(task->cdb + 6, 4), describe_opcodes);
}
