/* Opens each protocol's ports on each address, and follows the addresses as they come and go. */
#include "base/log.h"
#include "server/offer.h"

/* One port number of one service. */
struct opening {
	enum service service;
	bool discovery_only;
	struct listener *listener;
	struct fabric_listen_params where;
};

static int listen_with(struct server *server, const struct opening *opening, enum carrier carrier,
		       struct error *err)
{
	struct portal_config portal = { carrier, opening->listener->number, opening->discovery_only,
					opening->where, .shut = true };

	if (!server->fixed.services[opening->service].carried[carrier])
		return 0;
	return target_listen(server->targets[opening->service], &portal, err);
}

/* On standby it is the old server's socket if that has one, and it takes no connection yet. */
static int open_socket(struct server *server, struct opening *opening, struct error *err)
{
	struct fabric_listen_params *where = &opening->where;
	int fd = server->offer ? offer_take_socket(server->offer, &where->address) : -1;

	if (fd >= 0)
		where->port = port_adopt(server->main_loop, fd, &where->address);
	else if (port_open(&where->port, server->main_loop, &where->address,
			   server->fixed.fabric.socket.tos, err))
		return err->code;
	opening->listener->is_ip |= fd >= 0; /* Its address can have gone meanwhile. */
	if (server->offer)
		port_hold(where->port, true);
	return 0;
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
		if (open_socket(server, &opening, err))
			return error_prefix(err, opening.discovery_only
							 ? "--discovery-port"
							 : services[opening.service].port_option);
		opening.listener->ports[opening.discovery_only ? SERVICE_COUNT : opening.service] =
			where->port;
		where->address = *port_address(where->port);
		pthread_mutex_lock(&server->lock);
		*number = address_port(&where->address);
		pthread_mutex_unlock(&server->lock);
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

static int open_ports(struct server *server, struct opening opening, struct error *err)
{
	for (opening.service = 0; opening.service < SERVICE_COUNT; opening.service++)
		if (config_serves(&server->fixed, opening.service) &&
		    open_port(server, opening, err))
			return err->code;
	opening.discovery_only = true;
	for (opening.service = 0; opening.service < SERVICE_COUNT; opening.service++)
		if (needs_discovery_port(server, opening.service) &&
		    open_port(server, opening, err))
			return err->code;
	return 0;
}

/* Steps to the next slot that is in use, or from NULL to the first. */
static bool next(struct server *server, struct listener **at)
{
	struct listener *slots = server->listeners.slots;

	for (*at = *at ? *at + 1 : slots; *at < slots + ARRAY_SIZE(server->listeners.slots); ++*at)
		if ((*at)->address.any.sa_family)
			return true;
	return false;
}

static void set_waiting(struct server *server, struct listener *listener, bool waiting)
{
	pthread_mutex_lock(&server->lock);
	listener->waiting = waiting;
	pthread_mutex_unlock(&server->lock);
}

static void unbind(struct server *server, struct listener *listener)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		target_unlisten(server->targets[i], &listener->address);
	for (size_t i = 0; i < ARRAY_SIZE(listener->ports); i++) {
		if (listener->ports[i])
			port_close(listener->ports[i]);
		listener->ports[i] = NULL;
	}
	listener->bound = false;
	set_waiting(server, listener, true);
}

/* A wildcard and IPv4's loopback network do not depend on an interface's addresses. */
static bool comes_and_goes(const struct address *address)
{
	return !address_is_wildcard(address) &&
	       !(address->any.sa_family == AF_INET && address_is_loopback(address));
}

static bool is_absent(const struct address *address)
{
	return comes_and_goes(address) && changes_address_absent(address);
}

/* Binds all of an address's ports or none. It lets no host in yet. */
static int bind_listener(struct server *server, struct listener *listener, struct error *err)
{
	struct opening opening = { .listener = listener, .where.address = listener->address };

	listener->is_ip = !is_absent(&listener->address);
	/* An address that has just come can be ahead of its RDMA device. */
	opening.where.device_may_follow = listener->waiting && listener->is_ip;
	if (open_ports(server, opening, err)) {
		unbind(server, listener);
		return err->code;
	}
	listener->bound = true;
	set_waiting(server, listener, false);
	return 0;
}

static bool failed_for_absence(const struct listener *listener, int code)
{
	return comes_and_goes(&listener->address) &&
	       (code == -EADDRNOTAVAIL || (code == -ENODEV && !listener->is_ip));
}

static void admit_hosts(struct server *server, const struct listener *listener)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		target_set_listener(server->targets[i], &listener->address, listener->number,
				    listener->role == LISTENER_KEPT && !listener->waiting);
}

static void release(struct server *server, struct listener *listener)
{
	unbind(server, listener);
	pthread_mutex_lock(&server->lock);
	*listener = (struct listener){ 0 };
	pthread_mutex_unlock(&server->lock);
}

static void log_waiting(const struct listener *listener)
{
	log_line("%s: waiting for this address, which the machine does not have (ip address shows "
		 "those that it has)",
		 address_host_text(&listener->address).text);
}

/* The sockets of an address that goes stay bound, and work again when it is back. */
static void catch_up(struct server *server, struct listener *listener)
{
	bool waited = listener->waiting;
	struct error err;

	if (listener->bound)
		set_waiting(server, listener, listener->is_ip && is_absent(&listener->address));
	else if (bind_listener(server, listener, &err) && !failed_for_absence(listener, err.code))
		log_limited("%s; a reload tries again", err.text);
	if (listener->waiting == waited)
		return;
	admit_hosts(server, listener);
	if (listener->waiting)
		log_waiting(listener);
	else
		log_news("%s: listening", address_host_text(&listener->address).text);
}

static void addresses_changed(struct changes *changes)
{
	struct server *server = container_of(changes, struct server, listeners.changes);

	for (struct listener *listener = NULL; next(server, &listener);)
		if (listener->role != LISTENER_LEAVING)
			catch_up(server, listener);
}

void listeners_close(struct server *server)
{
	if (server->listeners.following)
		changes_stop(&server->listeners.changes);
	server->listeners.following = false;
	for (struct listener *listener = NULL; next(server, &listener);)
		release(server, listener);
}

static const struct listener *find(const struct server *server, const struct address *address)
{
	const struct listener *slots = server->listeners.slots;

	for (size_t i = 0; i < ARRAY_SIZE(server->listeners.slots); i++)
		if (address_same_host(&slots[i].address, address))
			return &slots[i];
	return NULL;
}

/* Ends a change: the listeners with the role `dropped` go, and the others take hosts. */
static void settle(struct server *server, unsigned dropped)
{
	for (struct listener *listener = NULL; next(server, &listener);)
		if (listener->role == dropped)
			release(server, listener);
	for (struct listener *listener = NULL; next(server, &listener);) {
		if (dropped == LISTENER_LEAVING)
			listener->number = listener->next_number;
		listener->role = LISTENER_KEPT;
		catch_up(server, listener);
		admit_hosts(server, listener);
	}
}

/* The kernel does not let a wildcard and an address behind it listen on the same port. */
static bool in_the_way(const struct listener *listener, const struct address *address)
{
	return listener->role == LISTENER_LEAVING && (address_covers(&listener->address, address) ||
						      address_covers(address, &listener->address));
}

static bool displaces(struct server *server, const struct address *address)
{
	for (struct listener *listener = NULL; next(server, &listener);)
		if (in_the_way(listener, address))
			return true;
	return false;
}

/* A machine without IPv6 lacks the address that 'localhost' or '*' implies. */
static bool is_optional(const struct server_config *config, const struct address *address)
{
	return config->ipv6_optional && address->any.sa_family == AF_INET6 &&
	       (address_is_loopback(address) || address_is_wildcard(address));
}

static int add(struct server *server, const struct server_config *config, size_t index,
	       struct error *err)
{
	const struct address *address = &config->addresses[index];
	struct listeners *listeners = &server->listeners;
	struct listener *listener = listeners->slots;
	unsigned number = config->listener_numbers[index];

	/* This comes before the bind, so that no announcement is missed. */
	if (!listeners->following && comes_and_goes(address) && !is_optional(config, address)) {
		changes_start(&listeners->changes, server->main_loop, addresses_changed);
		listeners->following = true;
	}
	for (struct listener *old = NULL; next(server, &old);)
		if (in_the_way(old, address))
			unbind(server, old);
	while (listener->address.any.sa_family)
		listener++;
	pthread_mutex_lock(&server->lock);
	*listener = (struct listener){ *address, .number = number, .next_number = number,
				       .role = LISTENER_ARRIVING };
	pthread_mutex_unlock(&server->lock);

	int code = bind_listener(server, listener, err);

	if (is_optional(config, address) && (code == -EADDRNOTAVAIL || code == -EAFNOSUPPORT)) {
		release(server, listener);
		return 0;
	}
	return !listeners->started && failed_for_absence(listener, code) ? 0 : code;
}

static void mark_leaving(struct server *server, const struct server_config *config)
{
	for (struct listener *listener = NULL; next(server, &listener);) {
		listener->role = LISTENER_LEAVING;
		for (size_t i = 0; i < config->address_count; i++) {
			if (address_same_host(&listener->address, &config->addresses[i])) {
				listener->role = LISTENER_KEPT;
				listener->next_number = config->listener_numbers[i];
			}
		}
	}
}

static int prepare(struct server *server, const struct server_config *config, struct error *err)
{
	bool any_bound = false;

	mark_leaving(server, config);
	/* Those that need an old socket closed come last, so that most failures close none. */
	for (int displacing = 0; displacing < 2; displacing++)
		for (size_t i = 0; i < config->address_count; i++)
			if (!find(server, &config->addresses[i]) &&
			    (displacing || !displaces(server, &config->addresses[i])) &&
			    add(server, config, i, err))
				return err->code;
	for (struct listener *listener = NULL; next(server, &listener);)
		any_bound |= listener->bound;
	/* On a command line, that is a typing mistake. `err` has the last address's failure. */
	if (!server->listeners.started && !server->offer && !any_bound && !config->path &&
	    err->code)
		return err->code;
	for (struct listener *listener = NULL; next(server, &listener);) {
		if (listener->role == LISTENER_ARRIVING && listener->waiting)
			log_waiting(listener);
		admit_hosts(server, listener);
	}
	return 0;
}

struct preparation {
	struct main_call call;
	const struct server_config *config;
	struct error error;
	int code;
};

static void prepare_on_main_loop(struct main_call *call)
{
	struct preparation *task = container_of(call, struct preparation, call);

	task->code = prepare(call->server, task->config, &task->error);
	if (task->code)
		settle(call->server, LISTENER_ARRIVING);
	server_main_call_done(call);
}

int listeners_prepare(struct server *server, const struct server_config *config, struct error *err)
{
	struct preparation task = { .config = config };

	server_call_on_main_loop(server, &task.call, prepare_on_main_loop);
	if (task.code)
		*err = task.error;
	return task.code;
}

static void commit_on_main_loop(struct main_call *call)
{
	settle(call->server, LISTENER_LEAVING);
	call->server->listeners.started = true;
	server_main_call_done(call);
}

void listeners_commit(struct server *server)
{
	server_call_on_main_loop(server, &(struct main_call){ 0 }, commit_on_main_loop);
}

static void abort_on_main_loop(struct main_call *call)
{
	settle(call->server, LISTENER_ARRIVING);
	server_main_call_done(call);
}

void listeners_abort(struct server *server)
{
	server_call_on_main_loop(server, &(struct main_call){ 0 }, abort_on_main_loop);
}

bool listeners_wait_for(const struct server *server, const struct address *address)
{
	const struct listener *listener = find(server, address);

	return listener && listener->waiting;
}

json_t *listeners_report(struct server *server)
{
	const struct server_config *config = server->config;
	json_t *report = json_array();

	for (size_t i = 0; config && i < config->address_count; i++) {
		const struct listener *listener = find(server, &config->addresses[i]);

		if (listener)
			json_array_append_new(
				report,
				must(json_pack("{s:s, s:i, s:s}", "address",
					       address_host_text(&listener->address).text,
					       "port_group", config->listener_numbers[i] + 1,
					       "state",
					       listener->waiting ? "waiting" : "listening")));
	}
	return report;
}
