/* The ways to a volume: its URLs, and the commands that connect to it. */
#include <stdio.h>

#include "base/text.h"
#include "net/url.h"
#include "server/reports.h"

struct word {
	char text[4 * CHAP_TEXT_BYTES + 3];
};

static struct word quoted(const char *text)
{
	struct word word;

	text_shell_word(word.text, sizeof(word.text), text);
	return word;
}

/* Like the next, it names the variables that hold the secrets, and never a secret. */
static json_t *nvme_command(const char *nqn, bool rdma, const struct address *address,
			    const struct credentials *credentials)
{
	return json_sprintf("nvme connect -t %s -a %s -s %u%s%s%s -n %s", rdma ? "rdma" : "tcp",
			    quoted(address_host_text(address).text).text, address_port(address),
			    credentials->tls.length ? " --tls" : "",
			    credentials->dhchap.host.length ? " -S \"$DHCHAP_KEY\"" : "",
			    credentials->dhchap.target.length ? " -C \"$MUTUAL_DHCHAP_KEY\"" : "",
			    quoted(nqn).text);
}

static json_t *iscsi_command(const char *iqn, bool rdma, const struct address *address,
			     const struct chap_config *chap)
{
	char node[2 * sizeof(struct word) + 64],
		one_way[sizeof(node) + 2 * sizeof(struct word)] = "",
							 mutual[2 * sizeof(struct word)] = "";

	snprintf(node, sizeof(node), "iscsiadm -m node -T %s -p %s -I %s", quoted(iqn).text,
		 quoted(address_text(address).text).text, rdma ? "iser" : "default");
	if (*chap->initiator.user)
		snprintf(one_way, sizeof(one_way),
			 " && %s -o update -n node.session.auth.authmethod -v CHAP -n "
			 "node.session.auth.username -v %s -n node.session.auth.password -v "
			 "\"$FERRY_CHAP_SECRET\"",
			 node, quoted(chap->initiator.user).text);
	if (*chap->target.user)
		snprintf(mutual, sizeof(mutual),
			 " -n node.session.auth.username_in -v %s -n node.session.auth.password_in "
			 "-v \"$FERRY_MUTUAL_CHAP_SECRET\"",
			 quoted(chap->target.user).text);
	return json_sprintf("%s -o new%s%s && %s --login", node, one_way, mutual, node);
}

/* A session's name has to differ between the hosts of a server, and between a host's servers. */
static json_t *rnbd_command(const struct volume *volume, const struct address *address)
{
	char id[2 * 4 + 1];

	text_hex(id, volume->identity.uuid, 4);
	return json_sprintf("echo \"sessname=$(hostname -s)-%s path=ip:%s dest_port=%u "
			    "device_path=%s%s\" >/sys/class/rnbd-client/ctl/map_device",
			    id, address_host_text(address).text, address_port(address),
			    volume->name, volume->read_only ? " access_mode=ro" : "");
}

static void add_endpoint(json_t *entry, const struct server *server,
			 const struct served_volume *served, enum service service, bool rdma,
			 const struct address *address)
{
	const struct mapping_spec *mapping = &served->spec->mappings[service];
	const char *name = served->exports[service]->name;
	bool numbered = service == SERVICE_ISCSI || mapping->grouped;
	struct credentials credentials = { 0 };

	credentials_override(&credentials, server->config->access->credentials);
	credentials_override(&credentials, mapping->access ? mapping->access->credentials : NULL);
	if (service == SERVICE_NVME && rdma && credentials.tls.length)
		return;

	json_array_append_new(json_object_get(entry, "urls"),
			      json_string(url_format(services[service].schemes[rdma], address, name,
						     numbered ? mapping->number : -1)
						  .text));
	json_array_append_new(
		json_object_get(entry, "commands"),
		service == SERVICE_NVME	  ? nvme_command(name, rdma, address, &credentials)
		: service == SERVICE_RNBD ? rnbd_command(served->volume, address)
					  : iscsi_command(name, rdma, address, &credentials.chap));
}

static void add_endpoints(json_t *entry, const struct server *server,
			  const struct served_volume *served, struct address address)
{
	for (enum service service = 0; service < SERVICE_COUNT; service++) {
		int port = server->port_numbers[service],
		    verbs_port = server->fixed.services[service].verbs_port;
		const struct {
			bool rdma;
			int port;
		} endpoints[] = { { true, verbs_port == port ? PORT_NONE : verbs_port },
				  { true, port },
				  { false, port } };

		for (size_t i = 0; i < ARRAY_SIZE(endpoints); i++) {
			address_set_port(&address, (uint16_t)endpoints[i].port);
			if (served->exports[service] && endpoints[i].port != PORT_NONE &&
			    server_serves(server, service, endpoints[i].rdma, &address))
				add_endpoint(entry, server, served, service, endpoints[i].rdma,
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

	for (int pass = 0; pass < 2 && !shown; pass++) {
		for (size_t i = 0; i < local_count; i++) {
			if (!address_covers(wildcard, &local[i]) ||
			    !(pass ? address_is_loopback(&local[i]) : worth_showing(&local[i])))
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

static bool portal_of(const struct server *server, const struct served_volume *served,
		      const char *text, struct remote_portal *portal)
{
	static const char *const schemes[] = { "nvme+rdma", "nvme+tcp", "iser", "iscsi" };
	const struct served_export *exported = served->exports[SERVICE_ISCSI]
						       ? served->exports[SERVICE_ISCSI]
						       : served->exports[SERVICE_NVME];
	struct address address;
	struct error err;
	struct url url;
	unsigned listener = 0;
	int protocol = url_parse(&url, text, &err)
			       ? -1
			       : text_choice(url.scheme, schemes, ARRAY_SIZE(schemes));

	if (protocol < 0 || !address_parse(&address, url.host))
		return false;
	while (listener + 1 < server->config->address_count &&
	       !address_covers(&server->config->addresses[listener], &address))
		listener++;
	*portal = (struct remote_portal){ protocol, url.port,
					  .group = export_port(exported->export, listener) };
	text_copy(portal->host, sizeof(portal->host), url.host);
	return true;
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
