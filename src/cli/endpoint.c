#include "cli/endpoint.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/sys.h"
#include "base/text.h"
#include "net/url.h"

#define WAIT_MS 200

static bool says_yes(struct ferry_disk *disk, const char *property)
{
	return strcmp(ferry_property(disk, property), "yes") == 0;
}

static int open_remote(struct endpoint *endpoint, bool writing, const char *const *options,
		       struct error *err)
{
	int code = ferry_open(endpoint->name, options, &endpoint->disk);

	url_hide_account(endpoint->name);
	if (code)
		return error_set(err, code, "%s", ferry_error());
	endpoint->size_bytes = ferry_size(endpoint->disk);
	endpoint->block_size = ferry_block_size(endpoint->disk);
	endpoint->can_zero = says_yes(endpoint->disk, "write_zeroes");
	if (writing && says_yes(endpoint->disk, "read_only"))
		return error_set(err, -EROFS, "%s is read-only; serve it writable", endpoint->name);
	return 0;
}

static int local_failed(const struct endpoint *endpoint, struct error *err)
{
	return error_set(err, -EIO, "%s: %s; check the path and its permissions", endpoint->name,
			 strerror(errno));
}

static int open_local(struct endpoint *endpoint, bool writing, struct error *err)
{
	struct stat about = { .st_mode = S_IFREG };

	if (stat(endpoint->name, &about) && !(writing && errno == ENOENT))
		return local_failed(endpoint, err);
	if (!S_ISREG(about.st_mode) && !S_ISBLK(about.st_mode))
		return error_set(err, -EIO, "%s is %s; name a file, a block device or a URL",
				 endpoint->name,
				 S_ISDIR(about.st_mode) ? "a folder" : "not a disk");
	endpoint->is_blank = writing && S_ISREG(about.st_mode);
	int mode = !writing ? O_RDONLY : O_RDWR | (endpoint->is_blank ? O_CREAT : O_EXCL);
	endpoint->fd = open(endpoint->name, mode | O_CLOEXEC, 0666);
	off_t end = endpoint->fd < 0 ? -1 : lseek(endpoint->fd, 0, SEEK_END);
	if (end < 0)
		return local_failed(endpoint, err);
	endpoint->size_bytes = (uint64_t)end;
	if (file_lock(endpoint->fd, writing, err))
		return error_prefix(err, endpoint->name);
	return 0;
}

static int open_either(struct endpoint *endpoint, const char *name, bool writing,
		       const char *const *options, struct error *err)
{
	*endpoint = (struct endpoint){ .fd = -1, .block_size = 1, .can_zero = true };
	if (!file_clean_path(endpoint->name, sizeof(endpoint->name), name))
		return error_set(err, -EINVAL, "a name is empty or too long");
	return url_like(endpoint->name) ? open_remote(endpoint, writing, options, err)
					: open_local(endpoint, writing, err);
}

int endpoint_open_source(struct endpoint *endpoint, const char *name, const char *const *options,
			 struct error *err)
{
	return open_either(endpoint, name, false, options, err);
}

int endpoint_open_destination(struct endpoint *endpoint, const char *name, uint64_t size_bytes,
			      const char *const *options, struct error *err)
{
	if (open_either(endpoint, name, true, options, err))
		return err->code;
	if (endpoint->is_blank) {
		endpoint->size_bytes = size_bytes;
		if (ftruncate(endpoint->fd, 0) || ftruncate(endpoint->fd, (off_t)size_bytes))
			return local_failed(endpoint, err);
	}
	if (endpoint->size_bytes < size_bytes)
		return error_set(
			err, -ENOSPC,
			"%s is too small: it holds %ju bytes, and the source has %ju; grow it",
			endpoint->name, (uintmax_t)endpoint->size_bytes, (uintmax_t)size_bytes);
	return 0;
}

void endpoint_close(struct endpoint *endpoint)
{
	ferry_close(endpoint->disk);
	if (endpoint->fd >= 0)
		close(endpoint->fd);
}

static void conclude(const struct endpoint *endpoint, int code, ferry_done_fn *done, void *context)
{
	if (code || !endpoint->disk)
		done(context, code);
}

void endpoint_read(struct endpoint *endpoint, void *data, size_t length, uint64_t offset,
		   ferry_done_fn *done, void *context)
{
	conclude(endpoint,
		 endpoint->disk ? ferry_read(endpoint->disk, data, length, offset, done, context)
				: file_read_all(endpoint->fd, data, length, offset),
		 done, context);
}

void endpoint_write(struct endpoint *endpoint, const void *data, size_t length, uint64_t offset,
		    ferry_done_fn *done, void *context)
{
	conclude(endpoint,
		 endpoint->disk
			 ? ferry_write(endpoint->disk, data, length, offset, 0, done, context)
			 : file_write_all(endpoint->fd, data, length, offset),
		 done, context);
}

void endpoint_zero(struct endpoint *endpoint, uint64_t length, uint64_t offset, ferry_done_fn *done,
		   void *context)
{
	int code = 0;

	if (endpoint->disk)
		code = ferry_write_zeroes(endpoint->disk, length, offset, FERRY_DEALLOCATE, done,
					  context);
	else if (!endpoint->is_blank)
		code = file_zero(endpoint->fd, offset, length, true);
	conclude(endpoint, code, done, context);
}

void endpoint_flush(struct endpoint *endpoint, ferry_done_fn *done, void *context)
{
	int code = endpoint->disk ? ferry_flush(endpoint->disk, done, context)
				  : sys->file_sync(endpoint->fd);

	if (!code && endpoint->is_blank)
		code = file_sync_entry(endpoint->name);
	if (!endpoint->disk) /* Drops the cache, so that verifying reads the medium. */
		posix_fadvise(endpoint->fd, 0, 0, POSIX_FADV_DONTNEED);
	conclude(endpoint, code, done, context);
}

uint64_t endpoint_hole_end(const struct endpoint *endpoint, uint64_t offset)
{
	if (endpoint->disk)
		return offset;
	off_t data = lseek(endpoint->fd, (off_t)offset, SEEK_DATA);
	if (data >= 0)
		return MIN((uint64_t)data, endpoint->size_bytes);
	return errno == ENXIO ? endpoint->size_bytes : offset;
}

uint64_t endpoint_reconnects(const struct endpoint *endpoint)
{
	return endpoint->disk ? strtoull(ferry_property(endpoint->disk, "reconnects"), NULL, 10)
			      : 0;
}

static int poll_disk(struct ferry_disk *disk, int timeout_ms, struct error *err)
{
	int count = ferry_poll(disk, timeout_ms);

	return count < 0 ? error_set(err, count, "%s", ferry_error()) : 0;
}

int endpoint_wait(struct endpoint *a, struct endpoint *b, struct error *err)
{
	struct ferry_disk *disks[] = { a->disk, b->disk };
	struct pollfd waits[ARRAY_SIZE(disks)];
	int timeout_ms = WAIT_MS;

	if (!a->disk || !b->disk)
		return a->disk || b->disk ? poll_disk(a->disk ? a->disk : b->disk, WAIT_MS, err)
					  : 0;
	for (size_t i = 0; i < ARRAY_SIZE(disks); i++) {
		int due_ms = ferry_timeout(disks[i]);

		waits[i] = (struct pollfd){ .fd = ferry_fd(disks[i]), .events = POLLIN };
		timeout_ms = due_ms < 0 ? timeout_ms : MIN(timeout_ms, due_ms);
	}
	poll(waits, ARRAY_SIZE(waits), timeout_ms);
	return poll_disk(a->disk, 0, err) ? err->code : poll_disk(b->disk, 0, err);
}
