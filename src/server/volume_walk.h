/*
 * Visits a server's volumes for a report, holding server->lock for one volume at a time. A walk may
 * pause for any time and continue on another thread.
 */
#pragma once

#include "server/server.h"

/* A zeroed walk has visited nothing. Its owner calls volume_walk_end(). */
struct volume_walk {
	char *names; /* Of the volumes that existed at the first visit, each with its terminator. */
	size_t names_bytes, offset;
};

/* Before the first visit: it visits only these, in this order. */
void volume_walk_choose(struct volume_walk *walk, const char *const *names, size_t count);

/*
 * Returns the next volume with server->lock held, and the caller unlocks. Returns NULL, unlocked,
 * after the last volume; a further call starts from the first again. Skips volumes that have been
 * removed since the walk began.
 */
struct served_volume *volume_walk_lock_next(struct volume_walk *walk, struct server *server);
void volume_walk_end(struct volume_walk *walk);
