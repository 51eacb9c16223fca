/* A file or a block device. */
#pragma once

#include "volume/backend.h"
#include "volume/fingerprint.h"

struct file_volume {
	int fd;
	bool is_device;
	bool in_memory;	      /* On tmpfs, where nothing blocks. */
	bool reads_nowait;    /* The file system can say that a read would block. */
	uint32_t direct_unit; /* The alignment that O_DIRECT needs; 0 through the page cache. */
	struct lane io_lane, sync_lane;
	/* Until then, reads and writes stay off the loops because one of their kind was slow. */
	_Atomic uint64_t slow_until_ns[BLOCK_WRITE + 1];
	_Atomic uint64_t syncs_begun;
	int sync_failure; /* The sync lane's. */

	struct fingerprint *source; /* Only as long as its place. */
	char *record_path;
};

int file_volume_open(struct volume *volume, const char *path, const struct volume_config *config,
		     struct error *err);
int file_volume_grow(struct volume *volume, uint64_t size_bytes, struct error *err);
int file_volume_save(struct volume *volume, const struct reservations *reservations);
