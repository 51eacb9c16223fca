/* The requests that report on pools and their volumes, and what confines other requests to those.
 */
#include "server/pool_requests.h"

#include "base/text.h"
#include "server/labels.h"
#include "server/names.h"
#include "server/pools.h"
#include "server/refusals.h"
#include "server/reports.h"
#include "server/snapshot_names.h"
#include "volume/pool_storage.h"

int request_check_confined(struct request *request, const char *name)
{
	pthread_mutex_lock(&request->server->lock);

	bool is_inside = pool_find_volume(request->server, name, &request->err);

	pthread_mutex_unlock(&request->server->lock);
	return is_inside ? 0 : request->err.code;
}

json_t *request_pool_volumes(struct request *request)
{
	json_t *names = json_object();

	pthread_mutex_lock(&request->server->lock);
	list_for_each (served, &request->server->volumes, struct served_volume, link)
		if (pool_of(request->server, served))
			json_object_set_new(names, served->name, json_true());
	pthread_mutex_unlock(&request->server->lock);
	return names;
}

static json_t *bytes_or_null(uint64_t bytes, bool is_known)
{
	return is_known ? json_integer((json_int_t)MIN(bytes, (uint64_t)INT64_MAX)) : json_null();
}

/* The caller holds server->lock. */
static json_t *describe_pool(const struct server *server, const struct pool_spec *pool)
{
	struct pool_usage usage = pool_usage(server, pool);

	return must(json_pack("{s:s, s:s, s:I, s:I, s:o}", "name", pool->name, "path",
			      pool->location, "volumes", (json_int_t)usage.volume_count,
			      "provisioned_bytes", (json_int_t)usage.provisioned_bytes,
			      "quota_bytes", bytes_or_null(pool->quota_bytes, pool->quota_bytes)));
}

/* Blocks. */
static void add_space(json_t *entry)
{
	const char *location = json_string_value(json_object_get(entry, "path"));
	double provisioned = json_number_value(json_object_get(entry, "provisioned_bytes"));
	struct pool_space space = { 0 };
	struct error err;
	bool is_known = pool_storage_of(location)->measure(location, &space, &err) == 0;

	json_object_update_new(
		entry, must(json_pack("{s:o, s:o, s:o, s:o}", "capacity_bytes",
				      bytes_or_null(space.capacity_bytes, is_known), "free_bytes",
				      bytes_or_null(space.free_bytes, is_known), "overcommit",
				      space.capacity_bytes ? json_real(provisioned /
								       (double)space.capacity_bytes)
							   : json_null(),
				      "problem", is_known ? json_null() : report_text(err.text))));
}

int request_pools(struct request *request)
{
	struct server *server = request->server;
	const char *name = NULL;

	if (request_unpack(request, "{s?s}", "pool", &name))
		return request->err.code;

	json_t *entries = json_array(), *entry;
	size_t i;

	request_put(request, "pools", entries);
	pthread_mutex_lock(&server->lock);

	const struct pool_spec *named =
		name ? pools_find(server->config, name, &request->err) : NULL;

	for (i = 0; i < server->config->pool_count; i++)
		if (!name || named == &server->config->pools[i])
			json_array_append_new(entries,
					      describe_pool(server, &server->config->pools[i]));
	pthread_mutex_unlock(&server->lock);
	json_array_foreach (entries, i, entry)
		add_space(entry);
	return request->err.code;
}

struct selection {
	const char *pool, *cloned_from, *after;
	json_t *labels;
	int limit;
};

static bool is_selected(const struct selection *selection, const struct served_volume *served)
{
	const struct volume_spec *spec = served->spec;

	return (!selection->after || strcmp(served->name, selection->after) > 0) &&
	       (!selection->cloned_from ||
		snapshot_name_is(spec->cloned_from, selection->cloned_from)) &&
	       labels_match(spec->labels, selection->labels);
}

static int by_text(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* The caller holds server->lock. */
static int select_volumes(struct request *request, const struct selection *selection)
{
	struct server *server = request->server;
	const struct pool_spec *wanted =
		selection->pool ? pools_find(server->config, selection->pool, &request->err) : NULL;

	if (selection->pool && !wanted)
		return request->err.code;

	const char **names = NEW_ARRAY(const char *, server->volume_count);
	size_t count = 0;

	list_for_each (served, &server->volumes, struct served_volume, link) {
		const struct pool_spec *pool = pool_of(server, served);

		if (pool && (!wanted || pool == wanted) && is_selected(selection, served))
			names[count++] = served->name;
	}
	qsort(names, count, sizeof(*names), by_text);

	size_t shown = MIN(count, (size_t)selection->limit);

	request_put(request, "next", shown < count ? json_string(names[shown - 1]) : json_null());
	volume_walk_choose(&request->listing.volumes, names, shown);
	free(names);
	return 0;
}

int request_volumes(struct request *request)
{
	struct selection selection = { .limit = VOLUMES_MAX };

	if (request_unpack(request, "{s?s, s?o, s?s, s?s, s?i}", "pool", &selection.pool, "labels",
			   &selection.labels, "cloned_from", &selection.cloned_from, "after",
			   &selection.after, "limit", &selection.limit))
		return request->err.code;
	if (selection.limit < 1 || (selection.labels && !json_is_array(selection.labels)))
		return error_set(&request->err, -EINVAL,
				 "the limit is at least 1, and labels are a list");
	pthread_mutex_lock(&request->server->lock);

	int code = select_volumes(request, &selection);

	pthread_mutex_unlock(&request->server->lock);
	return code ? code : request_begin_listing(request, "volumes", LISTING_POOL_VOLUMES);
}

int request_volume(struct request *request)
{
	char name[VOLUME_NAME_BYTES] = "";
	const char *typed;

	if (request_unpack(request, "{s:s}", "name", &typed))
		return request->err.code;
	name_make(name, typed, strlen(typed));
	if (request_require_volume(request, typed))
		return request->err.code;
	return request_put_volume(request, name) ? 0
						 : error_set(&request->err, REFUSED_UNKNOWN,
							     "%s has been removed meanwhile", name);
}
