#include "server/pools.h"

#include "base/text.h"
#include "server/names.h"
#include "server/refusals.h"
#include "volume/pool_storage.h"

static int check_new(const struct server_config *config, const struct pool_spec *pool,
		     struct error *err)
{
	if (!*pool->name || !pool->location)
		return error_set(err, -EINVAL, "this pool needs a '%s'",
				 *pool->name ? "path" : "name");
	if (config->pool_count == POOLS_MAX)
		return error_set(err, -EINVAL, "a server has up to %d pools", POOLS_MAX);
	for (size_t i = 0; i < config->pool_count; i++)
		if (strcmp(config->pools[i].name, pool->name) == 0)
			return error_set(err, -EINVAL, "the pool '%s' is described twice",
					 pool->name);
	return 0;
}

int pools_add(struct server_config *config, struct pool_spec *pool, struct error *err)
{
	if (check_new(config, pool, err)) {
		free(pool->location);
		return err->code;
	}
	config->pools = must(reallocarray(config->pools, config->pool_count + 1, sizeof(*pool)));
	config->pools[config->pool_count++] = *pool;
	return 0;
}

const struct pool_spec *pools_find(const struct server_config *config, const char *text,
				   struct error *err)
{
	char name[VOLUME_NAME_BYTES];
	struct nearest_name search = { .typed = name };

	/* A path is no name, though it would make one. */
	name_make(name, text, strlen(text));
	for (size_t i = 0; i < config->pool_count; i++) {
		if (strcmp(config->pools[i].name, name) == 0 && !strchr(text, '/'))
			return &config->pools[i];
		nearest_name_offer(&search, config->pools[i].name);
	}
	if (search.nearest)
		error_format(err, REFUSED_UNKNOWN, "no pool is named '%.200s'; the nearest is '%s'",
			     text, search.nearest);
	else
		error_format(err, REFUSED_UNKNOWN,
			     "no pool is named '%.200s'; declare it under 'pools' in the file",
			     text);
	return NULL;
}

static bool is_in(const struct pool_spec *pool, const struct volume_spec *spec, const char *source)
{
	return spec->origin == FROM_CONTROL && strcmp(pool->name, spec->pool) == 0 &&
	       pool_storage_contains(pool->location, source);
}

const struct pool_spec *pool_of_spec(const struct server_config *config,
				     const struct volume_spec *spec)
{
	for (size_t i = 0; *spec->pool && i < config->pool_count; i++)
		if (is_in(&config->pools[i], spec, spec->config.source))
			return &config->pools[i];
	return NULL;
}

const struct pool_spec *pool_of(const struct server *server, const struct served_volume *served)
{
	const struct pool_spec *pool = pool_of_spec(server->config, served->spec);

	return pool && strcmp(served_source(served), served->spec->config.source) == 0 ? pool
										       : NULL;
}

struct pool_usage pool_usage(const struct server *server, const struct pool_spec *pool)
{
	struct pool_usage usage = { 0 };

	list_for_each (served, &server->volumes, struct served_volume, link) {
		if (!is_in(pool, served->spec, served_source(served)))
			continue;

		uint64_t bytes = served->volume ? served->volume->size_bytes
						: served->spec->config.create_bytes;

		usage.volume_count++;
		usage.provisioned_bytes += MIN(bytes, INT64_MAX - usage.provisioned_bytes);
	}
	return usage;
}

int pool_check_quota(const struct server *server, const struct pool_spec *pool, uint64_t more_bytes,
		     struct error *err)
{
	if (!pool->quota_bytes)
		return 0;

	uint64_t left_bytes = pool->quota_bytes -
			      MIN(pool->quota_bytes, pool_usage(server, pool).provisioned_bytes);

	return more_bytes <= left_bytes
		       ? 0
		       : error_set(err, -EDQUOT,
				   "the pool '%s' has %s left of its quota of %s, and this needs "
				   "%s; delete a volume, or raise the quota",
				   pool->name, text_size(left_bytes).text,
				   text_size(pool->quota_bytes).text, text_size(more_bytes).text);
}

struct served_volume *pool_find_volume(const struct server *server, const char *text,
				       struct error *err)
{
	struct served_volume *served = served_find_spelt(server, text);

	if (served && pool_of(server, served))
		return served;
	if (served)
		error_format(err, REFUSED_OUTSIDE_POOLS,
			     "%s is in no pool, so it is reached only on the server itself",
			     served->name);
	else
		error_format(err, REFUSED_UNKNOWN, "no volume is named '%.200s'", text);
	return NULL;
}
