/* Opens, checks, locks and identifies a file or a device. */
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "volume/backends/file.h"
#include "volume/nexus.h"
#include "volume/protection.h"
#include "volume/store.h"

#define WORKERS_PER_VOLUME 16
#define LARGE_FILE_BYTES (2048 * (uint64_t)MIB) /* A smaller one is soon all in the cache. */

static int create(const char *path, const struct volume_config *config, struct error *err)
{
	if (volume_check_size(config->create_bytes, config->block_size, "try --size", err))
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

/* A device that is not there yet, or a file whose file system is not mounted, must not be replaced.
 */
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

static int cannot_open(int code, bool read_only, struct error *err)
{
	const char *remedy = "check the path";

	if (code == -ENOENT)
		remedy = "check the path, or create it with --size";
	else if (code == -EBUSY)
		remedy = "it is mounted or served already; unmount it, or stop its user";
	else if (code == -EACCES || code == -EPERM || code == -EROFS)
		remedy = read_only ? "check its permissions"
				   : "check its permissions, or serve it with --read-only";
	return error_set(err, code, "%s; %s", strerror(-code), remedy);
}

static int open_source(struct file_volume *file, const char *path,
		       const struct volume_config *config, struct error *err)
{
	struct stat about;

	bool missing = config->create_bytes && access(path, F_OK) && errno == ENOENT;

	if (missing && !may_create(path, config))
		return error_set(err, -ENOENT,
				 "it is missing, and an empty disk is not made in its place");
	if (missing && create(path, config, err))
		return err->code;
	if (stat(path, &about))
		return cannot_open(-errno, config->read_only, err);
	if (!S_ISREG(about.st_mode) && !S_ISBLK(about.st_mode))
		return error_set(err, -EINVAL, "it is %s; name a file or a block device",
				 S_ISDIR(about.st_mode) ? "a folder" : "not a disk");
	file->is_device = S_ISBLK(about.st_mode);
	/* On a device, O_EXCL keeps out a mount and every other exclusive user. */
	int access_mode = config->read_only ? O_RDONLY : O_RDWR | (file->is_device ? O_EXCL : 0);
	file->fd = open(path, access_mode | O_CLOEXEC);
	if (file->fd < 0)
		return cannot_open(-errno, config->read_only, err);
	return file_lock(file->fd, !config->read_only, err);
}

static int probe_device(struct volume *volume, struct file_volume *file, struct error *err)
{
	int sector = 0, locked = 0;

	if (ioctl(file->fd, BLKROGET, &locked) == 0 && locked && !volume->read_only)
		return cannot_open(-EROFS, false, err);
	/* Blocks smaller than a sector need the page cache, which merges neighbouring writes. */
	if (ioctl(file->fd, BLKSSZGET, &sector) == 0 && (uint32_t)sector <= volume->block_size &&
	    fcntl(file->fd, F_SETFL, O_DIRECT) == 0)
		file->direct_unit = (uint32_t)sector;
	return 0;
}

static void probe_file(struct volume *volume, struct file_volume *file)
{
	struct statfs file_system;
	uint8_t byte;

	file->in_memory = fstatfs(file->fd, &file_system) == 0 && file_system.f_type == TMPFS_MAGIC;
	/* A discard becomes a hole where it can. Past the end there is nothing to lose by trying.
	 */
	volume->discard_zeroes =
		!volume->read_only &&
		sys->file_allocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
				   volume->size_bytes, 1) == 0;
	if (!file->in_memory) {
		ssize_t count = sys->file_read(file->fd, &byte, 1, 0, RWF_NOWAIT);

		file->reads_nowait = count >= 0 || count == -EAGAIN;
	}
}

static int open_again(const struct file_volume *file, int flags)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file->fd);
	return open(path, flags | O_CLOEXEC);
}

static size_t used_bytes(const struct fingerprint *source)
{
	return offsetof(struct fingerprint, place) + strlen(source->place) + 1;
}

/* A file's tags lie beside it, and a device's beside its record. */
static int protect(struct volume *volume, struct file_volume *file, const char *path,
		   const struct volume_config *config, struct record *record, struct error *err)
{
	char tags[PATH_MAX + UUID_STR_LEN + 16], uuid[UUID_STR_LEN];
	bool make = !record->protection;

	if (!make && config->protection && config->protection != record->protection)
		return error_set(err, -EINVAL, "it has protection type %u, which cannot be changed",
				 record->protection);
	if (make && volume->read_only)
		return error_set(err, -EROFS,
				 "it has no tags yet; serve it writable once to make them");
	uuid_unparse_lower(volume->identity.uuid, uuid);
	if (file->is_device)
		snprintf(tags, sizeof(tags), "%s/volumes/%s.tags", config->state_dir, uuid);
	else if (realpath(path, tags))
		text_copy(tags + strlen(tags), sizeof(".tags"), ".tags");
	else
		return cannot_open(-errno, true, err);
	volume->protection = record->protection = make ? config->protection : record->protection;
	if (pi_open_file(volume, tags, file->fd, make, err))
		return err->code;
	return make ? store_save(file->record_path, record, err) : 0;
}

static int identify(struct volume *volume, struct file_volume *file, const char *path,
		    const struct volume_config *config, struct error *err)
{
	struct record record = { .block_size = volume->block_size };

	if (!config->state_dir)
		return error_set(
			err, -ENOENT,
			"there is no home folder to keep its identity in; give --state-dir");
	if (!fingerprint_take(&record.source, file->fd, path))
		log_line("%s has no serial number or UUID, so its identity goes with that path",
			 path);
	if (store_identify(config->state_dir, &record, config->adopt, path, &file->record_path,
			   err))
		return err->code;
	volume->identity = record.identity;
	file->source = memcpy(must(malloc(used_bytes(&record.source))), &record.source,
			      used_bytes(&record.source));
	volume_restore_reservations(volume, &record.reservations);
	return record.protection || config->protection
		       ? protect(volume, file, path, config, &record, err)
		       : 0;
}

int file_volume_save(struct volume *volume, const struct reservations *reservations)
{
	const struct file_volume *file = volume->state;
	struct record record = { volume->identity, .block_size = volume->block_size,
				 volume->protection, *reservations };
	struct error err;

	memcpy(&record.source, file->source, used_bytes(file->source));

	int code = store_save(file->record_path, &record, &err);

	if (code)
		log_limited("%s: refused a change of reservations: %s", volume->name, err.text);
	return code;
}

/* A device, or a file that we may only read, has to have been grown by its owner. */
int file_volume_grow(struct volume *volume, uint64_t size_bytes, struct error *err)
{
	const struct file_volume *file = volume->state;
	int64_t end = sys->file_seek(file->fd, 0, SEEK_END);

	if (end >= (int64_t)size_bytes)
		return 0;
	if (file->is_device || volume->read_only)
		return error_set(err, -ENOSPC, "its source has only %s; grow that first",
				 text_size((uint64_t)MAX(end, 0)).text);

	/* On a descriptor of its own, so that a failed write-back is still reported to the next
	 * flush. */
	int fd = open_again(file, O_WRONLY);
	int code = fd < 0 || ftruncate(fd, (off_t)size_bytes) || fsync(fd) ? -errno : 0;

	if (fd >= 0)
		close(fd);
	return code ? error_set(err, code, "cannot grow its file: %s", strerror(-code)) : 0;
}

static int prepare(struct volume *volume, struct file_volume *file, const char *path,
		   const struct volume_config *config, struct error *err)
{
	if (open_source(file, path, config, err))
		return err->code;
	off_t end = lseek(file->fd, 0, SEEK_END);
	if (end < 0)
		return cannot_open(-errno, true, err);
	volume->size_bytes = (uint64_t)end;
	if (volume_check_size(volume->size_bytes, volume->block_size,
			      file->is_device ? "try --block-size 512, or resize it to"
					      : "grow it with truncate -s",
			      err))
		return err->code;
	if (config->create_bytes && config->create_bytes != volume->size_bytes && !config->grows)
		log_line("%s exists with %s; --size does not change that", path,
			 text_size(volume->size_bytes).text);
	if (!file->is_device)
		probe_file(volume, file);
	else if (probe_device(volume, file, err))
		return err->code;
	return config->is_inner ? 0 : identify(volume, file, path, config, err);
}

int file_volume_open(struct volume *volume, const char *path, const struct volume_config *config,
		     struct error *err)
{
	struct file_volume *file = NEW(struct file_volume);

	file->fd = -1;
	work_queue_init(&file->io_queue, WORKERS_PER_VOLUME);
	/* One at a time: the kernel reports a failed write-back to only one of two syncs at once.
	 */
	work_queue_init(&file->sync_queue, 1);
	int code = prepare(volume, file, path, config, err);
	if (code) {
		if (file->fd >= 0)
			close(file->fd);
		free(file->record_path);
		free(file->source);
		free(file);
		return code;
	}
	volume->state = file;
	file->direct_fd = file->reads_nowait && volume->size_bytes >= LARGE_FILE_BYTES
				  ? open_again(file, O_RDONLY | O_DIRECT)
				  : -1;
	file_map_open(volume);
	return 0;
}
