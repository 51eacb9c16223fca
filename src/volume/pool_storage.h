/*
 * The storage of a pool: a folder of files, or a Ceph pool of images, which ferry makes and deletes
 * itself. A pool's *location* is the folder's whole path, or rbd:POOL[/NAMESPACE][:KEY=VALUE]...
 */
#pragma once

#include <limits.h>

#include "volume/clone.h"

struct pool_space {
	uint64_t capacity_bytes, free_bytes;
};

/* What a kind of source needs to have pools. Every call blocks, and takes whole locations and
 * sources. */
struct pool_storage_ops {
	const char *ending; /* Of each member's name. */
	int (*measure)(const char *location, struct pool_space *space, struct error *err);
	/* Durably makes a sparse one, where there is none. After a failure, `destroy` follows. */
	int (*create)(const char *source, uint64_t size_bytes, struct error *err);
	/* The same from a snapshot. `path` is the new source; `origin_source` the snapshot's
	 * volume's. */
	int (*clone)(struct clone *clone, const char *origin_source, struct error *err);
	/* Refuses what `destroy` is expected to, once the volume has been closed. May be NULL. */
	int (*check_destroy)(struct volume *volume, struct error *err);
	/* Deletes all that there is of it, in whatever state a crash has left it. Idempotent. */
	int (*destroy)(const char *source, const char *state_dir, struct error *err);
};

extern const struct pool_storage_ops file_pool_ops, ceph_pool_ops;

/* For a location or a source. NULL if that kind has no pools. */
const struct pool_storage_ops *pool_storage_of(const char *text);

/* Checks a location as it was typed, and gives it its plain form. It does not block. */
int pool_storage_parse(char location[PATH_MAX], const char *text, struct error *err);

/* A source for a new volume. It has a random part, so no earlier volume has had it. */
void pool_storage_name(char source[PATH_MAX], const char *location, const char *volume_name);

/* Whether the source's text names something directly in that location. */
bool pool_storage_contains(const char *location, const char *source);

/* Blocks. Refuses a pool's file that is a link, or no longer the one that `opened` has open. */
int pool_storage_check_member(const char *source, const struct volume *opened, struct error *err);
