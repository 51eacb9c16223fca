/*
 * Merges a stream of large writes, for storage where each request costs much. A host's long
 * transfer arrives as several commands, and this makes one request of them again.
 */
#pragma once

#include "base/loop.h"
#include "volume/block.h"

#define MERGE_BYTES (1 * MIB) /* A run ends at a multiple of this. */
#define MERGE_PIECE_MIN (64 * KIB)
#define MERGE_PIECES_MAX (MERGE_BYTES / MERGE_PIECE_MIN + 1)

/* One request in a run. The caller embeds it, and sets `request`. */
struct merge_piece {
	const struct block_request *request;
	struct merge_piece *next;
};

/* A part of a backend's channel. It starts zeroed, but for `loop` and `issue`. */
struct write_merger {
	struct loop *loop;
	void (*issue)(struct merge_piece *first);
	uint64_t end; /* Of the last write. */
	struct merge_piece *first, *last;
	struct timer hold;
};

/*
 * `issue` gets the piece now, or within about a millisecond in a run of adjacent writes. Only a
 * write that follows on from the last is held, and only while the storage is `busy`. So a lone
 * request never waits.
 */
void write_merger_submit(struct write_merger *merger, struct merge_piece *piece, bool busy);
