/*
 * Streams and listeners that behave as TCP sockets do, for any thread. Calls return a negative
 * errno. Where one takes `fd`, it blocks as wait_as_socket() says, or with MSG_DONTWAIT not at all.
 */
#pragma once

#include "fabric/fabric.h"
#include "socket/wait.h"

struct sock {
	struct waitable waitable;
	const char *path; /* "shm", "verbs" or "iwarp". */
	struct address local, peer;

	const struct carrier *carrier;
	struct sock_state *state;
};

struct sock_settings {
	bool urgent_inline, aborts;
	bool has_timeouts; /* On the descriptor that its calls are given. */
	uint64_t keepalive_ms;
	size_t low_water_bytes;
};

/*
 * Through shared memory, with local_dial()'s errors. Unless `fd` is -1 it is a TCP socket, which is
 * bound so that the stream has a port of its own.
 */
int sock_connect_shared(struct sock **sock, const struct address *peer, int fd);

/* It is writable, or has an error, once that is decided. */
int sock_connect_fabric(struct sock **sock, const struct address *peer, enum fabric_mode mode);

/* Waits for that, and returns the error. -EAGAIN if it is still open. */
int sock_await_connected(struct sock *sock, uint64_t timeout_ns);

/* With MSG_OOB and MSG_DONTWAIT; the second also with MSG_PEEK, MSG_WAITALL and MSG_TRUNC. */
ssize_t sock_send(struct sock *sock, const struct iovec *iov, size_t count, int flags, int fd);
ssize_t sock_receive(struct sock *sock, const struct iovec *iov, size_t count, int flags, int fd);

int sock_shutdown(struct sock *sock, int how);
void sock_configure(struct sock *sock, const struct sock_settings *settings);

struct sock_status {
	bool connected, connecting, at_mark;
	size_t unread_bytes, unsent_bytes;
};

struct sock_status sock_status(struct sock *sock);

/* And clears it. */
int sock_take_error(struct sock *sock);

/* No other call is under way. On shared memory, other processes that hold the stream go on. */
void sock_close(struct sock *sock);

/* Takes streams on several paths, and plain TCP connections too. */
struct sock_listener;

struct sock_listen_config {
	struct address address; /* With its port. */
	bool both_families;
	int backlog;
	int tcp_fd;	    /* It listens, and becomes the listener's. -1 for none. */
	bool tcp_is_iwarp;  /* Then it is non-blocking. */
	bool refuses_iwarp; /* The socket only holds the port. */
	bool shared, shared_messages, verbs;
};

/* Shared memory and verbs are left out where they cannot be had, if there is a TCP socket. */
int sock_listen(struct sock_listener **listener, const struct sock_listen_config *config);
struct waitable *sock_listener_waitable(struct sock_listener *listener);

/* Returns 0 and a stream; or, with `*sock` NULL, a plain TCP socket made with accept4()'s `flags`.
 */
int sock_accept(struct sock_listener *listener, struct sock **sock, struct sockaddr *peer,
		socklen_t *length, int flags);

/* From now on clients use plain TCP, for the sake of a holder of the socket who knows only that. */
void sock_listener_withhold(struct sock_listener *listener);
int sock_withhold_port(uint16_t port);
void sock_listener_close(struct sock_listener *listener);
