/*
 * A served file carries its identity and its numbers in an extended attribute too, so that they
 * outlast the state directory. The mark is a saved export whose source is the file's real path.
 * Every call blocks.
 */
#pragma once

#include "server/saved_export.h"

/* What a source says of its own past. It starts zeroed. */
struct disk_mark {
	struct saved_export *saved; /* NULL if it has no mark. */
	bool is_original;	    /* It is the very file that was marked, at the same path. */
	bool is_unknown;	    /* The state directory has never had a source at its place. */
	bool cannot_tell;	    /* It holds data, and cannot have a mark. */
};

void disk_mark_read(struct disk_mark *mark, const char *source, const char *state_dir);

/* Does nothing to a source that cannot have a mark, or that has this one. */
void disk_mark_write(const char *source, const struct saved_export *saved);
