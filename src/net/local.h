/*
 * Two processes of one user and network namespace, joined by a byte queue each way in a sealed
 * memfd. They meet at an abstract Unix socket that is named after a TCP address. That socket then
 * carries only wake-ups, and its end tells that every holder of the other side has gone.
 */
#pragma once

#include "base/byte_queue.h"
#include "net/address.h"

#define LOCAL_QUEUE_BYTES (1 * MIB)

enum {
	LOCAL_DATA = 1 << 0,
	LOCAL_ROOM = 1 << 1
};

struct local_side {
	_Alignas(64) atomic_uint wants; /* For what it is to be woken, once. */
	atomic_uint rings;		/* Bytes on its socket that it has not read. */
	atomic_uint closes;	     /* Holders that have let go; the socket says if any is left. */
	atomic_uint present, aborts; /* It has been accepted; its end is to count as a reset. */
};

/* It holds no pointer to the heap, so it can lie in memory that a fork shares. */
struct local_link {
	int fd;
	void *mapping;
	struct local_side *mine, *theirs;
	struct byte_queue in, out;
	struct address local, peer;
};

/* All descriptors are non-blocking. `both_families` makes an IPv6 wildcard serve IPv4 too. */
int local_listen(const char *service, const struct address *address, bool both_families,
		 int backlog);

/* While the descriptor is open, nobody is connected to this port's listeners. */
int local_withhold(const char *service, uint16_t port);

/*
 * Returns a connected socket, and sets the address that TCP would come from, without a port.
 * -EHOSTUNREACH: the address is another machine's. -ECONNREFUSED: no listener of this user.
 * -EPERM: another user has taken its name. -EBUSY: it is withheld. -EAGAIN: its backlog is full.
 */
int local_dial(const char *service, const struct address *peer, struct address *source);

/* Makes the queues, and hands them over `link->fd` with the link's addresses. It can be used at
 * once. */
int local_offer(struct local_link *link);

/* The next connection from a process of `user`. */
int local_accept(int listener, uid_t user);

/* Takes the offer on `link->fd`. -EAGAIN if it has not come yet. */
int local_take(struct local_link *link);

/* After changing a queue: wakes the peer if it waits for that. */
void local_wake(struct local_link *link, unsigned what);

/* Before sleeping on the socket, and looking once more. */
void local_await(struct local_link *link, unsigned what);
void local_drain(struct local_link *link);

bool local_peer_gone(const struct local_link *link);

/* Once its socket has been closed. */
void local_unmap(struct local_link *link);
