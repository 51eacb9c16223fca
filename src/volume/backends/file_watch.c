/*
 * Notices that the file or device under a volume has been cut, deleted, replaced or removed.
 *
 * A file's size does not show a cut for long: the next write past the new end, or whoever cut it,
 * makes it long again, with zeros where the data was. So the last page is mapped privately and
 * written to. Linux keeps that private copy, the canary, through writes and punched holes, but
 * drops it when the file is truncated (truncate_pagecache() unmaps "even_cows"). A load from memory
 * then tells whether the file has ever been cut.
 */
#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/sys.h"
#include "volume/backends/file.h"

static size_t page_bytes(void)
{
	return (size_t)getpagesize();
}

static uint64_t last_page(uint64_t size_bytes)
{
	return (size_bytes - 1) / page_bytes() * page_bytes();
}

/* No request may be able to reach the page at `offset` yet. Returns NULL if it cannot be mapped. */
static uint64_t *map_canary(const struct file_backend *file, uint64_t offset)
{
	bool tmpfs_hole = file->in_memory && sys->file_seek(file->fd, offset, SEEK_DATA) == -ENXIO;
	atomic_bool faulted = false;
	uint64_t *page = mmap(NULL, page_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE, file->fd,
			      (off_t)offset);

	if (page == MAP_FAILED)
		return NULL;
	mapping_catch_faults();
	madvise(page, page_bytes(), MADV_RANDOM); /* Nothing around it is wanted. */
	mapping_enter(&faulted);
	*page = FILE_CANARY;
	if (!mapping_leave(&faulted)) {
		munmap(page, page_bytes());
		return NULL;
	}
	/* tmpfs fills a hole when it is touched. On standby, the old server may be writing there.
	 */
	if (tmpfs_hole && !file->read_only && !file->is_on_standby)
		sys->file_allocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
				   page_bytes());
	return page;
}

/* Times are not asked for, since NFS would write back the file's dirty pages to answer. */
static int look_at(int fd, const char *path, struct statx *about)
{
	return statx(fd, path, AT_EMPTY_PATH | AT_NO_AUTOMOUNT,
		     STATX_INO | STATX_NLINK | STATX_SIZE | STATX_BLOCKS, about)
		       ? -errno
		       : 0;
}

/* Returns 0 if `path` leads to the file, -EEXIST if it leads to another, or else why not. */
static int follow_path(const struct file_watch *watch, const char *path)
{
	struct statx about;
	int code = look_at(AT_FDCWD, path, &about);

	if (code)
		return code == -ENOTDIR ? -ENOENT : code;
	return about.stx_ino == watch->inode && makedev(about.stx_dev_major, about.stx_dev_minor) ==
							watch->device_number
		       ? 0
		       : -EEXIST;
}

bool file_is_in_place(const struct file_backend *file)
{
	return file->watch.path && follow_path(&file->watch, file->watch.path) == 0;
}

static void note_usage(struct file_backend *file, const struct statx *about)
{
	file->backend.used_bytes = !file->is_device && (about->stx_mask & STATX_BLOCKS)
					   ? (int64_t)about->stx_blocks * 512
					   : -1;
}

/* NFS and FUSE keep an open file that is deleted under a hidden name, which this does not give. */
static bool has_another_name(const struct file_backend *file)
{
	char link[32], name[PATH_MAX] = "";

	snprintf(link, sizeof(link), "/proc/self/fd/%d", file->fd);
	return readlink(link, name, sizeof(name) - 1) > 0 && follow_path(&file->watch, name) == 0;
}

/* An error that says nothing of the file, such as a server's time-out, leaves its state alone. */
static enum backing_state state_of_file(struct file_backend *file)
{
	uint64_t least_bytes = file->watch.least_bytes;
	struct statx about;
	int code = look_at(file->fd, "", &about);

	if (code)
		return code == -ESTALE || code == -ENOTCONN ? BACKING_GONE : file->backend.state;
	note_usage(file, &about);
	if (about.stx_size < least_bytes)
		return BACKING_CUT;
	code = file->watch.path ? follow_path(&file->watch, file->watch.path) : 0;
	if (code == -EEXIST)
		return BACKING_REPLACED;
	if (code == -ENOENT)
		return has_another_name(file) ? BACKING_RENAMED : BACKING_DELETED;
	if (code)
		return about.stx_nlink ? file->backend.state : BACKING_DELETED;
	return BACKING_OK;
}

static enum backing_state state_of_device(const struct file_backend *file)
{
	uint64_t least_bytes = file->watch.least_bytes, size_bytes = 0;

	if (ioctl(file->fd, BLKGETSIZE64, &size_bytes) || !size_bytes ||
	    (file->watch.path && access(file->watch.path, F_OK) && errno == ENOENT))
		return BACKING_GONE;
	return size_bytes < least_bytes ? BACKING_CUT : BACKING_OK;
}

void file_inspect(struct block_backend *backend)
{
	struct file_backend *file = file_of(&backend->device);

	if (!backing_fails_reads(file_glance(file)))
		backend_set_state(backend,
				  file->is_device ? state_of_device(file) : state_of_file(file));
}

void file_watch_locate(struct file_backend *file, const char *path)
{
	struct file_watch *watch = &file->watch;
	struct statx about = { 0 };
	char folder[48];

	look_at(file->fd, "", &about);
	if (file->is_device) {
		snprintf(folder, sizeof(folder), "/sys/dev/block/%u:%u", about.stx_rdev_major,
			 about.stx_rdev_minor);
		watch->path = realpath(folder, NULL);
		watch->device_number = makedev(about.stx_rdev_major, about.stx_rdev_minor);
		return;
	}
	watch->path = realpath(path, NULL);
	watch->device_number = makedev(about.stx_dev_major, about.stx_dev_minor);
	watch->inode = about.stx_ino;
}

void file_watch_open(struct file_backend *file)
{
	struct statx about = { 0 };

	look_at(file->fd, "", &about);
	note_usage(file, &about);
	if (!file->is_device)
		file->watch.canary = map_canary(file, last_page(file->watch.least_bytes));
}

void file_watch_grow(struct file_backend *file)
{
	struct file_watch *watch = &file->watch;
	uint64_t offset = last_page(file->growing_to_bytes);

	if (watch->canary && offset >= watch->least_bytes)
		watch->next_canary = map_canary(file, offset);
	file_glance(file);
}

/*
 * Only what is known already is asked of the old canary, since reading one that has been dropped
 * would wait for the disk. A cut since the new one was mapped has dropped that too.
 */
void file_watch_end_grow(struct file_backend *file, bool keep)
{
	struct file_watch *watch = &file->watch;
	uint64_t *next = watch->next_canary;

	/* The new canary takes the old one's address in one step, since loops may be reading it. */
	if (next && (!keep || backing_fails_reads(file->backend.state) ||
		     mremap(next, page_bytes(), page_bytes(), MREMAP_MAYMOVE | MREMAP_FIXED,
			    watch->canary) == MAP_FAILED))
		munmap(next, page_bytes());
	watch->next_canary = NULL;
	if (keep)
		watch->least_bytes = MAX(watch->least_bytes, file->growing_to_bytes);
}

void file_watch_close(struct file_backend *file)
{
	file_watch_end_grow(file, false);
	if (file->watch.canary)
		munmap(file->watch.canary, page_bytes());
	free(file->watch.path);
}
