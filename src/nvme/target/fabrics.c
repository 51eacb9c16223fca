/* Connect (Fabrics 1.1 section 3.3), Property Get and Property Set. */
#include "base/log.h"
#include "nvme/target/core.h"

#define IN_COMMAND(field) offsetof(struct nvme_command, connect.field)
#define IN_DATA(field) (NVME_CONNECT_ERROR_IN_DATA | offsetof(struct nvme_connect_data, field))

#define CAP_CONTIGUOUS_QUEUES (UINT64_C(1) << 16)
#define CAP_TIMEOUT_15_S (UINT64_C(30) << 24)
#define CAP_NVM_COMMANDS (UINT64_C(1) << 37)

/*
 * Without Do Not Retry, which would make Linux give up a disk that is in use, over what may be a
 * server that was restarted with the wrong arguments.
 */
static uint16_t invalid(struct nvme_request *request, size_t where)
{
	request->completion.result = to_le64(where);
	return NVME_CONNECT_INVALID_PARAMETERS;
}

static bool is_nqn(const char *field)
{
	return *field && strnlen(field, NVME_NQN_FIELD) <= NVME_NQN_MAX;
}

static struct nvme_controller *find_controller(const struct nvme_queue *queue,
					       const struct export *subsystem,
					       const struct nvme_connect_data *host)
{
	struct nvme_controller *controller =
		nvme_registry_find(nvme_target_of(queue), subsystem, from_le16(host->cntlid));

	if (!controller || !subsystem || !controller->admin ||
	    controller->admin->transport != queue->transport ||
	    strcmp(controller->hostnqn, host->hostnqn) != 0 ||
	    memcmp(controller->hostid, host->hostid, sizeof(host->hostid)) != 0)
		return NULL;
	return controller;
}

/* Adds an I/O queue to its controller, with the target's lock held. */
static uint16_t join(struct nvme_request *request, const struct export *subsystem,
		     const struct nvme_connect_data *host, uint16_t id)
{
	struct nvme_queue *queue = request->queue;
	struct nvme_controller *controller = find_controller(queue, subsystem, host);

	if (!controller)
		return invalid(request, IN_DATA(cntlid));
	if (id > controller->io_queue_limit)
		return invalid(request, IN_COMMAND(qid));
	if (!controller->takes_io_queues || !nvme_controller_join(controller, queue, id))
		return NVME_SEQUENCE_ERROR;
	return NVME_SUCCESS;
}

static uint16_t check_command(struct nvme_request *request)
{
	const struct nvme_queue *queue = request->queue;
	uint16_t id = from_le16(request->command.connect.qid);
	unsigned entries = from_le16(request->command.connect.sqsize) + 1U;

	if (queue->controller)
		return nvme_final(NVME_SEQUENCE_ERROR);
	if (from_le16(request->command.connect.recfmt))
		return nvme_final(NVME_CONNECT_FORMAT);
	if (queue->announced_id >= 0 && id != queue->announced_id)
		return invalid(request, IN_COMMAND(qid));
	if (entries < 2 || entries > queue->entries || (!id && entries > NVME_ADMIN_ENTRIES))
		return invalid(request, IN_COMMAND(sqsize));
	return NVME_SUCCESS;
}

static uint16_t attach(struct nvme_request *request, struct export *subsystem,
		       const struct nvme_connect_data *host)
{
	struct nvme_queue *queue = request->queue;
	uint16_t id = from_le16(request->command.connect.qid);

	if (!id && from_le16(host->cntlid) != NVME_ANY_CONTROLLER)
		return invalid(request, IN_DATA(cntlid));
	if (!id)
		return nvme_controller_create(queue, subsystem, host,
					      from_le32(request->command.connect.kato));
	pthread_mutex_lock(&queue->base.target->lock);

	uint16_t status = join(request, subsystem, host, id);

	pthread_mutex_unlock(&queue->base.target->lock);
	return status;
}

static uint16_t admit(struct nvme_request *request, const struct nvme_connect_data *host)
{
	struct nvme_queue *queue = request->queue;
	struct export *subsystem = NULL;
	struct credentials credentials;

	if (!is_nqn(host->subnqn))
		return invalid(request, IN_DATA(subnqn));
	/* spdk_nvme_perf 26.05 gives no name unless it is told one. It counts by its address. */
	if (*host->hostnqn && !is_nqn(host->hostnqn))
		return invalid(request, IN_DATA(hostnqn));

	bool discovery = strcmp(host->subnqn, NVME_DISCOVERY_NQN) == 0;
	int code = catalog_admit(&queue->base.target->catalog, discovery ? NULL : host->subnqn,
				 &queue->base.peer, host->hostnqn, &subsystem, &credentials);
	uint16_t status;

	if (code == -EACCES) {
		log_limited("%s: refused the host %s; --allow would admit it, by address or by NQN",
			    address_text(&queue->base.peer).text, host->hostnqn);
		status = nvme_final(NVME_CONNECT_INVALID_HOST);
	} else if (code || (queue->base.portal->config.discovery_only && !discovery)) {
		log_limited("%s: asked for the subsystem %s, which is not served on port %u",
			    address_text(&queue->base.peer).text, host->subnqn,
			    address_port(&queue->base.local));
		status = invalid(request, IN_DATA(subnqn));
	} else if (!discovery && credentials.tls.length &&
		   !nvme_queue_secured_for(queue, host->hostnqn, host->subnqn)) {
		log_limited("%s: refused the host %s, which has to use TLS with its own key",
			    address_text(&queue->base.peer).text, host->hostnqn);
		status = nvme_final(NVME_CONNECT_INVALID_HOST);
	} else {
		status = attach(request, subsystem, host);
		queue->must_authenticate = !status && !discovery && credentials.dhchap.host.length;
	}
	export_drop(subsystem);
	return status;
}

static uint16_t prepare_connect(struct nvme_request *request)
{
	request->length = sizeof(struct nvme_connect_data);
	return NVME_SUCCESS;
}

static void execute_connect(struct nvme_request *request)
{
	struct nvme_queue *queue = request->queue;
	struct nvme_connect_data host;
	uint16_t status = check_command(request);

	memcpy(&host, request->data, sizeof(host)); /* On iWARP the host can still write there. */
	if (!status)
		status = admit(request, &host);
	if (!status) {
		if (!queue->must_authenticate)
			timer_stop(&queue->base.deadline);
		queue->entries = from_le16(request->command.connect.sqsize) + 1U;
		queue->head = 0;
		queue->flow_control =
			!(request->command.connect.cattr & NVME_CONNECT_NO_FLOW_CONTROL);
		request->completion.result =
			to_le64(queue->controller->id |
				(queue->must_authenticate ? NVME_CONNECT_AUTHENTICATE : 0));
	}
	nvme_request_complete(request, status);
}

static void property_get(struct nvme_request *request)
{
	const struct nvme_queue *queue = request->queue;
	uint32_t offset = from_le32(request->command.property.offset);
	uint16_t status = (request->command.property.attrib & 7) == (offset == NVME_CAP)
				  ? NVME_SUCCESS
				  : nvme_final(NVME_INVALID_FIELD);
	uint64_t value = 0;

	if (offset == NVME_CAP)
		value = (queue->entries_limit - 1) | CAP_CONTIGUOUS_QUEUES | CAP_TIMEOUT_15_S |
			CAP_NVM_COMMANDS;
	else if (offset == NVME_VS)
		value = NVME_VERSION;
	else if (offset == NVME_CC)
		value = queue->controller->cc;
	else if (offset == NVME_CSTS)
		value = queue->controller->csts;
	else
		status = nvme_final(NVME_INVALID_FIELD);
	request->completion.result = to_le64(status ? 0 : value);
	nvme_request_complete(request, status);
}

static void property_set(struct nvme_request *request)
{
	const struct nvme_command *command = &request->command;

	if (from_le32(command->property.offset) != NVME_CC || (command->property.attrib & 7))
		nvme_request_complete(request, nvme_final(NVME_INVALID_FIELD));
	else
		nvme_controller_configure(request, (uint32_t)from_le64(command->property.value));
}

const struct nvme_handler *nvme_fabrics_handler(uint8_t type, bool admin)
{
	static const struct nvme_handler handlers[] = {
		[NVME_PROPERTY_SET] = { .execute = property_set },
		[NVME_CONNECT] = { .prepare = prepare_connect, .execute = execute_connect },
		[NVME_PROPERTY_GET] = { .execute = property_get },
	};

	if (type == NVME_AUTHENTICATION_SEND)
		return &nvme_authentication_send_handler;
	if (type == NVME_AUTHENTICATION_RECEIVE)
		return &nvme_authentication_receive_handler;
	if (type >= ARRAY_SIZE(handlers) || !handlers[type].execute)
		return NULL;
	return admin || type == NVME_CONNECT ? &handlers[type] : NULL;
}
