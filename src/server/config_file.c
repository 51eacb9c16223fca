/* Reads the YAML file event by event. Only its own shape is followed, so nesting is bounded. */
#include <libgen.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "server/names.h"
#include "server/pools.h"
#include "server/settings.h"
#include "server/yaml_events.h"

#define HOSTS_MAX 4096

struct reader {
	struct yaml_events yaml;
	const char *path; /* NULL for a request. */
	bool stored;
	bool spares_disks; /* A fault in the API's secrets shuts the API, and is no refusal. */
	struct error api_fault;
	char folder[PATH_MAX];
	struct server_config *config;
	struct error *err;
};

struct section {
	const char *key;
	int (*read)(struct reader *reader, const struct setting_target *target, int which);
	int which;
};

static unsigned line_of(const struct reader *reader)
{
	return (unsigned)reader->yaml.event.start_mark.line + 1;
}

static int blame(struct reader *reader, unsigned line)
{
	char where[PATH_MAX];

	if (!reader->path)
		return reader->err->code;
	snprintf(where, sizeof(where), "%s:%u", reader->path, line);
	return error_prefix(reader->err, where);
}

#define REFUSE(reader, line, ...) \
	(error_format((reader)->err, -EINVAL, __VA_ARGS__), blame(reader, line))

static const char *scalar_of(const struct reader *reader)
{
	return reader->yaml.event.type == YAML_SCALAR_EVENT
		       ? (const char *)reader->yaml.event.data.scalar.value
		       : NULL;
}

static int advance(struct reader *reader)
{
	unsigned line;

	if (yaml_events_next(&reader->yaml, &line, reader->err))
		return blame(reader, line);
	if (scalar_of(reader) && strlen(scalar_of(reader)) != reader->yaml.event.data.scalar.length)
		return REFUSE(reader, line_of(reader), "a value has a NUL in it");
	if (scalar_of(reader) && reader->yaml.event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
	    !reader->stored && strstr(scalar_of(reader), ":\u00a0"))
		return REFUSE(reader, line_of(reader),
			      "a no-break space follows the colon; type a plain one");
	return 0;
}

typedef int item_fn(struct reader *reader, const struct setting_target *target, int which);

static item_fn read_volume;

/* A list; or one item, or nothing, in its place. */
static int read_list(struct reader *reader, const struct setting_target *target, item_fn *read,
		     int which)
{
	if (scalar_of(reader) && !*scalar_of(reader)) {
		if (read == read_volume)
			reader->config->bare_volumes_line = line_of(reader);
		return 0;
	}
	if (reader->yaml.event.type != YAML_SEQUENCE_START_EVENT)
		return read(reader, target, which);
	while (advance(reader) == 0 && reader->yaml.event.type != YAML_SEQUENCE_END_EVENT)
		if (read(reader, target, which))
			break;
	return reader->err->code;
}

/*
 * What the server has stored keeps its meaning, though a user could no longer give it: a name that
 * is too long is cut, and a network loses its host bits. The result may be in `room`.
 */
static const char *migrate(int index, const char *value, char room[SERVICE_NAME_BYTES])
{
	struct address address;
	uint64_t bits;

	if (index == SETTING_NAME && strlen(value) >= VOLUME_NAME_BYTES) {
		name_make_ascii(room, value, strlen(value));
		return room;
	}

	char *slash = index == SETTING_ALLOW && text_trim(room, SERVICE_NAME_BYTES, value)
			      ? strchr(room, '/')
			      : NULL;

	if (!slash)
		return value;
	*slash = '\0';
	if (!address_parse(&address, room) ||
	    text_parse_number(slash + 1, 0, address_bits(&address), &bits, &(struct error){ 0 }))
		return value;
	address = address_network(&address, (unsigned)bits);
	snprintf(room, SERVICE_NAME_BYTES, "%s/%u", address_host_text(&address).text,
		 (unsigned)bits);
	return room;
}

static int take(struct reader *reader, const struct setting_target *target, int index,
		const char *value)
{
	bool is_path =
		(settings[index].traits & IS_PATH) && reader->path &&
		!((settings[index].traits & MAY_HAVE_SCHEME) && volume_source_has_scheme(value));
	char path[PATH_MAX], room[SERVICE_NAME_BYTES];

	if (reader->stored)
		value = migrate(index, value, room);
	if (is_path && !file_path_within(path, sizeof(path), reader->folder, value))
		return REFUSE(reader, line_of(reader), "%s: it is empty, or too long",
			      settings[index].name);
	if (setting_take(target, index, is_path ? path : value, reader->err) == 0)
		return 0;
	error_prefix(reader->err, settings[index].name);
	if (!reader->spares_disks || !is_path || !(settings[index].traits & IN_API))
		return blame(reader, line_of(reader));
	reader->api_fault = *reader->err;
	return reader->err->code = 0;
}

static int read_value(struct reader *reader, const struct setting_target *target, int index)
{
	if (!scalar_of(reader))
		return REFUSE(reader, line_of(reader),
			      "%s: it takes one value, not a list or a mapping",
			      settings[index].name);
	return take(reader, target, index, scalar_of(reader));
}

static int read_joined(struct reader *reader, const struct setting_target *target, int index)
{
	char text[256] = "";

	if (reader->yaml.event.type != YAML_SEQUENCE_START_EVENT)
		return read_value(reader, target, index);
	while (advance(reader) == 0 && reader->yaml.event.type != YAML_SEQUENCE_END_EVENT) {
		if (!scalar_of(reader))
			return read_value(reader, target, index);
		snprintf(text + strlen(text), sizeof(text) - strlen(text), "%s,",
			 scalar_of(reader));
	}
	return reader->err->code ? reader->err->code : take(reader, target, index, text);
}

static int read_mapping(struct reader *reader, const struct setting_target *target, unsigned place,
			const struct section *sections);

static int read_host(struct reader *reader, const struct setting_target *target, int index)
{
	struct credentials *credentials = NULL;
	char host[SERVICE_NAME_BYTES] = "", room[SERVICE_NAME_BYTES];
	unsigned line = line_of(reader);

	if ((*target->access)->count == HOSTS_MAX)
		return REFUSE(reader, line, "a list has up to %d hosts", HOSTS_MAX);
	if (reader->yaml.event.type != YAML_MAPPING_START_EVENT)
		return read_value(reader, target, index);

	int code = read_mapping(
		reader, &(struct setting_target){ .credentials = &credentials, .host = host },
		IN_HOST, NULL);

	if (!code && !*host)
		code = REFUSE(reader, line, "this entry needs a 'host'");
	if (!code && config_check_secrets(credentials, reader->err))
		code = blame(reader, line);
	if (code) {
		free(credentials);
		return code;
	}

	const char *who = reader->stored ? migrate(SETTING_ALLOW, host, room) : host;

	return access_add(*target->access, who, credentials, reader->err) ? blame(reader, line) : 0;
}

static int read_visible_host(struct reader *reader, const struct setting_target *target, int index)
{
	struct visibility *visibility = target->volume->visibility;
	struct visible_host entry = { .lun = VISIBLE_OWN_NUMBER };
	char host[SERVICE_NAME_BYTES] = "";
	unsigned line = line_of(reader);

	if (visibility->count == HOSTS_MAX)
		return REFUSE(reader, line, "a list has up to %d hosts", HOSTS_MAX);
	if (reader->yaml.event.type != YAML_MAPPING_START_EVENT)
		return read_value(reader, target, index);
	if (read_mapping(reader, &(struct setting_target){ .host = host, .visible = &entry },
			 IN_VISIBLE_HOST, NULL))
		return reader->err->code;
	if (!*host)
		return REFUSE(reader, line, "this entry needs a 'host'");
	if (visibility_add(visibility, host, entry.lun, entry.read_only, reader->err) == 0)
		return 0;
	error_prefix(reader->err, settings[index].name);
	return blame(reader, line);
}

static int read_setting(struct reader *reader, const struct setting_target *target, int index)
{
	if (index == SETTING_ALLOW) {
		if (!*target->access)
			*target->access = access_create();
		(*target->access)->closed = true;
		return read_list(reader, target, read_host, index);
	}
	if (index == SETTING_VISIBLE_TO) {
		target->volume->visibility = visibility_create();
		return read_list(reader, target, read_visible_host, index);
	}
	if (settings[index].traits & IS_LIST)
		return read_list(reader, target, read_value, index);
	return (settings[index].traits & IS_JOINED ? read_joined : read_value)(reader, target,
									       index);
}

static unsigned differs(const char *key, const char *name)
{
	return strcasecmp(key, name) != 0;
}

/* Of the keys that are valid here: a setting's index, or a section's behind those. */
static int nearest_key(const char *key, unsigned place, const struct section *sections,
		       unsigned (*measure)(const char *key, const char *name), const char **nearest)
{
	unsigned best = UINT_MAX;
	int count = 0, found = -1;

	while (settings[count].name)
		count++;
	for (int i = 0; best && (i < count || (sections && sections[i - count].key)); i++) {
		const char *name = i < count ? settings[i].name : sections[i - count].key;
		unsigned distance =
			i < count && !(settings[i].traits & place) ? UINT_MAX : measure(key, name);

		if (distance < best) {
			best = distance;
			*nearest = name;
			found = i < count ? i : SETTINGS_MAX + i - count;
		}
	}
	return found;
}

/* Returns the key's index as nearest_key() does, or -1 if there is no such key here. */
static int find_key(const char *key, unsigned place, const struct section *sections)
{
	const char *name = "";
	int index = nearest_key(key, place, sections, differs, &name);

	return differs(key, name) ? -1 : index;
}

static int read_mapping(struct reader *reader, const struct setting_target *target, unsigned place,
			const struct section *sections)
{
	bool seen[2 * SETTINGS_MAX] = { 0 };

	if (reader->yaml.event.type != YAML_MAPPING_START_EVENT)
		return REFUSE(reader, line_of(reader),
			      "lines like 'key: value' belong here; check the indentation");
	while (advance(reader) == 0 && reader->yaml.event.type != YAML_MAPPING_END_EVENT) {
		const char *key = scalar_of(reader) ? scalar_of(reader) : "", *nearest = "";
		int index = find_key(key, place, sections);

		if (strcmp(key, "<<") == 0)
			return REFUSE(
				reader, line_of(reader),
				"merge keys ('<<') are not supported; give each key its own alias");
		if (index < 0)
			nearest_key(key, place, sections, text_distance, &nearest);
		if (index < 0 && find_key(key, ~0U, NULL) >= 0)
			return REFUSE(reader, line_of(reader),
				      "'%s' does not belong at this level; check the indentation. "
				      "The nearest key that does is '%s'",
				      key, nearest);
		if (index < 0)
			return REFUSE(reader, line_of(reader),
				      "'%.80s' is no key here; the nearest is '%s'", key, nearest);
		if (seen[index])
			return REFUSE(reader, line_of(reader),
				      "'%s' is given twice; a '-' begins each entry of a list",
				      key);
		seen[index] = true;

		const struct section *section =
			index < SETTINGS_MAX ? NULL : &sections[index - SETTINGS_MAX];

		if (advance(reader) ||
		    (section ? read_list(reader, target, section->read, section->which)
			     : read_setting(reader, target, index)))
			break;
	}
	return reader->err->code;
}

/* The secrets of a volume or a group go with its own list. */
static int read_with_list(struct reader *reader, struct setting_target target, unsigned place)
{
	struct credentials *credentials = NULL;
	unsigned line = line_of(reader);

	target.credentials = &credentials;
	target.plain_names = reader->path || reader->stored;

	int code = read_mapping(reader, &target, place, NULL);

	if (!code && credentials && !*target.access)
		code = REFUSE(reader, line, "secrets here need an 'allow' beside them");
	if (!code && config_check_secrets(credentials, reader->err))
		code = blame(reader, line);
	if (!code && credentials && *target.access)
		(*target.access)->credentials = credentials;
	else
		free(credentials);
	return code;
}

static int read_spec(struct reader *reader, struct volume_spec *spec)
{
	unsigned line = line_of(reader);

	spec->line = reader->path ? line : 0;
	if (read_with_list(reader,
			   (struct setting_target){ .volume = spec, .access = &spec->access },
			   IN_VOLUME))
		return reader->err->code;
	if (!spec->config.source)
		return REFUSE(reader, line, "this volume needs a 'source'");
	if (reader->path && *spec->pool)
		return REFUSE(reader, line,
			      "a pool's volumes are not listed in the file; make one with 'ferry "
			      "ctl create'");
	if (!*spec->config.name)
		spec_default_name(spec);
	return 0;
}

static int read_volume(struct reader *reader, const struct setting_target *target, int which)
{
	struct volume_spec *spec = spec_create(FROM_FILE);

	return config_add_volume(reader->config, spec, reader->err) ? blame(reader, line_of(reader))
								    : read_spec(reader, spec);
}

static int read_group(struct reader *reader, const struct setting_target *target, int service)
{
	struct group_spec group = { .service = service };
	unsigned line = line_of(reader);
	int code = read_with_list(
		reader, (struct setting_target){ .group = &group, .access = &group.access },
		services[service].group_settings);

	if (!code && !*group.name)
		code = REFUSE(reader, line, "this %s needs an '%s'", services[service].group_key,
			      services[service].name_key);
	if (!code && config_add_group(reader->config, &group, reader->err))
		code = blame(reader, line);
	access_drop(group.access);
	return code;
}

static int read_pool(struct reader *reader, const struct setting_target *target, int which)
{
	struct pool_spec pool = { 0 };
	unsigned line = line_of(reader);

	if (read_mapping(reader, &(struct setting_target){ .pool = &pool }, IN_POOL, NULL)) {
		free(pool.location);
		return reader->err->code;
	}
	return pools_add(reader->config, &pool, reader->err) ? blame(reader, line) : 0;
}

static int read_api(struct reader *reader, const struct setting_target *target, int which)
{
	struct server_config *config = reader->config;
	unsigned line = line_of(reader);

	if (config->fixed.api.any.sa_family)
		return REFUSE(reader, line, "a server has one API");
	if (read_mapping(reader, &(struct setting_target){ .config = config }, IN_API, NULL))
		return reader->err->code;
	if (!config->fixed.api.any.sa_family)
		return REFUSE(reader, line, "the API needs a 'listen', like 127.0.0.1:8443");
	if (!reader->api_fault.code &&
	    !api_secrets_check(&config->api, &config->fixed.api, &reader->api_fault))
		return 0;
	if (!reader->spares_disks) {
		*reader->err = reader->api_fault;
		return blame(reader, line);
	}
	log_line("api: %s; it admits no caller until a reload succeeds", reader->api_fault.text);
	api_secrets_free(&config->api);
	config->api = (struct api_secrets){ 0 };
	return 0;
}

/* A name that is no NQN is more often a slip than meant, so it has to be written twice. */
static int check_plain_names(struct reader *reader)
{
	const struct server_config *config = reader->config;

	for (size_t i = 0; i < config->volume_count; i++) {
		const char *name = config->volumes[i]->mappings[SERVICE_NVME].name;

		if (nvme_is_plain_name(name) && !config_find_group(config, SERVICE_NVME, name))
			return REFUSE(
				reader, config->volumes[i]->line,
				"subsystem: '%s' is not an NQN; write one like "
				"nqn.2026-01.com.example:disk, or declare it under 'subsystems'",
				name);
	}
	return 0;
}

static int read_top(struct reader *reader)
{
	static const struct section sections[] = { { "volumes", read_volume, 0 },
						   { "subsystems", read_group, SERVICE_NVME },
						   { "targets", read_group, SERVICE_ISCSI },
						   { "pools", read_pool, 0 },
						   { "api", read_api, 0 },
						   { 0 } };
	struct server_config *config = reader->config;

	if (read_mapping(reader,
			 &(struct setting_target){ config, .access = &config->access,
						   &config->access->credentials },
			 AT_TOP, sections))
		return reader->err->code;
	return check_plain_names(reader);
}

/* A file that was cut to nothing must not remove every volume. */
static int read_document(struct reader *reader, const char *text, size_t length,
			 struct volume_spec *spec)
{
	reader->err->code = 0;
	yaml_events_open(&reader->yaml, text, length);

	int code = advance(reader);

	if (!code && !(code = advance(reader)) &&
	    reader->yaml.event.type != YAML_DOCUMENT_START_EVENT)
		code = REFUSE(reader, 1, "the file is empty; for no volumes, write 'volumes: []'");
	if (!code && !(code = advance(reader)))
		code = spec ? read_spec(reader, spec) : read_top(reader);
	if (!code && !(code = advance(reader)) && !(code = advance(reader)) &&
	    reader->yaml.event.type != YAML_STREAM_END_EVENT)
		code = REFUSE(reader, line_of(reader),
			      "a second document begins here; remove the '---'");
	yaml_events_close(&reader->yaml);
	return code;
}

int config_read_file(struct server_config *config, const struct config_text *file,
		     struct error *err)
{
	struct reader reader = { .path = file->path,
				 .stored = file->stored,
				 .spares_disks = file->stored && file->is_start,
				 .config = config,
				 .err = err };
	char copy[PATH_MAX];

	if (file->length > CONFIG_BYTES_MAX)
		return error_set(err, -EINVAL, "%s: it has more than %zu MiB", file->path,
				 CONFIG_BYTES_MAX / MIB);
	config->path = must(strdup(file->path));
	text_copy(copy, sizeof(copy), file->path);

	const char *folder = dirname(copy);

	if (!realpath(folder, reader.folder))
		text_copy(reader.folder, sizeof(reader.folder), folder);
	return read_document(&reader, file->text, file->length, NULL);
}

int config_read_volume(struct volume_spec **spec, const json_t *description, bool stored,
		       struct error *err)
{
	char *text = must(json_dumps(description, JSON_ENCODE_ANY));

	*spec = spec_create(FROM_CONTROL);
	(*spec)->description = text;

	int code = read_document(&(struct reader){ .stored = stored, .err = err }, text,
				 strlen(text), *spec);

	if (code) {
		spec_free(*spec);
		*spec = NULL;
	}
	return code;
}
