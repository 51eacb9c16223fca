/* Operations of several requests: comparing, filling, copying, and the atomic ones. */
#pragma once

#include "volume/volume.h"

enum compound_op {
	COMPOUND_COMPARE,	    /* With no data, it only reads. */
	COMPOUND_COMPARE_AND_WRITE, /* Atomic. What to write follows what to expect. */
	COMPOUND_OR,		    /* Atomic. */
	COMPOUND_FILL,
	COMPOUND_COPY, /* The ranges may overlap. */
};

/* The caller embeds it, and sets the first group. Ranges are whole blocks, and have been checked.
 */
struct compound {
	enum compound_op op;
	struct volume *volume, *source;
	struct volume_pass pass, source_pass;
	uint64_t offset, source_offset, length;
	const uint8_t *data;
	size_t data_bytes; /* To compare or fill, the data repeats: `length`, or one block. */
	bool fua;
	struct tag_terms read_tags, write_tags; /* The second only for what follows a comparison. */
	bool cancelled; /* Set at any time: it stops after the request under way. */
	/* As for a request, or -EILSEQ with `done_bytes` at the first byte that differs. */
	void (*done)(struct compound *compound, int status);

	uint64_t done_bytes;
	struct loop *loop;
	uint8_t *scratch;
	struct volume_barrier barrier;
	struct volume_io io;
	struct timer pause;
};

/* `done` runs exactly once, on `loop`, never inside this call. */
void compound_start(struct compound *compound, struct loop *loop);
