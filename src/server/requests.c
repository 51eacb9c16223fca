#include "server/requests.h"

#include <stdarg.h>
#include <stdio.h>

#include "server/change_requests.h"
#include "server/descriptions.h"
#include "server/moves.h"
#include "server/names.h"
#include "server/pool_requests.h"
#include "server/refusals.h"
#include "server/reports.h"
#include "server/upgrade.h"
#include "volume/nexus.h"

/* Long replies take turns. A first piece is small, so that a burst of them delays others little. */
#define FIRST_PIECE_BYTES (2 * KIB)
#define PIECE_BYTES (32 * KIB)

int request_then(struct request *request, enum request_stage stage, request_step_fn *step)
{
	request->stage = stage;
	request->step = step;
	return 0;
}

int request_put(struct request *request, const char *key, json_t *value)
{
	json_object_set_new(request->reply, key, value);
	return 0;
}

int request_unpack(struct request *request, const char *format, ...)
{
	json_error_t problem;
	va_list targets;

	va_start(targets, format);

	int failed = json_vunpack_ex(request->arguments, &problem, JSON_STRICT, format, targets);

	va_end(targets);
	return failed ? error_set(&request->err, -EINVAL, "a bad request: %s", problem.text) : 0;
}

struct served_volume *request_find(struct request *request, const char *text)
{
	return served_find_typed(request->server, text, &request->err);
}

struct served_volume *request_find_open(struct request *request, const char *text)
{
	struct served_volume *served = request_find(request, text);

	return served && served_require_open(served, &request->err) == 0 ? served : NULL;
}

int request_require_volume(struct request *request, const char *text)
{
	pthread_mutex_lock(&request->server->lock);

	bool found = request_find(request, text);

	pthread_mutex_unlock(&request->server->lock);
	return found ? 0 : request->err.code;
}

bool request_put_volume(struct request *request, const char *name)
{
	size_t local_count;
	struct address *local = address_list_local(&local_count);

	pthread_mutex_lock(&request->server->lock);

	const struct served_volume *served = served_find(request->server, name);

	if (served)
		request_put(request, "volume",
			    report_volume(request->server, served, local, local_count));
	pthread_mutex_unlock(&request->server->lock);
	free(local);
	return served;
}

/* Writes a document without its last `omitted` bytes, and drops the reference. */
static void write_json(FILE *out, json_t *document, size_t omitted)
{
	char *text = must(json_dumps(document, JSON_COMPACT));

	fwrite(text, 1, strlen(text) - omitted, out);
	free(text);
	json_decref(document);
}

static int write_piece(struct request *request)
{
	static const char ending[] = "]}";
	FILE *out = must(open_memstream(&request->output, &request->output_bytes));
	size_t wanted_bytes = request->listed ? PIECE_BYTES : FIRST_PIECE_BYTES;
	json_t *entry;

	if (request->reply) {
		request_put(request, request->listing_key, json_array());
		write_json(out, request->reply, strlen(ending));
		request->reply = NULL;
	}
	while ((entry = listing_next(&request->listing, request->server))) {
		if (request->listed++)
			fputc(',', out);
		write_json(out, entry, 0);
		if (ftell(out) >= (long)wanted_bytes)
			break;
	}
	if (entry)
		request_then(request, REQUEST_LISTING, write_piece);
	else
		fprintf(out, "%s\n", ending);
	fclose(out);
	return 0;
}

int request_begin_listing(struct request *request, const char *key, enum listing_kind kind)
{
	request->listing_key = key;
	request->listing.kind = kind;
	return request_then(request, REQUEST_LISTING, write_piece);
}

static int list(struct request *request)
{
	if (request_unpack(request, "{}"))
		return request->err.code;
	json_object_update_new(request->reply, report_server(request->server));
	return request_begin_listing(request, "volumes", LISTING_VOLUMES);
}

static int usage(struct request *request)
{
	if (request_unpack(request, "{}"))
		return request->err.code;
	usage_timed = true;
	return request_begin_listing(request, "volumes", LISTING_USAGE);
}

/* Has the walk see only the sessions of the volume that is named, or those that the request may. */
static int narrow_walk(struct request *request, struct session_walk *walk, const char *typed)
{
	char name[VOLUME_NAME_BYTES];

	if (typed && request_require_volume(request, typed))
		return request->err.code;
	if (typed) {
		name_make(name, typed, strlen(typed));
		walk->volume = json_string(name);
	}
	if (request->is_confined)
		walk->within = request_pool_volumes(request);
	return 0;
}

static int sessions(struct request *request)
{
	const char *name = NULL;

	return request_unpack(request, "{s?s}", "name", &name) ||
			       narrow_walk(request, &request->listing.sessions, name)
		       ? request->err.code
		       : request_begin_listing(request, "sessions", LISTING_SESSIONS);
}

/* The reply is made whole, because the sessions have to end whether or not the client reads it. */
static int drop(struct request *request)
{
	struct listing dropped = { .kind = LISTING_SESSIONS };
	const char *name = NULL;

	if (request_unpack(request, "{s:s, s?s}", "host", &dropped.sessions.drop, "name", &name) ||
	    narrow_walk(request, &dropped.sessions, name))
		return request->err.code;
	return request_put(request, "sessions", listing_collect(&dropped, request->server));
}

static int reservations(struct request *request)
{
	const char *name;

	if (request_unpack(request, "{s:s}", "name", &name))
		return request->err.code;
	pthread_mutex_lock(&request->server->lock);

	const struct served_volume *served = request_find_open(request, name);
	struct reservations *state = served ? volume_reservations(served->volume) : NULL;

	pthread_mutex_unlock(&request->server->lock);
	if (!served)
		return request->err.code;
	json_object_update_new(request->reply, report_reservations(state));
	free(state);
	return 0;
}

/* How a request with "within_pools" is kept there. */
enum confinement {
	UNCONFINABLE,
	BY_VOLUME, /* It names one volume, which has to be a pool's. */
	BY_ITSELF, /* Its steps see to that. */
};

static const struct handler {
	const char *command;
	bool changes;
	request_step_fn *first_step;
	enum confinement confinement;
} handlers[] = {
	{ "add", true, request_add, UNCONFINABLE },
	{ "create", true, request_create_volume, BY_ITSELF },
	{ "set", true, request_set, BY_VOLUME },
	{ "grant", true, request_grant, BY_VOLUME },
	{ "revoke", true, request_revoke, BY_VOLUME },
	{ "rename", true, request_rename, BY_VOLUME },
	{ "remove", true, request_remove, BY_VOLUME },
	{ "resize", true, request_resize, BY_VOLUME },
	{ "path", true, request_path, UNCONFINABLE },
	{ "apply", true, request_apply, UNCONFINABLE },
	{ "reload", true, request_reload, UNCONFINABLE },
	{ "move", true, request_move, UNCONFINABLE },
	{ "clear-reservations", true, request_clear_reservations, UNCONFINABLE },
	{ "snapshot", true, request_snapshot, BY_VOLUME },
	{ "snapshots", true, request_snapshots, BY_VOLUME },
	{ "remove-snapshot", true, request_remove_snapshot, BY_VOLUME },
	{ "rollback", true, request_rollback, BY_VOLUME },
	{ "clone", true, request_clone, UNCONFINABLE },
	{ "pools", true, request_pools, BY_ITSELF },
	{ "upgrade", true, request_upgrade, UNCONFINABLE },
	{ "move-status", false, request_move_status, UNCONFINABLE },
	{ "cancel-move", false, request_cancel_move, UNCONFINABLE },
	{ "list", false, list, UNCONFINABLE },
	{ "volumes", false, request_volumes, BY_ITSELF },
	{ "volume", false, request_volume, BY_VOLUME },
	{ "usage", false, usage, UNCONFINABLE },
	{ "sessions", false, sessions, BY_ITSELF },
	{ "drop", false, drop, BY_ITSELF },
	{ "reservations", false, reservations, UNCONFINABLE },
};

static const struct handler *handler_for(const json_t *arguments)
{
	const char *command = json_string_value(json_object_get(arguments, "command"));

	for (size_t i = 0; command && i < ARRAY_SIZE(handlers); i++)
		if (strcmp(command, handlers[i].command) == 0)
			return &handlers[i];
	return NULL;
}

/* The volume that it names, by itself or in its one snapshot, for the caller to free; or NULL. */
static char *named_volume(const json_t *arguments)
{
	const json_t *snapshots = json_object_get(arguments, "snapshots");
	const char *name = json_string_value(json_object_get(arguments, "name"));
	const char *snapshot = json_string_value(json_array_size(snapshots) == 1
							 ? json_array_get(snapshots, 0)
							 : json_object_get(arguments, "snapshot"));

	if (name)
		return must(strdup(name));
	return snapshot && strchr(snapshot, '@')
		       ? must(strndup(snapshot, (size_t)(strrchr(snapshot, '@') - snapshot)))
		       : NULL;
}

/* A change has its volume's name to itself by now, so the name cannot come to stand for another. */
static int begin(struct request *request)
{
	const struct handler *handler = handler_for(request->arguments);
	char *name = named_volume(request->arguments);
	int code = 0;

	json_object_del(request->arguments, "command");
	if (request->is_confined &&
	    (handler->confinement == UNCONFINABLE || (handler->confinement == BY_VOLUME && !name)))
		code = error_set(&request->err, REFUSED_OUTSIDE_POOLS,
				 "that '%s' would reach beyond the pools", handler->command);
	else if (request->is_confined && name && handler->first_step != request_create_volume)
		code = request_check_confined(request, name);
	free(name);
	return code ? code : handler->first_step(request);
}

static int read_line(struct request *request)
{
	request->arguments =
		json_loadb(request->line, request->line_bytes, JSON_REJECT_DUPLICATES, NULL);

	const struct handler *handler = handler_for(request->arguments);

	/* A change that comes during an upgrade is handed over as its line. */
	if (!handler || !handler->changes) {
		free(request->line);
		request->line = NULL;
	}
	if (!handler)
		return error_set(
			&request->err, -EINVAL,
			"a request is a JSON object on one line, with a known \"command\"");
	request->is_confined = json_is_true(json_object_get(request->arguments, "within_pools"));
	if (request->is_confined)
		json_object_del(request->arguments, "within_pools");
	if (!handler->changes)
		return begin(request);

	const json_t *added = json_object_get(request->arguments, "volume");
	char *name = added || !request->is_confined ? NULL : named_volume(request->arguments);
	const char *typed =
		name ?: json_string_value(description_get(added ?: request->arguments, "name"));

	if (typed)
		name_make(request->name, typed, strlen(typed));
	free(name);
	request->changes = true;
	return request_then(request, REQUEST_WORKING, begin);
}

struct request *request_create(struct server *server, char *line, size_t line_bytes)
{
	struct request *request = NEW(struct request);

	request->server = server;
	request->line = line;
	request->line_bytes = line_bytes;
	request->reply = must(json_pack("{s:b}", "ok", true));
	request->warnings = json_array();
	request_then(request, REQUEST_READING, read_line);
	return request;
}

static void write_reply(struct request *request, bool failed)
{
	FILE *out = must(open_memstream(&request->output, &request->output_bytes));

	if (failed) {
		json_decref(request->reply);
		request->reply = must(json_pack("{s:b, s:o, s:b, s:s}", "ok", false, "error",
						report_text(request->err.text), "invalid",
						request->err.code == -EINVAL, "code",
						refusal_of_code(request->err.code)->word));
	} else if (json_array_size(request->warnings)) {
		json_object_set(request->reply, "warnings", request->warnings);
	}
	write_json(out, request->reply, 0);
	fputc('\n', out);
	fclose(out);
	json_decref(request->arguments); /* They can be too large to free on the loop. */
	change_destroy(request->change);
	request->reply = request->arguments = NULL;
	request->change = NULL;
}

void request_run(struct request *request)
{
	request->stage = REQUEST_DONE;

	int code = request->step(request);

	assert(!code || request->stage == REQUEST_DONE);
	if (request->stage == REQUEST_DONE && !request->output)
		write_reply(request, code);
}

static int refuse(struct request *request)
{
	return error_set(&request->err, -EAGAIN,
			 "too many changes are waiting, as when a disk is stuck; try again later");
}

void request_refuse(struct request *request)
{
	request->changes = false;
	request_then(request, REQUEST_READING, refuse);
}

void request_destroy(struct request *request)
{
	listing_end(&request->listing);
	json_decref(request->arguments);
	json_decref(request->reply);
	json_decref(request->warnings);
	json_decref(request->temporaries);
	free(request->line);
	free(request->output);
	free(request);
}
