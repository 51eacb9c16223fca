/* The seam in memory: sockets, readiness and a clock that jumps, all on the calling thread. */
#pragma once

#include "base/sys.h"
#include "net/address.h"

#define NETWORK_FDS 2048

/* Descriptors are not reused. */
extern struct descriptor {
	enum {
		FD_UNUSED,
		FD_POLL,
		FD_DOORBELL,
		FD_LISTENER,
		FD_SOCKET,
		FD_CLOSED
	} kind;
	int poll_fd, peer;
	uint32_t events;
	void *tag;
	bool rung;
	int listener;		  /* Until it has been accepted; else 0. */
	uint16_t port;		  /* A listener's. One of 0 hears everything. */
	int failure;		  /* What every call on it gives. Its peer is not told. */
	uint64_t frozen_until_ns; /* Until then it hears nothing. */
	uint8_t *input;
	size_t head, tail;
} network_fds[NETWORK_FDS];

extern int network_fd_count;
extern uint64_t network_clock_ns;
extern struct address network_here;

/* Called for each send, whose bytes it passes to network_deliver(), changed as it likes. */
extern void (*network_tap)(int fd, const uint8_t *bytes, size_t length);

/* The most that one receive returns. */
extern size_t network_piece_bytes;

/* `poll_wait` never waits. It has no randomness, files or workers. */
extern const struct sys_ops network_sys;

void network_reset(void);

/* To the other end of `fd`. */
void network_deliver(int fd, const uint8_t *bytes, size_t length);

bool network_all_closed(void);
