/* A volume's stored tags. docs/volumes.md describes the format, and why it survives a crash. */
#pragma once

#include "volume/volume.h"

#define PI_FILE_HEADER_BYTES 4096
#define PI_FILE_VERSION 1

/*
 * One for each block. The two differ only while the block is being written, or after a crash then.
 * The application and reference tags are inverted, so that a hole stands for an unwritten block.
 */
struct pi_entry {
	struct pi_tuple now, before;
};

static inline struct pi_tuple pi_inverted(struct pi_tuple tag)
{
	return (struct pi_tuple){ tag.guard, to_be16((uint16_t)~from_be16(tag.application)),
				  to_be32(~from_be32(tag.reference)) };
}

static inline uint64_t pi_offset(const struct volume *volume, uint64_t offset)
{
	return PI_FILE_HEADER_BYTES + offset / volume->block_size * sizeof(struct pi_entry);
}

/* tag_store.c. They block. */

/* Opens `volume->tags` at `path`. If `make`, it is first made for what the file `data_fd` holds. */
int pi_open_file(struct volume *volume, const char *path, int data_fd, bool make,
		 struct error *err);
int pi_open_memory(struct volume *volume, struct error *err);
int pi_check_header(const uint8_t *header, size_t length, unsigned type, uint32_t block_size,
		    struct error *err);

/* protection.c: in place of the backend's `start`. */
void protection_start(struct block_io *io);
