/* The seam in memory: sockets, readiness and a clock that jumps, all on the calling thread. */
#pragma once

#include "iscsi/target/target.h"
#include "nvme/target/target.h"
#include "rnbd/server.h"

#define FUZZ_NQN "nqn.2026-01.test:disk"

#define FUZZ_IQN "iqn.2026-01.test:disk"

enum fuzz_target {
	FUZZ_NVME,
	FUZZ_FABRIC, /* No target: see network_connect(). */
	FUZZ_RNBD,
	FUZZ_ISCSI,
	FUZZ_ISCSI_WITH_CHAP, /* "user" with "secret", and "target" with "other". */
};

/* Called for each send, whose bytes it passes to network_deliver(), changed as it likes. */
extern void (*network_tap)(int fd, const uint8_t *bytes, size_t length);

/* The most that one receive returns. */
extern size_t network_piece_bytes;

/* Starts the network, and a target on it with a small mem: volume, which any connection reaches. */
void network_begin(enum fuzz_target kind);
void network_end(void);

/* Listens with `request`, and connects to that, both on the target's loop. */
struct fabric_conn *network_connect(void (*request)(struct fabric_conn *conn),
				    const struct fabric_params *params);

/* To the other end of `fd`. */
void network_deliver(int fd, const uint8_t *bytes, size_t length);

/* Lets the target do all that it can. A client's own loop does this whenever it would wait. */
void network_run_target(void);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
