/*
 * Carries a request through an upgrade. Three kinds can be at rest: a SCSI command, a request whose
 * data is arriving, and task management or a logout that waits for aborted commands.
 */
#include "iscsi/target/handover.h"

static const char what[] = "an iSCSI request";

bool iscsi_task_is_at_rest(const struct iscsi_task *task)
{
	return task->state == ISCSI_TASK_AT_DISK ||
	       (task->state == ISCSI_TASK_IDLE &&
		(task == task->conn->arriving || list_linked(&task->queued)));
}

/* Whether the data that is arriving is the request's own, and not that of a Data-Out. */
static bool has_data_arriving(const struct iscsi_task *task)
{
	return task == task->conn->arriving && !list_linked(&task->queued);
}

/* What the initiator is sending for a command, or NULL. */
static struct scsi_inflow *inflow_of(const struct iscsi_task *task, bool in_burst,
				     struct scsi_inflow *inflow)
{
	*inflow = (struct scsi_inflow){ .end = task->early_bytes, .dropped = task->burst.outcome };
	if (in_burst) {
		inflow->offset = task->burst.offset;
		inflow->end = task->burst.end;
		inflow->solicited = task->burst.tag != ISCSI_NO_TAG;
	}
	return in_burst || task == task->conn->arriving ? inflow : NULL;
}

static void save_command(json_t *saved, struct iscsi_task *task, struct handover *handover)
{
	const struct iscsi_transport_handover *transport = task->conn->transport->handover;
	bool in_burst = list_linked(&task->queued);
	struct scsi_inflow inflow;

	json_object_set_new(
		saved, "scsi",
		scsi_task_save(&task->scsi, inflow_of(task, in_burst, &inflow), handover));
	if (transport->command_header)
		json_object_set_new(saved, "transport",
				    handover_put_data(handover, transport->command_header(task),
						      transport->command_header_bytes));
	if (in_burst)
		json_object_set_new(saved, "burst",
				    json_pack("[IIII]", (json_int_t)task->burst.tag,
					      (json_int_t)task->burst.offset,
					      (json_int_t)task->burst.end,
					      (json_int_t)task->burst.data_sn));
	handover_set_number(saved, "unsolicited_bytes", task->early_bytes);
	handover_set_number(saved, "data_sn", task->data_sn);
	handover_set_number(saved, "failure", task->burst.outcome);
}

json_t *iscsi_task_save(struct iscsi_task *task, struct handover *handover)
{
	json_t *saved =
		must(json_pack("{so}", "header",
			       handover_put_data(handover, &task->request, sizeof(task->request))));

	handover_set_flag(saved, "in_window", task->in_window);
	handover_set_flag(saved, "arriving", task == task->conn->arriving);
	if (task->state == ISCSI_TASK_AT_DISK)
		save_command(saved, task, handover);
	return saved;
}

static void solicited_data_received(struct iscsi_task *task)
{
	scsi_task_moved(&task->scsi, task->burst.outcome);
}

/* Returns false unless the command can take the data that is arriving, where it is expected. */
static bool place_data(const struct iscsi_task *task, const struct scsi_inflow *inflow,
		       struct iscsi_loading *loading)
{
	const struct iscsi_inbox *inbox = &task->conn->inbox;

	loading->place = inflow->place;
	return iscsi_opcode_of(&inbox->in) ==
		       (has_data_arriving(task) ? ISCSI_COMMAND : ISCSI_DATA_OUT) &&
	       (inflow->dropped || range_within(inflow->offset, inbox->data_bytes, inflow->end));
}

static int load_command(struct iscsi_task *task, const json_t *saved, struct iscsi_loading *loading)
{
	const struct iscsi_transport_handover *transport = task->conn->transport->handover;
	struct handover *handover = loading->handover;
	json_t *scsi, *header = NULL, *burst = NULL;
	json_int_t words[7] = { 0 };
	struct scsi_inflow inflow;

	if (handover_unpack(saved, what, loading->err, "{so s?o s?o s?I s?I s?I}", "scsi", &scsi,
			    "transport", &header, "burst", &burst, "unsolicited_bytes", &words[0],
			    "data_sn", &words[1], "failure", &words[2]))
		return loading->err->code;
	if ((burst && json_unpack(burst, "[IIII]", &words[3], &words[4], &words[5], &words[6])) ||
	    !iscsi_are_words(words, ARRAY_SIZE(words)) ||
	    (transport->command_header &&
	     !handover_copy(handover, header, transport->command_header(task),
			    transport->command_header_bytes)))
		return handover_refuse(what, loading->err);
	task->early_bytes = (uint32_t)words[0];
	task->data_sn = (uint32_t)words[1];
	task->burst.outcome = (uint32_t)words[2];
	task->burst.tag = (uint32_t)words[3];
	task->burst.offset = (uint32_t)words[4];
	task->burst.end = (uint32_t)words[5];
	task->state = ISCSI_TASK_AT_DISK;
	iscsi_command_parse(task);

	int code = scsi_task_load(&task->scsi, &task->conn->nexus, inflow_of(task, burst, &inflow),
				  scsi, handover, loading->err);

	if (code)
		return code;
	if (burst)
		iscsi_expect_burst(task, inflow.place, inflow.offset, inflow.end - inflow.offset,
				   task->burst.tag,
				   inflow.solicited ? solicited_data_received
						    : iscsi_early_data_received);
	task->burst.data_sn = (uint32_t)words[6];
	return task != task->conn->arriving || place_data(task, &inflow, loading)
		       ? 0
		       : handover_refuse(what, loading->err);
}

int iscsi_task_load(struct iscsi_conn *conn, const json_t *saved, struct iscsi_loading *loading)
{
	struct iscsi_task *task = iscsi_task_take(conn);
	int in_window = false, arriving = false;
	json_t *header;

	if (handover_unpack(saved, what, loading->err, "{so s?b s?b}", "header", &header,
			    "in_window", &in_window, "arriving", &arriving))
		return loading->err->code;
	if (!task ||
	    !handover_copy(loading->handover, header, &task->request, sizeof(task->request)) ||
	    (in_window && conn->window_used == conn->window) ||
	    (arriving && (conn->arriving || !conn->inbox.data_bytes)))
		return handover_refuse(what, loading->err);
	task->in_window = in_window;
	conn->window_used += task->in_window;
	if (arriving)
		conn->arriving = task;

	enum iscsi_opcode opcode = iscsi_opcode_of(&task->request);

	if (opcode == ISCSI_COMMAND && conn->has_nexus)
		return load_command(task, saved, loading);
	if (arriving && opcode == iscsi_opcode_of(&conn->inbox.in) &&
	    !(opcode == ISCSI_DATA_OUT && conn->has_nexus))
		loading->place = iscsi_request_arrives(task);
	else if (!arriving &&
		 (opcode == ISCSI_LOGOUT || (opcode == ISCSI_MANAGEMENT && conn->has_nexus)))
		iscsi_management_await_aborted(task);
	else
		return handover_refuse(what, loading->err);
	return 0;
}
