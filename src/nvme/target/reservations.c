/* The reservation commands (NVMe 1.4 section 8.8). docs/cluster.md maps them to SCSI's. */

#include "nvme/target/core.h"

#define IGNORE_KEY 0x08
#define EXTENDED_REPORT 0x01

/* In the order of NVMe's numbers, from 1. */
static const enum reservation_type types[] = {
	RESERVATION_NONE,
	RESERVATION_WRITE_EXCLUSIVE,
	RESERVATION_EXCLUSIVE,
	RESERVATION_WRITE_EXCLUSIVE_REGISTRANTS,
	RESERVATION_EXCLUSIVE_REGISTRANTS,
	RESERVATION_WRITE_EXCLUSIVE_ALL,
	RESERVATION_EXCLUSIVE_ALL,
};

struct report_header {
	le32 generation;
	uint8_t type;
	le16 count;
	uint8_t reserved[2], persistent, reserved_too[54];
};
WIRE_SIZE(struct report_header, 64);

struct report_entry {
	le16 cntlid;
	uint8_t holds, reserved[5];
	le64 key;
	uint8_t hostid[16], reserved_too[32];
};
WIRE_SIZE(struct report_entry, 64);

static void reservation_done(struct reservation_request *reservation, int code)
{
	struct nvme_request *request =
		container_of(reservation, struct nvme_work, reservation)->request;
	bool invalid = code == -EBADE || code == -ENOTSUP;

	request->then(request, invalid ? nvme_final(NVME_INVALID_FIELD)
			       : code == -EUSERS || code == -EIO
				       ? nvme_final(NVME_INTERNAL_ERROR)
				       : nvme_status_from_errno(code, false));
}

static void rule(struct nvme_request *request, const struct reservation_change *change,
		 void (*then)(struct nvme_request *request, uint16_t status))
{
	/* A host that alone is read-only must not lock out those that write. */
	if (nexus_is_read_only(&request->at->nexus)) {
		nvme_request_complete(request, nvme_status_from_errno(-EROFS, false));
		return;
	}

	struct reservation_request *reservation = &nvme_request_work(request, 0)->reservation;

	request->then = then;
	*reservation = (struct reservation_request){ RESERVATION_OP_PERSISTENT, *change,
						     .issuer = request->io.issuer,
						     .done = reservation_done };
	volume_submit_reservation(reservation, request->queue->base.loop);
}

static void set_persistence(struct nvme_request *request,
			    void (*then)(struct nvme_request *request, uint16_t status))
{
	struct reservation_change change = { RESERVATION_SET_PERSISTENCE,
					     .persistent = from_le32(request->command.cdw11) & 1 };

	rule(request, &change, then);
}

static void set_next_persistence(struct nvme_request *request, uint16_t status)
{
	if (status || request->queue->base.closing || !nvme_request_next_volume(request)) {
		nvme_request_complete(request, status);
		return;
	}
	request->io.issuer = nexus_ref_take(&request->at->nexus);
	set_persistence(request, set_next_persistence);
}

void nvme_set_persistence(struct nvme_request *request)
{
	request->step = 0;
	if (request->at)
		set_persistence(request, nvme_request_complete);
	else
		set_next_persistence(request, NVME_SUCCESS);
}

static bool take_registration(struct reservation_change *change, uint32_t word)
{
	enum {
		REGISTER,
		UNREGISTER,
		REPLACE
	} action = word & 7;
	unsigned persistence = word >> 30;

	change->action = RESERVATION_REGISTER;
	change->registrant = action == REGISTER ? REGISTRANT_NEW : REGISTRANT_KNOWN;
	change->ignore_key = action == REGISTER || (word & IGNORE_KEY);
	change->keeps_persistence = !persistence;
	change->persistent = persistence == 3;
	if (action == UNREGISTER)
		change->new_key = 0;
	return action <= REPLACE && persistence != 1 && (action == UNREGISTER || change->new_key);
}

static bool take_change(struct reservation_change *change, uint8_t opcode, uint32_t word)
{
	unsigned action = word & 7, type = word >> 8 & 0xff;

	if (opcode == NVME_RESERVATION_REGISTER)
		return take_registration(change, word);
	change->type = type < ARRAY_SIZE(types) ? types[type] : RESERVATION_NONE;
	if (opcode == NVME_RESERVATION_RELEASE) {
		change->action = action ? RESERVATION_CLEAR : RESERVATION_RELEASE;
		return action <= 1 && !(word & IGNORE_KEY);
	}
	change->action = action ? RESERVATION_PREEMPT : RESERVATION_RESERVE;
	change->abort = action == 2;
	return action <= 2 && !(word & IGNORE_KEY);
}

static uint16_t prepare_change(struct nvme_request *request)
{
	/* Linux 6.12 sends a release with two keys' room, and nvme-cli with one. */
	request->length = (request->command.opcode == NVME_RESERVATION_RELEASE &&
					   request->sgl_bytes != 2 * sizeof(le64)
				   ? 1
				   : 2) *
			  sizeof(le64);
	return nvme_request_find_volume(request);
}

static void execute_change(struct nvme_request *request)
{
	le64 keys[2] = { 0 };

	memcpy(keys, request->data, request->length);

	struct reservation_change change = { .key = from_le64(keys[0]),
					     .new_key = from_le64(keys[1]) };

	if (take_change(&change, request->command.opcode, from_le32(request->command.cdw10)))
		rule(request, &change, nvme_request_complete);
	else
		nvme_request_complete(request, nvme_final(NVME_INVALID_FIELD));
}

const struct nvme_handler nvme_reserve_handler = { .prepare = prepare_change,
						   .execute = execute_change };

static uint16_t prepare_report(struct nvme_request *request)
{
	uint32_t words = from_le32(request->command.cdw10);

	if (words >= NVME_TRANSFER_MAX / 4)
		return nvme_final(NVME_INVALID_FIELD);
	if (!(from_le32(request->command.cdw11) & EXTENDED_REPORT))
		return nvme_final(NVME_HOST_ID_FORMAT);
	request->length = (words + 1) * 4;
	return nvme_request_find_volume(request);
}

/* A SCSI registrant appears as a host that has no controller, with an ID made from its name. */
static void identify(struct report_entry *entry, const struct host_id *host,
		     const struct nvme_queue *asking)
{
	struct nvme_target *target = nvme_target_of(asking);

	entry->cntlid = to_le16(NVME_ANY_CONTROLLER);
	if (host->protocol != HOST_NVME || uuid_parse(host->name, entry->hostid)) {
		identity_name_uuid(entry->hostid, host->name);
		return;
	}
	pthread_mutex_lock(&target->base.lock);
	entry->cntlid = to_le16(
		nvme_registry_id_of_host(target, asking->controller->subsystem, entry->hostid));
	pthread_mutex_unlock(&target->base.lock);
}

static void execute_report(struct nvme_request *request)
{
	struct reservations *state = volume_reservations(request->volume);

	if (!state) {
		nvme_request_complete(request, nvme_final(NVME_RESERVATION_CONFLICT));
		return;
	}

	size_t bytes =
		MAX(request->length, sizeof(struct report_header) +
					     (size_t)state->count * sizeof(struct report_entry));
	struct report_header *header = memset(nvme_request_work(request, bytes)->data, 0, bytes);
	struct report_entry *entries = (struct report_entry *)(header + 1);

	*header = (struct report_header){ to_le32(state->generation),
					  .count = to_le16((uint16_t)state->count),
					  .persistent = state->persistent };
	while (types[header->type] != state->type)
		header->type++;
	for (int i = 0; i < state->count; i++) {
		entries[i].holds = reservations_held_by(state, &state->registrants[i].host);
		entries[i].key = to_le64(state->registrants[i].key);
		identify(&entries[i], &state->registrants[i].host, request->queue);
	}
	memcpy(request->data, header, request->length);
	free(state);
	nvme_request_complete(request, NVME_SUCCESS);
}

const struct nvme_handler nvme_report_handler = { .prepare = prepare_report,
						  .execute = execute_report };
