#include "volume/restore.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/fsuid.h>
#include <unistd.h>

#include "volume/store.h"

static int rebind(const struct restore *restore, const uuid_t uuid, struct record *record,
		  struct error *err)
{
	struct store_search *search;
	struct undo undo = { 0 };

	if (store_find(&search, restore->state_dir, record, uuid, false, err))
		return err->code;

	int code = store_check(search, record, err);

	if (!code && !restore->dry_run)
		code = store_settle(search, record, record->source.place, &undo, err);
	/* Even after a failure nothing is taken back, since a server may be using the record. */
	undo_discard(&undo);
	free(search);
	return code;
}

static int consider(struct restore *restore, const FTSENT *entry, struct error *err)
{
	struct record stored, record = { 0 };
	uuid_t restored;

	if (store_load(entry->fts_path, &stored, err))
		return err->code;

	int code = fingerprint_of_place(&record.source, stored.source.place);

	if (code == -ENOENT)
		return 0;
	if (code)
		return error_set(err, code, "%s: %s", stored.source.place, strerror(-code));
	if (!store_find_restored(restore->state_dir, &record.source, restored) ||
	    uuid_compare(restored, stored.identity.uuid) != 0)
		return 0;
	record.block_size = stored.block_size;

	/* Root writes as the record's owner, so the server can read it. For others this does
	 * nothing. */
	gid_t gid = (gid_t)setfsgid(entry->fts_statp->st_gid);
	uid_t uid = (uid_t)setfsuid(entry->fts_statp->st_uid);

	code = rebind(restore, restored, &record, err);
	setfsuid(uid);
	setfsgid(gid);
	if (!code)
		restore->adopted(restore, &record);
	return code;
}

static int by_name(const FTSENT **a, const FTSENT **b)
{
	return strcmp((*a)->fts_name, (*b)->fts_name);
}

int restore_adopt_all(struct restore *restore, struct error *err)
{
	char folder[PATH_MAX + sizeof("/volumes")];

	snprintf(folder, sizeof(folder), "%s/volumes", restore->state_dir);

	int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	if (fd < 0)
		return error_set(err, -errno, "cannot read %s: %s; check --state-dir", folder,
				 strerror(errno));
	/* Otherwise a second run could write over what a server has stored since the first. */
	flock(fd, LOCK_EX);

	FTS *walk = must(fts_open((char *[]){ folder, NULL },
				  FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, by_name));

	for (const FTSENT *entry; (entry = fts_read(walk));) {
		bool is_record = entry->fts_level == 2 && entry->fts_info == FTS_F &&
				 fnmatch("*.json", entry->fts_name, 0) == 0;
		struct error cause = { 0 };

		if (entry->fts_errno && entry->fts_errno != ENOENT)
			error_format(&cause, -entry->fts_errno, "cannot read %s: %s",
				     entry->fts_path, strerror(entry->fts_errno));
		else if (!is_record || consider(restore, entry, &cause) == 0)
			continue;
		restore->failed(restore, &cause);
	}
	fts_close(walk);
	close(fd);
	return 0;
}
