/* A folder as a pool. */
#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/files.h"
#include "base/rights.h"
#include "base/text.h"
#include "volume/pool_storage.h"
#include "volume/sources/file.h"
#include "volume/store.h"

static int measure(const char *location, struct pool_space *space, struct error *err)
{
	struct statvfs about;

	if (statvfs(location, &about))
		return error_set(err, -errno, "%s: %s; make the folder, or mount it", location,
				 strerror(errno));
	/* Blocks that are kept for root are neither used nor free. */
	space->free_bytes = (uint64_t)about.f_bavail * about.f_frsize;
	space->capacity_bytes =
		(uint64_t)(about.f_blocks - about.f_bfree) * about.f_frsize + space->free_bytes;
	return 0;
}

static int create(const char *source, uint64_t size_bytes, struct error *err)
{
	int code = file_source_create(source, size_bytes, &(uint64_t){ 0 });

	if (!code)
		return 0;
	if (rights_explain(err, code, source, RIGHT_CREATE))
		return error_prefix(err, source);
	return error_set(err, code, "cannot create %s with %s: %s; check the pool's folder", source,
			 text_size(size_bytes).text, strerror(-code));
}

static int make_clone(struct clone *clone, const char *origin_source, struct error *err)
{
	if (clone_make(clone, err))
		return err->code;
	clone_keep(clone);
	return 0;
}

/* The file, its tags, and their drafts. An operator's FILE.bak is none of them. */
static bool is_part(const char *entry, const char *name)
{
	static const char *const endings[] = { "", ".tags", ".new-*", ".tags.new-*" };
	bool matches = false;

	for (size_t i = 0; strncmp(entry, name, strlen(name)) == 0 && i < ARRAY_SIZE(endings); i++)
		matches |= fnmatch(endings[i], entry + strlen(name), 0) == 0;
	return matches;
}

static int remove_parts(const char *folder_path, const char *name)
{
	DIR *folder = opendir(folder_path);
	bool has_removed = false;
	int code = 0;

	if (!folder)
		return -errno;
	for (const struct dirent *entry; !code && (entry = readdir(folder));) {
		if (!is_part(entry->d_name, name))
			continue;
		code = unlinkat(dirfd(folder), entry->d_name, 0) ? -errno : 0;
		has_removed = true;
	}
	if (!code && has_removed && fsync(dirfd(folder)) && errno != EINVAL)
		code = -errno;
	closedir(folder);
	return code;
}

/* The record goes last, since it leads to the snapshots. */
static int destroy(const char *source, const char *state_dir, struct error *err)
{
	int fd = open(source, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	char copy[PATH_MAX], place[PATH_MAX];

	text_copy(copy, sizeof(copy), source);

	int code = fd >= 0 && file_lock(fd, true, err) == -EBUSY
			   ? -EBUSY
			   : remove_parts(dirname(copy), strrchr(source, '/') + 1);

	if (fd >= 0)
		close(fd);
	if (code)
		return error_set(err, code, "cannot remove %s: %s", source,
				 code == -EBUSY ? "another program has it open" : strerror(-code));
	return file_source_place(place, source)
		       ? store_forget_place(state_dir, place, snapshots_purge, err)
		       : 0;
}

const struct pool_storage_ops file_pool_ops = { .ending = ".img",
						.measure = measure,
						.create = create,
						.clone = make_clone,
						.destroy = destroy };
