/* Turns each request's JSON into a desired state, and the outcome of the change into its reply. */
#include "server/change_requests.h"

#include <malloc.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "server/closing.h"
#include "server/config_source.h"
#include "server/descriptions.h"
#include "server/names.h"
#include "server/refusals.h"
#include "server/reports.h"
#include "server/settings.h"

#define UNUSED_LOOKS 10
#define UNUSED_LOOK_US 50000

/* Takes "dry_run" out of the arguments. */
static struct desired *begin(struct request *request)
{
	json_t *dry_run = json_object_get(request->arguments, "dry_run");

	request->change = change_create(request->server);
	request->change->dry_run = json_is_true(dry_run);
	if (json_is_boolean(dry_run))
		json_object_del(request->arguments, "dry_run");
	return &request->change->desired;
}

static struct desired_volume *begin_volume(struct request *request, enum volume_wish wish)
{
	struct desired_volume *wanted = &begin(request)->volume;

	wanted->wish = wish;
	text_copy(wanted->name, sizeof(wanted->name), request->name);
	return wanted;
}

/* Returns the change's outcome. Whether it has changed anything goes to `*changed`. */
static int take_outcome(struct request *request, bool *changed)
{
	struct change *change = request->change;

	*changed = !change->err.code && !change->dry_run && json_array_size(change->report);
	request->err = change->err;
	json_array_extend(request->warnings, change->warnings);
	return change->err.code;
}

static int reply_with_changes(struct request *request, bool *changed)
{
	return take_outcome(request, changed)
		       ? request->err.code
		       : request_put(request, "changes", json_incref(request->change->report));
}

static int reply_plainly(struct request *request)
{
	bool changed;

	return request->change->dry_run ? reply_with_changes(request, &changed)
					: take_outcome(request, &changed);
}

static int reply_with_volume(struct request *request)
{
	bool changed;

	if (reply_with_changes(request, &changed) || request->change->dry_run)
		return request->err.code;

	const json_t *first = json_array_get(request->change->report, 0);
	const char *name = *request->new_name ? request->new_name : request->name;

	if (changed && json_object_get(json_object_get(first, "values"), "name"))
		log_news("renamed %s to %s", request->name, name);
	else if (changed)
		log_news("%s %s",
			 json_array_size(json_object_get(first, "what")) ? "changed" : "added",
			 name);
	request_put_volume(request, name);
	return 0;
}

int request_add(struct request *request)
{
	struct desired_volume *wanted = begin_volume(request, WISH_ADD);
	json_t *description;

	if (request_unpack(request, "{s:o}", "volume", &description) ||
	    config_read_volume(&wanted->spec, description, false, &request->err))
		return request->err.code;

	const struct volume_config *config = &wanted->spec->config;

	if (*config->source != '/' && !volume_source_has_scheme(config->source))
		return error_set(&request->err, -EINVAL, "give the source's whole path, from /");
	text_copy(wanted->name, sizeof(wanted->name), config->name);
	text_copy(request->new_name, sizeof(request->new_name), config->name);
	return request_then(request, REQUEST_CHANGING, reply_with_volume);
}

/* Returns an added volume's description, for the caller to alter and pass to rewrite(). */
static json_t *description_of(struct request *request, const char *name)
{
	struct desired_volume *wanted = &request->change->desired.volume;

	pthread_mutex_lock(&request->server->lock);

	const struct served_volume *served = request_find(request, name);

	if (served && !served->spec->description)
		error_format(&request->err, -EINVAL,
			     "%s is %s; change it there. Only an added volume is changed this way",
			     served->name, origin_phrases[served->spec->origin]);
	else if (served)
		wanted->rewritten = must(strdup(served->spec->description));
	pthread_mutex_unlock(&request->server->lock);
	return wanted->rewritten ? must(json_loads(wanted->rewritten, 0, NULL)) : NULL;
}

static int rewrite(struct request *request, json_t *description, bool keeps_name)
{
	struct desired_volume *wanted = &request->change->desired.volume;
	int code = config_read_volume(&wanted->spec, description, true, &request->err);

	json_decref(description);
	if (code)
		return code;
	if (keeps_name)
		text_copy(wanted->spec->config.name, VOLUME_NAME_BYTES, wanted->name);
	text_copy(request->new_name, sizeof(request->new_name), wanted->spec->config.name);
	return request_then(request, REQUEST_CHANGING, reply_with_volume);
}

/* What is new is read by itself first, since what was stored may have passed looser rules. */
static int check_alone(struct request *request, const char *key, json_t *value)
{
	json_t *description = must(json_pack("{s:s, s:O}", "source", "null:1M", key, value));
	struct volume_spec *spec;
	int code = config_read_volume(&spec, description, false, &request->err);

	spec_free(spec);
	json_decref(description);
	return code;
}

int request_set(struct request *request)
{
	const char *name, *key;
	json_t *given, *value, *description;

	begin_volume(request, WISH_REWRITE);
	if (request_unpack(request, "{s:s, s:o}", "name", &name, "settings", &given))
		return request->err.code;
	if (!json_object_size(given))
		return error_set(&request->err, -EINVAL,
				 "say what to set, like --allow or --iops-limit");
	json_object_foreach (given, key, value) {
		if (!setting_can_be_set(key))
			return error_set(
				&request->err, -EINVAL,
				"'%.80s' cannot be set; only allow, visible-to, the secrets, "
				"read-only, removable, label and the limits can",
				key);
		if (strcasecmp(key, "allow") == 0 && !json_is_null(value) &&
		    check_alone(request, key, value))
			return request->err.code;
	}
	if (!(description = description_of(request, name)))
		return request->err.code;
	json_object_foreach (given, key, value) {
		if (strcasecmp(key, "label") != 0 || json_is_null(value)) {
			description_put(description, key, json_incref(value));
		} else if (description_change_labels(description, value, &request->err)) {
			json_decref(description);
			return request->err.code;
		}
	}
	return rewrite(request, description, true);
}

static int change_access(struct request *request, const char *name, enum access_change change,
			 json_t *hosts)
{
	bool are_texts = json_is_array(hosts);
	json_t *description;

	for (size_t i = 0; i < json_array_size(hosts); i++)
		are_texts &= json_is_string(json_array_get(hosts, i));
	if (!are_texts)
		return error_set(&request->err, -EINVAL, "give the hosts as a list of texts");
	if (check_alone(request, "allow", hosts) || !(description = description_of(request, name)))
		return request->err.code;
	if (change != ACCESS_GRANT_ONLY && !description_get(description, "allow")) {
		json_decref(description);
		return error_set(&request->err, -EINVAL,
				 "%s has no list of its own, and one would replace the server's; "
				 "set its whole list",
				 request->name);
	}
	description_change_access(description, change, hosts);
	return rewrite(request, description, true);
}

int request_grant(struct request *request)
{
	const char *name;
	int only = false;
	json_t *hosts;

	begin_volume(request, WISH_REWRITE);
	return request_unpack(request, "{s:s, s:o, s?b}", "name", &name, "hosts", &hosts, "only",
			      &only)
		       ? request->err.code
		       : change_access(request, name, only ? ACCESS_GRANT_ONLY : ACCESS_GRANT,
				       hosts);
}

int request_revoke(struct request *request)
{
	const char *name;
	json_t *hosts;

	begin_volume(request, WISH_REWRITE);
	return request_unpack(request, "{s:s, s:o}", "name", &name, "hosts", &hosts)
		       ? request->err.code
		       : change_access(request, name, ACCESS_REVOKE, hosts);
}

int request_rename(struct request *request)
{
	json_t *new_name, *description;
	const char *name;

	begin_volume(request, WISH_REWRITE);
	if (request_unpack(request, "{s:s, s:o}", "name", &name, "new_name", &new_name) ||
	    check_alone(request, "name", new_name) ||
	    !(description = description_of(request, name)))
		return request->err.code;
	description_put(description, "name", json_incref(new_name));
	return rewrite(request, description, false);
}

static void check_closed(struct main_call *call)
{
	struct request *request = container_of(call, struct request, call);

	closings_check(call->server, request->name, &request->err);
	server_main_call_done(call);
}

static int reply_to_removal(struct request *request)
{
	bool changed;

	if (reply_with_changes(request, &changed))
		return request->err.code;
	if (changed)
		log_news("removed %s", request->name);
	if (json_array_size(request->change->report))
		return request_put(request, "removed", json_true());
	server_call_on_main_loop(request->server, &request->call, check_closed);
	return request->err.code ? request->err.code
				 : request_put(request, "removed", json_false());
}

/* A volume's own name can have been typed with an @. */
static bool names_snapshot(struct request *request, const char *text)
{
	pthread_mutex_lock(&request->server->lock);

	bool is_volume = served_find_typed(request->server, text, &(struct error){ 0 });

	pthread_mutex_unlock(&request->server->lock);
	return strchr(text, '@') && !is_volume;
}

static int remove_as_snapshot(struct request *request, const char *text)
{
	json_t *arguments = must(
		json_pack("{s:[s], s:b}", "snapshots", text, "dry_run", request->change->dry_run));

	json_decref(request->arguments);
	request->arguments = arguments;
	return request_remove_snapshot(request);
}

/* A host that has just disconnected may not have been seen to go yet. */
static void await_unused(struct request *request)
{
	struct server *server = request->server;
	bool is_used = true;

	for (int looks = 0; is_used && looks < UNUSED_LOOKS; looks++) {
		if (looks)
			usleep(UNUSED_LOOK_US);
		pthread_mutex_lock(&server->lock);

		const struct served_volume *served = served_find(server, request->name);

		is_used = served && served_check_unused(served, &(struct error){ 0 });
		pthread_mutex_unlock(&server->lock);
	}
}

/* An intent that could not be dropped would have the storage deleted, once no volume has it. */
static int keep_storage(struct request *request)
{
	char source[PATH_MAX] = "";

	pthread_mutex_lock(&request->server->lock);

	const struct served_volume *served = served_find(request->server, request->name);

	if (served && *served->spec->pool)
		text_copy(source, sizeof(source), served->spec->config.source);
	pthread_mutex_unlock(&request->server->lock);
	return *source ? pool_intent_drop(request->server, source, &request->err) : 0;
}

int request_remove(struct request *request)
{
	static const char *const returns[] = {
		[FROM_FLAGS] =
			"%s returns with a reload or a restart, unless it is taken out of the "
			"command line",
		[FROM_FILE] =
			"%s returns with a reload, or when the file has changed, unless it is "
			"taken out of the file",
	};
	struct desired_volume *wanted = begin_volume(request, WISH_REMOVE);
	int delete = false, unless_in_use = false;
	const char *name;

	if (request_unpack(request, "{s:s, s?b, s?b}", "name", &name, "delete", &delete,
			   "unless_in_use", &unless_in_use))
		return request->err.code;
	if (names_snapshot(request, name))
		return remove_as_snapshot(request, name);
	wanted->wish = delete ? WISH_DELETE : WISH_REMOVE;
	wanted->spares_used = unless_in_use;
	if (unless_in_use)
		await_unused(request);
	if (!delete &&keep_storage(request))
		return request->err.code;
	pthread_mutex_lock(&request->server->lock);

	const struct served_volume *served = request_find(request, name);

	/* Removing what is not there succeeds, so that a request can be repeated. */
	if (!served)
		json_array_append_new(request->warnings, report_text(request->err.text));
	else if (served->spec->origin != FROM_CONTROL)
		json_array_append_new(request->warnings,
				      json_sprintf(returns[served->spec->origin], served->name));
	if (!served && served_find(request->server, wanted->name))
		*wanted->name = '\0'; /* That one was spelt differently. */
	pthread_mutex_unlock(&request->server->lock);
	request->err.code = 0;
	return request_then(request, REQUEST_CHANGING, reply_to_removal);
}

int request_resize(struct request *request)
{
	struct desired_volume *wanted = begin_volume(request, WISH_RESIZE);
	json_int_t size_bytes;
	const char *name;

	if (request_unpack(request, "{s:s, s:I}", "name", &name, "size_bytes", &size_bytes) ||
	    request_require_volume(request, name))
		return request->err.code;
	wanted->size_bytes = (uint64_t)MAX(size_bytes, 0);
	return request_then(request, REQUEST_CHANGING, reply_plainly);
}

int request_path(struct request *request)
{
	struct desired_volume *wanted = begin_volume(request, WISH_PATH);
	const char *name, *where, *word;

	if (request_unpack(request, "{s:s, s:s, s:s}", "name", &name, "listener", &where, "state",
			   &word))
		return request->err.code;

	int state = text_choice(word, (const char *[]){ "unavailable" }, 1) == 0
			    ? PATH_UNAVAILABLE
			    : text_choice(word, path_words, ARRAY_SIZE(path_words));

	if (state < 0)
		return error_set(&request->err, -EINVAL,
				 "'%s' is not optimized, non-optimized, standby or inaccessible",
				 word);
	if (request_require_volume(request, name))
		return request->err.code;
	if (!address_parse(&wanted->listener, where))
		return error_set(&request->err, REFUSED_UNKNOWN,
				 "'%s' is no listener; give an address as --listen has it", where);
	wanted->path = (enum path_state)state;
	return request_then(request, REQUEST_CHANGING, reply_plainly);
}

static int reply_to_apply(struct request *request)
{
	const char *path = json_string_value(json_object_get(request->arguments, "path"));
	const struct change *change = request->change;
	bool changed;
	int code = reply_with_changes(request, &changed);

	if (changed)
		log_news("applied %s, with %zu changes", path ? path : "the configuration",
			 json_array_size(change->report));
	if (!change->dry_run && (!code || (!path && code != -EAGAIN)))
		config_source_set_problem(request->server, code ? request->err.text : NULL);
	malloc_trim(0);
	return code;
}

int request_apply(struct request *request)
{
	struct desired *desired = begin(request);
	struct config_text file = { 0 };

	if (request_unpack(request, "{s:s, s:s%}", "path", &file.path, "text", &file.text,
			   &file.length) ||
	    config_source_apply(request->server, &file, desired, request->warnings, &request->err))
		return request->err.code;
	return request_then(request, REQUEST_CHANGING, reply_to_apply);
}

int request_reload(struct request *request)
{
	struct desired *desired = begin(request);

	if (request_unpack(request, "{}"))
		return request->err.code;
	if (config_source_reload(request->server, desired, &request->err) == 0)
		return request_then(request, REQUEST_CHANGING, reply_to_apply);
	request->change->err = request->err;
	return reply_to_apply(request);
}
