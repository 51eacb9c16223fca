#include "volume/undo.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"

/* A server clears such drafts from its state directory when it starts. */
#define DRAFT_SUFFIX ".new-undo"
#define COPY_BYTES_MAX (1 * MIB)

enum undo_action {
	REMOVE_FILE,
	REMOVE_FOLDER,
	RESTORE_LENGTH,
	RESTORE_FILE,
};

struct undo_step {
	struct undo_step *before;
	enum undo_action action;
	char *path;
	char *other;	 /* The draft that holds the file. */
	uint64_t number; /* The inode or the length. */
};

static void note(struct undo *undo, enum undo_action action, const char *path, const char *other,
		 uint64_t number)
{
	struct undo_step *step = NEW(struct undo_step);

	*step = (struct undo_step){ undo->last, action, must(strdup(path)),
				    other ? must(strdup(other)) : NULL, number };
	undo->last = step;
}

static void drop(struct undo_step **link)
{
	struct undo_step *step = *link;

	*link = step->before;
	free(step->path);
	free(step->other);
	free(step);
}

void undo_note_file(struct undo *undo, const char *path, uint64_t inode)
{
	note(undo, REMOVE_FILE, path, NULL, inode);
}

void undo_note_folder(struct undo *undo, const char *path)
{
	note(undo, REMOVE_FOLDER, path, NULL, 0);
}

void undo_note_length(struct undo *undo, const char *path, uint64_t length)
{
	note(undo, RESTORE_LENGTH, path, NULL, length);
}

int undo_make_folder(struct undo *undo, const char *path)
{
	if (mkdir(path, 0700) == 0)
		undo_note_folder(undo, path);
	else if (errno != EEXIST)
		return -errno;
	return file_sync_entry(path);
}

/* For a file system without hard links. */
static int copy(const char *path, const char *draft, struct error *err)
{
	size_t length;
	char *text;

	if (file_read_whole(path, COPY_BYTES_MAX, &text, &length, err))
		return err->code;

	int code = file_replace(draft, text, err);

	free(text);
	return code;
}

int undo_save(struct undo *undo, const char *path, struct error *err)
{
	char draft[PATH_MAX + sizeof(DRAFT_SUFFIX)];

	if (access(path, F_OK) && errno == ENOENT) {
		undo_note_file(undo, path, 0);
		return 0;
	}
	snprintf(draft, sizeof(draft), "%s" DRAFT_SUFFIX, path);
	unlink(draft);
	if (link(path, draft) && copy(path, draft, err))
		return err->code;
	note(undo, RESTORE_FILE, path, draft, 0);
	return 0;
}

/* It is only moved aside, so that putting it back needs no room. */
int undo_remove(struct undo *undo, const char *path, struct error *err)
{
	char other[PATH_MAX + sizeof(DRAFT_SUFFIX)];
	struct stat about;

	if (lstat(path, &about) && errno == ENOENT)
		return 0;
	snprintf(other, sizeof(other), "%s" DRAFT_SUFFIX, path);

	int code = rename(path, other) ? -errno : 0;

	if (!code) {
		note(undo, RESTORE_FILE, path, other, 0);
		code = file_sync_entry(path);
	}
	return code ? error_set(err, code, "cannot remove %s: %s", path, strerror(-code)) : 0;
}

/* Returns false, with errno set, if it fails. */
static bool take_back(const struct undo_step *step)
{
	struct stat about;

	switch (step->action) {
	case REMOVE_FILE:
		if (lstat(step->path, &about))
			return errno == ENOENT;
		return (step->number && about.st_ino != step->number) || unlink(step->path) == 0;
	case REMOVE_FOLDER:
		return rmdir(step->path) == 0 || errno == ENOTEMPTY || errno == ENOENT;
	case RESTORE_LENGTH:
		return truncate(step->path, (off_t)step->number) == 0;
	case RESTORE_FILE:
		/* If both names are of one file still, rename() leaves both. */
		return rename(step->other, step->path) == 0 &&
		       (unlink(step->other) == 0 || errno == ENOENT);
	}
	abort();
}

int undo_run(struct undo *undo, struct error *err)
{
	int code = 0;

	for (bool stopped = false; undo->last; drop(&undo->last)) {
		const struct undo_step *step = undo->last;

		if (stopped)
			continue;
		stopped = !take_back(step);

		int failure = stopped ? -errno : file_sync_entry(step->path);

		/* Another thread may have removed the folder, once it was empty. */
		if (stopped || (failure && failure != -ENOENT))
			code = error_set(err, failure, "cannot %s %s: %s",
					 step->action <= REMOVE_FOLDER ? "remove" : "restore",
					 step->path, strerror(-failure));
	}
	return code;
}

void undo_forget(struct undo *undo)
{
	for (struct undo_step **link = &undo->last; *link;) {
		if ((*link)->action == RESTORE_FILE)
			link = &(*link)->before;
		else
			drop(link);
	}
}

void undo_discard(struct undo *undo)
{
	for (undo_forget(undo); undo->last; drop(&undo->last))
		unlink(undo->last->other);
}
