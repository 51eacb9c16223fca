/* Operations of several requests: comparing, filling, copying, and the atomic ones. */
#pragma once

#include "volume/volume.h"

enum emulated_op {
	EMULATED_COMPARE,	    /* With no data, it only reads. */
	EMULATED_COMPARE_AND_WRITE, /* Atomic. What to write follows what to expect. */
	EMULATED_OR,		    /* Atomic. */
	EMULATED_WRITE_SAME,
	EMULATED_COPY, /* The ranges may overlap. */
};

/* The caller embeds it, and sets the first group. Ranges are whole blocks, and have been checked.
 */
struct emulated_io {
	enum emulated_op op;
	struct volume *volume, *source;
	struct nexus_ref issuer, source_issuer;
	uint64_t offset, source_offset, length;
	const uint8_t *data;
	size_t data_bytes; /* To compare or fill, the data repeats: `length`, or one block. */
	bool fua;
	struct pi_params read_pi, write_pi; /* The second only for what follows a comparison. */
	bool cancelled; /* Set at any time: it stops after the request under way. */
	/* As for a request, or -EILSEQ with `done_bytes` at the first byte that differs. */
	void (*done)(struct emulated_io *emulated, int status);

	uint64_t done_bytes;
	struct loop *loop;
	uint8_t *scratch;
	struct volume_barrier barrier;
	struct block_io io;
	struct timer pause;
};

/* `done` runs exactly once, on `loop`, never inside this call. */
void emulated_io_start(struct emulated_io *emulated, struct loop *loop);
