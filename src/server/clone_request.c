/*
 * The request that makes a file from a snapshot, and adds it. The addition is rehearsed first, so
 * that a name that is taken is refused before a long copy, and not after it.
 */
#include "base/log.h"
#include "base/text.h"
#include "server/change_requests.h"
#include "server/snapshot_names.h"
#include "volume/clone.h"

/* The request's `context`. */
struct cloning {
	struct clone clone;
	char name[SNAPSHOT_NAME_BYTES];
	json_t *description;
	struct volume_spec *spec;
	bool dry_run;
	request_step_fn *reply_to_add;
};

static int finish(struct request *request, int code)
{
	struct cloning *cloning = request->context;

	if (cloning->clone.origin)
		volume_release(cloning->clone.origin);
	json_decref(cloning->description);
	spec_free(cloning->spec);
	free(cloning);
	return code;
}

/* Goes on as an `add` request with this description, which it takes, and then runs `step`. */
static int add_then(struct request *request, json_t *description, bool dry_run,
		    request_step_fn *step)
{
	struct cloning *cloning = request->context;

	change_destroy(request->change);
	json_decref(request->arguments);
	request->arguments =
		must(json_pack("{s:o, s:b}", "volume", description, "dry_run", dry_run));
	if (request_add(request))
		return request->err.code;
	cloning->reply_to_add = request->step;
	return request_then(request, REQUEST_CHANGING, step);
}

static int reply(struct request *request)
{
	struct cloning *cloning = request->context;
	int code = cloning->reply_to_add(request);

	if (code)
		clone_abandon(&cloning->clone);
	else
		clone_keep(&cloning->clone);
	request_put(request, "reflink", json_boolean(cloning->clone.is_reflink));
	return finish(request, code);
}

static int copy(struct request *request)
{
	struct cloning *cloning = request->context;
	struct clone *clone = &cloning->clone;

	if (cloning->dry_run || request->change->err.code)
		return finish(request, cloning->reply_to_add(request));
	if (clone_make(clone, &request->err))
		return finish(request, request->err.code);
	log_news("cloned the snapshot %s@%s", clone->origin->name, clone->name);
	volume_release(clone->origin);
	clone->origin = NULL;
	if (add_then(request, json_incref(cloning->description), false, reply) == 0)
		return 0;
	clone_abandon(clone);
	return finish(request, request->err.code);
}

static int check_settings(const struct volume_config *config, const struct volume *origin,
			  struct error *err)
{
	if (*config->source != '/')
		return error_set(err, -EINVAL, "a clone is a file; give its whole path, from /");
	if (config->create_bytes)
		return error_set(err, -EINVAL,
				 "a clone has its snapshot's size; resize it afterwards");
	if (!uuid_is_null(config->adopt))
		return error_set(err, -EINVAL, "a clone is a new disk, and adopts no identity");
	return clone_check_settings(config, origin, err);
}

/* The file is not there yet, so memory stands in for it. */
static json_t *describe_rehearsal(const struct cloning *cloning)
{
	json_t *description = json_object(), *value;
	const char *key;

	json_object_foreach (cloning->description, key, value)
		if (text_choice(key, (const char *[]){ "source", "name" }, 2) < 0)
			json_object_set(description, key, value);
	json_object_set_new(description, "source", json_string("mem:1M"));
	json_object_set_new(description, "name", json_string(cloning->spec->config.name));
	return description;
}

int request_clone(struct request *request)
{
	struct server *server = request->server;
	struct error *err = &request->err;
	struct snapshot_info found;
	json_t *description;
	int dry_run = false;
	const char *text;

	if (request_unpack(request, "{s:s, s:o, s?b}", "snapshot", &text, "volume", &description,
			   "dry_run", &dry_run))
		return err->code;

	struct cloning *cloning = request->context = NEW(struct cloning);
	struct clone *clone = &cloning->clone;

	cloning->description = json_incref(description);
	cloning->dry_run = dry_run;
	if (config_read_volume(&cloning->spec, description, false, err))
		return finish(request, err->code);
	*clone = (struct clone){ snapshot_name_split(server, text, cloning->name, err),
				 cloning->name, cloning->spec->config.source,
				 server->fixed.state_dir, .stopping = &server->is_stopping };
	if (!clone->origin || check_settings(&cloning->spec->config, clone->origin, err) ||
	    snapshot_name_find(clone->origin, cloning->name, &found, err) ||
	    clone_check(clone, err))
		return finish(request, err->code);
	text_copy(cloning->name, sizeof(cloning->name), found.name);
	return add_then(request, describe_rehearsal(cloning), true, copy)
		       ? finish(request, err->code)
		       : 0;
}
