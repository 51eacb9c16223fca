/* What a change does to one volume's storage. It can all be undone until the change is committed.
 */
#pragma once

#include "server/plan.h"

enum storage_op {
	STORAGE_CHECK, /* Finds out whether it would open, and changes nothing. */
	STORAGE_OPEN,
	STORAGE_GROW,
	STORAGE_CHECK_DELETE,
	STORAGE_INTEND_DELETE, /* The same for a pool's volume, which also gets an intent. */
	STORAGE_UNDO,
	STORAGE_MARK,
};

/* It belongs to a change, and to a worker while storage_work_run() runs. */
struct storage_work {
	struct disk_facts facts; /* The first field, so that a dictionary of these serves a plan. */
	struct list link;
	struct job job;
	struct change *change;
	const struct server *server;
	enum storage_op op;
	unsigned done; /* A bit for each op that has been run. */

	struct volume_spec *spec; /* A copy. */
	char *former_source;
	bool may_create, is_remembered, watches_path;
	uint64_t size_bytes;
	struct volume *held; /* The served volume that is grown or deleted, or NULL. */
	bool is_growing;     /* A resize has been prepared. */
	bool is_pooled, has_intent;
	struct saved_export *mark;
};

/* These two are for jobs of server->changes, since they share access lists. */
struct storage_work *storage_work_create(const struct server *server, const struct step *step,
					 enum storage_op op);
void storage_work_free(void *work);

/* Whether it was made for what the step now needs. */
bool storage_work_fits(const struct storage_work *work, const struct step *step);

/* Blocks. A failure is left in `facts`. */
void storage_work_run(struct storage_work *work);

/* Makes it final, without blocking. Returns the volume that it has opened, or NULL. */
struct volume *storage_work_commit(struct storage_work *work);

static inline bool storage_work_has_done(const struct storage_work *work, enum storage_op op)
{
	return work && work->done & 1U << op;
}

static inline bool storage_work_needs_undoing(const struct storage_work *work)
{
	return work->facts.opened || work->is_growing || work->has_intent;
}
