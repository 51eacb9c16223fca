/* What tells one file or device from another across reboots. Device numbers do not. */
#pragma once

#include <limits.h>

#include "base/error.h"

#define FINGERPRINT_FIELD 40

/* What no copy of a file has in common with it. Each is text, and empty if the system does not say.
 */
struct inode_mark {
	char inode[FINGERPRINT_FIELD];
	char birth[FINGERPRINT_FIELD];
	char generation[FINGERPRINT_FIELD];
};

/* Every field is text, and empty where the system does not say. */
struct fingerprint {
	struct inode_mark mark;
	char file_system[FINGERPRINT_FIELD]; /* Lasting on ext4, Btrfs and ZFS, but not on XFS. */
	/* A file's real path, or a device's lasting name. Bytes that are not text are escaped. */
	char place[PATH_MAX];
};

void inode_mark_take(struct inode_mark *mark, int fd);
bool inode_mark_same(const struct inode_mark *a, const struct inode_mark *b);

/* In seconds since 1970, or 0 if it is unknown. */
static inline double inode_mark_birth(const struct inode_mark *mark)
{
	return strtod(mark->birth, NULL);
}

/* Returns false for a device that has nothing more lasting than `path` to go by. */
bool fingerprint_take(struct fingerprint *fingerprint, int fd, const char *path);

/*
 * Takes the fingerprint of the file that is now at a recorded place, or behind that loop device.
 * -ENOENT if there is none, as for the place of any other device.
 */
int fingerprint_of_place(struct fingerprint *fingerprint, const char *place);

/* The same file or device, at the same place. */
bool fingerprint_same(const struct fingerprint *a, const struct fingerprint *b);

/* The same file under another name. A snapshot's copy is on another file system, and is not. */
bool fingerprint_renamed(const struct fingerprint *a, const struct fingerprint *b);
