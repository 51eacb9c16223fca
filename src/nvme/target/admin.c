/* The admin commands' table, and the small ones. */
#include "nvme/target/core.h"

static void keep_alive(struct nvme_request *request)
{
	nvme_controller_keep_alive(request->queue->controller);
	nvme_request_complete(request, NVME_SUCCESS);
}

const struct nvme_handler *nvme_admin_handler(uint8_t opcode, bool discovery)
{
	static const struct nvme_handler event_handler = { .execute = nvme_event_request };
	static const struct nvme_handler keep_alive_handler = { .execute = keep_alive };
	static const struct nvme_handler *const handlers[] = {
		[NVME_GET_LOG_PAGE] = &nvme_log_handler,
		[NVME_IDENTIFY] = &nvme_identify_handler,
		[NVME_ABORT] = &nvme_abort_handler,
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
