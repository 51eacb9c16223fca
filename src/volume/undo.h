/*
 * A log of changes to files, by which they can be taken back. It only unlinks, renames and
 * truncates, so it works on a full file system. Each change is noted before it is made.
 */
#pragma once

#include "base/error.h"

/* Zeroed, it is empty. It belongs to one thread at a time. */
struct undo {
	struct undo_step *last;
};

/* Undoing removes the file or link at `path`. Unless `inode` is 0, it spares any other file. */
void undo_note_file(struct undo *undo, const char *path, uint64_t inode);

/* Undoing removes the folder, if it is empty. */
void undo_note_folder(struct undo *undo, const char *path);

/* Undoing cuts the file back to this length. */
void undo_note_length(struct undo *undo, const char *path, uint64_t length);

/* The following calls block. */

/* Makes a folder unless it exists. Either way its entry is durable on return. */
int undo_make_folder(struct undo *undo, const char *path);

/* Comes before file_replace(). What is at `path` gets a second name, that of a draft. */
int undo_save(struct undo *undo, const char *path, struct error *err);

/* Removes a file or a symbolic link durably, if there is one. A file gets the name of a draft. */
int undo_remove(struct undo *undo, const char *path, struct error *err);

/*
 * Takes the changes back durably, last first, and empties the log. It stops at a step that fails,
 * so what remains is a state that the files have been in.
 */
int undo_run(struct undo *undo, struct error *err);

/* Lets the changes stand: removes the drafts, and empties the log. */
void undo_discard(struct undo *undo);

/* The part of undo_discard() that does not block. Only the drafts stay in the log. */
void undo_forget(struct undo *undo);
