/* The real files, on tmpfs, stand for the page cache. What is durable is kept here. */
#include <fcntl.h>
#include <unistd.h>

#include "base/files.h"
#include "sim.h"
#include "volume/backends/file.h"

#define FILE_BYTES ((size_t)DISK_BLOCKS * BLOCK_BYTES)
#define JOBS_MAX 64

bool disk_fails_writes, disk_fails_syncs;

static struct image {
	const char *path;
	int fd;
	size_t bytes;
	bool forgetful; /* After a failed sync Linux takes the pages for clean. */
	uint8_t durable[FILE_BYTES];
} images[2] = { { .path = "disk" }, { .path = "disk.tags" } };

static struct job *jobs[JOBS_MAX];
static unsigned job_count;
static bool powerless;

static ssize_t slow_read(int fd, void *data, size_t length, uint64_t offset, int rwf_flags)
{
	return rwf_flags && one_in(2) ? -EAGAIN : sys_linux.file_read(fd, data, length, offset, 0);
}

static ssize_t faulty_write(int fd, const void *data, size_t length, uint64_t offset)
{
	if (powerless || (disk_fails_writes && one_in(4)))
		return -EIO;
	if (length > BLOCK_BYTES && one_in(8))
		length = (size_t)BLOCK_BYTES * (1 + draw((uint32_t)length / BLOCK_BYTES));
	if (fd == images[0].fd)
		model_landing(data, length);
	return sys_linux.file_write(fd, data, length, offset);
}

static int faulty_allocate(int fd, int mode, uint64_t offset, uint64_t length)
{
	return powerless ? -EIO : sys_linux.file_allocate(fd, mode, offset, length);
}

static int faulty_sync(int fd)
{
	struct image *image = fd == images[0].fd   ? &images[0]
			      : fd == images[1].fd ? &images[1]
						   : NULL;

	if (image && disk_fails_syncs)
		image->forgetful = true;
	if (powerless || (image && disk_fails_syncs))
		return -EIO;
	if (image && !image->forgetful)
		assert(pread(fd, image->durable, image->bytes, 0) == (ssize_t)image->bytes);
	return 0;
}

static int no_ring(struct io_uring *ring, unsigned entries)
{
	return -ENOSYS;
}

static void offload(struct job *job)
{
	assert(job_count < JOBS_MAX);
	jobs[job_count++] = job;
}

void disk_run_job(void)
{
	if (!job_count)
		return;

	unsigned index = draw(job_count);
	struct job *job = jobs[index];

	jobs[index] = jobs[--job_count];
	job_execute(job);
}

void disk_install(struct sys_ops *calls)
{
	calls->file_read = slow_read;
	calls->file_write = faulty_write;
	calls->file_sync = faulty_sync;
	calls->file_allocate = faulty_allocate;
	calls->file_seek = sys_linux.file_seek;
	calls->ring_open = no_ring;
	calls->offload = offload;
}

void disk_create(void)
{
	int fd = open(images[0].path, O_WRONLY | O_CREAT | O_EXCL, 0600);

	assert(fd >= 0 && !ftruncate(fd, FILE_BYTES) && !close(fd));
	images[0].fd = images[1].fd = -1;
	images[0].bytes = images[1].bytes = 0;
	disk_fails_writes = disk_fails_syncs = false;
}

void disk_opened(void)
{
	struct block_backend *backends[] = { rig.volume->backend, rig.volume->pi_backend };

	for (size_t i = 0; i < ARRAY_SIZE(backends) && backends[i]; i++) {
		struct file_backend *file = file_of(&backends[i]->device);

		file->in_memory = one_in(2);
		file->reads_nowait = one_in(2);
		images[i].fd = file->fd;
		images[i].bytes = backends[i]->opened_bytes;
		images[i].forgetful = false;
		faulty_sync(file->fd);
	}
}

void disk_lose_power(void)
{
	powerless = true;
}

/* Each sector is as the last sync left it, or else as it was last written. */
void disk_restore_power(void)
{
	for (struct image *image = images; image < images + ARRAY_SIZE(images) && image->bytes;
	     image++) {
		static uint8_t cached[FILE_BYTES];
		int fd = open(image->path, O_RDWR);
		unsigned kept_in_three = draw(3);

		assert(pread(fd, cached, image->bytes, 0) == (ssize_t)image->bytes);
		for (size_t at = 0; at < image->bytes; at += BLOCK_BYTES)
			if (draw(3) >= kept_in_three)
				memcpy(cached + at, image->durable + at, BLOCK_BYTES);
		assert(pwrite(fd, cached, image->bytes, 0) == (ssize_t)image->bytes && !close(fd));
		image->fd = -1;
	}
	powerless = disk_fails_writes = disk_fails_syncs = false;
}
