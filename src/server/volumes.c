/* One volume's life in a server: waiting, open and exported, and leaving. */
#include <search.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "server/reports.h"
#include "volume/nexus.h"

#define NAME_ID_BYTES 6
#define LEAVING_POLL_US 1000

const char *const path_words[] = { "optimized", "non-optimized", "standby", "inaccessible" };

static int by_name(const void *a, const void *b)
{
	return strcmp(a, b);
}

static int by_export(const void *a, const void *b)
{
	return strcmp(((const struct served_export *)a)->name,
		      ((const struct served_export *)b)->name);
}

struct served_volume *served_find(const struct server *server, const char *name)
{
	struct served_volume **found = tfind(name, &server->by_name, by_name);

	return found ? *found : NULL;
}

/* Needs no lock of the server's, since only one change runs at a time. */
static void set_access(struct served_export *exported, struct access_list *access)
{
	if (access_equal(exported->access, access))
		return;
	export_set_access(exported->export, access_hold(access));
	access_drop(exported->access);
	exported->access = access;
}

static int map_volume(struct server *server, struct served_volume *served, enum service service,
		      struct error *err)
{
	const struct mapping_spec *mapping = &served->spec->mappings[service];
	const struct identity *identity = &served->volume->identity;
	char name[SERVICE_NAME_BYTES], id[2 * NAME_ID_BYTES + 1];
	struct export_identity export_identity = mapping->identity;

	export_identity.server_number = (uint8_t)served->volume->server_number;
	text_hex(id, identity->uuid, NAME_ID_BYTES);
	if (*mapping->name || service >= NAMED_SERVICES)
		text_copy(name, sizeof(name), *mapping->name ? mapping->name : served->name);
	else
		snprintf(name, sizeof(name), "%s%s-%s", services[service].name_prefix, served->name,
			 id);
	if (!*export_identity.serial)
		text_copy(export_identity.serial, sizeof(export_identity.serial), identity->serial);

	struct served_export **found = tfind(&(struct served_export){ .name = name },
					     &server->exports[service], by_export),
			     *exported = found ? *found : NULL;

	if (exported && !(exported->grouped && mapping->grouped))
		return error_set(err, -EEXIST, "%s is another volume's name; share it as a %s",
				 name, services[service].group_key);
	if (exported && exported->export->identity.server_number != export_identity.server_number)
		return error_set(err, -EINVAL,
				 "the volumes of %s have to be all local, or all in one Ceph pool "
				 "and namespace",
				 name);
	if (!exported) {
		exported = NEW(struct served_export);
		exported->export = catalog_add(server->catalogs[service], name, &export_identity,
					       access_hold(mapping->access));
		*exported = (struct served_export){ exported->export->name, exported->export,
						    mapping->access, 0, mapping->grouped };
		must(tsearch(exported, &server->exports[service], by_export));
	}
	set_access(exported, mapping->access);
	exported->volume_count++;
	export_map_volume(exported->export, (unsigned)mapping->number, served->volume,
			  served->spec->visibility);
	pthread_mutex_lock(&server->lock);
	served->exports[service] = exported;
	pthread_mutex_unlock(&server->lock);
	return 0;
}

static void unmap_volume(struct server *server, struct served_volume *served, enum service service)
{
	struct served_export *exported = served->exports[service];

	if (!exported)
		return;
	pthread_mutex_lock(&server->lock);
	served->exports[service] = NULL;
	pthread_mutex_unlock(&server->lock);
	if (--exported->volume_count) {
		export_unmap_volume(exported->export,
				    (unsigned)served->spec->mappings[service].number);
		return;
	}
	tdelete(exported, &server->exports[service], by_export);
	export_remove(exported->export);
	access_drop(exported->access);
	free(exported);
}

void served_restore_paths(struct server *server, struct served_volume *served)
{
	const json_t *paths =
		json_object_get(saved_exports_find(&server->saved_exports, served->spec), "paths");

	for (unsigned i = 0; served->volume && i < server->config->address_count; i++) {
		const char *word = json_string_value(json_object_get(
			paths, address_host_text(&server->config->addresses[i]).text));
		int state = word ? text_choice(word, path_words, ARRAY_SIZE(path_words)) : -1;

		volume_set_path(served->volume, i, (enum path_state)MAX(state, PATH_OPTIMIZED));
	}
}

/* It fails only if the server has chosen a number, and cannot store it. */
static int remember(struct server *server, const struct volume_spec *spec, struct error *err)
{
	json_t *numbers = json_object();
	bool has_chosen = false;

	/* Hosts of a subsystem or target that it has left may still hold its number there. */
	json_object_update(
		numbers,
		json_object_get(saved_exports_find(&server->saved_exports, spec), "numbers"));
	for (int i = 0; i < NAMED_SERVICES; i++) {
		const struct mapping_spec *mapping = &spec->mappings[i];
		const json_t *stored = json_object_get(numbers, mapping->name);

		if (!mapping->grouped || (stored && json_integer_value(stored) == mapping->number))
			continue;
		has_chosen |= mapping->given_number == NUMBER_NONE;
		json_object_set_new(numbers, mapping->name, json_integer(mapping->number));
	}

	int code = saved_exports_set(&server->saved_exports, spec, "numbers", numbers, err);

	/* An entry also keeps the source, for served_check_spec() after a restart. */
	if (!code && spec->origin == FROM_FILE && spec->config.create_bytes &&
	    !saved_exports_find(&server->saved_exports, spec))
		saved_exports_set(&server->saved_exports, spec, "has_size", json_true(), err);
	return has_chosen ? code : 0;
}

/* `old` is the spec that was last logged, or NULL. */
static void log_closed_protocols(const struct server *server, const struct volume_spec *old,
				 const struct volume_spec *spec)
{
	char names[128] = "";

	for (int i = 0; i < SERVICE_COUNT; i++)
		for (int carrier = 0; carrier < CARRIER_COUNT; carrier++)
			if (spec->mappings[i].lacks_secret &&
			    !(old && old->mappings[i].lacks_secret) &&
			    server->fixed.services[i].carried[carrier])
				snprintf(names + strlen(names), sizeof(names) - strlen(names),
					 "%s%s", *names ? ", " : "",
					 services[i].protocols[carrier]);
	if (*names)
		log_limited("%s is not offered over %s, which cannot check its secret",
			    spec->config.name, names);
}

/* Brings an open volume into line with its spec. */
static int settle(struct server *server, struct served_volume *served, struct error *err)
{
	const struct volume_spec *spec = served->spec;
	struct volume *volume = served->volume;

	volume_set_limits(volume, spec->iops_limit, spec->bandwidth_limit);
	if (remember(server, spec, err))
		return err->code;
	for (int i = 0; i < SERVICE_COUNT; i++) {
		if (served->exports[i]) {
			set_access(served->exports[i], spec->mappings[i].access);
			export_set_visibility(served->exports[i]->export,
					      (unsigned)spec->mappings[i].number, spec->visibility);
		} else if (spec->mappings[i].enabled && map_volume(server, served, i, err)) {
			return err->code;
		}
	}
	return 0;
}

static int grow_as_described(const struct volume_spec *spec, uint64_t saved_bytes,
			     struct volume *volume, struct error *err)
{
	uint64_t wanted = MAX(spec->config.grows ? spec->config.create_bytes : 0, saved_bytes);

	return wanted > volume->size_bytes && volume_resize(volume, wanted, err)
		       ? error_prefix(err, spec->config.source)
		       : 0;
}

/* The source that the volume of this name has, or last had. NULL if none is known. */
static const char *former_source(const struct server *server, const struct volume_spec *spec)
{
	const struct served_volume *served = served_find(server, spec->config.name);
	const json_t *saved = json_object_get(server->saved_exports.by_name, spec->config.name);

	if (served && served->volume)
		return served->spec->config.source;
	return saved_exports_find(&server->saved_exports, spec)
		       ? spec->config.source
		       : json_string_value(json_object_get(saved, "source"));
}

int served_check_spec(const struct server *server, const struct volume_spec *spec,
		      struct error *err)
{
	const struct volume_config *config = &spec->config;
	const char *former = spec->origin == FROM_FILE ? former_source(server, spec) : NULL;

	if (former && config->create_bytes && strcmp(former, config->source) != 0 &&
	    !volume_source_has_scheme(former) && !volume_source_has_scheme(config->source) &&
	    access(config->source, F_OK))
		return error_set(err, -EINVAL,
				 "%s is missing, and '%s' had the source %s; correct the path, or "
				 "for a blank disk create the file first",
				 config->source, config->name, former);
	if (uuid_is_null(config->adopt))
		return 0;
	list_for_each (other, &server->volumes, struct served_volume, link)
		if (other->volume && strcmp(other->name, config->name) != 0 &&
		    uuid_compare(other->volume->identity.uuid, config->adopt) == 0)
			return error_set(err, -EINVAL,
					 "'%s' is being served with that identity; remove it first",
					 other->name);
	return 0;
}

int served_open(struct server *server, const struct volume_spec *spec, bool fresh,
		struct volume **volume, struct error *err)
{
	const json_t *saved = saved_exports_find(&server->saved_exports, spec);
	struct volume_config config = spec->config;

	if (json_is_string(saved))
		return error_set(err, -EBADMSG, "%s", json_string_value(saved));
	if (served_check_spec(server, spec, err))
		return err->code;
	config.state_dir = *server->fixed.state_dir ? server->fixed.state_dir : NULL;
	config.server_name = server->name;
	config.watcher = server->watcher;
	config.create_once = !fresh && spec->origin != FROM_FLAGS;
	if (volume_open(volume, &config, err))
		return err->code;

	uint8_t *identity = (uint8_t *)&(*volume)->identity;
	const uint8_t *given = (const uint8_t *)&spec->identity,
		      *mask = (const uint8_t *)&spec->identity_mask;

	for (size_t i = 0; i < sizeof(struct identity); i++)
		identity[i] = mask[i] ? given[i] : identity[i];
	if (grow_as_described(
		    spec,
		    spec->origin == FROM_FLAGS
			    ? 0
			    : (uint64_t)json_integer_value(json_object_get(saved, "size_bytes")),
		    *volume, err) == 0)
		return 0;
	volume_close(*volume);
	*volume = NULL;
	return err->code;
}

static void set_state(struct server *server, struct served_volume *served, struct volume *volume,
		      const char *problem)
{
	char *copy = problem ? must(strdup(problem)) : NULL;

	if (problem && (!served->problem || strcmp(problem, served->problem) != 0))
		log_line("%s is not being served: %s", served->name, problem);
	else if (!problem && served->problem)
		log_news("%s is being served now", served->name);
	pthread_mutex_lock(&server->lock);
	server->unsettled += (unsigned)(!!problem - !!served->problem);
	free(served->problem);
	served->problem = copy;
	served->volume = volume;
	pthread_mutex_unlock(&server->lock);
}

/* Unmaps the volume. Its hosts let go of it later, on their own loops. */
static void withdraw(struct server *server, struct served_volume *served, const char *problem)
{
	struct volume *volume = served->volume;

	for (int i = 0; i < SERVICE_COUNT; i++)
		unmap_volume(server, served, i);
	if (volume) {
		struct served_volume *removed = NEW(struct served_volume);

		removed->volume = volume;
		list_append(&server->removed, &removed->link);
		server->unsettled++;
	}
	if (!problem && served->problem) { /* It is going, so its problem has not ended. */
		server->unsettled--;
		return;
	}
	set_state(server, served, NULL, problem);
}

static void bring_up(struct server *server, struct served_volume *served, struct volume *volume,
		     bool fresh)
{
	struct error err;

	if (!volume && served_open(server, served->spec, fresh, &volume, &err)) {
		set_state(server, served, NULL, err.text);
		return;
	}
	pthread_mutex_lock(&server->lock);
	served->volume = volume;
	pthread_mutex_unlock(&server->lock);
	served_restore_paths(server, served);
	if (settle(server, served, &err))
		withdraw(server, served, err.text);
	else
		set_state(server, served, volume, NULL);
	endpoints_announce(server, served);
}

struct served_volume *served_add(struct server *server, struct volume_spec *spec,
				 struct volume *volume, bool fresh)
{
	struct served_volume *served = NEW(struct served_volume);

	text_copy(served->name, sizeof(served->name), spec->config.name);
	served->spec = spec;
	pthread_mutex_lock(&server->lock);
	list_append(&server->volumes, &served->link);
	must(tsearch(served, &server->by_name, by_name));
	pthread_mutex_unlock(&server->lock);
	server->volume_count++;
	log_closed_protocols(server, NULL, spec);
	bring_up(server, served, volume, fresh);
	return served;
}

void served_unmap_changed(struct server *server, struct served_volume *served,
			  const struct volume_spec *spec)
{
	for (int i = 0; i < SERVICE_COUNT; i++) {
		if (!mapping_same(&served->spec->mappings[i], &spec->mappings[i]))
			unmap_volume(server, served, i);
		else if (served->exports[i] && spec->mappings[i].access)
			set_access(served->exports[i], spec->mappings[i].access);
	}
}

int served_change(struct server *server, struct served_volume *served, struct volume_spec *spec,
		  struct error *err)
{
	struct volume_spec *old = served->spec;

	pthread_mutex_lock(&server->lock);
	served->spec = spec;
	pthread_mutex_unlock(&server->lock);
	log_closed_protocols(server, old, spec);
	spec_free(old);
	if (!served->volume)
		return 0;
	if (settle(server, served, err) == 0)
		return grow_as_described(spec, 0, served->volume, err);
	withdraw(server, served, err->text);
	return err->code;
}

int served_resize(struct server *server, struct served_volume *served, uint64_t size_bytes,
		  struct error *err)
{
	if (volume_resize(served->volume, size_bytes, err))
		return error_prefix(err, served->name);
	if (volume_can_persist(served->volume) || served->spec->origin == FROM_FLAGS)
		return 0;
	return saved_exports_set(&server->saved_exports, served->spec, "size_bytes",
				 json_integer((json_int_t)size_bytes), err);
}

void served_remove(struct server *server, struct served_volume *served)
{
	pthread_mutex_lock(&server->lock);
	list_remove(&served->link);
	tdelete(served, &server->by_name, by_name);
	pthread_mutex_unlock(&server->lock);
	server->volume_count--;
	withdraw(server, served, NULL);
	spec_free(served->spec);
	free(served->problem);
	free(served);
}

int served_close_removed(struct server *server, unsigned patience_ms, struct error *err)
{
	int code = 0;

	for (unsigned waited_us = 0;; waited_us += LEAVING_POLL_US) {
		struct served_volume *removed;
		struct list held;

		list_init(&held);
		while ((removed = list_pop(&server->removed, struct served_volume, link))) {
			if (removed->volume->holds > 1) {
				list_append(&held, &removed->link);
				continue;
			}
			if (volume_close(removed->volume))
				code = error_set(err, -EIO,
						 "a volume's last flush has failed; see the log");
			free(removed);
			server->unsettled--;
		}
		while ((removed = list_pop(&held, struct served_volume, link)))
			list_append(&server->removed, &removed->link);

		const struct served_volume *slow =
			list_first(&server->removed, struct served_volume, link);

		if (!slow)
			return code;
		if (waited_us >= 1000 * patience_ms)
			return error_set(err, -EBUSY,
					 "hosts have lost %s, but its storage has yet to finish "
					 "some I/O; it is closed when that is done",
					 slow->volume->name);
		usleep(LEAVING_POLL_US);
	}
}

void served_retry(struct server *server)
{
	struct error ignored;

	served_close_removed(server, 0, &ignored);
	list_for_each (served, &server->volumes, struct served_volume, link)
		if (!served->volume)
			bring_up(server, served, NULL, false);
}
