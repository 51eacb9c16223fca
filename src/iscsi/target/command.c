/* SCSI commands, their Data-Out and their responses (RFC 7143 sections 11.3, 11.4 and 11.7). */
#include <stdio.h>

#include "base/text.h"
#include "iscsi/target/core.h"

#define PROTOCOL_ISCSI 5
#define VERSION_ISCSI 0x0960
#define ID_WITH_ISID 0x40

static struct iscsi_task *task_of(struct scsi_task *scsi)
{
	return container_of(scsi, struct iscsi_task, scsi);
}

/* How much of the command's data may come unasked, in all. */
static uint32_t early_room(const struct iscsi_task *task)
{
	const struct iscsi_conn *conn = task->conn;
	uint32_t first_burst = MIN(task->scsi.expected_out, conn->terms.agreed[ISCSI_FIRST_BURST]);
	bool more = !(task->request.flags & ISCSI_FINAL) && !conn->terms.agreed[ISCSI_INITIAL_R2T];

	return more					  ? first_burst
	       : conn->terms.agreed[ISCSI_IMMEDIATE_DATA] ? MIN(first_burst, conn->inbox.data_bytes)
							  : 0;
}

void iscsi_command_parse(struct iscsi_task *task)
{
	const struct iscsi_header *request = &task->request;
	struct scsi_task *scsi = &task->scsi;
	uint32_t expected = from_be32(request->expected_length);
	int attribute = request->flags & ISCSI_ATTRIBUTE_MASK;

	memcpy(scsi->cdb, request->cdb, sizeof(scsi->cdb));
	scsi->lun = scsi_lun_parse(request->lun);
	scsi->attribute = attribute == ISCSI_ORDERED	     ? SCSI_ORDERED
			  : attribute == ISCSI_HEAD_OF_QUEUE ? SCSI_HEAD_OF_QUEUE
							     : SCSI_SIMPLE;
	scsi->expected_out = request->flags & ISCSI_WRITES ? expected : 0;
	scsi->expected_in =
		(request->flags & (ISCSI_READS | ISCSI_WRITES)) == ISCSI_READS ? expected : 0;
}

void *iscsi_command_arrives(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;

	iscsi_command_parse(task);
	if (conn->transport->command)
		conn->transport->command(task);

	uint32_t room = task->early_bytes = early_room(task);
	void *place = scsi_task_arrive(&task->scsi, &conn->nexus, room);
	task->state = ISCSI_TASK_AT_DISK;
	if (room && !place)
		task->burst.outcome = SCSI_BUSY;
	if (conn->inbox.data_bytes <= room)
		return place;
	task->burst.outcome = SCSI_UNEXPECTED_DATA;
	return NULL;
}

void iscsi_early_data_received(struct iscsi_task *task)
{
	task->early_bytes = task->burst.offset;
	scsi_task_start(&task->scsi, task->early_bytes, task->burst.outcome);
}

void iscsi_command_received(struct iscsi_task *task)
{
	uint32_t immediate = task->conn->inbox.data_bytes;
	uint8_t *data = task->scsi.buffer.data;

	task->burst.offset = immediate;
	if (immediate < task->early_bytes)
		iscsi_expect_burst(task, data ? data + immediate : NULL, immediate,
				   task->early_bytes - immediate, ISCSI_NO_TAG,
				   iscsi_early_data_received);
	else
		iscsi_early_data_received(task);
}

void iscsi_expect_burst(struct iscsi_task *task, uint8_t *place, uint32_t offset, uint32_t length,
			uint32_t tag, void (*then)(struct iscsi_task *task))
{
	task->burst.place = place;
	task->burst.offset = offset;
	task->burst.end = offset + length;
	task->burst.tag = tag;
	task->burst.data_sn = 0;
	task->burst.then = then;
	list_append(&task->conn->receiving, &task->queued);
}

/* Data for no task is dropped, since it may be that of one that has failed or was aborted. */
void *iscsi_data_out_arrives(struct iscsi_conn *conn)
{
	const struct iscsi_header *in = &conn->inbox.in;

	list_for_each (task, &conn->receiving, struct iscsi_task, queued) {
		if (from_be32(task->request.task_tag) != from_be32(in->task_tag) ||
		    task->burst.tag != from_be32(in->transfer_tag))
			continue;
		conn->arriving = task;
		if (!task->burst.outcome &&
		    (from_be32(in->data_sn) != task->burst.data_sn++ ||
		     from_be32(in->offset) != task->burst.offset ||
		     !range_within(task->burst.offset, conn->inbox.data_bytes, task->burst.end)))
			task->burst.outcome = SCSI_DATA_PHASE_ERROR;
		return task->burst.outcome ? NULL : task->burst.place;
	}
	return NULL;
}

/* A task that has gone wrong fails only at the end of the sequence. */
void iscsi_data_out_received(struct iscsi_task *task)
{
	const struct iscsi_inbox *inbox = &task->conn->inbox;

	if (!task->burst.outcome) {
		task->burst.place += inbox->data_bytes;
		task->burst.offset += inbox->data_bytes;
	}
	if (!(inbox->in.flags & ISCSI_FINAL) && task->burst.offset < task->burst.end)
		return;
	if (!task->burst.outcome && task->burst.tag != ISCSI_NO_TAG &&
	    task->burst.offset < task->burst.end)
		task->burst.outcome = SCSI_DATA_PHASE_ERROR;
	list_remove(&task->queued);
	task->burst.then(task);
}

void iscsi_command_abort(struct iscsi_task *task)
{
	bool solicited = list_linked(&task->queued) && task->burst.tag != ISCSI_NO_TAG;

	list_remove(&task->queued);
	scsi_task_abort(&task->scsi);
	if (solicited)
		scsi_task_moved(&task->scsi, SCSI_TASK_ABORTED);
}

/* RFC 7143 section 11.4.5. */
static void set_residual(const struct iscsi_task *task, struct iscsi_header *header)
{
	const struct scsi_task *scsi = &task->scsi;
	uint64_t expected = !scsi->length   ? from_be32(task->request.expected_length)
			    : scsi->inbound ? scsi->expected_in
					    : scsi->expected_out;

	if (scsi->length == expected)
		return;
	header->flags |= scsi->length > expected ? ISCSI_OVERFLOW : ISCSI_UNDERFLOW;
	header->residual =
		to_be32((uint32_t)(MAX(scsi->length, expected) - MIN(scsi->length, expected)));
}

static void done(struct scsi_task *scsi)
{
	struct iscsi_task *task = task_of(scsi);
	struct iscsi_header header = { .opcode = ISCSI_RESPONSE,
				       .flags = ISCSI_FINAL,
				       .status = scsi_status_of(scsi->outcome) };
	uint8_t sense[2 + SCSI_SENSE_BYTES];
	size_t length = scsi->outcome ? scsi_task_sense(scsi, sense + 2) : 0;

	if (scsi->aborted) {
		iscsi_task_end(task);
		return;
	}
	be_store(sense, 2, length);
	set_residual(task, &header);
	iscsi_task_respond(task, &header, sense, length ? (uint32_t)length + 2 : 0);
}

static void fetch_piece(struct scsi_task *scsi)
{
	task_of(scsi)->conn->transport->fetch(task_of(scsi));
}

static void send_piece(struct scsi_task *scsi)
{
	task_of(scsi)->conn->transport->send(task_of(scsi));
}

/* SPC-4 section 7.6.4.6. */
static size_t format_id(const char *name, uint8_t id[SCSI_TRANSPORT_ID_BYTES])
{
	size_t length = MAX(round_up(strlen(name) + 1, 4), 20);

	id[0] = ID_WITH_ISID | PROTOCOL_ISCSI;
	be_store(id + 2, 2, length);
	text_copy((char *)id + 4, length, name);
	return 4 + length;
}

static bool parse_id(char name[HOST_NAME_BYTES], const uint8_t *id, size_t length)
{
	char given[HOST_NAME_BYTES], initiator[ISCSI_NAME_MAX + 1], digits[2 * 6 + 1];
	uint8_t isid[6];

	if (length <= 4 || id[0] != (ID_WITH_ISID | PROTOCOL_ISCSI))
		return false;
	text_from_field(given, id + 4, MIN(length - 4, sizeof(given) - 1));

	char *separator = strcasestr(given, ",i,0x");
	if (!separator || iscsi_value_binary(separator + 3, isid, sizeof(isid)) != sizeof(isid))
		return false;
	*separator = '\0';
	if (!iscsi_take_name(initiator, given))
		return false;
	text_hex(digits, isid, sizeof(isid));
	snprintf(name, HOST_NAME_BYTES, "%s,i,0x%s", initiator, digits);
	return true;
}

const struct scsi_transport iscsi_scsi_transport = {
	PROTOCOL_ISCSI, VERSION_ISCSI, format_id, parse_id, fetch_piece, send_piece, done,
};
