/*
 * Changes any number of files in the state directory as one: after an error or a crash, either all
 * have changed or none has. Every call blocks.
 */
#pragma once

#include "base/error.h"

#define EXPORTS_FOLDER "exports"
#define COMMITTED_FOLDER "change" /* Its files are newer than those that they are to replace. */

/* The descriptors stay open, so that a change which only renames or removes needs no other. */
struct state_files {
	const char *path;
	int top, exports;
	bool unfinished; /* A committed change has yet to be moved into place. */
	/* The rename of a refused change that has yet to be taken back. NULL if there is none. */
	char *renamed_from, *renamed_to;
};

struct file_edit {
	const char *name;    /* Within the state directory, or its EXPORTS_FOLDER. */
	const char *text;    /* NULL removes the file. */
	bool is_new;	     /* No file has that name yet. */
	const char *same_as; /* A file that has this text and that the change removes; or NULL. */
};

/*
 * Completes a change that a crash has interrupted, and removes drafts unless another server still
 * has the directory `in_use`. Call close in any case.
 */
int state_files_open(struct state_files *files, const char *path, bool in_use, struct error *err);
void state_files_close(struct state_files *files);

/* Files that are written come first. It is durable on return. A `rehearsal` writes all that the
 * change would, and then drops it. */
int state_files_change(struct state_files *files, const struct file_edit *edits, size_t count,
		       bool rehearsal, struct error *err);

/* Finishes or takes back what a failure has left half done. */
int state_files_settle(struct state_files *files, struct error *err);
