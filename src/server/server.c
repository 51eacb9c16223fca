#include "server/server.h"

#include <stdio.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"

/* Hosts store NQNs, so this never changes. */
#define NQN_PREFIX "nqn.2026-12.ferry:"
#define NQN_ID_BYTES 6
#define DRAIN_POLL_MS 2
#define DRAIN_PATIENCE_NS (5 * NS_PER_S)

static void raise_limit(int resource)
{
	struct rlimit limit;

	if (getrlimit(resource, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(resource, &limit);
	}
}

static int open_volumes(struct server *server, struct error *err)
{
	const struct server_config *config = server->config;

	server->volumes = NEW_ARRAY(struct served_volume, config->volume_count);
	for (size_t i = 0; i < config->volume_count; i++) {
		struct served_volume *served = &server->volumes[i];
		struct volume_config wanted = config->each;
		char id[2 * NQN_ID_BYTES + 1];

		text_copy(wanted.name, sizeof(wanted.name), config->volumes[i].name);
		wanted.source = served->source = config->volumes[i].source;
		if (volume_open(&served->volume, &wanted, err))
			return err->code;
		server->volume_count++;
		served->nsid = config->one_subsystem ? (uint32_t)i + 1 : 1;
		text_hex(id, served->volume->identity.uuid, NQN_ID_BYTES);
		if (*config->nqn)
			text_copy(served->nqn, sizeof(served->nqn), config->nqn);
		else
			snprintf(served->nqn, sizeof(served->nqn), NQN_PREFIX "%s-%s", wanted.name,
				 id);
	}
	return 0;
}

static void add_subsystems(struct server *server)
{
	struct volume **volumes = NEW_ARRAY(struct volume *, server->volume_count);
	size_t each = server->config->one_subsystem ? server->volume_count : 1;

	for (size_t i = 0; i < server->volume_count; i++)
		volumes[i] = server->volumes[i].volume;
	for (size_t i = 0; i < server->volume_count; i += each)
		nvme_target_add_subsystem(server->nvme, server->volumes[i].nqn, &volumes[i], each);
	free(volumes);
}

static int listen_for_nvme(struct server *server, struct address address, bool discovery_only,
			   struct error *err)
{
	const struct server_config *config = server->config;
	int *number = discovery_only ? &server->discovery_port : &server->nvme_port;
	bool rdma = config->protocols[PROTOCOL_NVME_RDMA],
	     tcp = config->protocols[PROTOCOL_NVME_TCP];
	struct nvme_listen_config listen = { .discovery_only = discovery_only };

	address_set_port(&address, (uint16_t)*number);
	if (tcp || config->fabric.mode != FABRIC_VERBS) {
		if (port_open(&listen.where.port, server->home, &address, err))
			return error_prefix(err,
					    discovery_only ? "--discovery-port" : "--nvme-port");
		server->ports[server->port_count++] = listen.where.port;
		address = *port_address(listen.where.port);
		*number = address_port(&address);
	}
	listen.where.address = address;

	bool verbs_apart =
		config->verbs_port != PORT_NONE && config->verbs_port != server->nvme_port;
	if (verbs_apart && !discovery_only)
		listen.where.devices = FABRIC_NO_DEVICES;
	else if (config->fabric.mode == FABRIC_VERBS && !discovery_only)
		listen.where.devices = FABRIC_ALL_DEVICES;
	else
		listen.where.devices = FABRIC_DEVICES_BESIDE_TCP;
	listen.trtype = NVME_TRANSPORT_RDMA;
	if (rdma && nvme_target_listen(server->nvme, &listen, err))
		return err->code;
	listen.trtype = NVME_TRANSPORT_TCP;
	if (tcp && nvme_target_listen(server->nvme, &listen, err))
		return err->code;
	if (!rdma || !verbs_apart || discovery_only)
		return 0;

	listen = (struct nvme_listen_config){
		.trtype = NVME_TRANSPORT_RDMA,
		.where = { .address = address, .devices = FABRIC_ALL_DEVICES },
	};
	address_set_port(&listen.where.address, (uint16_t)config->verbs_port);
	return nvme_target_listen(server->nvme, &listen, err);
}

static int listen_everywhere(struct server *server, struct error *err)
{
	const struct server_config *config = server->config;
	bool discovery = config->discovery_port != PORT_NONE &&
			 (!config->discovery_port || config->discovery_port != config->nvme_port);

	server->ports = NEW_ARRAY(struct port *, 2 * config->address_count);
	for (size_t i = 0; i < config->address_count; i++) {
		const struct address *address = &config->addresses[i];
		bool optional = config->ipv6_optional && address->any.sa_family == AF_INET6 &&
				(address_is_loopback(address) || address_is_wildcard(address));
		int code = listen_for_nvme(server, *address, false, err);

		if (!code && discovery)
			code = listen_for_nvme(server, *address, true, err);
		if (code && !(optional && (code == -EADDRNOTAVAIL || code == -EAFNOSUPPORT)))
			return code;
	}
	return 0;
}

int server_start(struct server *server, const struct server_config *config, struct error *err)
{
	*server = (struct server){
		.config = config,
		.nvme_port = config->nvme_port,
		.discovery_port = config->discovery_port,
	};
	raise_limit(RLIMIT_NOFILE);
	raise_limit(RLIMIT_MEMLOCK);
	if (open_volumes(server, err) || loop_create(&server->home, err))
		return err->code;
	server->crew = crew_create(server->home, config->threads);
	server->fabric = fabric_create(server->home, server->crew, &config->fabric);
	server->nvme = nvme_target_create(server->crew, server->fabric, &config->access);
	add_subsystems(server);
	if (listen_everywhere(server, err))
		return err->code;
	ring_available(); /* So that a refusal is logged now, and not in the middle of I/O. */
	return 0;
}

static void drain(struct server *server)
{
	uint64_t complain_ns = sys->now_ns() + DRAIN_PATIENCE_NS;

	nvme_target_stop(server->nvme);
	for (size_t i = 0; i < server->port_count; i++)
		port_close(server->ports[i]);
	while (!nvme_target_idle(server->nvme) || !fabric_idle(server->fabric)) {
		loop_turn(server->home, DRAIN_POLL_MS);
		if (server->home->now_ns > complain_ns) {
			log_line(
				"still waiting for storage to finish its I/O; a second signal ends "
				"ferry without a flush");
			complain_ns = UINT64_MAX;
		}
	}
	crew_destroy(server->crew);
	nvme_target_destroy(server->nvme);
	fabric_destroy(server->fabric);
	loop_destroy(server->home);
}

int server_stop(struct server *server)
{
	int code = 0;

	if (server->home)
		drain(server);
	for (size_t i = 0; i < server->volume_count; i++) {
		int flushed = volume_close(server->volumes[i].volume);

		code = code ? code : flushed;
	}
	free(server->volumes);
	free(server->ports);
	return code;
}
