/* One volume's place in a server: its name, its description and its exports. Nothing here blocks.
 */
#include <search.h>
#include <stdio.h>

#include "base/log.h"
#include "base/text.h"
#include "export/view.h"
#include "server/names.h"
#include "server/refusals.h"
#include "server/reports.h"
#include "volume/medium.h"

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

/* It answers to its name as listed and as it was given, but to no third spelling. */
struct served_volume *served_find_spelt(const struct server *server, const char *text)
{
	uint64_t spelling = name_spelling(text, strlen(text));
	char name[VOLUME_NAME_BYTES];

	name_make(name, text, strlen(text));

	struct served_volume *served = served_find(server, name);

	return served && (spelling == served->spec->spelling ||
			  spelling == name_spelling(name, strlen(name)))
		       ? served
		       : NULL;
}

struct served_volume *served_find_typed(const struct server *server, const char *text,
					struct error *err)
{
	struct served_volume *served = served_find_spelt(server, text);
	char name[VOLUME_NAME_BYTES];
	struct nearest_name search = { .typed = name };

	if (served)
		return served;
	name_make(name, text, strlen(text));
	list_for_each (other, &server->volumes, struct served_volume, link)
		nearest_name_offer(&search, other->name);
	if (search.nearest)
		error_format(err, REFUSED_UNKNOWN,
			     "no volume is named '%.200s'; the nearest is '%s'", text,
			     search.nearest);
	else
		error_format(err, REFUSED_UNKNOWN, "no volume is named '%.200s'", text);
	return NULL;
}

struct volume *served_hold(struct server *server, const char *text, struct error *err)
{
	pthread_mutex_lock(&server->lock);

	const struct served_volume *served = served_find_typed(server, text, err);
	struct volume *volume = served && !served_require_open(served, err) ? served->volume : NULL;

	if (volume)
		volume_hold(volume);
	pthread_mutex_unlock(&server->lock);
	return volume;
}

int served_require_open(const struct served_volume *served, struct error *err)
{
	return served->volume ? 0
			      : error_set(err, -EAGAIN, "%s is not being served: %s", served->name,
					  served->problem ? served->problem : "it is opening");
}

int served_check_unused(const struct served_volume *served, struct error *err)
{
	int code = 0;

	for (enum service i = 0; i < SERVICE_COUNT && !code; i++) {
		struct export *export = served->exports[i] ? served->exports[i]->export : NULL;

		if (!export)
			continue;
		pthread_mutex_lock(&export->catalog->lock);
		list_for_each (view, &export->views, struct view, link)
			if (!view->evict)
				code = error_set(
					err, REFUSED_IN_USE,
					"%s is in use by %s; disconnect there first, or force it",
					served->name, view_label(view));
		pthread_mutex_unlock(&export->catalog->lock);
	}
	return code;
}

const char *served_source(const struct served_volume *served)
{
	const char *moved_to = served->volume ? served->volume->moved_to : NULL;

	return moved_to ? moved_to : served->spec->config.source;
}

static void set_access(struct served_export *exported, struct access_list *access)
{
	if (access_equal(exported->access, access))
		return;
	export_set_access(exported->export, access_hold(access));
	access_drop(exported->access);
	exported->access = access;
}

static void map_volume(struct server *server, struct served_volume *served, enum service service)
{
	const struct mapping_spec *mapping = &served->spec->mappings[service];
	struct export_name name = mapping_export_name(served->spec, service);
	struct served_export **found = tfind(&(struct served_export){ .name = name.text },
					     &server->exports[service], by_export),
			     *exported = found ? *found : NEW(struct served_export);

	if (!found) {
		struct export_identity identity = mapping->identity;

		identity.server_number = served->spec->disk.server_number;
		if (!*identity.serial)
			text_copy(identity.serial, sizeof(identity.serial),
				  served->volume->identity.serial);
		exported->access = access_hold(mapping->access);
		exported->export = catalog_add(server->catalogs[service], name.text, &identity,
					       exported->access);
		exported->name = exported->export->name;
		must(tsearch(exported, &server->exports[service], by_export));
	}
	set_access(exported, mapping->access);
	exported->volume_count++;
	export_map_volume(exported->export, (unsigned)mapping->number, served->volume,
			  served->spec->visibility);
	pthread_mutex_lock(&server->lock);
	served->exports[service] = exported;
	pthread_mutex_unlock(&server->lock);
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

/* `old` is the spec that was last logged, or NULL. */
static void log_closed_protocols(const struct server *server, const struct volume_spec *old,
				 const struct volume_spec *spec)
{
	char names[128] = "";

	for (int i = 0; i < SERVICE_COUNT; i++) {
		const char *unguarded = spec->mappings[i].unguarded;

		if (!unguarded || (old && old->mappings[i].unguarded == unguarded))
			continue;
		for (int carrier = 0; carrier < CARRIER_COUNT; carrier++)
			if (server->fixed.services[i].carried[carrier])
				snprintf(names + strlen(names), sizeof(names) - strlen(names),
					 "%s%s", *names ? ", " : "",
					 services[i].protocols[carrier]);
		if (*names)
			log_limited("%s is not offered over %s, which cannot check %s",
				    spec->config.name, names, unguarded);
		*names = '\0';
	}
}

struct served_volume *served_create(struct server *server)
{
	server->waiting_count++;
	return NEW(struct served_volume);
}

void served_unname(struct server *server, struct served_volume *served)
{
	pthread_mutex_lock(&server->lock);
	tdelete(served, &server->by_name, by_name);
	pthread_mutex_unlock(&server->lock);
}

void served_describe(struct server *server, struct served_volume *served, struct volume_spec *spec)
{
	struct volume_spec *old = served->spec;

	if (served->volume && strcmp(served->name, spec->config.name) != 0)
		volume_rename(served->volume, spec->config.name);
	pthread_mutex_lock(&server->lock);
	served->spec = spec;
	text_copy(served->name, sizeof(served->name), spec->config.name);
	must(tsearch(served, &server->by_name, by_name));
	if (!old) {
		list_append(&server->volumes, &served->link);
		server->volume_count++;
	}
	pthread_mutex_unlock(&server->lock);
	log_closed_protocols(server, old, spec);
	spec_free(old);
}

void served_narrow(struct server *server, struct served_volume *served,
		   const struct volume_spec *spec)
{
	for (enum service i = 0; i < SERVICE_COUNT; i++) {
		if (!mapping_stays(served->spec, spec, i))
			unmap_volume(server, served, i);
		if (!served->exports[i])
			continue;
		export_set_visibility(served->exports[i]->export,
				      (unsigned)spec->mappings[i].number, spec->visibility);
	}
}

void served_set_problem(struct server *server, struct served_volume *served, const char *problem)
{
	char *copy = problem ? must(strdup(problem)) : NULL;

	if (problem && (!served->problem || strcmp(problem, served->problem) != 0))
		log_line("%s is not being served: %s", served->name, problem);
	else if (!problem && served->problem)
		log_news("%s is being served now", served->name);
	pthread_mutex_lock(&server->lock);
	free(served->problem);
	served->problem = copy;
	pthread_mutex_unlock(&server->lock);
}

void served_confine(struct served_volume *served, const struct volume_spec *spec)
{
	for (enum service i = 0; i < SERVICE_COUNT; i++)
		if (served->exports[i] && spec->mappings[i].access)
			set_access(served->exports[i], spec->mappings[i].access);
}

void served_offer(struct server *server, struct served_volume *served, struct volume *opened)
{
	const struct volume_spec *spec = served->spec;
	const struct server_config *config = server->config;
	const struct saved_export *saved = state_find(&server->state, served->name);

	if (opened) {
		pthread_mutex_lock(&server->lock);
		served->volume = opened;
		pthread_mutex_unlock(&server->lock);
		server->waiting_count--;
	}
	if (saved && !saved_export_has_source(saved, spec->config.source))
		saved = NULL;
	for (size_t i = 0; i < config->address_count; i++)
		volume_set_path(served->volume, config->listener_numbers[i],
				saved_export_path(saved, &config->addresses[i]));
	volume_set_limits(served->volume, spec->iops_limit, spec->bandwidth_limit);
	medium_set_removable(served->volume, spec->removable);
	for (enum service i = 0; i < SERVICE_COUNT; i++) {
		if (served->exports[i])
			set_access(served->exports[i], spec->mappings[i].access);
		else if (spec->mappings[i].enabled)
			map_volume(server, served, i);
	}
	served_set_problem(server, served, NULL);
}

struct volume *served_withdraw(struct server *server, struct served_volume *served)
{
	struct volume *volume = served->volume;

	for (enum service i = 0; i < SERVICE_COUNT; i++)
		unmap_volume(server, served, i);
	pthread_mutex_lock(&server->lock);
	served->volume = NULL;
	pthread_mutex_unlock(&server->lock);
	server->waiting_count += volume != NULL;
	return volume;
}

void served_destroy(struct server *server, struct served_volume *served)
{
	served_unname(server, served);
	pthread_mutex_lock(&server->lock);
	list_remove(&served->link);
	server->volume_count--;
	pthread_mutex_unlock(&server->lock);
	server->waiting_count--;
	spec_free(served->spec);
	free(served->problem);
	free(served);
}
