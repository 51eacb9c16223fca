/* What the parts of the file source share. */
#pragma once

#include <pthread.h>

#include "volume/fingerprint.h"

/* What is needed to write the record again. It is the volume's `source_state`. */
struct file_record {
	char *path;
	pthread_mutex_t lock; /* Held to write it, and for `limit_bytes`. */
	uint64_t size_bytes, limit_bytes;
	size_t fingerprint_bytes;
	uint8_t fingerprint[]; /* A struct fingerprint, cut off behind the text of its place. */
};

struct file_record *file_record_create(const char *path, const struct fingerprint *source,
				       uint64_t size_bytes, uint64_t limit_bytes);

/* Durably makes a sparse file where there is none. `*inode` is set once it exists, even on a
 * failure. */
int file_source_create(const char *path, uint64_t size_bytes, uint64_t *inode);

/* What records would call the place of a file that may be missing. False if its folder is too. */
bool file_source_place(char place[PATH_MAX], const char *path);
