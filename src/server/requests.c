#include "server/requests.h"

#include <stdarg.h>
#include <stdio.h>

#include "server/change_requests.h"
#include "server/moves.h"
#include "server/names.h"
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

static int begin_listing(struct request *request, const char *key, enum listing_kind kind)
{
	if (request_unpack(request, "{}"))
		return request->err.code;
	request->listing_key = key;
	request->listing.kind = kind;
	return request_then(request, REQUEST_LISTING, write_piece);
}

static int list(struct request *request)
{
	json_object_update_new(request->reply, report_server(request->server));
	return begin_listing(request, "volumes", LISTING_VOLUMES);
}

static int usage(struct request *request)
{
	usage_timed = true;
	return begin_listing(request, "volumes", LISTING_USAGE);
}

static int sessions(struct request *request)
{
	return begin_listing(request, "sessions", LISTING_SESSIONS);
}

/* The reply is made whole, because the sessions have to end whether or not the client reads it. */
static int drop(struct request *request)
{
	struct listing dropped = { .kind = LISTING_SESSIONS };

	if (request_unpack(request, "{s:s}", "host", &dropped.sessions.drop))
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

static const struct handler {
	const char *command;
	bool changes;
	request_step_fn *first_step;
} handlers[] = {
	{ "add", true, request_add },
	{ "set", true, request_set },
	{ "rename", true, request_rename },
	{ "remove", true, request_remove },
	{ "resize", true, request_resize },
	{ "path", true, request_path },
	{ "apply", true, request_apply },
	{ "reload", true, request_reload },
	{ "move", true, request_move },
	{ "clear-reservations", true, request_clear_reservations },
	{ "snapshot", true, request_snapshot },
	{ "snapshots", true, request_snapshots },
	{ "remove-snapshot", true, request_remove_snapshot },
	{ "rollback", true, request_rollback },
	{ "clone", true, request_clone },
	{ "upgrade", true, request_upgrade },
	{ "move-status", false, request_move_status },
	{ "cancel-move", false, request_cancel_move },
	{ "list", false, list },
	{ "usage", false, usage },
	{ "sessions", false, sessions },
	{ "drop", false, drop },
	{ "reservations", false, reservations },
};

static const struct handler *handler_for(const json_t *arguments)
{
	const char *command = json_string_value(json_object_get(arguments, "command"));

	for (size_t i = 0; command && i < ARRAY_SIZE(handlers); i++)
		if (strcmp(command, handlers[i].command) == 0)
			return &handlers[i];
	return NULL;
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
	json_object_del(request->arguments, "command");
	if (!handler->changes)
		return handler->first_step(request);

	const json_t *added = json_object_get(request->arguments, "volume");
	const char *name =
		json_string_value(json_object_get(added ? added : request->arguments, "name"));

	if (name)
		name_make(request->name, name, strlen(name));
	request->changes = true;
	return request_then(request, REQUEST_WORKING, handler->first_step);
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
		request->reply = must(json_pack("{s:b, s:o, s:b}", "ok", false, "error",
						report_text(request->err.text), "invalid",
						request->err.code == -EINVAL));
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
