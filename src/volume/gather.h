/*
 * Joins a stream of large writes, for storage where each request costs much. A host's long transfer
 * arrives as several commands, and this makes one request of them again.
 */
#pragma once

#include "volume/volume.h"

#define GATHER_BYTES (1 * MIB) /* A run ends at a multiple of this. */
#define GATHER_PIECE_MIN (64 * KIB)
#define GATHER_PIECES_MAX (GATHER_BYTES / GATHER_PIECE_MIN + 1)

/*
 * On the I/O's loop. `issue` gets it now, or within about a millisecond, in a run of adjacent
 * writes that are linked by `behind`. Only a write that follows on from the last is held, and only
 * while the storage is `busy`, so a lone request never waits.
 */
void gather_submit(struct block_io *io, bool busy, void (*issue)(struct block_io *first));
