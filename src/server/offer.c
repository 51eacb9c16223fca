#include "server/offer.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/text.h"
#include "server/api/api.h"
#include "server/config_source.h"
#include "server/control.h"
#include "server/reports.h"
#include "server/supervisor.h"
#include "volume/handover.h"

#define WHAT "the server"
#define SPARE_DESCRIPTORS 256

/* Paths and files need not be UTF-8, so they go as bytes. */
static json_t *put_text(struct handover *handover, const char *text)
{
	return text ? handover_put_data(handover, text, strlen(text)) : NULL;
}

/* NULL if there is no such key. The caller frees it. */
static char *take_text(const struct offer *offer, const char *key)
{
	size_t length;
	const char *bytes =
		handover_bytes(offer->handover, json_object_get(offer->document, key), &length);

	return bytes ? must(strndup(bytes, length)) : NULL;
}

static bool has_text(const struct offer *offer, const char *key, const char *wanted)
{
	char *text = take_text(offer, key);
	bool is_same = text && strcmp(text, wanted) == 0;

	free(text);
	return is_same;
}

/* Where hosts find it: a name and a number for each service. */
static json_t *exports_of(const struct served_volume *served)
{
	json_t *exports = json_object();

	for (enum service i = 0; i < SERVICE_COUNT; i++)
		if (served->exports[i])
			json_object_set_new(exports, services[i].word,
					    json_pack("[oi]", report_text(served->exports[i]->name),
						      served->spec->mappings[i].number));
	return exports;
}

static json_t *offer_volumes(struct server *server, struct handover *handover, struct error *err)
{
	json_t *volumes = json_object();

	list_for_each (served, &server->volumes, struct served_volume, link) {
		json_t *storage =
			served->volume ? volume_offer(served->volume, handover, err) : NULL;

		if (served->volume && !storage) {
			error_prefix(err, served->name);
			json_decref(volumes);
			return NULL;
		}
		json_object_set_new(
			volumes, served->name,
			must(json_pack("{s:b, s:o, s:o*, s:o*}", "from_flags",
				       served->spec->origin == FROM_FLAGS, "exports",
				       exports_of(served), "storage", storage, "problem",
				       served->problem ? report_text(served->problem) : NULL)));
	}
	return volumes;
}

static size_t descriptors_needed(struct server *server)
{
	size_t count = SPARE_DESCRIPTORS + 4 * server->volume_count;

	for (int i = 0; i < SERVICE_COUNT; i++) {
		pthread_mutex_lock(&server->targets[i]->lock);
		count += 2 * (size_t)server->targets[i]->connection_count;
		pthread_mutex_unlock(&server->targets[i]->lock);
	}
	return count;
}

json_t *offer_make(struct server *server, struct handover *handover, struct error *err)
{
	json_t *supervisor = supervisor_offer(handover);

	if (!supervisor) {
		error_format(err, -errno, "cannot make a socket: %s", strerror(errno));
		return NULL;
	}

	json_t *volumes = offer_volumes(server, handover, err);

	if (!volumes) {
		json_decref(supervisor);
		return NULL;
	}

	json_t *sockets = listeners_offer(server, handover), *ports = json_object();

	if (server->metrics)
		json_array_append_new(sockets, handover_put_fd(handover, server->metrics_socket));
	if (server->api)
		json_array_append_new(sockets, handover_put_fd(handover, api_socket(server->api)));
	for (int i = 0; i < SERVICE_COUNT; i++)
		json_object_set_new(ports, services[i].word, json_integer(server->port_numbers[i]));
	json_object_set_new(ports, "discovery", json_integer(server->discovery_port));
	json_object_set_new(ports, "metrics", json_integer(server->metrics_port));
	json_object_set_new(ports, "api", json_integer(server->api_port));
	return must(json_pack(
		"{s:s, s:i, s:s, s:I, s:o, s:o, s:o, s:o, s:o*, s:o*, s:o, s:o, s:o, s:o}", "step",
		"offer", "version", HANDOVER_VERSION, "ferry", FERRY_VERSION, "descriptors",
		(json_int_t)descriptors_needed(server), "supervisor", supervisor, "name",
		put_text(handover, server->name), "program", put_text(handover, server->program),
		"state_dir", put_text(handover, server->fixed.state_dir), "file_path",
		put_text(handover, server->applied.path), "file",
		server->applied.path
			? handover_put_data(handover, server->applied.text, server->applied.length)
			: NULL,
		"ports", ports, "sockets", sockets, "control",
		control_offer(server->control, handover), "volumes", volumes));
}

static int read_socket(struct offer *offer, const json_t *reference, struct error *err)
{
	struct address address = { 0 }, none;
	int fd = handover_take_fd(offer->handover, reference);

	sys->socket_names(fd, &address.any, &none.any, sizeof(none));
	if (!address.any.sa_family || dictionary_get(&offer->sockets, address_text(&address).text))
		return handover_refuse("a listener", err);

	int *kept = NEW(int);

	*kept = fd;
	dictionary_set(&offer->sockets, address_text(&address).text, kept);
	return 0;
}

int offer_read(struct offer *offer, struct error *err)
{
	json_t *supervisor, *sockets, *reference;
	const char *release;
	int version, descriptors;
	size_t i;

	if (handover_unpack(offer->document, WHAT, err, "{s:i, s:s}", "version", &version, "ferry",
			    &release))
		return err->code;
	if (version > HANDOVER_VERSION)
		return error_set(err, -ENOTSUP,
				 "this is ferry " FERRY_VERSION
				 ", which is too old to take over from "
				 "ferry %s; going back to it needs a restart",
				 release);
	if (handover_unpack(offer->document, WHAT, err, "{s:i, s:o, s:o, s:o}", "descriptors",
			    &descriptors, "supervisor", &supervisor, "sockets", &sockets, "volumes",
			    &offer->volumes) ||
	    supervisor_adopt(supervisor, offer->handover, err))
		return err->code;

	/* Once there are threads, each doubling of the descriptor table takes milliseconds. */
	int highest = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, descriptors);

	if (highest >= 0)
		close(highest);
	json_array_foreach (sockets, i, reference)
		if (read_socket(offer, reference, err))
			return err->code;
	return 0;
}

static void close_socket(void *fd)
{
	close(*(int *)fd);
	free(fd);
}

void offer_close(struct offer *offer)
{
	dictionary_clear(&offer->sockets, close_socket);
	handover_destroy(offer->handover);
	json_decref(offer->document);
}

int offer_take_socket(struct offer *offer, const struct address *address)
{
	int *kept = dictionary_get(&offer->sockets, address_text(address).text);
	int fd = kept ? *kept : -1;

	dictionary_set(&offer->sockets, address_text(address).text, NULL);
	free(kept);
	return fd;
}

/* A volume on the command line stays away if a request has removed it. */
static void drop_removed(const struct offer *offer, struct server_config *config)
{
	size_t kept = 0;

	for (size_t i = 0; i < config->volume_count; i++) {
		struct volume_spec *spec = config->volumes[i];
		const json_t *offered = json_object_get(offer->volumes, spec->config.name);

		if (spec->origin != FROM_FLAGS ||
		    json_is_true(json_object_get(offered, "from_flags")))
			config->volumes[kept++] = spec;
		else
			spec_free(spec);
	}
	config->volume_count = kept;
}

static int take_fixed_settings(struct server *server, struct server_config *config,
			       json_t *warnings, struct error *err)
{
	const struct applied_file *applied = &server->applied;
	struct desired now = { 0 };

	if (config_source_at_start(server->command_line, &now, err))
		return err->code;
	config->fixed = now.config->fixed;

	/* Whether the API listens, and with TLS, is fixed. So its secrets come along. */
	struct api_secrets former = config->api;

	config->api = now.config->api;
	now.config->api = former;
	if (!applied->path || now.file.length != applied->length ||
	    memcmp(now.file.text, applied->text, applied->length) != 0)
		json_array_append_new(
			warnings,
			json_string(
				"of the configuration file, an upgrade takes only the settings "
				"that "
				"a reload cannot; 'ferry ctl reload' applies any other change"));
	desired_free(&now);
	return 0;
}

int offer_configure(struct server *server, struct desired *desired, json_t *warnings,
		    struct error *err)
{
	const struct offer *offer = server->offer;
	struct applied_file *applied = &server->applied;

	free(server->program);
	server->program = take_text(offer, "program");
	applied->path = take_text(offer, "file_path");
	applied->text = take_text(offer, "file");
	applied->length = applied->text ? strlen(applied->text) : 0;
	desired->is_start = desired->keeps_requests = true;
	if (!server->program || !applied->path != !applied->text)
		return handover_refuse(WHAT, err);

	struct config_text file = { applied->path, applied->text, applied->length, .stored = true };

	if (config_load(&desired->config, server->command_line, applied->path ? &file : NULL,
			err) ||
	    (server->command_line->file &&
	     take_fixed_settings(server, desired->config, warnings, err)))
		return err->code;
	if (!has_text(offer, "state_dir", desired->config->fixed.state_dir))
		return error_set(err, -EINVAL, "state-dir changes only with a restart");
	drop_removed(offer, desired->config);
	return 0;
}

static void recall_port(const struct offer *offer, const char *key, int *number)
{
	json_int_t bound =
		json_integer_value(json_object_get(json_object_get(offer->document, "ports"), key));

	if (!*number && bound > 0 && bound <= UINT16_MAX)
		*number = (int)bound;
}

int offer_recall(struct server *server, struct error *err)
{
	const struct offer *offer = server->offer;
	const char *gateway = server->fixed.gateway;

	if (*gateway && !has_text(offer, "name", gateway))
		return error_set(err, -EINVAL, "gateway changes only with a restart");

	char *name = take_text(offer, "name");

	if (!name)
		return handover_refuse(WHAT, err);
	text_copy(server->name, sizeof(server->name), name);
	free(name);
	for (int i = 0; i < SERVICE_COUNT; i++)
		recall_port(offer, services[i].word, &server->port_numbers[i]);
	recall_port(offer, "discovery", &server->discovery_port);
	recall_port(offer, "metrics", &server->metrics_port);
	recall_port(offer, "api", &server->api_port);
	return 0;
}

bool offer_has_open(const struct offer *offer, const char *name)
{
	return json_object_get(json_object_get(offer->volumes, name), "storage");
}

int offer_describe_volume(const struct offer *offer, struct volume_config *config,
			  struct error *err)
{
	const json_t *offered = json_object_get(offer->volumes, config->name);
	const char *problem = json_string_value(json_object_get(offered, "problem"));

	config->offer = json_object_get(offered, "storage");
	config->handover = offer->handover;
	return config->offer ? 0
			     : error_set(err, -EAGAIN, "%s", problem ? problem : "it is opening");
}

/* A protocol that the new settings turn off takes its exports with it. */
static int check_exports(const struct server *server, const struct served_volume *served,
			 const json_t *before, struct error *err)
{
	json_t *after = exports_of(served);
	int code = 0;

	for (enum service i = 0; i < SERVICE_COUNT && !code; i++) {
		const json_t *had = json_object_get(before, services[i].word);

		if (had && config_serves(&server->fixed, i) &&
		    !json_equal(had, json_object_get(after, services[i].word)))
			code = error_set(err, -EINVAL, "hosts would no longer find %s at %s",
					 served->name, json_string_value(json_array_get(had, 0)));
	}
	json_decref(after);
	return code;
}

int offer_check_served(const struct server *server, struct error *err)
{
	const char *name;
	json_t *offered;

	json_object_foreach (server->offer->volumes, name, offered) {
		const struct served_volume *served = served_find(server, name);

		if (!offer_has_open(server->offer, name))
			continue;
		if (!served || !served->volume)
			return error_set(err, -ENOENT, "%s would no longer be served", name);
		if (check_exports(server, served, json_object_get(offered, "exports"), err))
			return err->code;
	}
	return 0;
}
