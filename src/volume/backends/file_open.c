/* Opens, checks, locks and identifies a file or a device. */
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "volume/backends/file.h"
#include "volume/store.h"
#include "volume/users.h"

#define WORKERS_PER_VOLUME 16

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

	if (config->create_bytes && access(path, F_OK) && errno == ENOENT &&
	    create(path, config, err))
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
	file->source = record.source;
	volume_restore_reservations(volume, &record.reservations);
	return 0;
}

int file_volume_save(struct volume *volume, const struct reservations *reservations)
{
	const struct file_volume *file = volume->state;
	struct record record = { volume->identity, file->source, volume->block_size,
				 *reservations };
	struct error err;
	int code = store_save(file->record_path, &record, &err);

	if (code)
		log_limited("%s: refused a change of reservations: %s", volume->name, err.text);
	return code;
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
	if (config->create_bytes && config->create_bytes != volume->size_bytes)
		log_line("%s exists with %s; --size does not change that", path,
			 text_size(volume->size_bytes).text);
	if (!file->is_device)
		probe_file(volume, file);
	else if (probe_device(volume, file, err))
		return err->code;
	return identify(volume, file, path, config, err);
}

int file_volume_open(struct volume *volume, const char *path, const struct volume_config *config,
		     struct error *err)
{
	struct file_volume *file = NEW(struct file_volume);

	file->fd = -1;
	lane_init(&file->io_lane, WORKERS_PER_VOLUME);
	/* One at a time: the kernel reports a failed write-back to only one of two syncs at once.
	 */
	lane_init(&file->sync_lane, 1);
	int code = prepare(volume, file, path, config, err);
	if (code) {
		if (file->fd >= 0)
			close(file->fd);
		free(file);
		return code;
	}
	volume->state = file;
	return 0;
}
