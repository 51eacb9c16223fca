/* A volume's endpoints, and what is made from them: URLs, commands and other servers' portals. */

#include "base/text.h"
#include "net/url.h"
#include "server/reports.h"

/* One way for a host to reach a volume. */
struct endpoint {
	enum service service;
	enum carrier carrier;
	struct address address;
	unsigned listener;
	bool waiting; /* The machine does not have the address at the moment. */
};

struct endpoints {
	const struct server *server;
	const struct served_volume *served;
	struct endpoint *items;
	size_t count;
};

/* What a device will serve at an address that has yet to come is not known, so it is left out. */
static bool is_served(const struct server *server, const struct endpoint *endpoint)
{
	int port = address_port(&endpoint->address);

	if (!endpoint->waiting)
		return target_serves(server->targets[endpoint->service], endpoint->carrier,
				     &endpoint->address);
	return server->fixed.services[endpoint->service].carried[endpoint->carrier] && port &&
	       port == server->port_numbers[endpoint->service];
}

static void add_port(struct endpoints *list, struct endpoint endpoint, enum carrier carrier,
		     int port)
{
	endpoint.carrier = carrier;
	address_set_port(&endpoint.address, (uint16_t)port);
	if (port == PORT_NONE || !is_served(list->server, &endpoint))
		return;
	endpoint.address = advertised_for(&list->server->fixed.advertised, &endpoint.address);
	list->items = must(reallocarray(list->items, list->count + 1, sizeof(endpoint)));
	list->items[list->count++] = endpoint;
}

static void add_address(struct endpoints *list, struct endpoint at)
{
	/* An advertised address stands for the first, and hosts cannot reach the others. */
	if (list->count && advertised_has_address(&list->server->fixed.advertised))
		return;
	for (at.service = 0; at.service < SERVICE_COUNT; at.service++) {
		int port = list->server->port_numbers[at.service],
		    verbs_port = list->server->fixed.services[at.service].verbs_port;

		if (!list->served->exports[at.service])
			continue;
		if (verbs_port != port)
			add_port(list, at, OVER_RDMA, verbs_port);
		add_port(list, at, OVER_RDMA, port);
		add_port(list, at, OVER_TCP, port);
	}
}

static bool worth_showing(const struct address *address)
{
	return !address_is_loopback(address) && !(address->any.sa_family == AF_INET6 &&
						  IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

/* A wildcard stands for the addresses that other machines can use, or else for loopback. */
static void add_wildcard(struct endpoints *list, struct endpoint at, const struct address *local,
			 size_t local_count)
{
	struct address wildcard = at.address;
	bool shown = false;

	for (int loopback = 0; loopback < 2 && !shown; loopback++) {
		for (size_t i = 0; i < local_count; i++) {
			if (!address_covers(&wildcard, &local[i]) ||
			    !(loopback ? address_is_loopback(&local[i]) : worth_showing(&local[i])))
				continue;
			at.address = local[i];
			add_address(list, at);
			shown = true;
		}
	}
}

/* The caller holds server->lock, and frees `items`. */
static struct endpoints list_endpoints(const struct server *server,
				       const struct served_volume *served,
				       const struct address *local, size_t local_count)
{
	const struct server_config *config = server->config;
	struct endpoints list = { .server = server, .served = served };

	for (size_t i = 0; i < config->address_count; i++) {
		struct endpoint at = { .address = config->addresses[i],
				       .listener = config->listener_numbers[i],
				       .waiting =
					       listeners_wait_for(server, &config->addresses[i]) };

		if (address_is_wildcard(&at.address))
			add_wildcard(&list, at, local, local_count);
		else
			add_address(&list, at);
	}
	return list;
}

/* NULL if no host can use the endpoint with the volume's secrets. */
static json_t *command_of(const struct endpoints *list, const struct endpoint *endpoint)
{
	const struct served_volume *served = list->served;
	const struct access_list *own = served->spec->mappings[endpoint->service].access;
	struct credentials credentials = { 0 };

	credentials_override(&credentials, list->server->config->access->credentials);
	credentials_override(&credentials, own ? own->credentials : NULL);
	return services[endpoint->service].ops->connect_command(
		&(struct target_endpoint){ served->exports[endpoint->service]->name, served->volume,
					   endpoint->carrier, &endpoint->address, &credentials });
}

static struct url_text url_of(const struct served_volume *served, const struct endpoint *endpoint)
{
	const struct service_kind *kind = &services[endpoint->service];
	const struct mapping_spec *mapping = &served->spec->mappings[endpoint->service];

	return url_format(kind->schemes[endpoint->carrier], &endpoint->address,
			  served->exports[endpoint->service]->name,
			  kind->url_has_number || mapping->grouped ? mapping->number : -1);
}

static struct remote_portal portal_of(const struct served_volume *served,
				      const struct endpoint *endpoint)
{
	struct remote_portal portal = {
		.protocol = services[endpoint->service].ops->protocols[endpoint->carrier],
		.port = address_port(&endpoint->address),
		.group =
			export_port(served->exports[endpoint->service]->export, endpoint->listener),
	};

	text_copy(portal.host, sizeof(portal.host), address_host_text(&endpoint->address).text);
	return portal;
}

static json_t *describe_portal(const struct endpoint *endpoint)
{
	return must(json_pack("{s:s, s:s, s:i}", "protocol",
			      services[endpoint->service].protocols[endpoint->carrier], "address",
			      address_host_text(&endpoint->address).text, "port",
			      address_port(&endpoint->address)));
}

void endpoints_add(json_t *entry, const struct server *server, const struct served_volume *served,
		   const struct address *local, size_t local_count)
{
	struct endpoints list = list_endpoints(server, served, local, local_count);

	for (size_t i = 0; i < list.count; i++) {
		json_t *command = list.items[i].waiting ? NULL : command_of(&list, &list.items[i]);

		if (!command)
			continue;
		json_array_append_new(json_object_get(entry, "urls"),
				      json_string(url_of(served, &list.items[i]).text));
		json_array_append_new(json_object_get(entry, "commands"), command);
		if (json_object_get(entry, "portals"))
			json_array_append_new(json_object_get(entry, "portals"),
					      describe_portal(&list.items[i]));
	}
	free(list.items);
}

/* An address that is waited for is announced too, since nothing announces it when it comes. */
void endpoints_announce(struct server *server, const struct served_volume *served)
{
	if (!served->volume || !volume_availability_ops(served->volume))
		return;

	size_t local_count, count = 0;
	struct address *local = address_list_local(&local_count);

	pthread_mutex_lock(&server->lock);

	struct endpoints list = list_endpoints(server, served, local, local_count);
	struct remote_portal *portals = NEW_ARRAY(struct remote_portal, list.count);

	for (size_t i = 0; i < list.count; i++) {
		json_t *command = command_of(&list, &list.items[i]);

		/* Only the named services have a discovery that can name other servers. */
		if (command && list.items[i].service < NAMED_SERVICES)
			portals[count++] = portal_of(served, &list.items[i]);
		json_decref(command);
	}
	pthread_mutex_unlock(&server->lock);
	volume_announce_portals(served->volume, portals, count);
	free(list.items);
	free(portals);
	free(local);
}
