/* Takes a history's folder, finds out what is still whole there, and lets it go. */
#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "volume/snapshots/history.h"

static bool exists(const struct history *history, const struct point *point, const char *suffix)
{
	return access(history_path(history, point, suffix).text, F_OK) == 0;
}

static bool is_wanted(const struct history *history, const char *name)
{
	char *rest;
	uint64_t number = strtoull(name, &rest, 10);

	if (rest == name)
		return !strstr(name, ".new-");
	for_each_point (point, history) {
		if (point->number != number || *rest != '.')
			continue;
		for (int i = 0; i < PLANE_COUNT; i++)
			if (strncmp(rest + 1, segment_suffixes[i], strlen(segment_suffixes[i])) ==
			    0)
				return strchr(rest, '-') ? point->planes[i].is_reflinked
							 : point->planes[i].is_copied;
		return true;
	}
	return false;
}

/* Removes the files that a crash has left without a point. */
static void sweep(const struct history *history)
{
	DIR *folder = opendir(history->folder);

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		if (!is_wanted(history, entry->d_name))
			reflink_unlink(history_path(history, NULL, entry->d_name).text);
	if (folder)
		closedir(folder);
}

/* Only damage loses a snapshot. Another failure, such as a lack of descriptors, is returned. */
static int load_plane(struct history *history, struct point *point, enum plane plane)
{
	struct point_plane *own = &point->planes[plane];
	uint64_t bytes = plane_bytes(history, point, plane);
	struct history_path path = history_path(history, point, segment_suffixes[plane]);
	int code = own->is_copied ? segment_open(&own->segment, path.text, bytes, false) : 0;
	struct stat about;

	if (code && code != -ENOENT && code != -ENODATA && code != -EIO)
		return code;
	for_each_point (each, history)
		if (code && each->number <= point->number && point_needs_copies(each, plane))
			point_lose(history, each, "a file of its store is missing or damaged");
	if (own->is_reflinked && (stat(reflink_path(history, point, plane).text, &about) ||
				  (uint64_t)about.st_size != bytes))
		point_lose(history, point, "its reflink has been deleted, moved or changed");
	if (plane == PLANE_DATA && !own->is_copied && !own->is_reflinked)
		point_lose(history, point, "its entry is damaged");
	return 0;
}

static int load_points(struct history *history, struct error *err)
{
	int code = 0;

	for_each_point (point, history) {
		point->has_bitmap = exists(history, point, "changed");
		if (!exists(history, point, "whole"))
			point_lose(history, point,
				   "its store was full or failed, or its removal was cut short");
		if (point->info.size_bytes > history->volume->size_bytes &&
		    point_needs_copies(point, PLANE_DATA))
			point_lose(history, point, "the volume has been shrunk");
		for (enum plane plane = 0; plane < PLANE_COUNT && !code; plane++)
			code = load_plane(history, point, plane);
	}
	return code ? error_set(err, code, "cannot open its snapshots in %s: %s", history->folder,
				strerror(-code))
		    : 0;
}

static int load_manifest(struct history *history, struct error *err)
{
	struct history_path path = history_path(history, NULL, "snapshots.json");
	struct error cause;
	char *text = NULL;
	size_t length;

	if (access(path.text, F_OK) && errno == ENOENT)
		return 0;

	int code = file_read_whole(path.text, MANIFEST_BYTES_MAX, &text, &length, &cause);

	if (!code) {
		code = manifest_parse(history, text, length, &cause);
		free(text);
	}
	return code ? error_set(err, -EBADMSG,
				"cannot use %s: %s; restore it, or remove its folder to give the "
				"disk's snapshots up",
				path.text, cause.text)
		    : 0;
}

/* A server that was killed, or a failed attempt, may have made the folders and not synced them. */
static int make_folder(const struct history *history, struct error *err)
{
	struct history_path path = history_path(history, NULL, "");

	if (file_make_folders(history->folder, err))
		return err->code;

	int code = file_sync_entry(history->folder);

	if (code || (code = file_sync_entry(dirname(path.text))))
		return error_set(err, code, "cannot make the folder %s: %s", history->folder,
				 strerror(-code));
	return 0;
}

static bool lacks_manifest(const struct history *history)
{
	return !exists(history, NULL, "snapshots.json") && errno == ENOENT;
}

int history_attach(struct history *history, bool create, struct error *err)
{
	if (history->seal_fd >= 0)
		return 0;
	if (!history->folder)
		return create ? error_set(err, -ENOENT, "snapshots need a --state-dir") : 0;
	if (!create && access(history->folder, F_OK) && (errno == ENOENT || errno == ENOTDIR))
		return 0;
	if (create && make_folder(history, err))
		return err->code;

	int fd = open(history_path(history, NULL, "seal").text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	int code = fd < 0 || flock(fd, LOCK_EX | LOCK_NB) ? -errno : 0;

	if (code && fd >= 0)
		close(fd);
	/* Readers can share a file, and the first of them has its snapshots. */
	if (code && !create && history->volume->read_only)
		return 0;
	/* What a first snapshot has left on a full file system is no reason to serve nothing. */
	if (fd < 0 && !create && lacks_manifest(history))
		return 0;
	if (code)
		return error_set(err, code, "cannot use its snapshots in %s: %s", history->folder,
				 code == -EWOULDBLOCK ? "another server has them"
						      : strerror(-code));
	history->seal_fd = fd;
	if (load_manifest(history, err) || load_points(history, err)) {
		history_detach(history, false);
		return err->code;
	}
	/* A server that was killed may have changed the folder, and not synced it. */
	history->has_unsynced = true;
	seal_load(history);
	if (history_record_losses(history) == 0)
		sweep(history);
	return 0;
}

void history_detach(struct history *history, bool deletes)
{
	struct tracker former = changes_track(history, NULL);

	changes_close(&former);
	for_each_point (point, history)
		point_destroy(history, point);
	if (history->seal_fd < 0)
		return;
	if (deletes) {
		struct history_path manifest = history_path(history, NULL, "snapshots.json");

		unlink(manifest.text);
		file_sync_entry(manifest.text);
		sweep(history);
		unlink(history_path(history, NULL, "seal").text);
		rmdir(history->folder);
	}
	close(history->seal_fd);
	history->seal_fd = -1;
	history->next_number = 0;
	history->has_unrecorded = false;
	history->covered_until_ns = 0;
}

void snapshots_sweep(const char *state_dir)
{
	char all[PATH_MAX + 32], own[PATH_MAX + 32 + NAME_MAX + 1];

	snprintf(all, sizeof(all), "%s/" SNAPSHOTS_VOLATILE, state_dir);

	DIR *folder = opendir(all);

	for (const struct dirent *entry; folder && (entry = readdir(folder));) {
		struct history history = { .folder = own, .tracker.fd = -1 };

		snprintf(own, sizeof(own), "%s/%s", all, entry->d_name);
		list_init(&history.points);
		history.seal_fd =
			open(history_path(&history, NULL, "seal").text, O_RDWR | O_CLOEXEC);
		history_detach(&history, !flock(history.seal_fd, LOCK_EX | LOCK_NB));
	}
	if (folder)
		closedir(folder);
}

int snapshots_purge(const char *state_dir, const uuid_t disk, struct error *err)
{
	char own[PATH_MAX + 32 + UUID_STR_LEN], uuid[UUID_STR_LEN];
	struct history history = { .folder = own };

	uuid_unparse_lower(disk, uuid);
	snprintf(own, sizeof(own), "%s/snapshots/%s", state_dir, uuid);

	DIR *folder = opendir(own);

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		if (*entry->d_name != '.')
			reflink_unlink(history_path(&history, NULL, entry->d_name).text);
	if (folder)
		closedir(folder);

	int code = rmdir(own) ? -errno : file_sync_entry(own);

	return !code || code == -ENOENT
		       ? 0
		       : error_set(err, code, "cannot remove %s: %s", own, strerror(-code));
}
