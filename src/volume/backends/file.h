/* A file or a block device. */
#pragma once

#include "volume/backend.h"
#include "volume/fingerprint.h"

struct file_volume {
	int fd;
	int direct_fd; /* For reads of a large file that go round the page cache; else -1. */
	bool is_device;
	bool in_memory;	      /* On tmpfs, where nothing blocks. */
	bool reads_nowait;    /* The file system can say that a read would block. */
	uint32_t direct_unit; /* The alignment that O_DIRECT needs; 0 through the page cache. */
	struct work_queue io_queue, sync_queue;
	atomic_uchar *stretches; /* See file_map.c. */
	atomic_bool map_failed;
	atomic_uint coldness; /* Rises as reads miss the page cache. */
	/* Until then, reads and writes stay off the loops because one of their kind was slow. */
	_Atomic uint64_t slow_until_ns[BLOCK_WRITE + 1];
	_Atomic uint64_t syncs_begun;
	int sync_failure; /* The sync work queue's. */

	struct fingerprint *source; /* Only as long as its place. */
	char *record_path;
};

int file_volume_open(struct volume *volume, const char *path, const struct volume_config *config,
		     struct error *err);
int file_volume_grow(struct volume *volume, uint64_t size_bytes, struct error *err);
void file_map_open(struct volume *volume);
void file_map_close(struct volume *volume);
bool file_map_read(struct volume *volume,
		   const struct block_request *request); /* False: read the file. */
void file_map_changed(struct volume *volume, const struct block_request *request);
int file_volume_save(struct volume *volume, const struct reservations *reservations);
