#include "volume/clone.h"

#include <fcntl.h>
#include <libgen.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/rights.h"
#include "base/sys.h"
#include "base/text.h"
#include "volume/backends/file.h"
#include "volume/delta_copy.h"
#include "volume/pi_store.h"
#include "volume/store.h"

#define PATH_BYTES (PATH_MAX + 32)
#define WRITEBACK_BYTES (32 * MIB)

/* A file that is being made. As a device it blocks, so it is only for a worker's own loop. */
struct draft {
	struct block_device device;
	int fd;
	char path[PATH_BYTES];
	char interim[PATH_BYTES + 16]; /* Its name meanwhile, where a file cannot be without one. */
	uint64_t cached_bytes;
};

struct attempt {
	struct delta_copy copy;
	struct clone *clone;
	struct snapshot_view view;
	struct draft drafts[PLANE_COUNT];
};

/* With little left in the cache, neither the last sync nor a stop of the server takes long. */
static int draft_write(struct draft *draft, const struct block_request *request)
{
	if ((draft->cached_bytes += request->length) > WRITEBACK_BYTES) {
		draft->cached_bytes = 0;
		if (sync_file_range(draft->fd, 0, 0,
				    SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) &&
		    (errno == EIO || errno == ENOSPC))
			return -errno;
	}
	return file_write_all(draft->fd, request->data, request->length, request->offset);
}

/* Each part is written once, in rising order, so all that is asked about is still a hole. */
static void draft_submit(struct block_channel *channel, struct block_io *io)
{
	struct draft *draft = container_of(channel->device, struct draft, device);
	const struct block_request *request = &io->request;
	int code = 0;

	if (request->op == BLOCK_MAP)
		*(struct block_extent *)request->data =
			(struct block_extent){ request->length, true };
	else if (request->op == BLOCK_WRITE)
		code = draft_write(draft, request);
	else
		assert(request->op == BLOCK_FLUSH); /* The sync comes once the file is complete. */
	block_complete(channel, io, code);
}

static int cannot_create(const char *path, int code, struct error *err)
{
	if (code == -EEXIST)
		return error_set(err, code, "%s exists, and a clone overwrites nothing", path);
	if (rights_explain(err, code, path, RIGHT_CREATE))
		return error_prefix(err, path);
	return error_set(err, code, "cannot create %s: %s; check its folder", path,
			 strerror(-code));
}

/* The paths are real ones, since a record and the search for tags go by those. */
static int place_drafts(const struct clone *clone, struct draft *drafts, struct error *err)
{
	const char *path = clone->path, *base = strrchr(path, '/') + 1;
	char copy[PATH_MAX], folder[PATH_MAX];
	struct stat about;

	text_copy(copy, sizeof(copy), path);
	if (!lstat(path, &about))
		return cannot_create(path, -EEXIST, err);
	if (errno != ENOENT || !realpath(dirname(copy), folder) || !*base)
		return cannot_create(path, *base ? -errno : -EISDIR, err);
	if (strncmp(folder, "/dev", 4) == 0 && (!folder[4] || folder[4] == '/') &&
	    strncmp(folder, "/dev/shm", 8) != 0)
		return error_set(err, -EINVAL, "a clone is a file, and none is made under /dev");
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		char *own = drafts[plane].path;

		snprintf(own, PATH_BYTES, "%.3800s/%.280s%s", folder + !folder[1], base,
			 plane == PLANE_PI ? ".tags" : "");
		if (!volume_backend(clone->origin, plane))
			continue;

		int code = !lstat(own, &about) ? -EEXIST
			   : errno == ENOENT   ? file_check_creation(own, false)
					       : -errno;

		if (code)
			return cannot_create(own, code, err);
	}
	return 0;
}

int clone_check_settings(const struct volume_config *config, const struct volume *origin,
			 struct error *err)
{
	if (config->insists_on_block_size && config->block_size != origin->block_size)
		return error_set(err, -EINVAL, "a clone has the block size of %s, which is %u",
				 origin->name, origin->block_size);
	if (config->protection && origin->protection && config->protection != origin->protection)
		return error_set(err, -EINVAL, "a clone has the protection of %s, which is type %u",
				 origin->name, origin->protection);
	return 0;
}

int clone_check(const struct clone *clone, struct error *err)
{
	struct draft drafts[PLANE_COUNT];

	return place_drafts(clone, drafts, err);
}

static int draft_open(struct draft *draft)
{
	static const struct block_ops ops = { .submit = draft_submit };
	char copy[PATH_BYTES];

	draft->device.ops = &ops;
	text_copy(copy, sizeof(copy), draft->path);
	draft->fd = open(dirname(copy), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
	if (draft->fd >= 0)
		return 0;
	snprintf(draft->interim, sizeof(draft->interim), "%s.new-XXXXXX", draft->path);
	draft->fd = mkostemp(draft->interim, O_CLOEXEC);
	if (draft->fd >= 0)
		return 0;
	*draft->interim = '\0';
	return -errno;
}

static void draft_close(const struct draft *draft)
{
	if (draft->fd >= 0)
		close(draft->fd);
	if (*draft->interim)
		unlink(draft->interim);
}

/* Neither call replaces a file. NFS has only the first, and FAT only the second. */
static int draft_name(struct draft *draft, struct undo *undo)
{
	char nameless[32];
	struct stat about;

	snprintf(nameless, sizeof(nameless), "/proc/self/fd/%d", draft->fd);
	if (fstat(draft->fd, &about))
		return -errno;
	if (linkat(AT_FDCWD, *draft->interim ? draft->interim : nameless, AT_FDCWD, draft->path,
		   AT_SYMLINK_FOLLOW) &&
	    (!*draft->interim ||
	     renameat2(AT_FDCWD, draft->interim, AT_FDCWD, draft->path, RENAME_NOREPLACE)))
		return -errno;
	undo_note_file(undo, draft->path, about.st_ino);
	return fsync(draft->fd) ? -errno : file_sync_entry(draft->path);
}

static int proceed(struct delta_copy *copy, bool writes, struct error *err)
{
	const struct attempt *attempt = container_of(copy, struct attempt, copy);

	if (*attempt->clone->stopping)
		return error_set(err, -ECANCELED, "the server is stopping");
	return attempt->view.is_revoked
		       ? error_set(err, -ECANCELED, "the snapshot is being removed")
		       : 0;
}

/* The planes are copied as they are stored, so even a block that fails its check stays as it is. */
static int fill(struct attempt *attempt, enum plane plane, struct error *err)
{
	const struct volume *view = attempt->view.volume;
	struct block_backend *backend = volume_backend(view, plane);
	struct draft *draft = &attempt->drafts[plane];
	uint64_t bytes = backend->opened_bytes;
	int code = draft_open(draft);

	if (code)
		return cannot_create(draft->path, code, err);

	bool is_reflink = file_behind(backend) && ioctl(draft->fd, FICLONE, backend->fd) == 0;

	if (plane == PLANE_DATA)
		attempt->clone->is_reflink = is_reflink;
	/* A reflink that has failed can have been made in part. */
	if ((!is_reflink && ftruncate(draft->fd, 0)) || ftruncate(draft->fd, (off_t)bytes))
		return cannot_create(draft->path, -errno, err);
	attempt->copy = (struct delta_copy){ { &backend->device, bytes, NULL },
					     { &draft->device, bytes, NULL },
					     plane == PLANE_DATA ? view->block_size
								 : sizeof(struct pi_entry),
					     .proceed = proceed };
	if (!is_reflink && delta_copy_run(&attempt->copy, err))
		return error_prefix(err, draft->path);
	/* The tags of a mem: volume have no header. */
	code = plane == PLANE_PI ? pi_write_header(view, draft->fd) : 0;
	if (code || (code = sys->file_sync(draft->fd)))
		return cannot_create(draft->path, code, err);
	return 0;
}

/* With its record, the file keeps its block size and its tags when it is opened. */
static int make_record(struct attempt *attempt, struct error *err)
{
	const struct volume *view = attempt->view.volume;
	const struct draft *draft = &attempt->drafts[PLANE_DATA];
	struct clone *clone = attempt->clone;
	struct record *record = NEW(struct record);
	struct store_search *search = NULL;
	uuid_t fresh;

	identity_random_uuid(fresh);
	fingerprint_take(&record->source, draft->fd, draft->path);
	record->block_size = view->block_size;
	record->size_bytes = view->size_bytes;

	int code = store_find(&search, clone->state_dir, record, fresh, true, err);

	record->protection = view->protection;
	if (!code && !(code = store_make_room(search, record, &clone->undo, err)))
		code = store_settle(search, record, draft->path, &clone->undo, err);
	free(search);
	free(record);
	return code;
}

static int make(struct attempt *attempt, struct error *err)
{
	int planes = attempt->view.volume->protection ? PLANE_COUNT : 1;

	if (place_drafts(attempt->clone, attempt->drafts, err))
		return err->code;
	for (int plane = 0; plane < planes; plane++)
		if (fill(attempt, plane, err))
			return err->code;
	if (proceed(&attempt->copy, true, err) || snapshot_view_verify(&attempt->view, err) ||
	    make_record(attempt, err))
		return err->code;
	for (int plane = planes; plane--;) {
		int code = draft_name(&attempt->drafts[plane], &attempt->clone->undo);

		if (code)
			return cannot_create(attempt->drafts[plane].path, code, err);
	}
	return 0;
}

static void take_back(struct clone *clone)
{
	struct error err;

	if (undo_run(&clone->undo, &err))
		log_line("a refused clone has left a trace: %s", err.text);
}

int clone_make(struct clone *clone, struct error *err)
{
	struct attempt attempt = { .clone = clone, .drafts = { { .fd = -1 }, { .fd = -1 } } };

	if (snapshot_view_open(&attempt.view, clone->origin, clone->name, err))
		return err->code;

	int code = make(&attempt, err);

	snapshot_view_close(&attempt.view);
	if (code)
		take_back(clone);
	for (int plane = 0; plane < PLANE_COUNT; plane++)
		draft_close(&attempt.drafts[plane]);
	return code;
}

void clone_keep(struct clone *clone)
{
	undo_discard(&clone->undo);
}

void clone_abandon(struct clone *clone)
{
	int fd = open(clone->path, O_RDWR | O_NONBLOCK | O_CLOEXEC);

	if (fd >= 0 && file_lock(fd, true, &(struct error){ 0 }) == -EBUSY)
		clone_keep(clone);
	else
		take_back(clone);
	if (fd >= 0)
		close(fd);
}
