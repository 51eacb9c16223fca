/*
 * Pools, as the file declares them. A pool's volumes are added volumes like any other, whose
 * description names the pool and a source in it. So there is nothing else to store of them.
 */
#pragma once

#include "server/server.h"

#define POOLS_MAX 256

/* Takes over the texts of `pool`, even if it fails. */
int pools_add(struct server_config *config, struct pool_spec *pool, struct error *err);

/* By its name as typed. NULL, with the nearest name in the error, if there is none. */
const struct pool_spec *pools_find(const struct server_config *config, const char *text,
				   struct error *err);

/* NULL unless it is a pool's. A volume that has been moved out of its pool is no longer. */
const struct pool_spec *pool_of_spec(const struct server_config *config,
				     const struct volume_spec *spec);

/* For the rest, the caller holds server->lock or is a job of server->changes. */

const struct pool_spec *pool_of(const struct server *server, const struct served_volume *served);

struct pool_usage {
	size_t volume_count;
	uint64_t provisioned_bytes; /* The sum of its volumes' sizes, up to INT64_MAX. */
};

struct pool_usage pool_usage(const struct server *server, const struct pool_spec *pool);

/* -EDQUOT if the pool's volumes would then be larger than its quota. */
int pool_check_quota(const struct server *server, const struct pool_spec *pool, uint64_t more_bytes,
		     struct error *err);

/* Finds a volume by its name as typed, and names no other in the error. One that is in no pool is
 * refused. */
struct served_volume *pool_find_volume(const struct server *server, const char *text,
				       struct error *err);
