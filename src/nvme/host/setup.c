/* Connects the queues, enables the controller, and keeps it alive. */
#include "base/text.h"
#include "nvme/host/core.h"

/* A program that does not poll for this long loses its controller, and reconnects later. */
#define KEEP_ALIVE_TIMEOUT_MS 60000
#define KEEP_ALIVE_EVERY_MS 10000
#define READY_POLL_MS 5

const char *nvme_host_subsystem_nqn(const struct nvme_host *host)
{
	return host->path->discover ? NVME_DISCOVERY_NQN : host->path->url->segments[0];
}

static void refused(struct nvme_host *host, const struct nvme_host_command *command,
		    uint16_t status)
{
	uint32_t where = (uint32_t)from_le64(command->completion.result);
	bool connect =
		command->command.opcode == NVME_FABRICS && command->command.fctype == NVME_CONNECT;
	uint16_t code = status & NVME_STATUS_MASK;

	host->path->hopeless = connect && code == NVME_CONNECT_INVALID_HOST;
	if (host->path->hopeless)
		nvme_host_fail(host, -EACCES,
			       "the target does not admit this host; allow its address or %s "
			       "there, and use TLS if it has a key for that",
			       host->path->options->host_nqn);
	else if (connect && code == NVME_CONNECT_INVALID_PARAMETERS &&
		 where == (NVME_CONNECT_ERROR_IN_DATA | offsetof(struct nvme_connect_data, subnqn)))
		nvme_host_fail(host, -ENOENT,
			       "the target has no subsystem %s; 'ferry ls' lists those that it has",
			       nvme_host_subsystem_nqn(host));
	else if (code == NVME_INVALID_NAMESPACE)
		nvme_host_fail(host, -ENXIO, "the subsystem has no namespace %u; check the URL",
			       host->nsid);
	else
		nvme_host_fail(host, -EIO, "the target refused %s with NVMe status 0x%x",
			       host->doing, code);
}

static void admin_done(struct nvme_host_command *command, uint16_t status)
{
	struct nvme_host *host = command->queue->host;
	bool may_fail = host->may_fail;

	host->may_fail = false;
	if (host->closing)
		return;
	if (status)
		memset(&host->page, 0, sizeof(host->page));
	if (status && !may_fail)
		refused(host, command, status);
	else
		host->then(host, from_le64(command->completion.result));
}

void nvme_host_send(struct nvme_host_queue *queue, const char *doing, struct nvme_command what,
		    uint32_t length, void (*then)(struct nvme_host *host, uint64_t result))
{
	struct nvme_host_command *command = nvme_host_command_take(queue);

	queue->host->doing = doing;
	queue->host->then = then;
	what.cid = command->command.cid;
	command->command = what;
	command->data = &queue->host->page;
	command->length = length;
	command->done = admin_done;
	nvme_host_command_submit(command);
}

void nvme_host_admin(struct nvme_host *host, const char *doing, struct nvme_command command,
		     uint32_t length, void (*then)(struct nvme_host *host, uint64_t result))
{
	memset(&host->page, 0, sizeof(host->page));
	nvme_host_send(host->queues[0], doing, command, length, then);
}

static void kept_alive(struct nvme_host_command *command, uint16_t status)
{
	command->queue->host->keep_alive_unanswered = false;
}

static void keep_alive(struct timer *timer)
{
	struct nvme_host *host = container_of(timer, struct nvme_host, keep_alive);

	if (host->keep_alive_unanswered) {
		nvme_host_fail(host, -ETIMEDOUT, "a keep-alive got no answer in time");
		return;
	}
	struct nvme_host_command *command = nvme_host_command_take(host->queues[0]);
	command->command.opcode = NVME_KEEP_ALIVE;
	command->done = kept_alive;
	host->keep_alive_unanswered = true;
	nvme_host_command_submit(command);
	timer_start(host->path->loop, timer,
		    MAX(KEEP_ALIVE_EVERY_MS, host->path->options->timeout_ms / 2));
}

static struct nvme_command property(uint8_t type, enum nvme_property offset, uint64_t value)
{
	return (struct nvme_command){
		.opcode = NVME_FABRICS,
		.fctype = type,
		.property = { .attrib = offset == NVME_CAP,
			      .offset = to_le32(offset),
			      .value = to_le64(value) },
	};
}

static void got_status(struct nvme_host *host, uint64_t csts)
{
	if (csts & NVME_CSTS_FATAL)
		nvme_host_fail(host, -EIO, "the target's controller failed to start");
	else if (!(csts & NVME_CSTS_READY))
		timer_start(host->path->loop, &host->pause, READY_POLL_MS);
	else if (host->path->discover)
		nvme_host_discover(host);
	else
		nvme_host_identify(host);
}

static void ask_status(struct timer *timer)
{
	nvme_host_admin(container_of(timer, struct nvme_host, pause), "to report its status",
			property(NVME_PROPERTY_GET, NVME_CSTS, 0), 0, got_status);
}

static void enabled(struct nvme_host *host, uint64_t result)
{
	host->pause.expired = ask_status;
	ask_status(&host->pause);
}

static void got_capabilities(struct nvme_host *host, uint64_t cap)
{
	host->io_entries = MIN((unsigned)(cap & 0xffff) + 1, NVME_HOST_ENTRIES);
	nvme_host_admin(host, "to enable its controller",
			property(NVME_PROPERTY_SET, NVME_CC, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE),
			0, enabled);
}

static void ask_capabilities(struct nvme_host *host)
{
	nvme_host_admin(host, "to report its capabilities",
			property(NVME_PROPERTY_GET, NVME_CAP, 0), 0, got_capabilities);
}

static void admin_connected(struct nvme_host *host, uint64_t result)
{
	host->controller_id = (uint16_t)result;
	nvme_host_authenticate(host->queues[0], result, ask_capabilities);
}

static void become_ready(struct nvme_host *host)
{
	host->keep_alive.expired = keep_alive;
	timer_start(host->path->loop, &host->keep_alive, KEEP_ALIVE_EVERY_MS);
	host->path->info.depth = host->io_entries - 1;
	nvme_host_scout(host);
}

static void io_connected(struct nvme_host *host, uint64_t result)
{
	nvme_host_authenticate(host->queues[1], result, become_ready);
}

void nvme_host_queue_ready(struct nvme_host_queue *queue)
{
	struct nvme_host *host = queue->host;
	struct nvme_connect_data *data = &host->page.connect;
	const struct initiator_options *options = host->path->options;
	uint64_t kato_ms = MIN(MAX(KEEP_ALIVE_TIMEOUT_MS, 2 * options->timeout_ms), UINT32_MAX);
	struct nvme_command command = {
		.opcode = NVME_FABRICS,
		.fctype = NVME_CONNECT,
		.connect = { .qid = to_le16(queue->id),
			     .sqsize = to_le16((uint16_t)(queue->entries - 1)),
			     .kato = to_le32(
				     queue->id || host->path->discover ? 0 : (uint32_t)kato_ms) },
	};

	memset(data, 0, sizeof(*data));
	identity_name_uuid(data->hostid, options->host_nqn);
	memcpy(data->session_id, host->path->session_id, sizeof(data->session_id));
	data->cntlid = to_le16(queue->id ? host->controller_id : NVME_ANY_CONTROLLER);
	text_copy(data->subnqn, sizeof(data->subnqn), nvme_host_subsystem_nqn(host));
	text_copy(data->hostnqn, sizeof(data->hostnqn), options->host_nqn);
	nvme_host_send(queue, "to connect a queue", command, sizeof(*data),
		       queue->id ? io_connected : admin_connected);
}

static void queues_granted(struct nvme_host *host, uint64_t result)
{
	nvme_host_queue_open(host, 1, host->io_entries, host->io_capsule_data_bytes);
}

void nvme_host_open_io_queue(struct nvme_host *host)
{
	struct nvme_command one_queue = {
		.opcode = NVME_SET_FEATURES,
		.cdw10 = to_le32(NVME_FEATURE_QUEUES),
	};

	nvme_host_admin(host, "to grant an I/O queue", one_queue, 0, queues_granted);
}
