/* Opens each protocol's ports on each address, and says which devices serve RDMA there. */
#include "base/log.h"
#include "server/server.h"

/* One port number of one service. */
struct opening {
	enum service service;
	bool discovery_only;
	unsigned listener;
	struct fabric_listen_params where;
};

static int listen_with(struct server *server, const struct opening *opening, enum carrier carrier,
		       struct error *err)
{
	struct portal_config portal = { carrier, opening->listener, opening->discovery_only,
					opening->where };

	if (!server->fixed.services[opening->service].carried[carrier])
		return 0;
	return target_listen(server->targets[opening->service], &portal, err);
}

static int open_port(struct server *server, struct opening opening, struct error *err)
{
	const struct fixed_config *config = &server->fixed;
	const struct service_config *service = &config->services[opening.service];
	struct fabric_listen_params *where = &opening.where;
	int *number = opening.discovery_only ? &server->discovery_port
					     : &server->port_numbers[opening.service];

	address_set_port(&where->address, (uint16_t)*number);
	if (service->carried[OVER_TCP] || config->fabric.mode != FABRIC_VERBS) {
		if (port_open(&where->port, server->main_loop, &where->address, err))
			return error_prefix(err, opening.discovery_only
							 ? "--discovery-port"
							 : services[opening.service].port_option);
		server->listeners.by_number[opening.listener]
			.ports[opening.discovery_only ? SERVICE_COUNT : opening.service] =
			where->port;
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

/* A service's own port answers discovery too, so the same number is not opened twice. */
static bool needs_discovery_port(const struct server *server, enum service service)
{
	const struct fixed_config *config = &server->fixed;

	return services[service].has_discovery_port && server->discovery_port != PORT_NONE &&
	       (!config->discovery_port ||
		config->discovery_port != config->services[service].port);
}

static int listen_on(struct server *server, unsigned index, const struct address *address,
		     struct error *err)
{
	const struct fixed_config *config = &server->fixed;
	struct opening opening = { .listener = index, .where.address = *address };

	server->listeners.by_number[index].address = *address;

	for (opening.service = 0; opening.service < SERVICE_COUNT; opening.service++)
		if (config_serves(config, opening.service) && open_port(server, opening, err))
			return err->code;
	opening.discovery_only = true;
	for (opening.service = 0; opening.service < SERVICE_COUNT; opening.service++)
		if (needs_discovery_port(server, opening.service) &&
		    open_port(server, opening, err))
			return err->code;
	return 0;
}

static void close_listener(struct server *server, unsigned index)
{
	struct listener *listener = &server->listeners.by_number[index];

	if (!listener->address.any.sa_family)
		return;
	for (int i = 0; i < SERVICE_COUNT; i++)
		target_unlisten(server->targets[i], index);
	for (size_t i = 0; i < ARRAY_SIZE(listener->ports); i++)
		if (listener->ports[i])
			port_close(listener->ports[i]);
	*listener = (struct listener){ 0 };
}

void listeners_close(struct server *server)
{
	for (unsigned i = 0; i < LISTENERS_MAX; i++)
		close_listener(server, i);
}

/* A listener's number is its place in the list, now as after a restart. */
static int relisten(struct server *server, const struct server_config *config, struct error *err)
{
	for (unsigned i = 0; i < LISTENERS_MAX; i++)
		if (i >= config->address_count ||
		    !address_same_host(&server->listeners.by_number[i].address,
				       &config->addresses[i]))
			close_listener(server, i);
	for (unsigned i = 0; i < config->address_count; i++) {
		const struct address *address = &config->addresses[i];
		bool optional = config->ipv6_optional && address->any.sa_family == AF_INET6 &&
				(address_is_loopback(address) || address_is_wildcard(address));
		int code = server->listeners.by_number[i].address.any.sa_family
				   ? 0
				   : listen_on(server, i, address, err);

		if (code)
			close_listener(server, i);
		if (code && !(optional && (code == -EADDRNOTAVAIL || code == -EAFNOSUPPORT)))
			return code;
	}
	return 0;
}

struct relistening {
	struct main_call call;
	const struct server_config *config;
	struct error *err;
	int code;
};

static void relisten_on_main_loop(struct main_call *call)
{
	struct relistening *task = container_of(call, struct relistening, call);
	struct server *server = call->server;
	struct error err;

	task->code = relisten(server, task->config, task->err);
	if (task->code && server->config && relisten(server, server->config, &err))
		log_line("%s", err.text);
	server_main_call_done(call);
}

int listeners_prepare(struct server *server, const struct server_config *config, struct error *err)
{
	struct relistening task = { .config = config, .err = err };

	pthread_mutex_lock(&server->lock);
	server_call_on_main_loop(server, &task.call, relisten_on_main_loop);
	pthread_mutex_unlock(&server->lock);
	return task.code;
}

void listeners_commit(struct server *server)
{
}

void listeners_abort(struct server *server)
{
	listeners_prepare(server, server->config, &(struct error){ 0 });
}
