/* Makes a new disk from a snapshot: a sparse file, its tags, and a record with a new identity. */
#pragma once

#include "volume/snapshot.h"

/* The caller sets the fields up to `stopping`, and has a hold on the origin. The calls block. */
struct clone {
	struct volume *origin;
	const char *name; /* Of the snapshot. */
	const char *path, *state_dir;
	const atomic_bool *stopping; /* Ends it early. */

	bool is_reflink;
	struct undo undo;
};

/* Refuses a block size or a protection that a clone of `origin` cannot have. It does not block. */
int clone_check_settings(const struct volume_config *config, const struct volume *origin,
			 struct error *err);

/* Refuses a path that is taken, or where no file can be made. */
int clone_check(const struct clone *clone, struct error *err);

/*
 * The file gets its name last, when all is durable. A failure leaves nothing. After a success, one
 * of the two calls below follows. They need no hold on the origin.
 */
int clone_make(struct clone *clone, struct error *err);
void clone_keep(struct clone *clone);

/* Deletes what has been made, unless someone has begun to serve it. */
void clone_abandon(struct clone *clone);
