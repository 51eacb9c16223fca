/*
 * A link between two processes of one user and network namespace: a byte queue each way in a sealed
 * memfd. They meet at an abstract Unix socket that is named after a TCP address. After setup that
 * socket carries only wake-ups, and its hang-up says that every process on the other side has gone.
 */
#pragma once

#include "base/byte_queue.h"
#include "net/address.h"

#define LOCAL_QUEUE_BYTES (1 * MIB)

enum {
	LOCAL_DATA = 1 << 0,
	LOCAL_ROOM = 1 << 1
};

/* One side's state, in the shared mapping. */
struct local_side {
	/* LOCAL_DATA, LOCAL_ROOM: the events for which this side wants one wake-up. */
	_Alignas(64) atomic_uint wants;
	atomic_uint rings; /* Wake-up bytes on this side's socket that it has not read. */
	/* How many processes have closed this side. The socket tells whether any is left. */
	atomic_uint closes;
	/* `present`: this side has mapped the queues. `aborts`: its close counts as a reset. */
	atomic_uint present, aborts;
};

/* Holds no pointer to the heap, so that it can lie in memory that a fork shares. */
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

/* Returns a descriptor. While it is open, local_dial() to this port fails with -EBUSY. */
int local_withhold(const char *service, uint16_t port);

/*
 * Returns a connected socket, and sets the address that TCP would come from, without a port.
 * -EHOSTUNREACH: the address is another machine's. -ECONNREFUSED: no listener of this user.
 * -EPERM: another user has taken its name. -EBUSY: it is withheld. -EAGAIN: its backlog is full.
 */
int local_dial(const char *service, const struct address *peer, struct address *source);

/*
 * Active side: creates the queues, and sends their memfd and the link's addresses over `link->fd`.
 * The link can be used at once.
 */
int local_send_setup(struct local_link *link);

/* Accepts the next connection. -EPERM if its process does not belong to `user`. */
int local_accept(int listener, uid_t user);

/* Passive side: maps the queues sent over `link->fd`. -EAGAIN if they have not come yet. */
int local_receive_setup(struct local_link *link);

/* Call after changing a queue: wakes the peer if it waits for `what`. */
void local_wake(struct local_link *link, unsigned what);

/* Asks to be woken for `what`. Check the queues once more before sleeping on the socket. */
void local_await(struct local_link *link, unsigned what);
/* Reads the pending wake-up bytes from the socket. */
void local_drain(struct local_link *link);

bool local_peer_gone(const struct local_link *link);

/* Call after closing `link->fd`. */
void local_unmap(struct local_link *link);
