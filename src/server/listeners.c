/* Opens each protocol's ports on each address, and says which devices serve RDMA there. */
#include "server/server.h"

/* One port number of one service. */
struct opening {
	enum service service;
	bool discovery_only;
	unsigned listener;
	struct fabric_listen_params where;
};

static int listen_with(struct server *server, const struct opening *opening, bool rdma,
		       struct error *err)
{
	if (!server->config->services[opening->service].carried[rdma])
		return 0;
	if (opening->service == SERVICE_RNBD)
		return rtrs_server_listen(&server->rnbd.rtrs, &opening->where, err);
	if (opening->service == SERVICE_ISCSI)
		return iscsi_target_listen(
			server->iscsi,
			&(struct iscsi_listen_config){ rdma, opening->listener, opening->where },
			err);
	return nvme_target_listen(
		server->nvme,
		&(struct nvme_listen_config){ rdma ? NVME_TRANSPORT_RDMA : NVME_TRANSPORT_TCP,
					      opening->discovery_only, opening->listener,
					      opening->where },
		err);
}

static int open_port(struct server *server, struct opening opening, struct error *err)
{
	const struct server_config *config = server->config;
	const struct service_config *service = &config->services[opening.service];
	struct fabric_listen_params *where = &opening.where;
	int *number = opening.discovery_only ? &server->discovery_port
					     : &server->port_numbers[opening.service];

	address_set_port(&where->address, (uint16_t)*number);
	if (service->carried[OVER_TCP] || config->fabric.mode != FABRIC_VERBS) {
		if (port_open(&where->port, server->home, &where->address, err))
			return error_prefix(err, opening.discovery_only
							 ? "--discovery-port"
							 : services[opening.service].port_option);
		server->ports[server->port_count++] = where->port;
		where->address = *port_address(where->port);
		*number = address_port(&where->address);
	}

	bool verbs_apart = !opening.discovery_only && service->verbs_port != PORT_NONE &&
			   service->verbs_port != *number;
	if (verbs_apart)
		where->devices = FABRIC_NO_DEVICES;
	else if (config->fabric.mode == FABRIC_VERBS && !opening.discovery_only)
		where->devices = FABRIC_ALL_DEVICES;
	else
		where->devices = FABRIC_DEVICES_BESIDE_TCP;
	if (listen_with(server, &opening, OVER_RDMA, err) ||
	    listen_with(server, &opening, OVER_TCP, err))
		return err->code;
	if (!verbs_apart)
		return 0;
	where->port = NULL;
	where->devices = FABRIC_ALL_DEVICES;
	address_set_port(&where->address, (uint16_t)service->verbs_port);
	return listen_with(server, &opening, OVER_RDMA, err);
}

static int listen_on(struct server *server, size_t index, struct error *err)
{
	const struct server_config *config = server->config;
	struct opening opening = { .listener = (unsigned)index,
				   .where.address = config->addresses[index] };

	for (opening.service = 0; opening.service < SERVICE_COUNT; opening.service++)
		if (config_serves(config, opening.service) && open_port(server, opening, err))
			return err->code;
	if (server->discovery_port == PORT_NONE ||
	    (config->discovery_port &&
	     config->discovery_port == config->services[SERVICE_NVME].port))
		return 0;
	opening.service = SERVICE_NVME;
	opening.discovery_only = true;
	return open_port(server, opening, err);
}

int server_listen(struct server *server, struct error *err)
{
	const struct server_config *config = server->config;

	for (int i = 0; i < SERVICE_COUNT; i++)
		server->port_numbers[i] =
			config_serves(config, i) ? config->services[i].port : PORT_NONE;
	server->discovery_port =
		config_serves(config, SERVICE_NVME) ? config->discovery_port : PORT_NONE;
	server->ports = NEW_ARRAY(struct port *, (SERVICE_COUNT + 1) * config->address_count);
	for (size_t i = 0; i < config->address_count; i++) {
		const struct address *address = &config->addresses[i];
		bool optional = config->ipv6_optional && address->any.sa_family == AF_INET6 &&
				(address_is_loopback(address) || address_is_wildcard(address));
		int code = listen_on(server, i, err);

		if (code && !(optional && (code == -EADDRNOTAVAIL || code == -EAFNOSUPPORT)))
			return code;
	}
	return 0;
}

bool server_serves(const struct server *server, enum service service, bool rdma,
		   const struct address *address)
{
	if (service == SERVICE_RNBD)
		return rdma && rtrs_server_serves(&server->rnbd.rtrs, address);
	if (service == SERVICE_ISCSI)
		return iscsi_target_serves(server->iscsi, rdma, address);
	return nvme_target_serves(server->nvme, rdma ? NVME_TRANSPORT_RDMA : NVME_TRANSPORT_TCP,
				  address);
}
