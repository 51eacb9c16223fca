/* What tells one file or device from another across reboots. Device numbers do not. */
#pragma once

#include <limits.h>

#include "base/error.h"

#define FINGERPRINT_FIELD 40

/* Every field is text, and empty where the system does not say. */
struct fingerprint {

	char inode[FINGERPRINT_FIELD];
	char birth[FINGERPRINT_FIELD];
	char generation[FINGERPRINT_FIELD];
	char file_system[FINGERPRINT_FIELD]; /* Lasting on ext4, Btrfs and ZFS, but not on XFS. */
	/* A file's real path, or a device's lasting name. Bytes that are not text are escaped. */
	char place[PATH_MAX];
};

/* Returns false for a device that has nothing more lasting than `path` to go by. */
bool fingerprint_take(struct fingerprint *fingerprint, int fd, const char *path);

/* The same file or device, at the same place. */
bool fingerprint_same(const struct fingerprint *a, const struct fingerprint *b);

/* The same file under another name. A snapshot's copy is on another file system, and is not. */
bool fingerprint_renamed(const struct fingerprint *a, const struct fingerprint *b);
