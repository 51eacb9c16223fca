/* RESERVE, RELEASE, and persistent reservations (SPC-4 section 5.12). */
#include "scsi/disk.h"

#define LIST_BYTES 24
#define LIST_PERSIST 0x01
#define LIST_UNREGISTER 0x02
#define LIST_ALL_TG_PT 0x04
#define LIST_SPEC_I_PT 0x08
#define STATUS_BYTES 24
#define STATUS_ALL_TG_PT 0x02
#define ID_HEADER_BYTES 4

enum in_action {
	READ_KEYS,
	READ_RESERVATION,
	REPORT_CAPABILITIES,
	READ_FULL_STATUS
};

enum out_action {
	REGISTER,
	RESERVE,
	RELEASE,
	CLEAR,
	PREEMPT,
	PREEMPT_AND_ABORT,
	REGISTER_AND_IGNORE,
	REGISTER_AND_MOVE,
};

static void reservation_done(struct reservation_request *reservation, int status)
{
	struct scsi_task *task = container_of(reservation, struct scsi_task, reservation);
	uint32_t outcome = scsi_outcome_from_errno(status, false);

	if (reservation->kind == RESERVATION_OP_PERSISTENT)
		free(reservation->change.others);
	if (status == -EINVAL || status == -ENOTSUP)
		outcome = SCSI_BAD_LIST;
	else if (status == -EBADE)
		outcome = SCSI_BAD_RELEASE;
	else if (status == -EUSERS)
		outcome = SCSI_TOO_MANY_REGISTRANTS;
	else if (status == -EIO)
		outcome = SCSI_INTERNAL_FAILURE;
	scsi_task_finish(task, outcome);
}

static void rule(struct scsi_task *task, int kind)
{
	task->reservation.kind = kind;
	task->reservation.issuer = task->issuer;
	task->reservation.done = reservation_done;
	volume_submit_reservation(&task->reservation, task->nexus->account->loop);
}

void scsi_reserve(struct scsi_task *task)
{
	rule(task, RESERVATION_OP_RESERVE6);
}

void scsi_release(struct scsi_task *task)
{
	rule(task, RESERVATION_OP_RELEASE6);
}

static size_t fill_keys(const struct reservations *state, uint8_t *out)
{
	for (int i = 0; i < state->count; i++)
		((be64 *)out)[i] = to_be64(state->registrants[i].key);
	return (size_t)state->count * sizeof(be64);
}

static size_t fill_reservation(const struct reservations *state, uint8_t *out)
{
	if (!state->type)
		return 0;
	if (!reservation_held_by_all(state->type))
		be_store(out, 8, state->registrants[state->holder].key);
	out[13] = state->type;
	return 16;
}

static uint16_t *target_ports(const struct scsi_task *task, size_t *count)
{
	return export_ports(task->nexus->view.export, task->nexus->view.protocol, count);
}

/* Whether the registrant's initiator port has the same key and standing on each of these ports. */
static bool spans_ports(const struct reservations *state, const struct registrant *registrant,
			const uint16_t *ports, size_t count)
{
	struct host_id host = registrant->host;
	bool holder = reservations_held_by(state, &host), listed = false;

	for (size_t i = 0; i < count; i++) {
		host.port = ports[i];
		listed |= host.port == registrant->host.port;

		int index = reservations_find(state, &host);

		if (index < 0 || state->registrants[index].key != registrant->key ||
		    reservations_held_by(state, &host) != holder)
			return false;
	}
	return listed && count > 1;
}

static size_t fill_status(const struct scsi_task *task, const struct reservations *state,
			  uint8_t *out)
{
	size_t port_count;
	uint16_t *ports = target_ports(task, &port_count);
	uint8_t *at = out;

	for (int i = 0; i < state->count; i++) {
		const struct host_id *host = &state->registrants[i].host;
		bool all_ports = spans_ports(state, &state->registrants[i], ports, port_count);
		bool holder = reservations_held_by(state, host);

		/* One descriptor then stands for them all. */
		if (all_ports && host->port != ports[0])
			continue;

		size_t id_bytes = task->nexus->transport->format_id(host->name, at + STATUS_BYTES);

		be_store(at, 8, state->registrants[i].key);
		at[12] = holder | (all_ports ? STATUS_ALL_TG_PT : 0);
		at[13] = holder ? state->type : 0;
		be_store(at + 18, 2, all_ports ? 0 : host->port);
		be_store(at + 20, 4, id_bytes);
		at += STATUS_BYTES + id_bytes;
	}
	free(ports);
	return (size_t)(at - out);
}

static void fill_capabilities(const struct scsi_task *task, const struct reservations *state,
			      uint8_t *out)
{
	enum {
		COMPATIBLE_RESERVE = 0x10,
		TYPES_VALID = 0x80,
		READS_PASS_WRITE_EXCLUSIVE = 0x30
	};

	be_store(out, 2, 8);
	/* SIP_C, ATP_C and PTPL_C lie where the bits that they permit do. */
	out[2] = COMPATIBLE_RESERVE | LIST_SPEC_I_PT | LIST_ALL_TG_PT |
		 volume_can_persist(scsi_volume(task));
	out[3] = TYPES_VALID | READS_PASS_WRITE_EXCLUSIVE | state->persistent;
	be_store(out + 4, 2, 0xea01); /* All six types are supported. */
}

static int describe(struct scsi_task *task, uint8_t *out)
{
	struct reservations *state = volume_reservations(scsi_volume(task));
	enum in_action action = task->cdb[1];
	size_t length = 0;

	if (!state)
		return -SCSI_CONFLICT;
	if (action == REPORT_CAPABILITIES) {
		fill_capabilities(task, state, out);
	} else {
		length = action == READ_KEYS	      ? fill_keys(state, out + 8)
			 : action == READ_RESERVATION ? fill_reservation(state, out + 8)
						      : fill_status(task, state, out + 8);
		be_store(out, 4, state->generation);
		be_store(out + 4, 4, length);
	}
	free(state);
	return (int)(8 + length);
}

void scsi_persistent_reserve_in(struct scsi_task *task)
{
	size_t each = task->cdb[1] == READ_FULL_STATUS ? STATUS_BYTES + SCSI_TRANSPORT_ID_BYTES
						       : sizeof(be64);

	scsi_task_describe(task, 8 + REGISTRANTS_MAX * each, (uint32_t)be_load(task->cdb + 7, 2),
			   describe);
}

static bool take_destination(struct scsi_task *task, struct reservation_change *change)
{
	const uint8_t *list = task->buffer.data;
	size_t id_bytes = be_load(list + 20, 4);

	change->persistent = list[17] & LIST_PERSIST;
	change->unregister = list[17] & LIST_UNREGISTER;
	change->destination.port = (uint16_t)be_load(list + 18, 2);
	return change->destination.port && id_bytes <= task->chunk_bytes - LIST_BYTES &&
	       task->nexus->transport->parse_id(change->destination.name, list + LIST_BYTES,
						id_bytes);
}

/* Adds an initiator port's nexus with this target port, or with each if the list says so. */
static uint32_t add_initiator(struct scsi_task *task, struct host_id host)
{
	struct reservation_change *change = &task->reservation.change;
	size_t count = 1;
	uint16_t *ports =
		task->buffer.data[20] & LIST_ALL_TG_PT ? target_ports(task, &count) : NULL;
	bool fits = change->other_count + count <= REGISTRANTS_MAX;

	for (size_t i = 0; fits && i < count; i++) {
		host.port = ports ? ports[i] : host.port;
		change->others[change->other_count++] = host;
	}
	free(ports);
	return fits ? SCSI_GOOD : SCSI_TOO_MANY_REGISTRANTS;
}

/* The TransportIDs that follow the list with SPEC_I_PT. Each states its length, as iSCSI's do. */
static uint32_t take_initiators(struct scsi_task *task)
{
	const uint8_t *list = task->buffer.data;
	size_t at = LIST_BYTES + sizeof(be32);
	struct host_id host = task->nexus->view.host;
	uint32_t outcome = SCSI_GOOD;

	if (task->chunk_bytes < at || be_load(list + LIST_BYTES, 4) > task->chunk_bytes - at)
		return SCSI_BAD_LIST_LENGTH;
	for (size_t end = at + be_load(list + LIST_BYTES, 4), bytes; !outcome && at < end;
	     at += bytes) {
		bytes = ID_HEADER_BYTES +
			(end - at < ID_HEADER_BYTES ? 0 : be_load(list + at + 2, 2));
		if (bytes > end - at ||
		    !task->nexus->transport->parse_id(host.name, list + at, bytes))
			return SCSI_BAD_LIST;
		outcome = add_initiator(task, host);
	}
	return outcome;
}

/* ALL_TG_PT and SPEC_I_PT become a registration of each nexus that they stand for. */
static uint32_t take_other_ports(struct scsi_task *task, enum out_action action)
{
	struct reservation_change *change = &task->reservation.change;
	uint8_t flags = task->buffer.data[20];

	change->all_new = flags & LIST_SPEC_I_PT;
	if (change->all_new && action != REGISTER)
		return SCSI_BAD_LIST;
	if (!change->all_new && task->chunk_bytes != LIST_BYTES)
		return SCSI_BAD_LIST_LENGTH;
	if (change->action != RESERVATION_REGISTER || !(flags & (LIST_ALL_TG_PT | LIST_SPEC_I_PT)))
		return SCSI_GOOD;
	change->others = NEW_ARRAY(struct host_id, REGISTRANTS_MAX);

	uint32_t outcome = add_initiator(task, task->nexus->view.host);

	if (!outcome && change->all_new)
		outcome = take_initiators(task);
	if (outcome)
		free(change->others);
	return outcome;
}

static void take_list(struct scsi_task *task)
{
	static const enum reservation_action actions[] = {
		[REGISTER] = RESERVATION_REGISTER,
		[RESERVE] = RESERVATION_RESERVE,
		[RELEASE] = RESERVATION_RELEASE,
		[CLEAR] = RESERVATION_CLEAR,
		[PREEMPT] = RESERVATION_PREEMPT,
		[PREEMPT_AND_ABORT] = RESERVATION_PREEMPT,
		[REGISTER_AND_IGNORE] = RESERVATION_REGISTER,
		[REGISTER_AND_MOVE] = RESERVATION_MOVE,
	};
	struct reservation_change *change = &task->reservation.change;
	const uint8_t *list = task->buffer.data;
	enum out_action action = task->cdb[1];

	*change = (struct reservation_change){
		.action = actions[action],
		.key = be_load(list, 8),
		.new_key = be_load(list + 8, 8),
		.type = task->cdb[2], /* Any scope but the logical unit makes it invalid. */
		.persistent = list[20] & LIST_PERSIST,
		.ignore_key = action == REGISTER_AND_IGNORE,
		.abort = action == PREEMPT_AND_ABORT,
	};
	uint32_t outcome;

	if (action == RESERVE && !reservation_type_valid(change->type))
		outcome = scsi_bad_field(task, 2);
	else if (action == REGISTER_AND_MOVE)
		outcome = take_destination(task, change) ? SCSI_GOOD : SCSI_BAD_LIST;
	else
		outcome = take_other_ports(task, action);
	if (outcome)
		scsi_task_finish(task, outcome);
	else
		rule(task, RESERVATION_OP_PERSISTENT);
}

void scsi_persistent_reserve_out(struct scsi_task *task)
{
	size_t length = be_load(task->cdb + 5, 4);

	if (length < LIST_BYTES)
		scsi_task_finish(task, SCSI_BAD_LIST_LENGTH);
	else
		scsi_task_take_list(task, length, take_list);
}
