/*
 * The request that makes a volume in a pool, blank or from a snapshot:
 *
 *   note an intent > make the storage > add the volume > drop the intent
 *
 * Requests that name one volume take turns, so a repeated one finds the volume, and only compares.
 */
#include "base/log.h"
#include "base/text.h"
#include "server/change_requests.h"
#include "server/descriptions.h"
#include "server/pools.h"
#include "server/snapshot_names.h"
#include "volume/pool_storage.h"

#define STAND_IN "/pool" /* For the source, while a description is only being checked. */

/* The request's `context`. */
struct creation {
	json_t *description; /* What was asked for, and later what is added. */
	struct volume_spec *wanted;
	const char *snapshot; /* As typed; or NULL. */
	char source[PATH_MAX];
	char snapshot_name[SNAPSHOT_NAME_BYTES], origin_source[PATH_MAX];
	struct volume *origin; /* Held. */
	request_step_fn *reply_to_add;
};

static int finish(struct request *request, int code)
{
	struct creation *creation = request->context;

	if (creation->origin)
		volume_release(creation->origin);
	json_decref(creation->description);
	spec_free(creation->wanted);
	free(creation);
	return code;
}

static int read_wish(struct request *request, struct creation *creation, const json_t *given)
{
	static const char *const not_given[] = { "source", "cloned-from", "adopt-identity" };
	struct error *err = &request->err;

	for (size_t i = 0; i < ARRAY_SIZE(not_given); i++)
		if (description_get(given, not_given[i]))
			return error_set(err, -EINVAL, "a pool's new volume takes no '%s'",
					 not_given[i]);
	if (!description_get(given, "name") || !description_get(given, "pool"))
		return error_set(err, -EINVAL, "give the volume's name and its pool");
	creation->description = must(json_deep_copy(given));
	description_put(creation->description, "source", json_string(STAND_IN));
	if (config_read_volume(&creation->wanted, creation->description, false, err))
		return err->code;
	if (!creation->wanted->config.create_bytes == !creation->snapshot)
		return error_set(err, -EINVAL, "give either a size, or a snapshot to clone");
	text_copy(request->new_name, sizeof(request->new_name), creation->wanted->config.name);
	return 0;
}

/* What is copied of a volume that has the name already. */
struct existing {
	json_t *description;
	uint64_t size_bytes;
};

/* The caller holds server->lock. */
static int look_for_existing(struct request *request, struct existing *existing)
{
	const struct served_volume *served = served_find(request->server, request->new_name);

	if (!served)
		return 0;
	if (!pool_of(request->server, served))
		return error_set(&request->err, -EEXIST,
				 "there is another volume named '%s', which is in no pool; choose "
				 "another name",
				 served->name);
	if (served_require_open(served, &request->err))
		return request->err.code;
	*existing = (struct existing){ must(json_loads(served->spec->description, 0, NULL)),
				       served->volume->size_bytes };
	return 0;
}

/* Returns the first key whose value would change the volume, or NULL. What is not given may differ.
 */
static const char *first_conflict(const struct creation *creation, const struct existing *existing,
				  const struct volume_spec *spec)
{
	const char *key;
	json_t *value;

	if (creation->snapshot ? !snapshot_name_is(spec->cloned_from, creation->snapshot)
			       : spec->cloned_from != NULL)
		return "origin";
	if (!creation->snapshot && creation->wanted->config.create_bytes != existing->size_bytes)
		return "size";
	json_object_foreach (creation->description, key, value) {
		if (text_choice(key, (const char *[]){ "source", "size" }, 2) >= 0)
			continue;

		json_t *trial = must(json_deep_copy(existing->description));
		struct volume_spec *changed;

		description_put(trial, key, json_incref(value));

		bool is_same = !config_read_volume(&changed, trial, true, &(struct error){ 0 }) &&
			       spec_same(spec, changed);

		spec_free(changed);
		json_decref(trial);
		if (!is_same)
			return key;
	}
	return NULL;
}

static int answer_again(struct request *request, const struct creation *creation,
			const struct existing *existing)
{
	struct volume_spec *spec;
	int code = config_read_volume(&spec, existing->description, true, &request->err);
	const char *key = code ? NULL : first_conflict(creation, existing, spec);

	if (key)
		code = error_set(
			&request->err, -EEXIST,
			"%s exists with another %s%s; change that volume, or choose another name",
			request->new_name, key, strcasecmp(key, "name") == 0 ? "'s spelling" : "");
	spec_free(spec);
	json_decref(existing->description);
	if (code)
		return code;
	request_put_volume(request, request->new_name);
	return request_put(request, "created", json_false());
}

/* A clone has its origin's geometry, which its description then states. */
static int inherit(struct creation *creation, const struct snapshot_info *found, struct error *err)
{
	const struct volume *origin = creation->origin;
	json_t *description = creation->description;

	if (clone_check_settings(&creation->wanted->config, origin, err))
		return err->code;
	creation->wanted->config.create_bytes = found->size_bytes;
	text_copy(creation->snapshot_name, SNAPSHOT_NAME_BYTES, found->name);
	description_put(description, "size", json_integer((json_int_t)found->size_bytes));
	description_put(description, "block-size", json_integer(origin->block_size));
	description_put(description, "cloned-from",
			json_sprintf("%s@%s", origin->name, found->name));
	if (origin->protection)
		description_put(description, "protection", json_integer(origin->protection));
	return 0;
}

/* Holds the origin under the same lock that finds it in a pool, since its name is not this
 * request's. */
static int find_origin(struct request *request, struct creation *creation)
{
	struct server *server = request->server;
	struct error *err = &request->err;
	struct snapshot_info found;
	char *name = snapshot_name_parse(creation->snapshot, creation->snapshot_name, err);

	if (!name)
		return err->code;
	pthread_mutex_lock(&server->lock);

	const struct served_volume *served =
		(request->is_confined ? pool_find_volume : served_find_typed)(server, name, err);

	if (served && !served_require_open(served, err)) {
		volume_hold(creation->origin = served->volume);
		text_copy(creation->origin_source, PATH_MAX, served_source(served));
	}
	pthread_mutex_unlock(&server->lock);
	free(name);
	return !creation->origin || snapshot_name_find(creation->origin, creation->snapshot_name,
						       &found, err)
		       ? err->code
		       : inherit(creation, &found, err);
}

/* The plan checks the quota again. This is so that no long copy is made in vain. */
static int find_room(struct request *request, struct creation *creation)
{
	struct server *server = request->server;
	const json_t *typed = description_get(creation->description, "pool");

	pthread_mutex_lock(&server->lock);

	const struct pool_spec *pool = pools_find(
		server->config, json_string_value(typed) ?: creation->wanted->pool, &request->err);
	bool has_room =
		pool && !pool_check_quota(server, pool, creation->wanted->config.create_bytes,
					  &request->err);

	if (has_room)
		pool_storage_name(creation->source, pool->location, request->new_name);
	pthread_mutex_unlock(&server->lock);
	return has_room ? 0 : request->err.code;
}

/* A file in the way, or the file system's own quota, is the server's trouble, and no slip of the
 * caller's. */
static int blame_server(struct error *err)
{
	if (err->code == -EEXIST)
		err->code = -EIO;
	if (err->code == -EDQUOT)
		err->code = -ENOSPC;
	return err->code;
}

static int make_storage(struct request *request, struct creation *creation)
{
	const struct pool_storage_ops *storage = pool_storage_of(creation->source);
	struct server *server = request->server;
	struct error *err = &request->err;

	if (pool_intent_note(server, creation->source, err))
		return blame_server(err);
	if (!creation->origin)
		return storage->create(creation->source, creation->wanted->config.create_bytes, err)
			       ? blame_server(err)
			       : 0;

	struct clone clone = { creation->origin, creation->snapshot_name, creation->source,
			       server->fixed.state_dir, .stopping = &server->is_stopping };
	int code = storage->clone(&clone, creation->origin_source, err);

	volume_release(creation->origin);
	creation->origin = NULL;
	return code ? blame_server(err) : 0;
}

static int take_back(struct request *request)
{
	const struct creation *creation = request->context;
	struct error left;

	if (pool_intent_carry_out(request->server, creation->source, &left))
		log_limited("%s", left.text);
	return finish(request, request->err.code);
}

static int reply(struct request *request)
{
	const struct creation *creation = request->context;

	if (creation->reply_to_add(request))
		return take_back(request);
	/* The volume stays all the same, and the next start drops the intent. */
	if (pool_intent_drop(request->server, creation->source, &request->err))
		log_limited("%s", request->err.text);
	return finish(request, request_put(request, "created", json_true()));
}

/* Until a host is granted, it admits none. A guest may write any format's header at its start. */
static int add(struct request *request, struct creation *creation)
{
	json_t *description = creation->description;

	description_put(description, "source", json_string(creation->source));
	description_put(description, "format", json_string("raw"));
	if (!description_get(description, "allow"))
		description_put(description, "allow", json_array());
	json_decref(request->arguments);
	request->arguments = must(json_pack("{s:O}", "volume", description));
	if (request_add(request))
		return take_back(request);
	creation->reply_to_add = request->step;
	return request_then(request, REQUEST_CHANGING, reply);
}

int request_create_volume(struct request *request)
{
	struct creation *creation = request->context = NEW(struct creation);
	struct existing existing = { 0 };
	json_t *given;

	if (request_unpack(request, "{s:o, s?s}", "volume", &given, "snapshot",
			   &creation->snapshot) ||
	    read_wish(request, creation, given))
		return finish(request, request->err.code);
	pthread_mutex_lock(&request->server->lock);

	int code = look_for_existing(request, &existing);

	pthread_mutex_unlock(&request->server->lock);
	if (code || existing.description)
		return finish(request, code ? code : answer_again(request, creation, &existing));

	const struct volume_config *config = &creation->wanted->config;

	if ((creation->snapshot ? find_origin(request, creation)
				: volume_check_size(config->create_bytes, config->block_size,
						    &request->err)) ||
	    find_room(request, creation))
		return finish(request, request->err.code);
	return make_storage(request, creation) ? take_back(request) : add(request, creation);
}
