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
#include "base/log.h"
#include "base/rights.h"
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

static int cannot_reach(int code, const char *path, bool read_only, struct error *err)
{
	return rights_explain(err, code, path, read_only ? RIGHT_READ : RIGHT_WRITE)
		       ? code
		       : cannot_open(code, read_only, err);
}

/* A mere check opens it for reading, since udev rescans a device that a writer has closed. */
static int open_disk(struct file_facts *facts, const char *path, bool read_only, bool to_serve,
		     struct error *err)
{
	struct stat about;

	if (stat(path, &about))
		return cannot_reach(-errno, path, read_only, err);
	if (!S_ISREG(about.st_mode) && !S_ISBLK(about.st_mode))
		return error_set(err, -EINVAL, "it is %s; name a file or a block device",
				 S_ISDIR(about.st_mode) ? "a folder" : "not a disk");
	facts->is_device = S_ISBLK(about.st_mode);
	/* On a device, O_EXCL keeps out a mount and every other exclusive user. */
	int access_mode =
		read_only || !to_serve ? O_RDONLY : O_RDWR | (facts->is_device ? O_EXCL : 0);
	facts->fd = open(path, access_mode | O_CLOEXEC);
	if (facts->fd < 0 || (!to_serve && !read_only && access(path, W_OK)))
		return cannot_reach(-errno, path, read_only, err);
	return to_serve ? file_lock(facts->fd, !read_only, err) : 0;
}

static int measure(struct file_facts *facts, const struct file_options *options, struct error *err)
{
	off_t end = lseek(facts->fd, 0, SEEK_END);
	int locked = 0;

	if (end < 0)
		return cannot_open(-errno, true, err);
	facts->size_bytes = (uint64_t)end;
	if (block_check_size(facts->size_bytes, options->block_size,
			     facts->is_device ? "try --block-size 512, or resize it to"
					      : "grow it with truncate -s",
			     err))
		return err->code;
	if (facts->is_device && !options->read_only && ioctl(facts->fd, BLKROGET, &locked) == 0 &&
	    locked)
		return cannot_open(-EROFS, false, err);
	return 0;
}

static int open_and_measure(struct file_facts *facts, const char *path,
			    const struct file_options *options, bool to_serve, struct error *err)
{
	*facts = (struct file_facts){ .fd = -1 };

	int code = open_disk(facts, path, options->read_only, to_serve, err);

	if (!code)
		code = measure(facts, options, err);
	if (code && facts->fd >= 0)
		close(facts->fd);
	return code;
}

int file_backend_check(struct file_facts *facts, const char *path,
		       const struct file_options *options, struct error *err)
{
	return open_and_measure(facts, path, options, false, err);
}

static void probe_device(struct file_backend *file)
{
	int sector = 0;

	/* Blocks smaller than a sector need the page cache, which merges neighbouring writes. */
	if (ioctl(file->fd, BLKSSZGET, &sector) == 0 && (uint32_t)sector <= file->block_size &&
	    fcntl(file->fd, F_SETFL, O_DIRECT) == 0)
		file->direct_unit = (uint32_t)sector;
}

void file_backend_set_block_size(struct file_backend *file, uint32_t block_size)
{
	file->block_size = block_size;
	if (file->is_device)
		probe_device(file);
}

static void probe_file(struct file_backend *file)
{
	uint8_t byte;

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

int file_open_again(const struct file_backend *file, int flags)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file->fd);
	return open(path, flags | O_CLOEXEC);
}

struct file_backend *file_backend_create(const struct file_facts *facts,
					 const struct file_options *options)
{
	struct file_backend *file = NEW(struct file_backend);
	struct statfs file_system;

	file->backend.device.ops = &file_backend_ops;
	file->backend.inspect = file_inspect;
	file->backend.opened_bytes = facts->size_bytes;
	file->watch.least_bytes = facts->size_bytes;
	file->backend.fd = file->fd = facts->fd;
	file->read_only = options->read_only;
	file->is_device = facts->is_device;
	file->in_memory = !file->is_device && fstatfs(file->fd, &file_system) == 0 &&
			  file_system.f_type == TMPFS_MAGIC;
	work_queue_init(&file->io_queue, WORKERS_PER_FILE);
	/* The kernel reports a failed write-back to only one of two syncs that run at once. */
	work_queue_init(&file->sync_queue, 1);
	file->backend.geometry =
		file->is_device ? geometry_of_device(file->fd) : geometry_of_file(file->fd);
	file_backend_set_block_size(file, options->block_size);
	return file;
}

void file_backend_prepare_io(struct file_backend *file)
{
	file->direct_fd = file->reads_nowait && file->backend.opened_bytes >= LARGE_FILE_BYTES
				  ? file_open_again(file, O_RDONLY | O_DIRECT)
				  : -1;
	file_watch_open(file);
	file_map_open(file);
}

int file_backend_open(struct file_backend **out, const char *path,
		      const struct file_options *options, struct error *err)
{
	struct file_facts facts;

	if (open_and_measure(&facts, path, options, true, err))
		return err->code;

	struct file_backend *file = file_backend_create(&facts, options);
	struct stat about = { 0 };

	fstat(facts.fd, &about);
	file->found_modified = about.st_mtim;
	if (!file->is_device)
		probe_file(file);
	file_watch_locate(file, path);
	file_backend_prepare_io(file);
	/* The probes have changed no data, and snapshots go by the file's time. */
	if (!file->read_only && !file->is_device)
		futimens(file->fd, (struct timespec[]){ { .tv_nsec = UTIME_OMIT }, about.st_mtim });
	*out = file;
	return 0;
}

static int set_length(const struct file_backend *file, uint64_t length)
{
	/* With a descriptor of its own, a failed write-back is still reported to the next flush. */
	int fd = file_open_again(file, O_WRONLY);
	int code = fd < 0 || ftruncate(fd, (off_t)length) || fsync(fd) ? -errno : 0;

	if (fd >= 0)
		close(fd);
	return code;
}

/* A length that someone else has set meanwhile stays. */
static void retract(struct file_backend *file)
{
	if (!file->extended_from_bytes ||
	    lseek(file->fd, 0, SEEK_END) != (off_t)file->growing_to_bytes)
		return;

	/* It needs no descriptor of its own, of which there may be none left. */
	int code = ftruncate(file->fd, (off_t)file->extended_from_bytes) ? -errno : 0;

	if (!code)
		code = set_length(file, file->extended_from_bytes);
	if (code)
		log_line("%s: its file may stay longer than the volume: %s", file->backend.name,
			 strerror(-code));
}

int file_check_extension(bool is_fixed, uint64_t present_bytes, struct error *err)
{
	return is_fixed ? error_set(err, -ENOSPC, "its source has only %s; grow that first",
				    text_size(present_bytes).text)
			: 0;
}

static int extend(struct file_backend *file, uint64_t size_bytes, struct error *err)
{
	int64_t end = sys->file_seek(file->fd, 0, SEEK_END);

	file->growing_to_bytes = size_bytes;
	file->extended_from_bytes = 0;
	if (end >= (int64_t)size_bytes)
		return 0;
	if (file_check_extension(file->is_device || file->read_only, (uint64_t)MAX(end, 0), err))
		return err->code;
	file->extended_from_bytes = (uint64_t)MAX(end, 0);

	int code = end < 0 ? (int)end : set_length(file, size_bytes);

	if (!code)
		return 0;
	retract(file);
	return error_set(err, code, "cannot grow its file: %s", strerror(-code));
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
	file_watch_grow(file);
	return 0;
}

void file_backend_end_grow(struct block_device *device, bool keep)
{
	file_watch_end_grow(file_of(device), keep);
	if (!keep)
		retract(file_of(device));
}

int file_backend_close(struct block_device *device)
{
	struct file_backend *file = file_of(device);
	int code = file->read_only || file->is_on_standby ? 0 : file_sync(file);

	file_map_close(file);
	file_watch_close(file);
	if (file->direct_fd >= 0)
		close(file->direct_fd);
	close(file->fd);
	return code;
}
