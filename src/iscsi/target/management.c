/*
 * Task management and logout (RFC 7143 sections 11.5 and 11.14). Each answers only when the tasks
 * that it ends can do no more.
 */
#include "iscsi/target/core.h"

enum function {
	ABORT_TASK = 1,
	ABORT_TASK_SET,
	CLEAR_ACA,
	CLEAR_TASK_SET, /* The same as ABORT_TASK_SET, since each nexus has its own set. */
	LOGICAL_UNIT_RESET,
	WARM_RESET,
	COLD_RESET,
	REASSIGN,
};

enum response {
	COMPLETE = 0,
	NO_SUCH_TASK,
	NO_SUCH_LUN,
	CANNOT_REASSIGN = 4,
	UNSUPPORTED
};

enum {
	LOGOUT_FOR_RECOVERY = 2,
	LOGOUT_CANNOT_RECOVER = 2
};

struct reset {
	struct scsi_reset scsi;
	struct iscsi_task *task;
};

static bool is_logout(const struct iscsi_task *task)
{
	return iscsi_opcode_of(&task->request) == ISCSI_LOGOUT;
}

static enum function function_of(const struct iscsi_task *task)
{
	return task->request.flags & ~ISCSI_FINAL;
}

static bool concerns(const struct iscsi_task *manager, const struct iscsi_task *task)
{
	if (task->state != ISCSI_TASK_AT_DISK)
		return false;
	if (is_logout(manager) || function_of(manager) >= WARM_RESET)
		return true;
	if (function_of(manager) == ABORT_TASK)
		return from_be32(task->request.task_tag) ==
		       from_be32(manager->request.referenced_tag);
	return task->scsi.lun == scsi_lun_parse(manager->request.lun);
}

static void answer(struct iscsi_task *task, uint8_t response)
{
	struct iscsi_header header = { .opcode = is_logout(task) ? ISCSI_LOGOUT_RESPONSE
								 : ISCSI_MANAGEMENT_RESPONSE,
				       .flags = ISCSI_FINAL,
				       .response = response };

	iscsi_task_reply(task, header, NULL, 0);
}

static bool still_waits(const struct iscsi_task *manager)
{
	list_for_each (task, &manager->conn->tasks, struct iscsi_task, link)
		if (concerns(manager, task) && task->scsi.aborted)
			return true;
	return false;
}

void iscsi_management_review(struct task *review)
{
	struct iscsi_conn *conn = container_of(review, struct iscsi_conn, review);

	list_for_each (task, &conn->managing, struct iscsi_task, queued) {
		if (still_waits(task))
			continue;
		list_remove(&task->queued);
		answer(task, COMPLETE);
	}
}

void iscsi_management_await_aborted(struct iscsi_task *task)
{
	if (is_logout(task))
		task->left = iscsi_conn_hang_up;
	/* Other sessions may be using volumes that this host has no say in. */
	else if (function_of(task) == COLD_RESET)
		task->left = view_is_restricted(&task->conn->nexus.view) ? iscsi_conn_hang_up
									 : iscsi_node_evict;
	task->state = ISCSI_TASK_IDLE;
	list_append(&task->conn->managing, &task->queued);
	loop_defer(task->conn->base.loop, &task->conn->review);
}

static bool abort_tasks(struct iscsi_task *manager)
{
	bool found = false;

	list_for_each (task, &manager->conn->tasks, struct iscsi_task, link) {
		if (!concerns(manager, task))
			continue;
		found = true;
		iscsi_command_abort(task);
	}
	return found;
}

static void reset_done(struct scsi_reset *scsi)
{
	struct iscsi_task *task = container_of(scsi, struct reset, scsi)->task;

	if (task->conn->base.closing)
		iscsi_task_end(task);
	else
		iscsi_management_await_aborted(task);
}

static void start_reset(struct iscsi_task *task, struct view_link *only)
{
	struct reset *reset = task->owned = NEW(struct reset);

	reset->task = task;
	task->state = ISCSI_TASK_RESETTING;
	scsi_nexus_reset(&task->conn->nexus, only, &reset->scsi, reset_done);
}

/* RFC 7143 section 11.6.1: a command that was numbered and never sent counts as received. */
static bool skips_number(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;
	uint32_t number = from_be32(task->request.referenced_cmd_sn);
	bool unsent =
		number == conn->exp_cmd_sn && iscsi_before(number, from_be32(task->request.cmd_sn));

	conn->exp_cmd_sn += unsent;
	return unsent;
}

void iscsi_management_received(struct iscsi_task *task)
{
	struct view_link *link =
		scsi_nexus_find(&task->conn->nexus, scsi_lun_parse(task->request.lun));
	enum function function = function_of(task);

	if (function < ABORT_TASK || function == CLEAR_ACA || function >= REASSIGN)
		answer(task, function == REASSIGN ? CANNOT_REASSIGN : UNSUPPORTED);
	else if (!link && function < WARM_RESET)
		answer(task, NO_SUCH_LUN);
	else if (!abort_tasks(task) && function == ABORT_TASK)
		answer(task, skips_number(task) ? COMPLETE : NO_SUCH_TASK);
	else if (function >= LOGICAL_UNIT_RESET)
		start_reset(task, function == LOGICAL_UNIT_RESET ? link : NULL);
	else
		iscsi_management_await_aborted(task);
}

void iscsi_logout_received(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;

	if ((task->request.flags & ~ISCSI_FINAL) >= LOGOUT_FOR_RECOVERY) {
		answer(task, LOGOUT_CANNOT_RECOVER);
		return;
	}
	conn->inbox.shut = true;
	if (conn->has_nexus)
		view_revoke(&conn->nexus.view);
	abort_tasks(task);
	iscsi_management_await_aborted(task);
}
