/*
 * Every change is committed by one rename, which can be taken back if it does not become durable.
 * One that a single rename cannot make is first written to a folder, an empty file standing for a
 * removal. Renaming that folder to COMMITTED_FOLDER commits it, and its files are then moved into
 * place.
 */
#include "server/state_files.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/sys.h"
#include "base/text.h"

#define RECORDS_FOLDER "volumes"
#define STAGED "change.new-files"
#define DRAFT EXPORTS_FOLDER "/draft.json.new-export"
#define FLAT_SLASH '+' /* In place of '/', in the name of a staged file. */

struct file_name {
	char text[NAME_MAX + sizeof(STAGED "/")];
};

static bool is_export(const char *name)
{
	return strncmp(name, EXPORTS_FOLDER "/", strlen(EXPORTS_FOLDER "/")) == 0;
}

/* EINVAL: this file system has nothing to sync in a folder. */
static int sync_folder(int folder)
{
	return fsync(folder) && errno != EINVAL ? -errno : 0;
}

static int write_file(const struct state_files *files, const char *name, const char *text)
{
	int fd = openat(files->top, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	int code = fd < 0 ? -errno : file_write_all(fd, text, strlen(text), 0);

	if (!code && *text)
		code = sys->file_sync(fd);
	if (fd >= 0)
		close(fd);
	return code;
}

static int sync_entry(const struct state_files *files, const char *name)
{
	return sync_folder(is_export(name) ? files->exports : files->top);
}

static void forget_rename(struct state_files *files)
{
	free(files->renamed_from);
	free(files->renamed_to);
	files->renamed_from = files->renamed_to = NULL;
}

/* Nothing may be stored on top of a change that the server has refused. */
static int take_back(struct state_files *files)
{
	if (!files->renamed_to)
		return 0;
	if (renameat(files->top, files->renamed_to, files->top, files->renamed_from))
		return -errno;
	sync_entry(files, files->renamed_to);
	forget_rename(files);
	return 0;
}

static int commit_by_rename(struct state_files *files, const char *from, const char *to)
{
	if (renameat(files->top, from, files->top, to))
		return -errno;

	int code = sync_entry(files, to);

	if (code) {
		files->renamed_from = must(strdup(from));
		files->renamed_to = must(strdup(to));
		take_back(files);
	}
	return code;
}

static int move_into_place(const struct state_files *files, int folder, const char *flat)
{
	struct file_name name;
	struct stat about;

	text_copy(name.text, sizeof(name.text), flat);
	if (strchr(name.text, FLAT_SLASH))
		*strchr(name.text, FLAT_SLASH) = '/';
	if (fstatat(folder, flat, &about, 0))
		return -errno;
	if (about.st_size)
		return renameat(folder, flat, files->top, name.text) ? -errno : 0;
	return unlinkat(files->top, name.text, 0) && errno != ENOENT ? -errno : 0;
}

/* Empties and removes a folder of staged files. With `keep`, they take effect first. */
static int clear_folder(const struct state_files *files, const char *name, bool keep)
{
	int fd = openat(files->top, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC), code = 0;

	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;

	DIR *folder = must(fdopendir(fd));
	const struct dirent *entry;

	while (keep && !code && (entry = readdir(folder)))
		if (*entry->d_name != '.')
			code = move_into_place(files, fd, entry->d_name);
	if (keep && !code && !(code = sync_folder(files->exports)))
		code = sync_folder(files->top);
	rewinddir(folder);
	while (!code && (entry = readdir(folder)))
		unlinkat(fd, entry->d_name, 0);
	/* A removal must not be replayed over a later file of that name. */
	if (keep && !code)
		code = sync_folder(fd);
	closedir(folder);
	return code ? code : unlinkat(files->top, name, AT_REMOVEDIR) ? -errno : 0;
}

static int finish(struct state_files *files)
{
	int code = clear_folder(files, COMMITTED_FOLDER, true);

	files->unfinished = code;
	return code;
}

static int stage(const struct state_files *files, const struct file_edit *edits, size_t count)
{
	int code = clear_folder(files, STAGED, false);

	if (!code && mkdirat(files->top, STAGED, 0700))
		code = -errno;
	for (size_t i = 0; i < count && !code; i++) {
		struct file_name name;

		snprintf(name.text, sizeof(name.text), STAGED "/%s", edits[i].name);
		if (is_export(edits[i].name))
			*strrchr(name.text, '/') = FLAT_SLASH;
		code = write_file(files, name.text, edits[i].text ? edits[i].text : "");
	}
	if (code)
		return code;

	int folder = openat(files->top, STAGED, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	if (folder < 0)
		return -errno;
	code = sync_folder(folder);
	close(folder);
	return code;
}

static int change_several(struct state_files *files, const struct file_edit *edits, size_t count,
			  bool rehearsal)
{
	int code = stage(files, edits, count);

	if (!code && !rehearsal)
		code = commit_by_rename(files, STAGED, COMMITTED_FOLDER);
	if (code || rehearsal)
		clear_folder(files, STAGED, false);
	else
		finish(files); /* If this fails, the next change or the next start finishes it. */
	return code;
}

static int change(struct state_files *files, const struct file_edit *edits, size_t count,
		  bool rehearsal)
{
	const struct file_edit *made = edits;
	bool is_rename = count == 2 && made->same_as && made->is_new;

	if (rehearsal || !is_export(made->name) ||
	    !(is_rename || (count == 1 && (made->is_new || !made->text))))
		return change_several(files, edits, count, rehearsal);
	if (is_rename)
		return commit_by_rename(files, made->same_as, made->name);

	int code = made->text ? write_file(files, DRAFT, made->text) : 0;

	if (!code)
		code = made->text ? commit_by_rename(files, DRAFT, made->name)
				  : commit_by_rename(files, made->name, DRAFT);
	if (!files->renamed_to)
		unlinkat(files->top, DRAFT, 0);
	return code == -ENOENT && !made->text ? 0 : code;
}

static int cannot_write(const struct state_files *files, int code, struct error *err)
{
	return error_set(
		err, code == -EINVAL ? -EIO : code, "cannot write to the state directory %s: %s%s",
		files->path, strerror(-code),
		files->renamed_to ? "; if ferry is killed before it can write there again, "
				    "the next start may make the refused change"
				  : "");
}

int state_files_change(struct state_files *files, const struct file_edit *edits, size_t count,
		       bool rehearsal, struct error *err)
{
	int code = take_back(files);

	if (count && !code && files->unfinished)
		code = finish(files);
	if (count && !code)
		code = change(files, edits, count, rehearsal);
	return code ? cannot_write(files, code, err) : 0;
}

static int remove_if_draft(const char *path, const struct stat *about, int type, struct FTW *walk)
{
	const char *name = path + walk->base;

	if ((type == FTW_F && fnmatch("*.json.new-*", name, 0) == 0) ||
	    (type == FTW_SL && fnmatch("*.inode.new-undo", name, 0) == 0))
		unlink(path);
	/* The state directory may be one that holds other things too. */
	return type == FTW_D && walk->level == 1 && strcmp(name, EXPORTS_FOLDER) != 0 &&
			       strcmp(name, RECORDS_FOLDER) != 0
		       ? FTW_SKIP_SUBTREE
		       : FTW_CONTINUE;
}

int state_files_settle(struct state_files *files, struct error *err)
{
	int code = take_back(files);

	if (!code && files->unfinished)
		code = finish(files);
	return code ? cannot_write(files, code, err) : 0;
}

int state_files_open(struct state_files *files, const char *path, bool in_use, struct error *err)
{
	*files = (struct state_files){ path, open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC),
				       .exports = -1 };
	if (files->top < 0 ||
	    (mkdirat(files->top, EXPORTS_FOLDER, 0700) == 0 ? sync_folder(files->top)
							    : errno != EEXIST))
		return cannot_write(files, -errno, err);
	files->exports = openat(files->top, EXPORTS_FOLDER, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	int code = files->exports < 0 ? -errno : finish(files);

	if (code)
		return cannot_write(files, code, err);
	if (in_use)
		return 0;
	clear_folder(files, STAGED, false);
	/* If the volumes of a refused change made it, none would know that it is the last to leave.
	 */
	mkdirat(files->top, RECORDS_FOLDER, 0700);
	nftw(path, remove_if_draft, 4, FTW_PHYS | FTW_ACTIONRETVAL);
	return 0;
}

void state_files_close(struct state_files *files)
{
	take_back(files);
	forget_rename(files);
	if (files->path && files->top >= 0)
		close(files->top);
	if (files->path && files->exports >= 0)
		close(files->exports);
	files->path = NULL;
}
