#include "server/banner.h"

#include <stdio.h>

#include "base/text.h"
#include "net/url.h"

static void add_way(json_t *entry, const struct served_volume *served, uint8_t trtype,
		    const struct address *address, bool with_nsid)
{
	const char *scheme = nvme_transport_scheme(trtype);
	char nqn[4 * NVME_NQN_FIELD], host[2 * sizeof(struct address_text)];

	text_shell_word(nqn, sizeof(nqn), served->nqn);
	text_shell_word(host, sizeof(host), address_host_text(address).text);
	json_array_append_new(json_object_get(entry, "urls"),
			      json_string(url_format(scheme, address, served->nqn,
						     with_nsid ? (int64_t)served->nsid : -1)
						  .text));
	json_array_append_new(json_object_get(entry, "commands"),
			      json_sprintf("nvme connect -t %s -a %s -s %u -n %s",
					   strchr(scheme, '+') + 1, host, address_port(address),
					   nqn));
}

static void add_ways(json_t *entry, const struct server *server, const struct served_volume *served,
		     struct address address)
{
	const struct server_config *config = server->config;
	const struct {
		uint8_t trtype;
		int port;
	} ways[] = {
		{ NVME_TRANSPORT_RDMA,
		  config->verbs_port == server->nvme_port ? PORT_NONE : config->verbs_port },
		{ NVME_TRANSPORT_RDMA, server->nvme_port },
		{ NVME_TRANSPORT_TCP, server->nvme_port },
	};

	for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
		address_set_port(&address, (uint16_t)ways[i].port);
		if (ways[i].port != PORT_NONE &&
		    nvme_target_serves(server->nvme, ways[i].trtype, &address))
			add_way(entry, served, ways[i].trtype, &address, config->one_subsystem);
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
	return must(json_pack("{s:s, s:s, s:I, s:i, s:b, s:s, s:s, s:i, s:[], s:[]}", "name",
			      volume->name, "source", source, "size_bytes",
			      (json_int_t)volume->size_bytes, "block_size", (int)volume->block_size,
			      "read_only", volume->read_only, "uuid", uuid, "nqn", served->nqn,
			      "nsid", (int)served->nsid, "urls", "commands"));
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
	return must(json_pack("{s:i, s:o, s:o}", "nvme_port", server->nvme_port, "discovery_port",
			      server->discovery_port == PORT_NONE
				      ? json_null()
				      : json_integer(server->discovery_port),
			      "volumes", volumes));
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
