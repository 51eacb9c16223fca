/*
 * Reads of a file in memory through a mapping, which saves a system call and the kernel's search
 * for the page. Writes stay system calls: a copy that kill -9 cuts short would tear a block.
 *
 * Touching a hole would give it memory, so only stretches that are known to have none are read
 * here.
 */
#include <setjmp.h>
#include <signal.h>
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

static _Thread_local sigjmp_buf *volatile escape;
static struct sigaction before;

/* Any other SIGBUS happens again on return, and goes where it would have gone. */
static void bus_error(int number)
{
	if (escape)
		siglongjmp(*escape, 1);
	sigaction(SIGBUS, &before, NULL);
}

static void catch_bus_errors(void)
{
	sigaction(SIGBUS, &(struct sigaction){ .sa_handler = bus_error, .sa_flags = SA_NODEFER },
		  &before);
}

void file_map_open(struct volume *volume)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct file_volume *file = volume->state;
	uint64_t bytes = volume->size_bytes;
	struct stat about;

	/* mincore() tells the truth only to the file's owner, and to who may write it. */
	if (!file->in_memory || bytes <= STRETCH_BYTES || getpagesize() != POOL_PAGE ||
	    fstat(file->fd, &about) || (volume->read_only && about.st_uid != geteuid()))
		return;

	uint8_t *data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file->fd, 0);

	file->stretches = data == MAP_FAILED ? NULL : calloc(bytes / STRETCH_BYTES + 1, 1);
	if (file->stretches) {
		pthread_once(&once, catch_bus_errors);
		volume->mapping = data;
		volume->mapped_bytes = bytes;
	} else if (data != MAP_FAILED) {
		munmap(data, bytes);
	}
}

void file_map_close(struct volume *volume)
{
	if (volume->mapping)
		munmap(volume->mapping, volume->mapped_bytes);
	free(((struct file_volume *)volume->state)->stretches);
}

static bool is_whole(const struct volume *volume, atomic_uchar *stretches, uint64_t index)
{
	uint8_t state = atomic_load_explicit(&stretches[index], memory_order_relaxed),
		pages[STRETCH_BYTES / POOL_PAGE];

	if (state != UNKNOWN)
		return state == WHOLE;
	state = mincore(volume->mapping + index * STRETCH_BYTES, STRETCH_BYTES, pages) ? HAS_HOLES
										       : WHOLE;
	for (size_t i = 0; state == WHOLE && i < sizeof(pages); i++)
		state = pages[i] & 1 ? WHOLE : HAS_HOLES;
	atomic_store_explicit(&stretches[index], state, memory_order_relaxed);
	return state == WHOLE;
}

/* A cut within a page leaves zeros and no fault, so the file's last page is what shows any cut. */
static bool copy_unless_cut(const struct volume *volume, const struct block_request *request)
{
	sigjmp_buf here;

	if (sigsetjmp(here, 0)) {
		escape = NULL;
		return false;
	}
	escape = &here;
	atomic_signal_fence(memory_order_seq_cst);
	memcpy(request->data, volume->mapping + request->offset, request->length);
	(void)*(volatile uint8_t *)(volume->mapping + volume->mapped_bytes - 1);
	atomic_signal_fence(memory_order_seq_cst);
	escape = NULL;
	return true;
}

bool file_map_read(struct volume *volume, const struct block_request *request)
{
	struct file_volume *file = volume->state;
	uint64_t last = (request->offset + request->length - 1) / STRETCH_BYTES;

	if (!volume->mapping || file->map_failed || request->length > READ_BYTES_MAX ||
	    last >= (volume->mapped_bytes - 1) / STRETCH_BYTES)
		return false;
	for (uint64_t index = request->offset / STRETCH_BYTES; index <= last; index++)
		if (!is_whole(volume, file->stretches, index))
			return false;
	if (copy_unless_cut(volume, request))
		return true;
	file->map_failed = true;
	return false;
}

void file_map_changed(struct volume *volume, const struct block_request *request)
{
	atomic_uchar *stretches = ((struct file_volume *)volume->state)->stretches;
	uint64_t end = MIN(request->offset + request->length, volume->mapped_bytes);
	uint8_t outdated = request->op == BLOCK_WRITE ? HAS_HOLES : WHOLE;

	for (uint64_t index = request->offset / STRETCH_BYTES; index * STRETCH_BYTES < end; index++)
		if (atomic_load_explicit(&stretches[index], memory_order_relaxed) == outdated)
			atomic_store_explicit(&stretches[index], UNKNOWN, memory_order_relaxed);
}
