/* Opens, checks, locks, grows and closes a file or a device. */
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "base/files.h"
#include "base/sys.h"
#include "base/text.h"
#include "volume/backends/file.h"

#define WORKERS_PER_FILE 24			/* One host's share is 16. */
#define LARGE_FILE_BYTES (2048 * (uint64_t)MIB) /* A smaller one is soon all in the cache. */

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

static int open_and_lock(struct file_backend *file, const char *path, struct error *err)
{
	struct stat about;

	if (stat(path, &about))
		return cannot_open(-errno, file->read_only, err);
	if (!S_ISREG(about.st_mode) && !S_ISBLK(about.st_mode))
		return error_set(err, -EINVAL, "it is %s; name a file or a block device",
				 S_ISDIR(about.st_mode) ? "a folder" : "not a disk");
	file->is_device = S_ISBLK(about.st_mode);
	/* On a device, O_EXCL keeps out a mount and every other exclusive user. */
	int access_mode = file->read_only ? O_RDONLY : O_RDWR | (file->is_device ? O_EXCL : 0);
	file->fd = open(path, access_mode | O_CLOEXEC);
	if (file->fd < 0)
		return cannot_open(-errno, file->read_only, err);
	return file_lock(file->fd, !file->read_only, err);
}

static int probe_device(struct file_backend *file, struct error *err)
{
	int sector = 0, locked = 0;

	if (ioctl(file->fd, BLKROGET, &locked) == 0 && locked && !file->read_only)
		return cannot_open(-EROFS, false, err);
	/* Blocks smaller than a sector need the page cache, which merges neighbouring writes. */
	if (ioctl(file->fd, BLKSSZGET, &sector) == 0 && (uint32_t)sector <= file->block_size &&
	    fcntl(file->fd, F_SETFL, O_DIRECT) == 0)
		file->direct_unit = (uint32_t)sector;
	return 0;
}

static void probe_file(struct file_backend *file)
{
	struct statfs file_system;
	uint8_t byte;

	file->in_memory = fstatfs(file->fd, &file_system) == 0 && file_system.f_type == TMPFS_MAGIC;
	/* Whether holes can be punched is tried past the end, where there is nothing to lose. */
	file->backend.discard_zeroes =
		!file->read_only &&
		sys->file_allocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
				   file->backend.opened_bytes, 1) == 0;
	if (!file->in_memory) {
		ssize_t count = sys->file_read(file->fd, &byte, 1, 0, RWF_NOWAIT);

		file->reads_nowait = count >= 0 || count == -EAGAIN;
	}
}

static int open_again(const struct file_backend *file, int flags)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file->fd);
	return open(path, flags | O_CLOEXEC);
}

static int prepare(struct file_backend *file, const char *path, struct error *err)
{
	if (open_and_lock(file, path, err))
		return err->code;

	off_t end = lseek(file->fd, 0, SEEK_END);

	if (end < 0)
		return cannot_open(-errno, true, err);
	file->backend.opened_bytes = (uint64_t)end;
	if (block_check_size((uint64_t)end, file->block_size,
			     file->is_device ? "try --block-size 512, or resize it to"
					     : "grow it with truncate -s",
			     err))
		return err->code;
	if (file->is_device)
		return probe_device(file, err);
	probe_file(file);
	return 0;
}

int file_backend_open(struct file_backend **out, const char *path,
		      const struct file_options *options, struct error *err)
{
	struct file_backend *file = NEW(struct file_backend);

	file->backend.device.ops = &file_backend_ops;
	file->backend.inspect = file_inspect;
	text_copy(file->backend.name, sizeof(file->backend.name), options->name);
	file->block_size = options->block_size;
	file->read_only = options->read_only;
	file->fd = -1;
	work_queue_init(&file->io_queue, WORKERS_PER_FILE);
	/* The kernel reports a failed write-back to only one of two syncs that run at once. */
	work_queue_init(&file->sync_queue, 1);
	if (prepare(file, path, err)) {
		if (file->fd >= 0)
			close(file->fd);
		free(file);
		return err->code;
	}
	file->direct_fd = file->reads_nowait && file->backend.opened_bytes >= LARGE_FILE_BYTES
				  ? open_again(file, O_RDONLY | O_DIRECT)
				  : -1;
	file->backend.fd = file->fd;
	file_watch_open(file, path);
	file_map_open(file);
	*out = file;
	return 0;
}

/* A device, or a file that ferry may only read, has to have been grown by its owner. */
static int extend(const struct file_backend *file, uint64_t size_bytes, struct error *err)
{
	int64_t end = sys->file_seek(file->fd, 0, SEEK_END);

	if (end >= (int64_t)size_bytes)
		return 0;
	if (file->is_device || file->read_only)
		return error_set(err, -ENOSPC, "its source has only %s; grow that first",
				 text_size((uint64_t)MAX(end, 0)).text);

	/* With a descriptor of its own, a failed write-back is still reported to the next flush. */
	int fd = open_again(file, O_WRONLY);
	int code = fd < 0 || ftruncate(fd, (off_t)size_bytes) || fsync(fd) ? -errno : 0;

	if (fd >= 0)
		close(fd);
	return code ? error_set(err, code, "cannot grow its file: %s", strerror(-code)) : 0;
}

int file_backend_grow(struct block_device *device, uint64_t size_bytes, struct error *err)
{
	struct file_backend *file = file_of(device);

	file_inspect(&file->backend);

	enum backing_state state = file->backend.state;

	if (backing_fails_changes(state))
		return error_set(err, -EIO, "%s", backing_state_texts[state].sentence);
	if (extend(file, size_bytes, err))
		return err->code;
	file_watch_grown(file, size_bytes);
	return 0;
}

int file_backend_close(struct block_device *device)
{
	struct file_backend *file = file_of(device);
	int code = file->read_only ? 0 : file_sync(file);

	file_map_close(file);
	file_watch_close(file);
	if (file->direct_fd >= 0)
		close(file->direct_fd);
	close(file->fd);
	return code;
}
