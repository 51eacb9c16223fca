#include "server/config.h"

#include <pwd.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"
#include "server/names.h"
#include "server/settings.h"

#define CONNECTIONS_MAX 32768

const struct service_kind services[SERVICE_COUNT] = {
	[SERVICE_NVME] = {
		.ops = &nvme_target_ops,
		.word = "nvme",
		.protocols = { "nvme-tcp", "nvme-rdma" },
		.schemes = { "nvme+tcp", "nvme+rdma" },
		.default_port = NVME_PORT,
		.port_option = "--nvme-port",
		.port_key = "nvme_port",
		.has_discovery_port = true,
		.name_key = "nqn",
		.group_key = "subsystem",
		.number_key = "nsid",
		.group_settings = IN_SUBSYSTEM,
		.name_prefix = "nqn.2026-12.ferry:",
		.first_number = 1,
		.last_number = NVME_NAMESPACES_MAX,
		.parse_name = nvme_parse_nqn,
	},
	[SERVICE_ISCSI] = {
		.ops = &iscsi_target_ops,
		.word = "iscsi",
		.protocols = { "iscsi", "iser" },
		.schemes = { "iscsi", "iser" },
		.default_port = ISCSI_PORT,
		.port_option = "--iscsi-port",
		.port_key = "iscsi_port",
		.name_key = "iqn",
		.group_key = "target",
		.number_key = "lun",
		.group_settings = IN_TARGET,
		.name_prefix = "iqn.2026-12.ferry:",
		.last_number = ISCSI_LUN_MAX,
		.url_has_number = true,
		.parse_name = iscsi_parse_name,
	},
	[SERVICE_RNBD] = {
		.ops = &rnbd_target_ops,
		.word = "rnbd",
		.protocols = { "", "rnbd" },
		.schemes = { "", "rnbd" },
		.default_port = RTRS_PORT,
		.port_option = "--rtrs-port",
		.port_key = "rtrs_port",
	},
};

static struct server_config *create(void)
{
	struct server_config *config = NEW(struct server_config);
	struct fixed_config *fixed = &config->fixed;

	config->access = access_create();
	config->group_index = json_object();
	fixed->discovery_port = NVME_DISCOVERY_PORT;
	fixed->rtrs_depth = RTRS_DEPTH;
	fixed->max_connections = CONNECTIONS_MAX;
	for (int i = 0; i < SERVICE_COUNT; i++) {
		fixed->services[i].carried[OVER_TCP] = services[i].ops->tcp;
		fixed->services[i].carried[OVER_RDMA] = services[i].ops->rdma_requested;
		fixed->services[i].port = services[i].default_port;
		fixed->services[i].verbs_port = PORT_NONE;
	}
	return config;
}

void config_drop_volumes(struct server_config *config)
{
	while (config->volume_count)
		spec_free(config->volumes[--config->volume_count]);
	free(config->volumes);
	config->volumes = NULL;
}

void config_free(struct server_config *config)
{
	if (!config)
		return;
	config_drop_volumes(config);
	for (size_t i = 0; i < config->group_count; i++)
		access_drop(config->groups[i].access);
	json_decref(config->group_index);
	access_drop(config->access);
	for (size_t i = 0; i < config->pool_count; i++)
		free(config->pools[i].location);
	free(config->pools);
	api_secrets_free(&config->api);
	free(config->groups);
	free(config->addresses);
	free(config->path);
	free(config);
}

int config_add_volume(struct server_config *config, struct volume_spec *spec, struct error *err)
{
	config->volumes = must(reallocarray(config->volumes, config->volume_count + 1,
					    sizeof(struct volume_spec *)));
	config->volumes[config->volume_count++] = spec;
	return config->volume_count > VOLUMES_MAX
		       ? error_set(err, -EINVAL, "a server has up to %d volumes", VOLUMES_MAX)
		       : 0;
}

const struct group_spec *config_find_group(const struct server_config *config, enum service service,
					   const char *name)
{
	const json_t *index = json_object_get(config->group_index, name);
	const struct group_spec *group = index ? &config->groups[json_integer_value(index)] : NULL;

	return group && group->service == service ? group : NULL;
}

int config_check_groups(const struct server_config *config, const struct volume_spec *spec,
			struct error *err)
{
	for (enum service service = 0; service < NAMED_SERVICES; service++) {
		const struct mapping_spec *mapping = &spec->mappings[service];
		struct nearest_name search = { .typed = mapping->name };

		if (!mapping->grouped || config_find_group(config, service, mapping->name))
			continue;
		for (size_t i = 0; i < config->group_count; i++)
			if (config->groups[i].service == service)
				nearest_name_offer(&search, config->groups[i].name);
		if (search.nearest)
			return error_set(
				err, -EINVAL,
				"%s is not declared under '%ss'; the nearest that is, is %s",
				mapping->name, services[service].group_key, search.nearest);
	}
	return 0;
}

static int check_slips(const struct server_config *config, struct error *err)
{
	if (config->bare_volumes_line)
		return error_set(
			err, -EINVAL,
			"%s:%u: nothing follows 'volumes:', as if the file were cut short; "
			"for no volumes, write 'volumes: []'",
			config->path, config->bare_volumes_line);
	for (size_t i = 0; i < config->volume_count; i++)
		if (config_check_groups(config, config->volumes[i], err))
			return spec_blame(config, config->volumes[i], err);
	return 0;
}

int config_add_group(struct server_config *config, const struct group_spec *group,
		     struct error *err)
{
	if (json_object_get(config->group_index, group->name))
		return error_set(err, -EINVAL, "%s is described twice", group->name);
	if (config->group_count == (size_t)NAMED_SERVICES * VOLUMES_MAX)
		return error_set(err, -EINVAL,
				 "there are more subsystems and targets than volumes can fill");
	json_object_set_new_nocheck(config->group_index, group->name,
				    json_integer((json_int_t)config->group_count));
	config->groups =
		must(reallocarray(config->groups, config->group_count + 1, sizeof(*group)));
	config->groups[config->group_count++] = *group;
	access_hold(group->access);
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
		return error_set(err, -EINVAL,
				 "'%s' is not an IPv4 or IPv6 address, or '*' for all; a port goes "
				 "in --nvme-port, --iscsi-port or --rtrs-port",
				 text);
	}
	return config->address_count > LISTENERS_MAX
		       ? error_set(err, -EINVAL, "a server listens on up to %d addresses",
				   LISTENERS_MAX)
		       : 0;
}

const struct address *config_public_address(const struct server_config *config)
{
	for (size_t i = 0; i < config->address_count; i++)
		if (!address_is_loopback(&config->addresses[i]))
			return &config->addresses[i];
	return NULL;
}

uint64_t config_listener_set(const struct server_config *config)
{
	uint64_t set = 0;

	for (size_t i = 0; i < config->address_count; i++)
		set |= UINT64_C(1) << config->listener_numbers[i];
	return set;
}

int config_check_secrets(struct credentials *credentials, struct error *err)
{
	return credentials && (chap_config_finish(&credentials->chap, err) ||
			       credentials_check_keys(credentials, err))
		       ? err->code
		       : 0;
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

/* Of mem: and null: there can be several, which are numbered. */
static void number_name(const struct server_config *config, struct volume_spec *spec)
{
	char name[VOLUME_NAME_BYTES];

	text_copy(name, sizeof(name), spec->config.name);

	size_t length = strlen(name);
	unsigned number = 1;

	for (size_t i = 0; i < config->volume_count; i++)
		if (strcmp(config->volumes[i]->config.name, name) == 0)
			snprintf(name + length, VOLUME_NAME_BYTES - length, "-%u", ++number);
	spec_set_name(spec, name, strlen(name));
}

static int add_operand(struct server_config *config, const struct volume_spec *each,
		       const char *text, struct error *err)
{
	struct volume_spec *spec = spec_copy(each);
	size_t name_length;
	const char *source = spec_split(text, &name_length);

	if (setting_take(&(struct setting_target){ .volume = spec }, SETTING_SOURCE, source, err)) {
		spec_free(spec);
		return error_set(err, -EINVAL,
				 "'%s' is not [NAME=]SOURCE, like disk.img or scratch=mem:1G",
				 text);
	}
	if (name_length >= VOLUME_NAME_BYTES) {
		spec_free(spec);
		return error_set(err, -EINVAL,
				 "'%.20s...' has %zu bytes, and a name can have %d; shorten it",
				 text, name_length, VOLUME_NAME_BYTES - 1);
	}
	spec_set_name(spec, text, name_length);
	if (!*spec->config.name)
		spec_default_name(spec);
	if (!name_length && volume_source_has_scheme(source) && !strchr(source, '/'))
		number_name(config, spec);
	return config_add_volume(config, spec, err);
}

static int take_flags(struct server_config *config, const struct serve_options *command_line,
		      struct volume_spec *each, struct error *err)
{
	struct setting_target target = { config, each, .access = &config->access,
					 &config->access->credentials };
	char option[64];

	for (const struct flag *flag = command_line->flags;
	     flag && flag < command_line->flags + command_line->flag_count; flag++) {
		snprintf(option, sizeof(option), "--%s", settings[flag->setting].name);
		if (setting_take(&target, flag->setting, flag->value ? flag->value : "on", err))
			return error_prefix(err, option);
	}
	if (command_line->operand_count > 1 && !uuid_is_null(each->config.adopt))
		return error_set(err, -EINVAL,
				 "--adopt-identity is for one volume; serve that one alone, once");
	for (int i = 0; i < command_line->operand_count; i++)
		if (add_operand(config, each, command_line->operands[i], err))
			return err->code;
	return config_check_secrets(config->access->credentials, err);
}

int config_load(struct server_config **out, const struct serve_options *command_line,
		const struct config_text *file, struct error *err)
{
	struct server_config *config = create();
	struct volume_spec *each = spec_create(FROM_FLAGS);
	int code = file ? config_read_file(config, file, err) : 0;

	if (!code)
		code = take_flags(config, command_line, each, err);
	if (!code && file && !file->stored)
		code = check_slips(config, err);
	spec_free(each);
	if (code) {
		config_free(config);
		return code;
	}
	if (!config->address_count)
		config_add_address(config, "localhost", err);
	config->access->closed |= config_public_address(config) != NULL;
	if (!*config->fixed.state_dir)
		config_default_state_dir(config->fixed.state_dir, sizeof(config->fixed.state_dir));
	*out = config;
	return 0;
}

bool config_load_fails(const struct serve_options *command_line, const struct config_text *file)
{
	struct server_config *config = NULL;
	int code = config_load(&config, command_line, file, &(struct error){ 0 });

	config_free(config);
	return code;
}

void config_find_state_dir(const struct serve_options *command_line, const struct config_text *file,
			   char state_dir[PATH_MAX])
{
	struct server_config *config = create();
	struct error ignored;

	if (file)
		config_read_file(config, file, &ignored);
	for (size_t i = 0; i < command_line->flag_count; i++)
		if (strcmp(settings[command_line->flags[i].setting].name, "state-dir") == 0)
			setting_take(&(struct setting_target){ .config = config },
				     command_line->flags[i].setting, command_line->flags[i].value,
				     &ignored);
	text_copy(state_dir, PATH_MAX, config->fixed.state_dir);
	if (!*state_dir)
		config_default_state_dir(state_dir, PATH_MAX);
	config_free(config);
}
