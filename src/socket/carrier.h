/* What lies under a stream's two byte queues. */
#pragma once

#include "base/byte_queue.h"
#include "socket/socket.h"

#define SOCK_SERVICE "stream"

/* Under the carrier's lock. On shared memory it is in a page that a fork shares. */
struct sock_state {
	struct byte_queue *in, *out;
	struct sock_settings settings;
	int error; /* Not yet reported. */
	bool connecting, reset, read_shut, write_shut;
	bool in_ended;	/* The peer has sent all that it will. */
	bool peer_gone; /* So a write will be answered with a reset. */
	bool out_held;	/* Nothing may be written just now. */
	bool starved;	/* It has been unwritable since the last edge. */
	uint64_t urgent_taken, room_edges;
	size_t unsent_bytes;
};

/* How hard to look for news. */
enum effort {
	EFFORT_NONE,
	EFFORT_SOME, /* For what a peer sends. */
	EFFORT_ALL,  /* Also for its death. */
};

struct carrier {
	/* False if this process or this thread cannot use the stream. */
	bool (*lock)(struct sock *sock);
	void (*unlock)(struct sock *sock);
	void (*update)(struct sock *sock, enum effort effort);
	/* POLLIN: bytes were consumed. POLLOUT: some were written. POLLHUP: a direction was shut.
	 */
	void (*moved)(struct sock *sock, unsigned what);
	void (*arm)(struct sock *sock, unsigned wanted);
	void (*configure)(struct sock *sock);
	/* Sends from the caller's memory and waits for that, or returns 0. May be NULL. */
	ssize_t (*lend)(struct sock *sock, const void *data, size_t length, int fd);
	void (*close)(struct sock *sock);  /* Without the lock. */
	void (*disarm)(struct sock *sock); /* Likewise. May be NULL. */
};

extern const struct waitable_ops sock_waitable_ops;

/* Once only: the first failure stands. */
void sock_fail(struct sock_state *state, int error);
bool sock_has_room(const struct sock_state *state);

/* shared.c: a lock for several processes, any of which may die holding it. */
void sock_init_shared_lock(pthread_mutex_t *lock);

/* Takes over a connection from local_accept(). */
int sock_take_shared(struct sock **sock, int fd);

/* remote.c, with the engine's lock. NULL if the request was rejected. */
struct sock *sock_take_request(struct fabric_conn *conn);
