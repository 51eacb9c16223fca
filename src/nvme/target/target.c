/* NVMe's entry in the table of protocols. */
#include "base/sys.h"
#include "nvme/target/handover.h"
#include "target/shell_word.h"

static void init(struct target *base)
{
	struct nvme_target *target = container_of(base, struct nvme_target, base);

	/* After a restart, Linux refuses an ID that another of its paths still remembers. */
	sys->random(&target->last_controller_id, sizeof(target->last_controller_id));
}

static void discovery_changed(struct target *base)
{
	struct nvme_target *target = container_of(base, struct nvme_target, base);

	target->generation++;
	nvme_registry_raise(target, NULL, NVME_EVENT_DISCOVERY);
}

static bool authenticates(const struct credentials *credentials)
{
	return credentials->dhchap.host.length || credentials->tls.length;
}

static json_t *connect_command(const struct target_endpoint *endpoint)
{
	const struct credentials *credentials = endpoint->credentials;
	bool rdma = endpoint->carrier == OVER_RDMA;

	if (rdma && credentials->tls.length)
		return NULL;
	return json_sprintf("nvme connect -t %s -a %s -s %u%s%s%s -n %s", rdma ? "rdma" : "tcp",
			    shell_word(address_host_text(endpoint->address).text).text,
			    address_port(endpoint->address),
			    credentials->tls.length ? " --tls" : "",
			    credentials->dhchap.host.length ? " -S \"$DHCHAP_KEY\"" : "",
			    credentials->dhchap.target.length ? " -C \"$MUTUAL_DHCHAP_KEY\"" : "",
			    shell_word(endpoint->export_name).text);
}

const struct target_ops nvme_target_ops = {
	.protocols = { [OVER_TCP] = PROTOCOL_NVME_TCP, [OVER_RDMA] = PROTOCOL_NVME_RDMA },
	.host_names = ACCESS_NQN,
	.target_bytes = sizeof(struct nvme_target),
	.init = init,
	.discovery_changed = discovery_changed,
	.tcp = &nvme_tcp_target_ops,
	.rdma_requested = nvme_rdma_requested,
	.conn = &nvme_queue_ops,
	.handover = &nvme_handover_ops,
	.authenticates = authenticates,
	.connect_command = connect_command,
};
