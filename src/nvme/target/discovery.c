/*
 * The discovery log (Fabrics 1.1 section 5.3): every subsystem, at every address where this host
 * can reach it.
 *
 * Reading the header takes a snapshot of the portals and of the subsystems that admit the host, and
 * the records are written from that as they are asked for. A host reads the header again at the
 * end, and starts over if the generation counter has moved.
 */
#include <stdio.h>

#include "base/text.h"
#include "export/walk.h"
#include "nvme/target/core.h"

#define TREQ_NO_FLOW_CONTROL_POSSIBLE 0x04
#define TREQ_SECURE_CHANNEL 0x01
#define SECURITY_TLS_1_3 2
#define REMOTE_PORT_IDS 0x8000
#define RECORD_BYTES sizeof(union nvme_discovery_record)

struct listed_port {
	enum carrier carrier;
	uint16_t id;
	struct address address;
};

struct listed_subsystem {
	struct export *export;
	bool needs_tls;
};

struct listed_remote {
	struct listed_port port;
	struct listed_subsystem subsystem;
};

struct array {
	void *items;
	size_t count, room;
};

/* Belongs to its controller. The records are each port's subsystems, and then the remote ones. */
struct nvme_discovery_log {
	struct catalog_walk walk;
	struct list waiting; /* The requests that wait for the walk. Empty when there is none. */
	uint64_t generation;
	struct array ports;
	struct array
		subsystems[CARRIER_COUNT]; /* TCP's has them all, and holds their references. */
	struct array remotes;
};

static void append(struct array *array, const void *item, size_t size)
{
	if (array->count == array->room) {
		array->room = 2 * array->room + 4;
		array->items = must(reallocarray(array->items, array->room, size));
	}
	memcpy((uint8_t *)array->items + array->count++ * size, item, size);
}

static void clear(struct nvme_discovery_log *log)
{
	const struct listed_subsystem *held = log->subsystems[OVER_TCP].items;

	while (log->subsystems[OVER_TCP].count)
		export_drop(held[--log->subsystems[OVER_TCP].count].export);
	log->ports.count = log->subsystems[OVER_RDMA].count = log->remotes.count = 0;
}

void nvme_discovery_log_free(struct nvme_discovery_log *log)
{
	if (!log)
		return;
	clear(log);
	free(log->ports.items);
	free(log->subsystems[OVER_TCP].items);
	free(log->subsystems[OVER_RDMA].items);
	free(log->remotes.items);
	free(log);
}

/* A wildcard stands for the address that the host has just reached us at. */
static bool address_for(const struct portal *portal, const struct target_conn *asking,
			struct address *address)
{
	const struct address *listening = &portal->config.where.address;

	*address = address_is_wildcard(listening) ? asking->local : *listening;
	address_set_port(address, address_port(listening));
	if (address_is_loopback(address) && !address_is_loopback(&asking->peer))
		return false;
	if (!portal_serves(portal, address))
		return false;

	/* One advertised address can stand for only one of the server's. */
	const struct advertised *advertised = &portal->target->config.advertised;
	bool is_used = address_same_host(address, &asking->local);

	*address = advertised_for(advertised, address);
	return is_used || !advertised_has_address(advertised);
}

/* Those of the carrier that the host asked over come first. */
static void list_ports(struct nvme_discovery_log *log, const struct nvme_queue *queue)
{
	struct nvme_target *target = nvme_target_of(queue);

	pthread_mutex_lock(&target->base.lock);
	log->generation = target->generation + portal_changes();
	for (int own = 1; own >= 0; own--) {
		list_for_each (portal, &target->base.portals, struct portal, link) {
			struct listed_port port = { .carrier = portal->config.carrier,
						    .id = portal->id };

			if (own == (port.carrier == queue->base.portal->config.carrier) &&
			    address_for(portal, &queue->base, &port.address))
				append(&log->ports, &port, sizeof(port));
		}
	}
	pthread_mutex_unlock(&target->base.lock);
}

static void list_other_servers(struct nvme_discovery_log *log, struct listed_subsystem subsystem)
{
	size_t count;
	struct remote_portal *portals = export_remote_portals(subsystem.export, &count);

	for (size_t i = 0; i < count; i++) {
		bool tcp = portals[i].protocol == PROTOCOL_NVME_TCP;
		struct listed_remote remote = {
			.port.carrier = tcp ? OVER_TCP : OVER_RDMA,
			.port.id = (uint16_t)(REMOTE_PORT_IDS + 2 * portals[i].group + tcp),
			.subsystem = subsystem,
		};

		if ((tcp || !subsystem.needs_tls) &&
		    remote_portal_address(&portals[i], tcp ? PROTOCOL_NVME_TCP : PROTOCOL_NVME_RDMA,
					  log->walk.peer, &remote.port.address))
			append(&log->remotes, &remote, sizeof(remote));
	}
	free(portals);
}

static void list_subsystem(struct catalog_walk *walk, struct export *export)
{
	struct nvme_discovery_log *log = container_of(walk, struct nvme_discovery_log, walk);
	struct credentials credentials;

	export_credentials(export->catalog, export, walk->peer, walk->host, &credentials);

	struct listed_subsystem subsystem = { export, credentials.tls.length };

	export_hold(export);
	append(&log->subsystems[OVER_TCP], &subsystem, sizeof(subsystem));
	if (!subsystem.needs_tls)
		append(&log->subsystems[OVER_RDMA], &subsystem, sizeof(subsystem));
	list_other_servers(log, subsystem);
}

static void describe(union nvme_discovery_record *record, const struct listed_port *port,
		     const struct listed_subsystem *subsystem)
{
	struct address address = port->address;

	memset(record, 0, sizeof(*record));
	record->trtype = port->carrier == OVER_TCP ? NVME_TRANSPORT_TCP : NVME_TRANSPORT_RDMA;
	record->adrfam = address.any.sa_family == AF_INET6 ? NVME_FAMILY_IPV6 : NVME_FAMILY_IPV4;
	record->subtype = NVME_SUBTYPE_NVM;
	record->treq =
		TREQ_NO_FLOW_CONTROL_POSSIBLE | (subsystem->needs_tls ? TREQ_SECURE_CHANNEL : 0);
	record->portid = to_le16(port->id);
	record->cntlid = to_le16(NVME_ANY_CONTROLLER);
	record->asqsz = to_le16(NVME_ADMIN_ENTRIES);
	if (address.any.sa_family == AF_INET6)
		address.v6.sin6_scope_id = 0; /* Our interface's name means nothing to the host. */
	snprintf(record->trsvcid, sizeof(record->trsvcid), "%hu", address_port(&address));
	text_copy(record->traddr, sizeof(record->traddr), address_host_text(&address).text);
	memcpy(record->subnqn, subsystem->export->name, sizeof(subsystem->export->name));
	/* A reliable connection, on any provider, through the RDMA IP connection manager. */
	if (port->carrier == OVER_RDMA)
		record->rdma_qptype = record->rdma_prtype = record->rdma_cms = 1;
	else if (subsystem->needs_tls)
		record->tcp_sectype = SECURITY_TLS_1_3;
}

static uint64_t entry_count(const struct nvme_discovery_log *log)
{
	const struct listed_port *ports = log->ports.items;
	uint64_t count = log->remotes.count;

	for (size_t i = 0; i < log->ports.count; i++)
		count += log->subsystems[ports[i].carrier].count;
	return count;
}

/* `index` is below entry_count(). */
static void describe_entry(union nvme_discovery_record *record,
			   const struct nvme_discovery_log *log, uint64_t index)
{
	const struct listed_port *ports = log->ports.items;
	const struct listed_remote *remotes = log->remotes.items;

	for (size_t i = 0; i < log->ports.count; i++) {
		const struct array *subsystems = &log->subsystems[ports[i].carrier];

		if (index < subsystems->count) {
			describe(record, &ports[i],
				 (const struct listed_subsystem *)subsystems->items + index);
			return;
		}
		index -= subsystems->count;
	}
	describe(record, &remotes[index].port, &remotes[index].subsystem);
}

/* The header takes the place of one record, so entry n is record n + 1. */
static void answer(struct nvme_request *request, const struct nvme_discovery_log *log)
{
	uint64_t offset = from_le64(request->command.log.offset), count = entry_count(log);
	union nvme_discovery_record record;

	for (uint64_t at = offset / RECORD_BYTES;
	     at <= count && at * RECORD_BYTES < offset + request->length; at++) {
		if (at) {
			describe_entry(&record, log, at - 1);
		} else {
			memset(&record, 0, sizeof(record));
			record.header.genctr = to_le64(log->generation);
			record.header.numrec = to_le64(count);
		}
		nvme_log_put(request, at * RECORD_BYTES, &record, sizeof(record));
	}
	nvme_log_complete(request, (count + 1) * RECORD_BYTES);
}

static void listed(struct catalog_walk *walk)
{
	struct nvme_discovery_log *log = container_of(walk, struct nvme_discovery_log, walk);
	struct nvme_work *work;

	while ((work = list_pop(&log->waiting, struct nvme_work, awaiting_discovery)))
		answer(work->request, log);
}

void nvme_discovery_log_read(struct nvme_request *request)
{
	struct nvme_queue *queue = request->queue;
	struct nvme_controller *controller = queue->controller;
	struct nvme_discovery_log *log = controller->discovery_log;

	if (!log) {
		log = controller->discovery_log = NEW(struct nvme_discovery_log);
		log->walk = (struct catalog_walk){ queue->base.loop, &queue->base.peer,
						   controller->hostnqn, list_subsystem,
						   .done = listed };
		list_init(&log->waiting);
	} else if (list_empty(&log->waiting) &&
		   from_le64(request->command.log.offset) >= RECORD_BYTES) {
		answer(request, log);
		return;
	}

	bool walking = !list_empty(&log->waiting);

	list_append(&log->waiting, &nvme_request_work(request, 0)->awaiting_discovery);
	if (walking)
		return;
	clear(log);
	list_ports(log, queue);
	catalog_walk_start(&log->walk, &queue->base.target->catalog);
}
