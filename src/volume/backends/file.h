/* A file or a block device as a backend. */
#pragma once

#include <sys/types.h>

#include "base/handover.h"
#include "base/loop_thread.h"
#include "volume/backend.h"
#include "volume/backends/cache_gauge.h"
#include "volume/backends/group_commit.h"
#include "volume/backends/mapping.h"

#define FILE_CANARY UINT64_C(0x8d3a61c7f05be294)
#define FILE_SHARES 16 /* Hosts are spread over this many shares of a file's workers. */

/* How the backend tells that its file is still whole and in its place; see file_watch.c. */
struct file_watch {
	char *path; /* A file's real path, or a device's folder in sysfs. NULL if it has none. */
	dev_t device_number;	      /* Of a file's file system, or of the device itself. */
	uint64_t inode;		      /* 0 for a device. */
	_Atomic uint64_t least_bytes; /* The size below which it has been cut. */
	uint64_t *canary;	      /* NULL where the file cannot be mapped. */
	uint64_t *next_canary;	      /* While it grows, the one for its new end; or NULL. */
	atomic_bool canary_faulted;
};

struct file_backend {
	struct block_backend backend;

	/* Set at open and constant afterwards. */
	int fd;
	int direct_fd; /* For reads of a large file that go round the page cache; else -1. */
	uint32_t block_size;
	bool read_only, is_device;
	bool in_memory;			/* On tmpfs, where nothing blocks. */
	bool reads_nowait;		/* The file system can say that a read would block. */
	struct timespec found_modified; /* The file's time before ferry opened it. */
	uint32_t direct_unit; /* The alignment that O_DIRECT needs; 0 through the page cache. */

	/* Another server has the same description, whose failed write-back a sync here would hide.
	 */
	bool is_on_standby;

	uint64_t growing_to_bytes;
	uint64_t extended_from_bytes; /* Its length before, or 0 if growing did not extend it. */

	struct file_watch watch;
	atomic_uchar *stretches; /* See file_map.c. */
	atomic_bool map_failed;
	struct cache_gauge gauge;
	atomic_uint direct_reads;    /* Those in flight on `direct_fd`. */
	_Atomic uint64_t written_ns; /* About when the last write came. */
	struct inline_pace paces[BLOCK_WRITE + 1];
	struct work_queue io_queue, sync_queue;
	struct work_share shares[FILE_SHARES];
	struct group_commit commit;
	int sync_failure; /* Only jobs of `sync_queue` touch it. */
};

struct file_options {
	uint32_t block_size;
	bool read_only;
};

/* What is known of a file or a device as soon as it is open. */
struct file_facts {
	int fd;
	bool is_device;
	uint64_t size_bytes;
};

static inline struct file_backend *file_of(struct block_device *device)
{
	return container_of(device, struct file_backend, backend.device);
}

/* file_open.c: opens, locks and probes it. It blocks. block_device_close() frees the backend. */
int file_backend_open(struct file_backend **file, const char *path,
		      const struct file_options *options, struct error *err);
/* Makes the same checks, but takes no lock. Unless it fails, the caller closes the descriptor. */
int file_backend_check(struct file_facts *facts, const char *path,
		       const struct file_options *options, struct error *err);
/* A device, or a file that ferry may only read, is fixed: its owner has to grow it. */
int file_check_extension(bool is_fixed, uint64_t present_bytes, struct error *err);

/* The two steps of any opening that write nothing. The file is probed and located between them. */
struct file_backend *file_backend_create(const struct file_facts *facts,
					 const struct file_options *options);
void file_backend_prepare_io(struct file_backend *file);

/* Returns a new description of the same file, or -1 with errno. */
int file_open_again(const struct file_backend *file, int flags);

int file_backend_grow(struct block_device *device, uint64_t size_bytes, struct error *err);
void file_backend_end_grow(struct block_device *device, bool keep);
/* Before its first request, and to no less than it was opened with. */
void file_backend_set_block_size(struct file_backend *file, uint32_t block_size);
int file_backend_close(struct block_device *device);

/* file_handover.c. The second blocks, and the backend then `is_on_standby`. */
json_t *file_backend_offer(const struct file_backend *file, struct handover *handover);
int file_backend_open_offered(struct file_backend **file, const json_t *offered,
			      struct handover *handover, const struct file_options *options,
			      struct error *err);

/* file_io.c */
extern const struct block_ops file_backend_ops;

/* NULL if the backend is NULL, or of another kind. */
static inline struct file_backend *file_behind(struct block_backend *backend)
{
	return backend && backend->device.ops == &file_backend_ops ? file_of(&backend->device)
								   : NULL;
}

/* file_calls.c has the system calls behind each request. They block, and return 0 or an errno. */
int file_execute(struct file_backend *file, const struct block_request *request, void *data);
int file_sync(struct file_backend *file);

/* file_map.c */
void file_map_open(struct file_backend *file);
void file_map_close(struct file_backend *file);
/* Returns false if the caller has to read the file instead. */
bool file_map_read(struct file_backend *file, const struct block_request *request);
void file_map_changed(struct file_backend *file, const struct block_request *request);

/* file_watch.c */
void file_watch_locate(struct file_backend *file, const char *path);
void file_watch_open(struct file_backend *file);
/* The first blocks and the second does not. Both go by `growing_to_bytes`. */
void file_watch_grow(struct file_backend *file);
void file_watch_end_grow(struct file_backend *file, bool keep);
/* Blocks. Whether the real path that a regular file had at open still leads to it. */
bool file_is_in_place(const struct file_backend *file);
void file_watch_close(struct file_backend *file);
/* Blocks, and brings the backend's state up to date. */
void file_inspect(struct block_backend *backend);

/* Returns the backend's state, having first looked for a cut. It makes no system call. */
static inline enum backing_state file_glance(struct file_backend *file)
{
	struct file_watch *watch = &file->watch;

	mapping_enter(&watch->canary_faulted);

	bool alive = !watch->canary || *watch->canary == FILE_CANARY;

	if (!mapping_leave(&watch->canary_faulted) || !alive)
		backend_set_state(&file->backend, BACKING_CUT);
	return file->backend.state;
}
