/* A struct sys_ops in memory: sockets, readiness and a clock that jumps, all on the calling thread.
 */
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
	int listener;		  /* Where it waits to be accepted, or 0. */
	uint16_t port;		  /* Where a listener listens; 0 for every port. */
	int failure;		  /* Every call returns this error. The peer is not told. */
	uint64_t frozen_until_ns; /* It receives nothing before this time. */
	uint8_t *input;
	uint8_t host; /* The last byte of the IPv4 address that was dialled, or 0. */
	size_t head, tail;
} network_fds[NETWORK_FDS];

extern int network_fd_count;
extern uint64_t network_clock_ns;
extern struct address network_here;

/* Called for each send, whose bytes it passes to network_deliver(), changed as it likes. */
extern void (*network_tap)(int fd, const uint8_t *bytes, size_t length);

/* The most that one receive returns. */
extern size_t network_piece_bytes;

/* The caller adds randomness, files and workers to a copy. `poll_wait` never waits. */
extern const struct sys_ops network_sys;

void network_reset(void);

/* Appends the bytes to the input of the peer of `fd`. */
void network_deliver(int fd, const uint8_t *bytes, size_t length);

bool network_all_closed(void);
