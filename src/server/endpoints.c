/* A volume's endpoints: its URLs, and the commands that connect to it. */

#include "base/text.h"
#include "net/url.h"
#include "server/reports.h"

static void add_endpoint(json_t *entry, const struct server *server,
			 const struct served_volume *served, enum service service,
			 enum carrier carrier, const struct address *address)
{
	const struct mapping_spec *mapping = &served->spec->mappings[service];
	const char *name = served->exports[service]->name;
	bool numbered = services[service].url_has_number || mapping->grouped;
	struct credentials credentials = { 0 };

	credentials_override(&credentials, server->config->access->credentials);
	credentials_override(&credentials, mapping->access ? mapping->access->credentials : NULL);

	json_t *command = services[service].ops->connect_command(
		&(struct target_endpoint){ name, served->volume, carrier, address, &credentials });

	if (!command)
		return;

	json_array_append_new(json_object_get(entry, "urls"),
			      json_string(url_format(services[service].schemes[carrier], address,
						     name, numbered ? mapping->number : -1)
						  .text));
	json_array_append_new(json_object_get(entry, "commands"), command);
}

static void add_endpoints(json_t *entry, const struct server *server,
			  const struct served_volume *served, struct address address)
{
	for (enum service service = 0; service < SERVICE_COUNT; service++) {
		int port = server->port_numbers[service],
		    verbs_port = server->fixed.services[service].verbs_port;
		const struct {
			enum carrier carrier;
			int port;
		} endpoints[] = { { OVER_RDMA, verbs_port == port ? PORT_NONE : verbs_port },
				  { OVER_RDMA, port },
				  { OVER_TCP, port } };

		for (size_t i = 0; i < ARRAY_SIZE(endpoints); i++) {
			address_set_port(&address, (uint16_t)endpoints[i].port);
			if (served->exports[service] && endpoints[i].port != PORT_NONE &&
			    target_serves(server->targets[service], endpoints[i].carrier, &address))
				add_endpoint(entry, server, served, service, endpoints[i].carrier,
					     &address);
		}
	}
}

static bool worth_showing(const struct address *address)
{
	return !address_is_loopback(address) && !(address->any.sa_family == AF_INET6 &&
						  IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

/* A wildcard stands for the addresses that other machines can use, or else for loopback. */
static void add_wildcard(json_t *entry, const struct server *server,
			 const struct served_volume *served, const struct address *wildcard,
			 const struct address *local, size_t local_count)
{
	bool shown = false;

	for (int loopback = 0; loopback < 2 && !shown; loopback++) {
		for (size_t i = 0; i < local_count; i++) {
			if (!address_covers(wildcard, &local[i]) ||
			    !(loopback ? address_is_loopback(&local[i]) : worth_showing(&local[i])))
				continue;
			add_endpoints(entry, server, served, local[i]);
			shown = true;
		}
	}
}

void endpoints_add(json_t *entry, const struct server *server, const struct served_volume *served,
		   const struct address *local, size_t local_count)
{
	for (size_t i = 0; i < server->config->address_count; i++) {
		const struct address *address = &server->config->addresses[i];

		if (address_is_wildcard(address))
			add_wildcard(entry, server, served, address, local, local_count);
		else
			add_endpoints(entry, server, served, *address);
	}
}

/* False for the URL of a service whose discovery cannot name other servers. */
static bool portal_of(const struct server *server, const struct served_volume *served,
		      const char *text, struct remote_portal *portal)
{
	struct address address;
	struct error err;
	struct url url;
	unsigned listener = 0;

	if (url_parse(&url, text, &err) || !address_parse(&address, url.host))
		return false;
	while (listener + 1 < server->config->address_count &&
	       !address_covers(&server->config->addresses[listener], &address))
		listener++;
	for (int i = 0; i < NAMED_SERVICES; i++) {
		int carrier = text_choice(url.scheme, services[i].schemes, CARRIER_COUNT);

		if (carrier < 0)
			continue;
		*portal = (struct remote_portal){ services[i].ops->protocols[carrier], url.port,
						  .group = export_port(served->exports[i]->export,
								       listener) };
		text_copy(portal->host, sizeof(portal->host), url.host);
		return true;
	}
	return false;
}

void endpoints_announce(struct server *server, const struct served_volume *served)
{
	if (!served->volume || !volume_availability_ops(served->volume))
		return;

	size_t local_count, count = 0;
	struct address *local = address_list_local(&local_count);
	json_t *entry = must(json_pack("{s:[], s:[]}", "urls", "commands")),
	       *urls = json_object_get(entry, "urls");

	endpoints_add(entry, server, served, local, local_count);

	struct remote_portal *portals = NEW_ARRAY(struct remote_portal, json_array_size(urls));

	for (size_t i = 0; i < json_array_size(urls); i++)
		count += portal_of(server, served, json_string_value(json_array_get(urls, i)),
				   &portals[count]);
	volume_availability_ops(served->volume)->announce(served->volume, portals, count);
	json_decref(entry);
	free(portals);
	free(local);
}
