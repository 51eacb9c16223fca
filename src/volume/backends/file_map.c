/*
 * Reads a file on tmpfs through a mapping, which saves a system call and the kernel's search for
 * the page. Writes stay system calls: a copy that kill -9 cuts short would tear a block.
 *
 * Touching a hole would give it memory, so only stretches that are known to have none are read
 * here. The last stretch never is, because a cut within the file's last page raises no fault.
 */
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/pool.h"
#include "volume/backends/file.h"

#define STRETCH_BYTES (64 * KIB)
#define READ_BYTES_MAX (16 * KIB) /* For more, the system call costs less than the page tables. */

enum {
	UNKNOWN,
	WHOLE,
	HAS_HOLES
};

void file_map_open(struct file_backend *file)
{
	uint64_t bytes = file->backend.opened_bytes;
	struct stat about;

	/* mincore() tells the truth only to the file's owner, and to those who may write it. */
	if (!file->in_memory || !file->watch.canary || bytes <= STRETCH_BYTES ||
	    getpagesize() != POOL_PAGE || fstat(file->fd, &about) ||
	    (file->read_only && about.st_uid != geteuid()))
		return;

	uint8_t *data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file->fd, 0);

	file->stretches = data == MAP_FAILED ? NULL : calloc(bytes / STRETCH_BYTES + 1, 1);
	if (file->stretches) {
		file->backend.mapping = data;
		file->backend.mapped_bytes = bytes;
	} else if (data != MAP_FAILED) {
		munmap(data, bytes);
	}
}

void file_map_close(struct file_backend *file)
{
	if (file->backend.mapping)
		munmap(file->backend.mapping, file->backend.mapped_bytes);
	free(file->stretches);
}

static bool is_whole(struct file_backend *file, uint64_t index)
{
	uint8_t state = atomic_load_explicit(&file->stretches[index], memory_order_relaxed);
	uint8_t pages[STRETCH_BYTES / POOL_PAGE];

	if (state != UNKNOWN)
		return state == WHOLE;
	state = mincore(file->backend.mapping + index * STRETCH_BYTES, STRETCH_BYTES, pages)
			? HAS_HOLES
			: WHOLE;
	for (size_t i = 0; state == WHOLE && i < sizeof(pages); i++)
		state = pages[i] & 1 ? WHOLE : HAS_HOLES;
	atomic_store_explicit(&file->stretches[index], state, memory_order_relaxed);
	return state == WHOLE;
}

bool file_map_read(struct file_backend *file, const struct block_request *request)
{
	const struct block_backend *backend = &file->backend;
	uint64_t last = (request->offset + request->length - 1) / STRETCH_BYTES;

	if (!backend->mapping || file->map_failed || request->length > READ_BYTES_MAX ||
	    last >= (backend->mapped_bytes - 1) / STRETCH_BYTES)
		return false;
	for (uint64_t index = request->offset / STRETCH_BYTES; index <= last; index++)
		if (!is_whole(file, index))
			return false;
	mapping_enter(&file->map_failed);
	memcpy(request->data, backend->mapping + request->offset, request->length);
	return mapping_leave(&file->map_failed);
}

void file_map_changed(struct file_backend *file, const struct block_request *request)
{
	uint64_t end = MIN(request->offset + request->length, file->backend.mapped_bytes);
	uint8_t outdated = request->op == BLOCK_WRITE ? HAS_HOLES : WHOLE;

	for (uint64_t index = request->offset / STRETCH_BYTES; index * STRETCH_BYTES < end; index++)
		if (atomic_load_explicit(&file->stretches[index], memory_order_relaxed) == outdated)
			atomic_store_explicit(&file->stretches[index], UNKNOWN,
					      memory_order_relaxed);
}
