/* A volume's stored tags. docs/volumes.md describes the format, and why it survives a crash. */
#pragma once

#include "volume/volume.h"

#define TAGS_HEADER_BYTES 4096
#define TAGS_VERSION 1

/*
 * One for each block. The two differ only while the block is being written, or after a crash then.
 * The application and reference tags are inverted, so that a hole stands for an unwritten block.
 */
struct tag_entry {
	struct block_tag now, before;
};

static inline struct block_tag tag_inverted(struct block_tag tag)
{
	return (struct block_tag){ tag.guard, to_be16((uint16_t)~from_be16(tag.application)),
				   to_be32(~from_be32(tag.reference)) };
}

static inline uint64_t tags_offset(const struct volume *volume, uint64_t offset)
{
	return TAGS_HEADER_BYTES + offset / volume->block_size * sizeof(struct tag_entry);
}

/* tag_store.c. They block. */

/* Opens `volume->tags` at `path`. If `make`, it is first made for what the file `data_fd` holds. */
int tags_open_file(struct volume *volume, const char *path, int data_fd, bool make,
		   struct error *err);
int tags_open_memory(struct volume *volume, struct error *err);
int tags_check_header(const uint8_t *header, size_t length, unsigned type, uint32_t block_size,
		      struct error *err);

/* protection.c: in place of the backend's `start`. */
void protection_start(struct volume_io *io);
