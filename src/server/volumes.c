/* One volume's life in a server: waiting, open and exported, and leaving. */
#include <search.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "server/reports.h"
#include "volume/users.h"

#define NAME_ID_BYTES 6
#define LEAVING_POLL_US 1000

const char *const path_words[] = { "optimized", "non-optimized", "standby", "inaccessible" };

static int by_name(const void *a, const void *b)
{
	return strcmp(a, b);
}

static int by_export(const void *a, const void *b)
{
	return strcmp(((const struct offer *)a)->name, ((const struct offer *)b)->name);
}

struct served_volume *served_find(const struct server *server, const char *name)
{
	struct served_volume **found = tfind(name, &server->by_name, by_name);

	return found ? *found : NULL;
}

/* Everything that is not the server's list is guarded only by being the changes' own. */
static void set_access(struct offer *offer, struct access_list *access)
{
	if (access_equal(offer->access, access))
		return;
	export_set_access(offer->export, access_hold(access));
	access_drop(offer->access);
	offer->access = access;
}

static int take_seat(struct server *server, struct served_volume *served, enum service service,
		     struct error *err)
{
	const struct seat *seat = &served->spec->seats[service];
	const struct identity *identity = &served->volume->identity;
	char name[SERVICE_NAME_BYTES], id[2 * NAME_ID_BYTES + 1];
	struct nameplate plate = seat->plate;

	plate.gateway = (uint8_t)served->volume->gateway;
	text_hex(id, identity->uuid, NAME_ID_BYTES);
	if (*seat->name || service == SERVICE_RNBD)
		text_copy(name, sizeof(name), *seat->name ? seat->name : served->name);
	else
		snprintf(name, sizeof(name), "%s%s-%s", services[service].name_prefix, served->name,
			 id);
	if (!*plate.serial)
		text_copy(plate.serial, sizeof(plate.serial), identity->serial);

	struct offer **found = tfind(&(struct offer){ .name = name }, &server->offers[service],
				     by_export),
		     *offer = found ? *found : NULL;

	if (offer && !(offer->grouped && seat->grouped))
		return error_set(err, -EEXIST, "%s is another volume's name; share it as a %s",
				 name, services[service].group_key);
	if (offer && offer->export->plate.gateway != plate.gateway)
		return error_set(err, -EINVAL,
				 "the volumes of %s have to be all local, or all in one Ceph pool "
				 "and namespace",
				 name);
	if (!offer) {
		offer = NEW(struct offer);
		offer->export = catalog_add(server->catalogs[service], name, &plate,
					    access_hold(seat->access));
		*offer = (struct offer){ offer->export->name, offer->export, seat->access, 0,
					 seat->grouped };
		must(tsearch(offer, &server->offers[service], by_export));
	}
	set_access(offer, seat->access);
	offer->members++;
	export_add_unit(offer->export, (unsigned)seat->number, served->volume);
	pthread_mutex_lock(&server->lock);
	served->offers[service] = offer;
	pthread_mutex_unlock(&server->lock);
	return 0;
}

static void leave_seat(struct server *server, struct served_volume *served, enum service service)
{
	struct offer *offer = served->offers[service];

	if (!offer)
		return;
	pthread_mutex_lock(&server->lock);
	served->offers[service] = NULL;
	pthread_mutex_unlock(&server->lock);
	if (--offer->members) {
		export_remove_unit(offer->export, (unsigned)served->spec->seats[service].number);
		return;
	}
	tdelete(offer, &server->offers[service], by_export);
	export_remove(offer->export);
	access_drop(offer->access);
	free(offer);
}

void served_restore_paths(struct server *server, struct served_volume *served)
{
	const json_t *paths = json_object_get(notes_find(&server->notes, served->spec), "paths");

	for (unsigned i = 0; served->volume && i < server->config->address_count; i++) {
		const char *word = json_string_value(json_object_get(
			paths, address_host_text(&server->config->addresses[i]).text));
		int state = word ? text_choice(word, path_words, ARRAY_SIZE(path_words)) : -1;

		volume_set_path(served->volume, i, (enum path_state)MAX(state, PATH_OPTIMIZED));
	}
}

static int remember_numbers(struct server *server, const struct volume_spec *spec,
			    struct error *err)
{
	json_t *numbers = json_object();

	for (int i = 0; i < NAMED_SERVICES; i++)
		if (spec->seats[i].grouped && spec->seats[i].given_number == NUMBER_NONE)
			json_object_set_new(numbers, spec->seats[i].name,
					    json_integer(spec->seats[i].number));
	return notes_set(&server->notes, spec, "numbers", numbers, err);
}

/* Brings an open volume into line with its spec. */
static int settle(struct server *server, struct served_volume *served, struct error *err)
{
	const struct volume_spec *spec = served->spec;
	struct volume *volume = served->volume;

	volume->request_limit.per_second = spec->iops_limit;
	volume->byte_limit.per_second = spec->bandwidth_limit;
	if (remember_numbers(server, spec, err))
		return err->code;
	for (int i = 0; i < SERVICE_COUNT; i++) {
		if (served->offers[i])
			set_access(served->offers[i], spec->seats[i].access);
		else if (spec->seats[i].offered && take_seat(server, served, i, err))
			return err->code;
	}
	return 0;
}

static int grow_as_described(const struct volume_spec *spec, uint64_t noted_bytes,
			     struct volume *volume, struct error *err)
{
	uint64_t wanted = MAX(spec->config.grows ? spec->config.create_bytes : 0, noted_bytes);

	return wanted > volume->size_bytes && volume_resize(volume, wanted, err)
		       ? error_prefix(err, spec->config.source)
		       : 0;
}

int served_open(struct server *server, const struct volume_spec *spec, bool fresh,
		struct volume **volume, struct error *err)
{
	const json_t *note = notes_find(&server->notes, spec);
	struct volume_config config = spec->config;

	if (json_is_string(note))
		return error_set(err, -EBADMSG, "%s", json_string_value(note));
	config.state_dir = *server->fixed.state_dir ? server->fixed.state_dir : NULL;
	config.gateway = server->gateway;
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
			    : (uint64_t)json_integer_value(json_object_get(note, "size_bytes")),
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

/* Its hosts let go of it on their own loops. */
static void withdraw(struct server *server, struct served_volume *served, const char *problem)
{
	struct volume *volume = served->volume;

	for (int i = 0; i < SERVICE_COUNT; i++)
		leave_seat(server, served, i);
	if (volume) {
		struct served_volume *leaver = NEW(struct served_volume);

		leaver->volume = volume;
		list_append(&server->leaving, &leaver->link);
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
	ways_announce(server, served);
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
	bring_up(server, served, volume, fresh);
	return served;
}

void served_vacate(struct server *server, struct served_volume *served,
		   const struct volume_spec *spec)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		if (!seat_same(&served->spec->seats[i], &spec->seats[i]))
			leave_seat(server, served, i);
}

int served_change(struct server *server, struct served_volume *served, struct volume_spec *spec,
		  struct error *err)
{
	struct volume_spec *old = served->spec;

	pthread_mutex_lock(&server->lock);
	served->spec = spec;
	pthread_mutex_unlock(&server->lock);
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
	return notes_set(&server->notes, served->spec, "size_bytes",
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

int served_await_leavers(struct server *server, unsigned patience_ms, struct error *err)
{
	int code = 0;

	for (unsigned waited_us = 0;; waited_us += LEAVING_POLL_US) {
		struct served_volume *leaver;
		struct list held;

		list_init(&held);
		while ((leaver = list_pop(&server->leaving, struct served_volume, link))) {
			if (leaver->volume->holds) {
				list_append(&held, &leaver->link);
				continue;
			}
			if (volume_close(leaver->volume))
				code = error_set(err, -EIO,
						 "a volume's last flush has failed; see the log");
			free(leaver);
			server->unsettled--;
		}
		while ((leaver = list_pop(&held, struct served_volume, link)))
			list_append(&server->leaving, &leaver->link);

		const struct served_volume *slow =
			list_first(&server->leaving, struct served_volume, link);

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

	served_await_leavers(server, 0, &ignored);
	list_for_each (served, &server->volumes, struct served_volume, link)
		if (!served->volume)
			bring_up(server, served, NULL, false);
}
