/* What the control socket can be asked. docs/control.md has each request. */
#include <malloc.h>

#include "base/log.h"
#include "base/text.h"
#include "server/reports.h"
#include "volume/nexus.h"

struct call {
	struct server *server;
	json_t *request, *reply, *warnings;
	struct error *err;
};

#define UNPACK(call, ...)                                                                    \
	({                                                                                   \
		json_error_t problem;                                                        \
		json_unpack_ex((call)->request, &problem, JSON_STRICT, __VA_ARGS__)          \
			? error_set((call)->err, -EINVAL, "a bad request: %s", problem.text) \
			: 0;                                                                 \
	})

static struct served_volume *find_open(const struct call *call, const char *text)
{
	char name[VOLUME_NAME_BYTES];

	spec_make_name(name, text, strlen(text));

	struct served_volume *served = served_find(call->server, name);

	if (!served)
		error_format(call->err, -ENOENT,
			     "no volume is named '%s'; 'ferry ctl list' shows them", text);
	else if (!served->volume)
		error_format(call->err, -EAGAIN, "%s is not being served: %s", name,
			     served->problem ? served->problem : "it is opening");
	return served && served->volume ? served : NULL;
}

static int put(const struct call *call, const char *key, json_t *value)
{
	return json_object_set_new(call->reply, key, value);
}

static int put_volume(const struct call *call, const struct served_volume *served)
{
	size_t local_count;
	struct address *local = address_list_local(&local_count);

	pthread_mutex_lock(&call->server->lock);
	put(call, "volume", report_volume(call->server, served, local, local_count));
	pthread_mutex_unlock(&call->server->lock);
	free(local);
	return 0;
}

static bool same_description(const struct volume_spec *a, const struct volume_spec *b)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		if (strcmp(a->mappings[i].name, b->mappings[i].name) != 0 ||
		    a->mappings[i].grouped != b->mappings[i].grouped ||
		    a->mappings[i].given_number != b->mappings[i].given_number)
			return false;
	return strcmp(a->config.source, b->config.source) == 0 &&
	       a->config.create_bytes == b->config.create_bytes &&
	       a->config.block_size == b->config.block_size &&
	       a->config.read_only == b->config.read_only &&
	       a->config.protection == b->config.protection && a->iops_limit == b->iops_limit &&
	       a->bandwidth_limit == b->bandwidth_limit &&
	       memcmp(&a->identity, &b->identity, sizeof(a->identity)) == 0 &&
	       access_equal(a->access, b->access);
}

/* The note comes before any host can write, so that no data is left in a volume that is forgotten.
 */
static int add_new(const struct call *call, struct volume_spec *spec, json_t *description)
{
	struct server *server = call->server;
	struct volume *volume = NULL;
	struct error *err = call->err, ignored;

	if (server->volume_count >= VOLUMES_MAX)
		return error_set(err, -ENOSPC, "a server has up to %d volumes", VOLUMES_MAX);
	if (mappings_resolve(server->config, spec, err) ||
	    mappings_claim(server->claims, spec, CLAIM_GIVEN, NULL, err))
		return err->code;
	if (mappings_claim(server->claims, spec, CLAIM_FREE, NULL, err) == 0 &&
	    served_open(server, spec, true, &volume, err) == 0) {
		if (saved_exports_set(&server->saved_exports, spec, "added",
				      json_incref(description), err)) {
			volume_close(volume);
		} else {
			struct served_volume *served =
				served_add(server, spec_copy(spec), volume, true);

			if (!served->problem)
				return put_volume(call, served);
			error_format(err, -EIO, "%s", served->problem);
			served_remove(server, served);
			saved_exports_forget(&server->saved_exports, spec->config.name, &ignored);
		}
	}
	mappings_release(server->claims, spec);
	return err->code;
}

static int add(const struct call *call)
{
	struct volume_spec *spec;
	json_t *description;

	if (UNPACK(call, "{s:o}", "volume", &description) ||
	    config_read_volume(&spec, description, call->err))
		return call->err->code;

	const struct served_volume *served = served_find(call->server, spec->config.name);
	int code;

	if (*spec->config.source != '/' && !volume_source_has_scheme(spec->config.source))
		code = error_set(call->err, -EINVAL, "give the source's whole path, from /");
	else if (!served)
		code = add_new(call, spec, description);
	else if (served->spec->origin == FROM_CONTROL && same_description(served->spec, spec))
		code = put_volume(call, served);
	else
		code = error_set(
			call->err, -EEXIST,
			"there is another volume named '%s'; remove it, or choose another name",
			served->name);
	if (!code && !served)
		log_news("added %s", spec->config.name);
	spec_free(spec);
	return code;
}

static int remove_volume(const struct call *call)
{
	struct server *server = call->server;
	char name[VOLUME_NAME_BYTES];
	const char *text;

	if (UNPACK(call, "{s:s}", "name", &text))
		return call->err->code;
	spec_make_name(name, text, strlen(text));

	struct served_volume *served = served_find(server, name);
	bool described = served && served->spec->origin != FROM_CONTROL;

	if (!described && saved_exports_forget(&server->saved_exports, name, call->err))
		return call->err->code;
	if (described)
		json_array_append_new(
			call->warnings,
			json_sprintf("%s returns with a reload or a restart, unless it is taken "
				     "out of the %s",
				     name,
				     served->spec->origin == FROM_FILE ? "file" : "command line"));
	put(call, "removed", json_boolean(served));
	if (served) {
		mappings_release(server->claims, served->spec);
		served_remove(server, served);
		log_news("removed %s", name);
	}
	return served_close_removed(server, served ? REMOVAL_PATIENCE_MS : 0, call->err);
}

static int resize(const struct call *call)
{
	struct served_volume *served;
	json_int_t size_bytes;
	const char *name;

	if (UNPACK(call, "{s:s, s:I}", "name", &name, "size_bytes", &size_bytes) ||
	    !(served = find_open(call, name)))
		return call->err->code;
	return served_resize(call->server, served, (uint64_t)MAX(size_bytes, 0), call->err);
}

static const struct address *find_listener(const struct server_config *config, const char *text,
					   struct error *err)
{
	struct address address;

	for (size_t i = 0; i < config->address_count && address_parse(&address, text); i++)
		if (address_same_host(&address, &config->addresses[i]))
			return &config->addresses[i];
	error_format(err, -ENOENT,
		     "'%s' is no listener; give an address as --listen has it, like %s", text,
		     address_host_text(&config->addresses[0]).text);
	return NULL;
}

static int set_path(const struct call *call)
{
	struct server *server = call->server;
	const char *name, *where, *word;
	const struct address *listener;
	struct served_volume *served;

	if (UNPACK(call, "{s:s, s:s, s:s}", "name", &name, "listener", &where, "state", &word))
		return call->err->code;

	int state = text_choice(word, (const char *[]){ "unavailable" }, 1) == 0
			    ? PATH_UNAVAILABLE
			    : text_choice(word, path_words, ARRAY_SIZE(path_words));

	if (state < 0)
		return error_set(call->err, -EINVAL,
				 "'%s' is not optimized, non-optimized, standby or inaccessible",
				 word);
	if (!(served = find_open(call, name)) ||
	    !(listener = find_listener(server->config, where, call->err)))
		return call->err->code;

	json_t *paths = json_object();

	json_object_update(
		paths,
		json_object_get(saved_exports_find(&server->saved_exports, served->spec), "paths"));
	json_object_del(paths, address_host_text(listener).text);
	if (state != PATH_OPTIMIZED)
		json_object_set_new(paths, address_host_text(listener).text,
				    json_string(path_words[state]));
	if (saved_exports_set(&server->saved_exports, served->spec, "paths", paths, call->err))
		return call->err->code;
	volume_set_path(served->volume, (unsigned)(listener - server->config->addresses),
			(enum path_state)state);
	return 0;
}

static int move(const struct call *call)
{
	const char *name, *text = NULL;
	const struct served_volume *served;
	char gateway[SERVER_NAME_BYTES];

	if (UNPACK(call, "{s:s, s?s}", "name", &name, "gateway", &text) ||
	    !(served = find_open(call, name)))
		return call->err->code;
	if (!volume_availability_ops(served->volume))
		return error_set(call->err, -EINVAL,
				 "%s is not an rbd: volume, so it has no other gateway",
				 served->name);
	spec_make_name(gateway, text ? text : "", text ? strlen(text) : 0);
	return volume_availability_ops(served->volume)
			       ->move(served->volume, text ? gateway : NULL, call->err)
		       ? error_prefix(call->err, served->name)
		       : 0;
}

static int apply(const struct call *call)
{
	struct server *server = call->server;
	struct server_config *config;
	struct config_text file;
	int dry_run = false;

	if (UNPACK(call, "{s:s, s:s%, s?b}", "path", &file.path, "text", &file.text, &file.length,
		   "dry_run", &dry_run) ||
	    config_load(&config, server->command_line, &file, call->err))
		return call->err->code;

	const char *own = server->command_line->file;
	char *real = own ? realpath(own, NULL) : NULL, *given = realpath(file.path, NULL);
	struct application how = { own ? NULL : &file, dry_run, json_array(),
				   .warnings = call->warnings };

	if (own && (!real || !given || strcmp(real, given) != 0))
		json_array_append_new(
			call->warnings,
			json_string(
				"a reload or a restart returns to the file that --config names"));
	free(real);
	free(given);
	put(call, "changes", how.changes);

	int code = server_apply(server, config, &how, call->err);

	if (!code && !dry_run && json_array_size(how.changes))
		log_news("applied %s, with %zu changes", file.path, json_array_size(how.changes));
	malloc_trim(0);
	return code;
}

static int list(const struct call *call)
{
	return UNPACK(call, "{}")
		       ? call->err->code
		       : json_object_update_new(call->reply, report_volumes(call->server));
}

static int usage(const struct call *call)
{
	return UNPACK(call, "{}") ? call->err->code
				  : put(call, "volumes", report_usage(call->server));
}

static int sessions(const struct call *call)
{
	return UNPACK(call, "{}") ? call->err->code
				  : put(call, "sessions", report_sessions(call->server, NULL));
}

static int drop(const struct call *call)
{
	const char *host;

	return UNPACK(call, "{s:s}", "host", &host)
		       ? call->err->code
		       : put(call, "sessions", report_sessions(call->server, host));
}

static int reservations(const struct call *call)
{
	const char *name;

	if (UNPACK(call, "{s:s}", "name", &name))
		return call->err->code;
	pthread_mutex_lock(&call->server->lock);

	const struct served_volume *served = find_open(call, name);

	if (served)
		json_object_update_new(call->reply, report_reservations(served->volume));
	pthread_mutex_unlock(&call->server->lock);
	return served ? 0 : call->err->code;
}

struct clearing {
	struct main_call call;
	struct reservation_request reservation;
};

static void cleared(struct reservation_request *reservation, int status)
{
	server_main_call_done(&container_of(reservation, struct clearing, reservation)->call);
}

static void clear_on_main_loop(struct main_call *call)
{
	volume_submit_reservation(&container_of(call, struct clearing, call)->reservation,
				  call->server->main_loop);
}

static int clear_reservations(const struct call *call)
{
	const struct served_volume *served;
	const char *name;

	if (UNPACK(call, "{s:s}", "name", &name) || !(served = find_open(call, name)))
		return call->err->code;

	struct clearing clearing = { .reservation = { RESERVATION_OP_CLEAR_ALL,
						      .volume = served->volume, .done = cleared } };

	server_call_on_main_loop(call->server, &clearing.call, clear_on_main_loop);
	if (clearing.reservation.status)
		return error_set(call->err, -EIO, "cannot clear the reservations of %s: %s",
				 served->name,
				 clearing.reservation.status == -ENOLINK
					 ? "another gateway has it"
					 : "they cannot be stored; see the log");
	log_news("cleared the reservations of %s", served->name);
	return 0;
}

static const struct handler {
	const char *command;
	bool changes;
	int (*run)(const struct call *call);
} handlers[] = {
	{ "add", true, add },
	{ "remove", true, remove_volume },
	{ "resize", true, resize },
	{ "path", true, set_path },
	{ "apply", true, apply },
	{ "move", true, move },
	{ "clear-reservations", true, clear_reservations },
	{ "list", false, list },
	{ "usage", false, usage },
	{ "sessions", false, sessions },
	{ "drop", false, drop },
	{ "reservations", false, reservations },
};

static const struct handler *handler_for(const json_t *request)
{
	const char *command = json_string_value(json_object_get(request, "command"));

	for (size_t i = 0; command && i < ARRAY_SIZE(handlers); i++)
		if (strcmp(command, handlers[i].command) == 0)
			return &handlers[i];
	return NULL;
}

bool server_request_changes(const json_t *request)
{
	return handler_for(request) && handler_for(request)->changes;
}

json_t *server_answer(struct server *server, json_t *request)
{
	const struct handler *handler = handler_for(request);
	struct error err = { -EINVAL,
			     "a request is a JSON object on one line, with a known \"command\"" };
	struct call call = { server, request, json_pack("{s:b}", "ok", true), json_array(), &err };

	json_object_del(request, "command");
	if (!handler || handler->run(&call)) {
		json_decref(call.reply);
		call.reply = must(json_pack("{s:b, s:o, s:b}", "ok", false, "error",
					    report_text(err.text), "invalid", err.code == -EINVAL));
	} else if (json_array_size(call.warnings)) {
		json_object_set(call.reply, "warnings", call.warnings);
	}
	json_decref(call.warnings);
	return call.reply;
}
