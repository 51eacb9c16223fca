/* A file or a device as a source: creates it if asked to, and finds or makes its record. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/image_format.h"
#include "base/log.h"
#include "base/text.h"
#include "volume/backends/file.h"
#include "volume/pi_store.h"
#include "volume/source.h"
#include "volume/store.h"

/* What is needed to write the record again. */
struct file_record {
	char *path;
	size_t fingerprint_bytes;
	uint8_t fingerprint[]; /* A struct fingerprint, cut off behind the text of its place. */
};

static int create(const char *path, const struct volume_config *config, struct error *err)
{
	if (block_check_size(config->create_bytes, config->block_size, "try --size", err))
		return err->code;
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int code = fd < 0 || ftruncate(fd, (off_t)config->create_bytes) || fsync(fd)
			   ? -errno
			   : file_sync_entry(path);

	if (fd >= 0)
		close(fd);
	if (fd >= 0 && code)
		unlink(path);
	if (code)
		return error_set(err, code,
				 "cannot create it with %s: %s; check its folder and --size",
				 text_size(config->create_bytes).text, strerror(-code));
	return 0;
}

/* No file may be made in place of a device that is late, or of one on an unmounted disk. */
static bool may_create(const char *path, const struct volume_config *config)
{
	char folder[PATH_MAX], real[PATH_MAX], place[PATH_MAX];
	const char *slash = strrchr(path, '/');

	if (strncmp(path, "/dev/", 5) == 0 && strncmp(path, "/dev/shm/", 9) != 0)
		return false;
	text_copy(folder, MIN(sizeof(folder), slash ? (size_t)(slash - path) + 2 : 1), path);
	if (!config->create_once || !config->state_dir || !realpath(*folder ? folder : ".", real))
		return true;
	snprintf(folder, sizeof(folder), "%.3000s/%s", real + (real[1] == '\0'),
		 slash ? slash + 1 : path);
	text_escape(place, sizeof(place), folder);
	return !store_knows_place(config->state_dir, place);
}

static int create_if_missing(const char *path, const struct volume_config *config,
			     struct error *err)
{
	if (!config->create_bytes || access(path, F_OK) == 0 || errno != ENOENT)
		return 0;
	if (!may_create(path, config))
		return error_set(err, -ENOENT,
				 "it is missing, and an empty disk is not made in its place");
	return create(path, config, err);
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

/* A file's protection information lies beside it, and a device's beside its record. */
static int protect(struct volume *volume, const struct file_backend *file,
		   const struct volume_config *config, struct record *record, struct error *err)
{
	const struct file_record *stored = volume->source_state;
	char path[PATH_MAX + UUID_STR_LEN + 16], uuid[UUID_STR_LEN];
	bool make = !record->protection;

	if (!make && config->protection && config->protection != record->protection)
		return error_set(err, -EINVAL, "it has protection type %u, which cannot be changed",
				 record->protection);
	if (make && volume->read_only)
		return error_set(err, -EROFS,
				 "it has no tags yet; serve it writable once to make them");
	uuid_unparse_lower(volume->identity.uuid, uuid);
	if (file->is_device)
		snprintf(path, sizeof(path), "%s/volumes/%s.tags", config->state_dir, uuid);
	else if (realpath(config->source, path))
		text_copy(path + strlen(path), sizeof(".tags"), ".tags");
	else
		return error_set(err, -errno, "%s; check the path", strerror(errno));
	volume->protection = record->protection = make ? config->protection : record->protection;
	if (pi_open_file(volume, path, file->fd, make, err))
		return err->code;
	return make ? store_save(stored->path, record, err) : 0;
}

static int identify(struct volume *volume, const struct file_backend *file, const char *path,
		    const struct volume_config *config, struct error *err)
{
	struct record record = { .block_size = volume->block_size };
	char *record_path;

	if (!config->state_dir)
		return error_set(
			err, -ENOENT,
			"there is no home folder to keep its identity in; give --state-dir");
	if (!fingerprint_take(&record.source, file->fd, path))
		log_line("%s has no serial number or UUID, so its identity goes with that path",
			 path);
	if (store_identify(config->state_dir, &record, config->adopt, path, &record_path, err))
		return err->code;

	size_t bytes = offsetof(struct fingerprint, place) + strlen(record.source.place) + 1;
	struct file_record *stored = volume->source_state = must(malloc(sizeof(*stored) + bytes));

	*stored = (struct file_record){ record_path, bytes };
	memcpy(stored->fingerprint, &record.source, bytes);
	volume->identity = record.identity;
	volume_restore_reservations(volume, &record.reservations);
	return record.protection || config->protection ? protect(volume, file, config, &record, err)
						       : 0;
}

static int file_open(struct volume *volume, const char *path, const struct volume_config *config,
		     struct error *err)
{
	struct file_options options = { volume->name, volume->block_size, volume->read_only };
	struct file_backend *file;

	if (refuse_image(path, config, err) || create_if_missing(path, config, err) ||
	    file_backend_open(&file, path, &options, err))
		return err->code;
	volume_set_backend(volume, &file->backend);
	if (config->create_bytes && config->create_bytes != volume->size_bytes && !config->grows)
		log_line("%s exists with %s; --size does not change that", path,
			 text_size(volume->size_bytes).text);
	return identify(volume, file, path, config, err);
}

static int file_save(struct volume *volume, const struct reservations *reservations)
{
	const struct file_record *stored = volume->source_state;
	struct record record = { volume->identity, .block_size = volume->block_size,
				 volume->protection, *reservations };
	struct error err;

	memcpy(&record.source, stored->fingerprint, stored->fingerprint_bytes);

	int code = store_save(stored->path, &record, &err);

	if (code)
		log_limited("%s: refused a change of reservations: %s", volume->name, err.text);
	return code;
}

static void file_close(struct volume *volume)
{
	struct file_record *stored = volume->source_state;

	if (stored)
		free(stored->path);
	free(stored);
}

const struct source_ops file_source = {
	.scheme = "",
	.open = file_open,
	.save = file_save,
	.close = file_close,
};
