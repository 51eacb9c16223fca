#include "server/banner.h"

#include <stdio.h>

#include "base/text.h"
#include "net/url.h"

struct word {
	char text[4 * CHAP_TEXT_BYTES + 3];
};

static struct word quoted(const char *text)
{
	struct word word;

	text_shell_word(word.text, sizeof(word.text), text);
	return word;
}

static json_t *nvme_command(const char *nqn, bool rdma, const struct address *address)
{
	return json_sprintf("nvme connect -t %s -a %s -s %u -n %s", rdma ? "rdma" : "tcp",
			    quoted(address_host_text(address).text).text, address_port(address),
			    quoted(nqn).text);
}

/* It names the variables that hold the secrets, and never a secret. */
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

static void add_way(json_t *entry, const struct server *server, const struct served_volume *served,
		    enum service service, bool rdma, const struct address *address)
{
	const char *name = served->names[service];
	bool numbered = service == SERVICE_ISCSI || server->config->services[service].grouped;

	json_array_append_new(
		json_object_get(entry, "urls"),
		json_string(url_format(services[service].schemes[rdma], address, name,
				       numbered ? (int64_t)served->numbers[service] : -1)
				    .text));
	json_array_append_new(
		json_object_get(entry, "commands"),
		service == SERVICE_NVME ? nvme_command(name, rdma, address)
		: service == SERVICE_RNBD
			? rnbd_command(served->volume, address)
			: iscsi_command(name, rdma, address, &server->config->credentials.chap));
}

static void add_ways(json_t *entry, const struct server *server, const struct served_volume *served,
		     struct address address)
{
	for (enum service service = 0; service < SERVICE_COUNT; service++) {
		int port = server->port_numbers[service],
		    verbs_port = server->config->services[service].verbs_port;
		const struct {
			bool rdma;
			int port;
		} ways[] = { { true, verbs_port == port ? PORT_NONE : verbs_port },
			     { true, port },
			     { false, port } };

		for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
			address_set_port(&address, (uint16_t)ways[i].port);
			if (ways[i].port != PORT_NONE &&
			    server_serves(server, service, ways[i].rdma, &address))
				add_way(entry, server, served, service, ways[i].rdma, &address);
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
			add_ways(entry, server, served, local[i]);
			shown = true;
		}
	}
}

static json_t *describe(const struct served_volume *served)
{
	const struct volume *volume = served->volume;
	char uuid[UUID_STR_LEN], source[PATH_MAX];

	uuid_unparse_lower(volume->identity.uuid, uuid);
	text_escape(source, sizeof(source), served->source);
	json_t *entry =
		must(json_pack("{s:s, s:s, s:I, s:i, s:b, s:s, s:[], s:[]}", "name", volume->name,
			       "source", source, "size_bytes", (json_int_t)volume->size_bytes,
			       "block_size", (int)volume->block_size, "read_only",
			       volume->read_only, "uuid", uuid, "urls", "commands"));
	for (int i = 0; i < NAMED_SERVICES; i++) {
		json_object_set_new(entry, services[i].name_key, json_string(served->names[i]));
		json_object_set_new(entry, services[i].number_key,
				    json_integer(served->numbers[i]));
	}
	return entry;
}

static json_t *port_json(int port)
{
	return port == PORT_NONE ? json_null() : json_integer(port);
}

json_t *banner_json(const struct server *server)
{
	const struct server_config *config = server->config;
	json_t *volumes = json_array();
	size_t local_count;
	struct address *local = address_list_local(&local_count);

	for (size_t i = 0; i < server->volume_count; i++) {
		const struct served_volume *served = &server->volumes[i];
		json_t *entry = describe(served);

		for (size_t j = 0; j < config->address_count; j++) {
			if (address_is_wildcard(&config->addresses[j]))
				add_wildcard(entry, server, served, &config->addresses[j], local,
					     local_count);
			else
				add_ways(entry, server, served, config->addresses[j]);
		}
		json_array_append_new(volumes, entry);
	}
	free(local);

	json_t *banner = must(json_pack("{s:o, s:o}", "discovery_port",
					port_json(server->discovery_port), "volumes", volumes));
	for (int i = 0; i < SERVICE_COUNT; i++)
		json_object_set_new(banner, services[i].port_key,
				    port_json(server->port_numbers[i]));
	return banner;
}

static void print_lines(const char *heading, const json_t *lines)
{
	const json_t *line;
	size_t i;

	printf("  %s\n", heading);
	json_array_foreach (lines, i, line)
		printf("    %s\n", json_string_value(line));
}

void banner_print(const json_t *banner)
{
	const json_t *entry;
	size_t i;

	json_array_foreach (json_object_get(banner, "volumes"), i, entry) {
		json_int_t size = json_integer_value(json_object_get(entry, "size_bytes"));

		printf("%s: %s, %s%s\n", json_string_value(json_object_get(entry, "name")),
		       json_string_value(json_object_get(entry, "source")),
		       text_size((uint64_t)size).text,
		       json_is_true(json_object_get(entry, "read_only")) ? ", read-only" : "");
		print_lines("URLs:", json_object_get(entry, "urls"));
		print_lines("On a Linux host, as root:", json_object_get(entry, "commands"));
	}
}
