/* A file or a device as a source: creates it if asked to, and finds or makes its record. */
#include "volume/sources/file.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/files.h"
#include "base/hash.h"
#include "base/image_format.h"
#include "base/log.h"
#include "base/rights.h"
#include "base/text.h"
#include "volume/backends/file.h"
#include "volume/handover_ops.h"
#include "volume/pi_store.h"
#include "volume/pool_storage.h"
#include "volume/snapshots/ops.h"
#include "volume/source.h"
#include "volume/store.h"

#define READERS_TURNS 64

static pthread_mutex_t readers_turns[READERS_TURNS] = { [0 ... READERS_TURNS - 1] =
								PTHREAD_MUTEX_INITIALIZER };

static int cannot_create(const char *path, const struct volume_config *config, int code,
			 struct error *err)
{
	if (rights_explain(err, code, path, RIGHT_CREATE))
		return code;
	return error_set(err, code, "cannot create it with %s: %s; check its folder and --size",
			 text_size(config->create_bytes).text, strerror(-code));
}

int file_source_create(const char *path, uint64_t size_bytes, uint64_t *inode)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	struct stat about = { 0 };

	if (fd < 0)
		return -errno;

	int code = fstat(fd, &about) || ftruncate(fd, (off_t)size_bytes) || fsync(fd) ? -errno : 0;

	close(fd);
	*inode = about.st_ino;
	return code ? code : file_sync_entry(path);
}

static int create(struct volume *volume, const char *path, const struct volume_config *config,
		  struct error *err)
{
	uint64_t inode = UINT64_MAX;
	int code = file_source_create(path, config->create_bytes, &inode);

	if (inode != UINT64_MAX) {
		undo_note_file(&volume->undo, path, inode);
		volume->created = true;
	}
	return code ? cannot_create(path, config, code, err) : 0;
}

/* The real path that a missing file would have. False if its folder is missing too. */
static bool resolve_missing(char out[PATH_MAX], const char *path)
{
	char folder[PATH_MAX], real[PATH_MAX];
	const char *slash = strrchr(path, '/');

	text_copy(folder, MIN(sizeof(folder), slash ? (size_t)(slash - path) + 2 : 1), path);
	if (!realpath(*folder ? folder : ".", real))
		return false;
	snprintf(out, PATH_MAX, "%.3000s/%s", real + (real[1] == '\0'), slash ? slash + 1 : path);
	return true;
}

bool file_source_place(char place[PATH_MAX], const char *path)
{
	char real[PATH_MAX];

	if (!resolve_missing(real, path))
		return false;
	text_escape(place, PATH_MAX, real);
	return true;
}

/* No file may be made in place of a device that is late, or of one on an unmounted disk. */
static bool may_create(const char *path, const struct volume_config *config)
{
	char place[PATH_MAX];

	if (strncmp(path, "/dev/", 5) == 0 && strncmp(path, "/dev/shm/", 9) != 0)
		return false;
	return !config->create_once || !config->state_dir || !file_source_place(place, path) ||
	       !store_knows_place(config->state_dir, place);
}

static bool is_to_be_created(const char *path, const struct volume_config *config)
{
	return config->create_bytes && access(path, F_OK) && errno == ENOENT;
}

static int check_creation(const char *path, const struct volume_config *config, struct error *err)
{
	struct stat about;

	if (!may_create(path, config))
		return error_set(err, -ENOENT,
				 "it is missing, and an empty disk is not made in its place");
	if (block_check_size(config->create_bytes, config->block_size, "try --size", err))
		return err->code;

	/* What is missing and yet there is a link that leads nowhere. */
	int code = lstat(path, &about) == 0 ? -EEXIST : file_check_creation(path, false);

	return code ? cannot_create(path, config, code, err) : 0;
}

/* NULL for a disk that has a record: its first bytes are a guest's, and say nothing about it. */
static const char *format_if_new(int fd, const char *path, const char *state_dir)
{
	struct fingerprint source;

	fingerprint_take(&source, fd, path);
	if (state_dir && store_knows_source(state_dir, &source))
		return NULL;
	posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM); /* Read-ahead would only fill the cache. */
	return image_format_of(fd);
}

/*
 * This comes before the backend's checks, which would advise growing an image to whole blocks. A
 * source that cannot be opened is left for them to explain.
 */
static int refuse_image(const char *path, const struct volume_config *config, struct error *err)
{
	struct stat about;

	if (config->raw || !uuid_is_null(config->adopt) || stat(path, &about) ||
	    !(S_ISREG(about.st_mode) || S_ISBLK(about.st_mode)))
		return 0;

	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return 0;

	const char *format = format_if_new(fd, path, config->state_dir);

	close(fd);
	if (!format)
		return 0;
	return error_set(
		err, -EINVAL,
		"it is a %s image, and ferry serves only raw ones; make one with "
		"'qemu-img convert -O raw', or give --format raw to serve these very bytes",
		format);
}

/* What opening a source comes to, as far as reading can tell. */
struct opening {
	struct record record;
	struct store_search *search;
	char tags[PATH_MAX + UUID_STR_LEN + 16]; /* Empty without protection. */
	bool makes_tags;
};

/* A file's protection information lies beside it, and a device's beside its record. */
static int place_tags(struct opening *opening, const char *path, bool is_device,
		      const struct volume_config *config, struct error *err)
{
	char uuid[UUID_STR_LEN], real[PATH_MAX];

	uuid_unparse_lower(opening->record.identity.uuid, uuid);
	if (is_device)
		snprintf(opening->tags, sizeof(opening->tags), "%s/volumes/%s.tags",
			 config->state_dir, uuid);
	else if (realpath(path, real) || resolve_missing(real, path))
		snprintf(opening->tags, sizeof(opening->tags), "%s.tags", real);
	else
		return error_set(err, -errno, "%s; check the path", strerror(errno));
	return 0;
}

static int plan_protection(struct opening *opening, const char *path, bool is_device,
			   const struct volume_config *config, struct error *err)
{
	struct record *record = &opening->record;

	opening->makes_tags = !record->protection;
	if (opening->makes_tags)
		record->protection = config->protection;
	if (config->protection && config->protection != record->protection)
		return error_set(err, -EINVAL, "it has protection type %u, which cannot be changed",
				 record->protection);
	if (opening->makes_tags && config->read_only)
		return error_set(err, -EROFS,
				 "it has no tags yet; serve it writable once to make them");
	return place_tags(opening, path, is_device, config, err);
}

/* A kill can leave a departure in the cache alone, and a power cut would then take it back. */
static int check_moves(struct opening *opening, struct volume *volume,
		       const struct volume_config *config, struct error *err)
{
	const char *path = store_path(opening->search);
	int code = opening->record.move.role == RECORD_DEPARTED && access(path, F_OK) == 0
			   ? file_sync_entry(path)
			   : 0;

	return code ? error_set(err, code, "cannot sync %s: %s", path, strerror(-code))
		    : volume_check_record(volume, config, &opening->record, err);
}

/* The caller has taken the fingerprint, and frees the search whatever this returns. */
static int plan(struct opening *opening, struct volume *volume, const char *path, bool is_device,
		const struct volume_config *config, struct error *err)
{
	struct record *record = &opening->record;

	if (!config->state_dir)
		return error_set(
			err, -ENOENT,
			"there is no home folder to keep its identity in; give --state-dir");
	record->block_size = config->insists_on_block_size ? config->block_size : 0;
	record->size_bytes = is_device ? 0 : volume->size_bytes;
	record->was_uncached = config->write_through;
	if (store_find(&opening->search, config->state_dir, record, config->adopt, volume->created,
		       err) ||
	    check_moves(opening, volume, config, err))
		return err->code;

	uint32_t block_size = config->block_size;

	if (!record->protection && !is_device)
		pi_find_restored(path, &record->protection, &block_size);
	if ((record->protection || config->protection) &&
	    plan_protection(opening, path, is_device, config, err))
		return err->code;
	if (!record->block_size)
		record->block_size = block_size;
	volume->block_size = record->block_size;
	if (record->limit_bytes)
		volume->size_bytes = MIN(volume->size_bytes, record->limit_bytes);
	if (block_check_size(volume->size_bytes, volume->block_size, "resize it to", err))
		return err->code;
	volume->identity = record->identity;
	volume->protection = record->protection;
	volume->was_uncached = record->was_uncached;
	return store_check(opening->search, record, err);
}

static int file_check(struct volume *volume, const char *path, const struct volume_config *config,
		      struct error *err)
{
	struct file_options options = { volume->block_size, volume->read_only };
	struct file_facts facts = { .size_bytes = config->create_bytes };
	struct opening opening = { 0 };
	struct fingerprint *source = &opening.record.source;
	char real[PATH_MAX];

	volume->created = is_to_be_created(path, config);
	if (volume->created) {
		if (check_creation(path, config, err))
			return err->code;
		text_escape(source->place, sizeof(source->place),
			    resolve_missing(real, path) ? real : path);
		text_copy(source->mark.inode, FINGERPRINT_FIELD, "new"); /* No record has that. */
	} else {
		if (refuse_image(path, config, err) ||
		    file_backend_check(&facts, path, &options, err))
			return err->code;
		fingerprint_take(source, facts.fd, path);
		close(facts.fd);
	}
	volume->size_bytes = facts.size_bytes;
	if (config->grown_bytes > facts.size_bytes &&
	    (volume_check_resize(volume, config->grown_bytes, err) ||
	     file_check_extension(facts.is_device || volume->read_only, facts.size_bytes, err)))
		return err->code;

	int code = plan(&opening, volume, path, facts.is_device, config, err);

	if (!code && *opening.tags)
		code = pi_check_file(volume, opening.tags, opening.makes_tags, err);
	free(opening.search);
	return code;
}

struct file_record *file_record_create(const char *path, const struct fingerprint *source,
				       uint64_t size_bytes, uint64_t limit_bytes)
{
	size_t bytes = offsetof(struct fingerprint, place) + strlen(source->place) + 1;
	struct file_record *stored = must(malloc(sizeof(*stored) + bytes));

	*stored = (struct file_record){ must(strdup(path)), PTHREAD_MUTEX_INITIALIZER, size_bytes,
					limit_bytes, bytes };
	memcpy(stored->fingerprint, source, bytes);
	return stored;
}

static void keep_record(struct volume *volume, const struct opening *opening)
{
	const struct record *record = &opening->record;

	volume->source_state = file_record_create(store_path(opening->search), &record->source,
						  record->size_bytes, record->limit_bytes);
}

/* The record comes last, so that it never speaks of tags that a crash has left half made. */
static int carry_out(const struct opening *opening, struct volume *volume, const char *path, int fd,
		     struct error *err)
{
	const struct record *record = &opening->record;

	if (store_make_room(opening->search, record, &volume->undo, err) ||
	    (*opening->tags && pi_open_file(volume, opening->tags, fd, opening->makes_tags, err)) ||
	    store_settle(opening->search, record, path, &volume->undo, err))
		return err->code;
	keep_record(volume, opening);
	volume_zero_discards(volume, record->zeroes_discards && !volume->discard_zeroes);
	volume->discard_zeroes |= record->zeroes_discards;
	volume_restore_reservations(volume, &record->reservations);
	return 0;
}

/* Linux hands out these names in the order in which it finds the disks, which a boot can change. */
static bool is_named_by_order(const char *path)
{
	static const char *const patterns[] = { "*/[hsv]d[a-z]*", "*/xvd[a-z]*", "*/nvme[0-9]*",
						"*/mmcblk[0-9]*" };
	struct stat about;

	for (size_t i = 0; i < ARRAY_SIZE(patterns); i++)
		if (fnmatch(patterns[i], strrchr(path, '/') ? strrchr(path, '/') : path, 0) == 0)
			return lstat(path, &about) == 0 && !S_ISLNK(about.st_mode);
	return false;
}

/* One that has been served keeps its path, since another would cost it its identity. */
static int check_nameless_device(const struct fingerprint *source, const char *path,
				 const struct volume_config *config, struct error *err)
{
	if (is_named_by_order(path) && config->state_dir &&
	    !store_knows_source(config->state_dir, source))
		return error_set(
			err, -EINVAL,
			"it has no serial number or UUID, and a reboot can give that path to "
			"another disk; name it by a link, such as one in /dev/disk/by-path");
	log_line("%s has no serial number or UUID, so its identity goes with that path", path);
	return 0;
}

static int file_open(struct volume *volume, const char *path, const struct volume_config *config,
		     struct error *err)
{
	struct file_options options = { volume->block_size, volume->read_only };
	struct opening opening = { 0 };
	struct file_backend *file;

	if (is_to_be_created(path, config)
		    ? check_creation(path, config, err) || create(volume, path, config, err)
		    : refuse_image(path, config, err))
		return err->code;
	if (file_backend_open(&file, path, &options, err)) {
		if (err->code == -EBUSY) /* Another was quicker to serve the new file. */
			undo_forget(&volume->undo);
		return err->code;
	}
	volume_set_backend(volume, &file->backend);
	volume->is_device = file->is_device;
	volume->deletable = !file->is_device && !volume->read_only;
	if (!fingerprint_take(&opening.record.source, file->fd, path) &&
	    check_nameless_device(&opening.record.source, path, config, err))
		return err->code;

	/* The file's lock admits several readers, which must not each make a record. */
	pthread_mutex_t *turn =
		&readers_turns[hash_text(HASH_START, opening.record.source.place) % READERS_TURNS];

	if (volume->read_only)
		pthread_mutex_lock(turn);

	int code = plan(&opening, volume, path, file->is_device, config, err);

	if (!code) {
		file_backend_set_block_size(file, volume->block_size);
		code = carry_out(&opening, volume, path, file->fd, err);
	}
	if (volume->read_only)
		pthread_mutex_unlock(turn);
	free(opening.search);
	return code;
}

static int list_files(struct volume *volume, struct undo *files, struct undo *records,
		      struct error *err)
{
	const struct file_record *stored = volume->source_state;
	const struct file_backend *file = file_of(&volume->backend->device);
	const struct file_backend *tags =
		volume->pi_backend ? file_of(&volume->pi_backend->device) : NULL;
	struct fingerprint source;

	if (!file_is_in_place(file))
		return error_set(err, -ESTALE,
				 "its file has been moved, replaced or deleted, so ferry deletes "
				 "nothing; remove the volume without --delete");

	int code = file_check_creation(file->watch.path, false);

	if (code)
		return error_set(err, code, "cannot remove %s: %s; check its folder",
				 file->watch.path, strerror(-code));
	memcpy(&source, stored->fingerprint, stored->fingerprint_bytes);
	if (store_list_files(stored->path, &source, records, err))
		return err->code;
	if (tags && tags->watch.path)
		undo_note_file(files, tags->watch.path, tags->watch.inode);
	undo_note_file(files, file->watch.path, file->watch.inode);
	return 0;
}

/* The caller holds the record's lock. */
static int write_record(const struct file_record *stored, const struct record *given,
			struct error *err)
{
	struct record record = *given;

	memcpy(&record.source, stored->fingerprint, stored->fingerprint_bytes);
	record.size_bytes = stored->size_bytes;
	record.limit_bytes = stored->limit_bytes;
	return store_save(stored->path, &record, err);
}

/* Without the mark, no other state directory takes a stale or unfinished file for the disk. */
static void unmark(const struct volume *volume, const struct record *record)
{
	if (record->move.role != RECORD_IN_USE)
		fremovexattr(volume->backend->fd, RECORD_MARK_ATTRIBUTE);
}

static int file_store(struct volume *volume, const struct record *record, struct error *err)
{
	struct file_record *stored = volume->source_state;

	unmark(volume, record);
	pthread_mutex_lock(&stored->lock);

	int code = write_record(stored, record, err);

	pthread_mutex_unlock(&stored->lock);
	return code;
}

static int file_load(struct volume *volume, struct record *record, struct error *err)
{
	const struct file_record *stored = volume->source_state;

	return store_load(stored->path, record, err);
}

static int file_save(struct volume *volume, const struct reservations *reservations)
{
	struct record record = { volume->identity,
				 .block_size = volume->block_size,
				 volume->protection,
				 *reservations,
				 .was_uncached = volume->was_uncached,
				 .zeroes_discards = volume->zeroing };
	struct error err;
	int code = file_store(volume, &record, &err);

	if (code)
		log_limited("%s: refused a change of reservations: %s", volume->name, err.text);
	return code;
}

static int file_grown(struct volume *volume, uint64_t size_bytes, struct error *err)
{
	struct file_record *stored = volume->source_state;
	struct record record;
	int code = 0;

	pthread_mutex_lock(&stored->lock);

	uint64_t before = stored->limit_bytes;

	if (before && before < size_bytes) {
		stored->limit_bytes = size_bytes;
		if ((code = file_load(volume, &record, err)) ||
		    (code = write_record(stored, &record, err)))
			stored->limit_bytes = before;
	}
	pthread_mutex_unlock(&stored->lock);
	return code;
}

static int open_destination(struct volume *to, const struct volume *from, const char *path,
			    const struct volume_config *config, struct record *found,
			    struct error *err)
{
	struct file_options options = { .block_size = to->block_size };
	struct store_search *search;
	struct fingerprint source;
	struct file_backend *file;

	if (is_to_be_created(path, config) &&
	    (check_creation(path, config, err) || create(to, path, config, err)))
		return err->code;
	if (file_backend_open(&file, path, &options, err)) {
		if (err->code == -EBUSY)
			undo_forget(&to->undo);
		return err->code;
	}
	volume_set_backend(to, &file->backend);
	to->is_device = file->is_device;
	to->deletable = !file->is_device;
	if (to->size_bytes < from->size_bytes)
		return error_set(err, -ENOSPC, "it has only %s, and the volume has %s",
				 text_size(to->size_bytes).text, text_size(from->size_bytes).text);
	if ((!fingerprint_take(&source, file->fd, path) &&
	     check_nameless_device(&source, path, config, err)) ||
	    store_peek(&search, config->state_dir, &source, found, err))
		return err->code;
	found->source = source;
	free(search);

	/* Whoever made the file may not have seen to it that a power cut leaves it there. */
	int code = file->is_device || !file->watch.path ? 0 : file_sync_entry(file->watch.path);

	return code ? error_set(err, code, "cannot sync its folder: %s", strerror(-code)) : 0;
}

/* Between two devices the tags stay where they are. */
static int take_destination(struct volume *to, const struct volume *from,
			    const struct record *given, const struct volume_config *config,
			    struct error *err)
{
	struct opening opening = { .record = *given };
	struct record *record = &opening.record, found;

	fingerprint_take(&record->source, to->backend->fd, config->source);
	record->size_bytes = to->is_device ? 0 : to->size_bytes;
	record->limit_bytes = to->size_bytes > from->size_bytes ? from->size_bytes : 0;
	to->size_bytes = from->size_bytes;
	to->protection = from->protection;

	int code = store_peek(&opening.search, config->state_dir, &record->source, &found, err);

	if (!code && !(code = store_replace(opening.search, record, &to->undo, err)))
		keep_record(to, &opening);
	if (!code && to->protection && !(to->is_device && from->is_device) &&
	    !(code = place_tags(&opening, config->source, to->is_device, config, err)))
		code = pi_open_blank(to, opening.tags, err);
	if (!code)
		unmark(to, record);
	free(opening.search);
	return code;
}

static const struct move_ops moves = {
	.open = open_destination, .take = take_destination, .load = file_load, .store = file_store
};

static void file_close(struct volume *volume)
{
	struct file_record *stored = volume->source_state;

	if (stored)
		free(stored->path);
	free(stored);
}

const struct source_ops file_source = {
	.scheme = "",
	.protects = true,
	.open = file_open,
	.check = file_check,
	.save = file_save,
	.list_files = list_files,
	.grown = file_grown,
	.close = file_close,
	.moves = &moves,
	.snapshots = &history_ops,
	.handover = &file_handover_ops,
	.pools = &file_pool_ops,
};
