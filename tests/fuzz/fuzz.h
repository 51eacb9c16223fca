/* For the fuzzers: a target with a small mem: volume, which any connection reaches. */
#pragma once

#include "../sim/network.h"
#include "rig.h"

enum fuzz_target {
	FUZZ_NVME = RIG_NVME,
	FUZZ_ISCSI = RIG_ISCSI,
	FUZZ_RNBD = RIG_RNBD,
	FUZZ_ISCSI_WITH_CHAP, /* The host is "user":"secret", the target "target":"other". */
	FUZZ_FABRIC,	      /* No target: see fuzz_connect(). */
};

extern uint8_t fuzz_protection; /* The protection type of the volume that is made next. */

void fuzz_begin(enum fuzz_target kind);
void fuzz_end(void);

/* Listens with `request`, and connects to that, both on the target's loop. */
struct fabric_conn *fuzz_connect(void (*request)(struct fabric_conn *conn),
				 const struct fabric_params *params);

/* Lets the target do all that it can. A client's own loop does this whenever it would wait. */
void fuzz_run_target(void);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
