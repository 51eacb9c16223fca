/* The discovery log: every subsystem, at every address where this host can reach it. */
#include <stdio.h>

#include "base/text.h"
#include "nvme/target/core.h"

#define TREQ_NO_FLOW_CONTROL_POSSIBLE 0x04
#define TREQ_SECURE_CHANNEL 0x01
#define SECURITY_TLS_1_3 2
#define OTHERS_PORTS 0x8000

/* A wildcard stands for the address that the host has just reached us at. */
static bool address_for(const struct portal *portal, const struct nvme_queue *asking,
			struct address *address)
{
	const struct address *listening = &portal->config.where.address;

	*address = address_is_wildcard(listening) ? asking->base.local : *listening;
	address_set_port(address, address_port(listening));
	if (address_is_loopback(address) && !address_is_loopback(&asking->base.peer))
		return false;
	return portal_serves(portal, address);
}

static void describe_portal(union nvme_discovery_record *record, uint8_t trtype, uint16_t id,
			    struct address address)
{
	char port[8];

	memset(record, 0, sizeof(*record));
	record->trtype = trtype;
	record->adrfam = address.any.sa_family == AF_INET6 ? NVME_FAMILY_IPV6 : NVME_FAMILY_IPV4;
	record->subtype = NVME_SUBTYPE_NVM;
	record->treq = TREQ_NO_FLOW_CONTROL_POSSIBLE;
	record->portid = to_le16(id);
	record->cntlid = to_le16(NVME_ANY_CONTROLLER);
	record->asqsz = to_le16(NVME_ADMIN_ENTRIES);
	if (address.any.sa_family == AF_INET6)
		address.v6.sin6_scope_id = 0; /* Our interface's name means nothing to the host. */
	snprintf(port, sizeof(port), "%hu", address_port(&address));
	text_copy(record->trsvcid, sizeof(record->trsvcid), port);
	text_copy(record->traddr, sizeof(record->traddr), address_host_text(&address).text);
	/* A reliable connection, on any provider, through the RDMA IP connection manager. */
	if (record->trtype == NVME_TRANSPORT_RDMA)
		record->rdma_qptype = record->rdma_prtype = record->rdma_cms = 1;
}

/* False if the host cannot use the subsystem that way. */
static bool describe_subsystem(union nvme_discovery_record *record, const struct export *subsystem,
			       const struct nvme_queue *asking)
{
	struct credentials credentials;

	if (!export_admits(subsystem, &asking->base.peer, asking->controller->hostnqn))
		return false;
	export_credentials(subsystem->catalog, subsystem, &asking->base.peer,
			   asking->controller->hostnqn, &credentials);
	if (record->trtype != NVME_TRANSPORT_TCP && credentials.tls.length)
		return false;
	if (record->trtype == NVME_TRANSPORT_TCP) {
		record->treq = TREQ_NO_FLOW_CONTROL_POSSIBLE |
			       (credentials.tls.length ? TREQ_SECURE_CHANNEL : 0);
		record->tcp_sectype = credentials.tls.length ? SECURITY_TLS_1_3 : 0;
	}
	memcpy(record->subnqn, subsystem->name, sizeof(subsystem->name));
	return true;
}

static uint64_t list_other_servers(struct nvme_request *request, const struct export *subsystem,
				   uint64_t count)
{
	union nvme_discovery_record record;
	struct address address;
	size_t portal_count;
	struct remote_portal *portals = export_remote_portals(subsystem, &portal_count);

	for (size_t i = 0; i < portal_count; i++) {
		bool tcp = portals[i].protocol == PROTOCOL_NVME_TCP;

		if (!portal_address(&portals[i], tcp ? PROTOCOL_NVME_TCP : PROTOCOL_NVME_RDMA,
				    &request->queue->base.peer, &address))
			continue;
		describe_portal(&record, tcp ? NVME_TRANSPORT_TCP : NVME_TRANSPORT_RDMA,
				(uint16_t)(OTHERS_PORTS + 2 * portals[i].group + tcp), address);
		if (describe_subsystem(&record, subsystem, request->queue))
			nvme_log_put(request, ++count * sizeof(record), &record, sizeof(record));
	}
	free(portals);
	return count;
}

uint64_t nvme_discovery_log(struct nvme_request *request)
{
	struct nvme_target *target = nvme_target_of(request->queue);
	union nvme_discovery_record record;
	struct address address;
	uint64_t count = 0;

	pthread_mutex_lock(&target->base.catalog.lock);
	/* Those of the transport that the host asked over come first. */
	for (int own = 1; own >= 0; own--) {
		list_for_each (portal, &target->base.portals, struct portal, link) {
			if (own != (portal->config.carrier ==
				    request->queue->base.portal->config.carrier) ||
			    !address_for(portal, request->queue, &address))
				continue;
			describe_portal(&record,
					portal->config.carrier == OVER_TCP ? NVME_TRANSPORT_TCP
									   : NVME_TRANSPORT_RDMA,
					portal->id, address);
			list_for_each (subsystem, &target->base.catalog.exports, struct export,
				       link) {
				if (describe_subsystem(&record, subsystem, request->queue))
					nvme_log_put(request, ++count * sizeof(record), &record,
						     sizeof(record));
			}
		}
	}
	list_for_each (subsystem, &target->base.catalog.exports, struct export, link)
		count = list_other_servers(request, subsystem, count);
	pthread_mutex_unlock(&target->base.catalog.lock);
	record.header.genctr = to_le64(target->generation);
	record.header.numrec = to_le64(count);
	nvme_log_put(request, 0, &record.header, sizeof(record.header));
	return (count + 1) * sizeof(record);
}
