/*
 * A segment holds chunks as they were before they were overwritten: a sparse file with a bitmap of
 * the chunks that it has, and each chunk at its own offset behind that. A chunk is durable before
 * its bit is written. All calls block.
 */
#pragma once

#include "volume/snapshot.h"

struct segment {
	struct list link; /* For its owner. */
	int fd;
	uint64_t size_bytes; /* Of what it is a part of. */
	struct bitmap *kept;
	atomic_bool has_news; /* It has gained chunks since it was last offered in an upgrade. */
};

struct chunk_run {
	uint64_t first, end;
};

/* Takes over the descriptor, and knows of no chunk yet. It does not block. */
struct segment *segment_create(int fd, uint64_t size_bytes);

/* With `create` it makes an empty one, whose entry in its folder is not yet durable. */
int segment_open(struct segment **segment, const char *path, uint64_t size_bytes, bool create);

/* Does nothing if `segment` is NULL. */
void segment_close(struct segment *segment);

/* Writes chunks that do not count until they are committed. A chunk of zeros takes no space. */
int segment_write(struct segment *segment, struct chunk_run run, const uint8_t *data);
int segment_commit(struct segment *segment, const struct chunk_run *runs, size_t count);

int segment_read(const struct segment *segment, void *data, size_t length, uint64_t offset);

/* Whether the chunk `run->first` is a hole. Shortens the run to chunks with the same answer. */
bool segment_is_hole(const struct segment *segment, struct chunk_run *run);

/* Frees the space of chunks that nobody will read here again. */
void segment_punch(struct segment *segment, struct chunk_run run);
uint64_t segment_used_bytes(const struct segment *segment);

/* The bytes of a run, of which the last chunk may be short. */
static inline uint64_t run_bytes(struct chunk_run run, uint64_t size_bytes)
{
	return MIN(run.end * CHUNK_BYTES, size_bytes) - run.first * CHUNK_BYTES;
}
