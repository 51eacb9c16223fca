#include "server/config.h"

#include <ctype.h>
#include <pwd.h>
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"

const struct service_kind services[SERVICE_COUNT] = {
	[SERVICE_NVME] = { { "nvme-tcp", "nvme-rdma" },
			   { "nvme+tcp", "nvme+rdma" },
			   NVME_PORT,
			   "--nvme-port",
			   "--nqn",
			   "--subsystem",
			   "nqn.2026-12.ferry:",
			   1,
			   nvme_parse_nqn,
			   "nvme_port",
			   "nqn",
			   "nsid" },
	[SERVICE_ISCSI] = { { "iscsi", "iser" },
			    { "iscsi", "iser" },
			    ISCSI_PORT,
			    "--iscsi-port",
			    "--iqn",
			    "--target",
			    "iqn.2026-12.ferry:",
			    0,
			    iscsi_parse_name,
			    "iscsi_port",
			    "iqn",
			    "lun" },
	[SERVICE_RNBD] = { { "", "rnbd" },
			   { "", "rnbd" },
			   RTRS_PORT,
			   "--rtrs-port",
			   .port_key = "rtrs_port" },
};

void config_init(struct server_config *config)
{
	*config = (struct server_config){
		.each.block_size = 512,
		.discovery_port = NVME_DISCOVERY_PORT,
		.threads = crew_usable_cpus(),
		.rtrs_depth = RTRS_DEPTH,
	};
	for (int i = 0; i < SERVICE_COUNT; i++)
		config->services[i] =
			(struct service_config){ .carried = { *services[i].protocols[OVER_TCP],
							      true },
						 .port = services[i].default_port,
						 .verbs_port = PORT_NONE };
}

void config_free(struct server_config *config)
{
	for (size_t i = 0; i < config->volume_count; i++)
		free(config->volumes[i].source);
	free(config->volumes);
	free(config->addresses);
	access_free(&config->access);
}

/* Lower-case letters and digits, with single dots and hyphens between: valid in NQNs and IQNs. */
static void make_name(char name[VOLUME_NAME_BYTES], const char *text, size_t length)
{
	size_t used = 0;

	for (size_t i = 0; i < length && used < VOLUME_NAME_BYTES - 1; i++) {
		uint8_t byte = (uint8_t)text[i];

		if (byte < 0x80 && isalnum(byte))
			name[used++] = (char)tolower(byte);
		else if (used && isalnum((uint8_t)name[used - 1]))
			name[used++] = byte == '.' ? '.' : '-';
	}
	while (used && !isalnum((uint8_t)name[used - 1]))
		used--;
	name[used] = '\0';
	if (!used)
		text_copy(name, VOLUME_NAME_BYTES, "disk");
}

static bool name_taken(const struct server_config *config, const char *name)
{
	for (size_t i = 0; i < config->volume_count; i++)
		if (strcmp(config->volumes[i].name, name) == 0)
			return true;
	return false;
}

static void default_name(const struct server_config *config, char *name, const char *source)
{
	if (volume_source_has_scheme(source)) {
		make_name(name, source, strcspn(source, ":"));
		size_t length = strlen(name);
		for (unsigned n = 2; name_taken(config, name); n++)
			snprintf(name + length, VOLUME_NAME_BYTES - length, "-%u", n);
		return;
	}
	const char *file = basename(source), *dot = strrchr(file, '.');
	make_name(name, file, dot && dot != file ? (size_t)(dot - file) : strlen(file));
}

int config_add_volume(struct server_config *config, const char *text, struct error *err)
{
	struct server_volume_config volume;
	size_t name_length = strcspn(text, "=/");
	bool named = text[name_length] == '=' && access(text, F_OK) != 0;
	char source[PATH_MAX];

	if ((named && !name_length) ||
	    !file_clean_path(source, sizeof(source), named ? text + name_length + 1 : text))
		return error_set(err, -EINVAL,
				 "'%s' is not [NAME=]SOURCE, like disk.img or scratch=mem:1G",
				 text);
	if (named)
		make_name(volume.name, text, name_length);
	else
		default_name(config, volume.name, source);
	if (name_taken(config, volume.name))
		return error_set(
			err, -EINVAL,
			"two volumes would be named '%s'; give each file once, with a name "
			"of its own, as NAME=SOURCE",
			volume.name);
	volume.source = must(strdup(source));
	config->volumes =
		must(reallocarray(config->volumes, config->volume_count + 1, sizeof(volume)));
	config->volumes[config->volume_count++] = volume;
	return 0;
}

static bool add_literal(struct server_config *config, const char *text)
{
	struct address address;
	size_t kept = 0;

	if (!address_parse(&address, text))
		return false;
	for (size_t i = 0; i < config->address_count; i++) {
		if (address_covers(&config->addresses[i], &address))
			return true;
		if (!address_covers(&address, &config->addresses[i]))
			config->addresses[kept++] = config->addresses[i];
	}
	config->addresses = must(reallocarray(config->addresses, kept + 1, sizeof(address)));
	config->addresses[kept] = address;
	config->address_count = kept + 1;
	return true;
}

int config_add_address(struct server_config *config, const char *text, struct error *err)
{
	static const char *const words[] = { "localhost", "*", "any" };
	int word = text_choice(text, words, ARRAY_SIZE(words));

	if (word >= 0) {
		add_literal(config, word ? "0.0.0.0" : "127.0.0.1");
		add_literal(config, word ? "::" : "::1");
		config->ipv6_optional = true;
	} else if (!add_literal(config, text)) {
		return error_set(
			err, -EINVAL,
			"'%s' is not an IPv4 or IPv6 address, or '*' for all; a port goes in "
			"--nvme-port, --iscsi-port or --rtrs-port",
			text);
	}
	return 0;
}

static bool enable_protocol(struct server_config *config, const char *name)
{
	for (int i = 0; i < SERVICE_COUNT; i++) {
		int carrier =
			text_choice(name, services[i].protocols, ARRAY_SIZE(services[i].protocols));

		if (carrier >= 0)
			return config->services[i].carried[carrier] = true;
	}
	return false;
}

int config_set_protocols(struct server_config *config, const char *list, struct error *err)
{
	char copy[256], *rest = copy, *name;
	bool any = false;

	for (int i = 0; i < SERVICE_COUNT; i++)
		memset(config->services[i].carried, 0, sizeof(config->services[i].carried));
	text_copy(copy, sizeof(copy), list);
	while ((name = strsep(&rest, ", \t\r\n"))) {
		if (*name && !enable_protocol(config, name))
			return error_set(err, -EINVAL,
					 "'%s' is no protocol; choose from nvme-rdma, nvme-tcp, "
					 "iser, iscsi and rnbd",
					 name);
		any |= *name != '\0';
	}
	return any ? 0 : error_set(err, -EINVAL, "the list is empty; try nvme-rdma,nvme-tcp");
}

int config_set_name(struct server_config *config, enum service service, const char *text,
		    bool grouped, struct error *err)
{
	if (*config->services[service].name)
		return error_set(err, -EINVAL, "%s or %s has been given already",
				 services[service].name_option, services[service].group_option);
	config->services[service].grouped = grouped;
	return services[service].parse_name(config->services[service].name, text, err);
}

static int check_names(const struct server_config *config, struct error *err)
{
	for (int i = 0; i < SERVICE_COUNT; i++) {
		const struct service_config *service = &config->services[i];

		if (config->volume_count > 1 && *service->name && !service->grouped)
			return error_set(
				err, -EINVAL,
				"%s names one volume; to put several under one name, use %s",
				services[i].name_option, services[i].group_option);
		if (service->grouped && config->volume_count > GROUP_VOLUMES_MAX)
			return error_set(err, -EINVAL, "%s holds up to %d volumes",
					 services[i].group_option, GROUP_VOLUMES_MAX);
	}
	if (strcmp(config->services[SERVICE_NVME].name, NVME_DISCOVERY_NQN) == 0)
		return error_set(err, -EINVAL, "%s is discovery's own NQN; choose another",
				 NVME_DISCOVERY_NQN);
	return 0;
}

static const char *environment(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

void config_default_state_dir(char *out, size_t size)
{
	const char *managed = environment("STATE_DIRECTORY"), *xdg = environment("XDG_STATE_HOME");
	const char *home = environment("HOME");

	if (managed) { /* systemd separates several with colons. */
		text_copy(out, MIN(size, strcspn(managed, ":") + 1), managed);
	} else if (xdg) {
		snprintf(out, size, "%s/ferry", xdg);
	} else {
		const struct passwd *user = home ? NULL : getpwuid(getuid());

		if (home || user)
			snprintf(out, size, "%s/.local/state/ferry", home ? home : user->pw_dir);
	}
}

int config_finish(struct server_config *config, struct error *err)
{
	if (!config->volume_count)
		return error_set(err, -EINVAL, "name something to serve, like disk.img or mem:1G");
	if (check_names(config, err) || chap_config_finish(&config->credentials.chap, err))
		return err->code;
	config->access.credentials = &config->credentials;
	if (config->address_count > LISTENERS_MAX)
		return error_set(err, -EINVAL, "a server listens on up to %d addresses",
				 LISTENERS_MAX);
	if (config->volume_count > 1 && !uuid_is_null(config->each.adopt))
		return error_set(err, -EINVAL,
				 "--adopt-identity is for one volume; serve that one alone, once");
	if (!config->address_count)
		config_add_address(config, "localhost", err);
	for (size_t i = 0; i < config->address_count && !config->access.count; i++)
		if (!address_is_loopback(&config->addresses[i]))
			return error_set(
				err, -EINVAL,
				"other machines can reach %s, so say who may connect: --allow "
				"with an address, a network, a host's NQN or IQN, or any",
				address_host_text(&config->addresses[i]).text);
	if (!*config->state_dir)
		config_default_state_dir(config->state_dir, sizeof(config->state_dir));
	config->each.state_dir = *config->state_dir ? config->state_dir : NULL;
	return 0;
}
