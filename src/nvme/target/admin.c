/* The admin commands' table, and the small ones. */
#include "nvme/target/core.h"

#define NOT_ABORTED 1

static void keep_alive(struct nvme_request *request)
{
	nvme_controller_keep_alive(request->queue->controller);
	nvme_request_complete(request, NVME_SUCCESS);
}

/* NVMe 1.4 section 5.1 makes Abort best effort. Only an Asynchronous Event Request is aborted. */
static void abort_command(struct nvme_request *request)
{
	const struct nvme_command *command = &request->command;
	struct nvme_request *victim = NULL;

	list_for_each (other, &request->queue->active, struct nvme_request, link)
		if (from_le16(command->abort.sqid) == 0 && other->state == NVME_REQUEST_HELD &&
		    from_le16(other->command.cid) == from_le16(command->abort.cid))
			victim = other;
	if (victim)
		nvme_request_complete(victim, NVME_ABORT_REQUESTED);
	request->completion.result = to_le64(victim ? 0 : NOT_ABORTED);
	nvme_request_complete(request, NVME_SUCCESS);
}

const struct nvme_handler *nvme_admin_handler(uint8_t opcode, bool discovery)
{
	static const struct nvme_handler abort_handler = { NULL, abort_command };
	static const struct nvme_handler event_handler = { NULL, nvme_event_request };
	static const struct nvme_handler keep_alive_handler = { NULL, keep_alive };
	static const struct nvme_handler *const handlers[] = {
		[NVME_GET_LOG_PAGE] = &nvme_log_handler,
		[NVME_IDENTIFY] = &nvme_identify_handler,
		[NVME_ABORT] = &abort_handler,
		[NVME_SET_FEATURES] = &nvme_set_features_handler,
		[NVME_GET_FEATURES] = &nvme_get_features_handler,
		[NVME_ASYNC_EVENT_REQUEST] = &event_handler,
		[NVME_KEEP_ALIVE] = &keep_alive_handler,
		[NVME_GET_LBA_STATUS] = &nvme_lba_status_handler,
	};

	if (opcode >= ARRAY_SIZE(handlers) ||
	    (discovery && (opcode == NVME_ABORT || opcode == NVME_GET_LBA_STATUS)))
		return NULL;
	return handlers[opcode];
}
