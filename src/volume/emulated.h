/* Compare, copy, write same and the atomic commands, carried out with reads and writes. */
#pragma once

#include "volume/volume.h"

enum emulated_op {
	EMULATED_COMPARE,	    /* With no data, it only reads. */
	EMULATED_COMPARE_AND_WRITE, /* Atomic. In `data`, what to write follows what to expect. */
	EMULATED_OR,		    /* Atomic. */
	EMULATED_WRITE_SAME,
	EMULATED_COPY, /* The ranges may overlap. */
};

/* The caller embeds it, and sets the fields up to `done`. It has checked the ranges. */
struct emulated_io {
	enum emulated_op op;
	struct volume *volume, *source;
	struct nexus_ref issuer, source_issuer;
	uint64_t offset, source_offset, length;
	const uint8_t *data;
	size_t data_bytes; /* `length`, or one block, which then repeats. */
	bool fua;
	struct pi_params read_pi;
	struct pi_params write_pi; /* Only for EMULATED_COMPARE_AND_WRITE. */
	/* The status is a request's, or -EILSEQ with `done_bytes` at the first difference. */
	void (*done)(struct emulated_io *emulated, int status);

	uint64_t done_bytes;
	bool cancelled;
	struct loop *loop;
	uint8_t *scratch;
	struct block_update update;
	struct timer pause;
	struct block_io io; /* Afterwards, the read or write that came last. */
};

/* `done` runs exactly once, on `loop`, never inside this call. */
void emulated_io_start(struct emulated_io *emulated, struct loop *loop);

/* Before `done` has run: makes it stop soon, as volume_cancel() does for one request. */
void emulated_io_cancel(struct emulated_io *emulated);
