/*
 * The seam: the clock, randomness, readiness, sockets, file data and blocking work all enter here.
 * A test or a simulator points `sys` at a table of its own before it creates a loop.
 *
 * Calls return a negative errno on failure and never EINTR. Descriptors are non-blocking.
 */
#pragma once

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "base/util.h"

struct io_uring;
struct job;

/* Zeros leave each choice to the kernel. Accepted sockets have their listener's. */
struct tcp_options {
	uint8_t tos;
	unsigned user_timeout_ms;      /* How long sent data may wait for the peer. */
	const struct sockaddr *source; /* Of a connection, in its peer's family. */
	bool address_may_follow; /* A listener is bound though the machine lacks its address. */
};

struct sys_ops {
	uint64_t (*now_ns)(void);  /* Monotonic. */
	uint64_t (*wall_ns)(void); /* Since 1970. */
	void (*random)(void *data, size_t length);

	int (*poll_open)(void);
	int (*poll_control)(int poll_fd, int op, int fd, uint32_t events, void *tag);
	int (*poll_wait)(int poll_fd, struct epoll_event *events, int count, int timeout_ms);
	int (*doorbell_open)(void); /* Once rung, it is readable until it is cleared. */
	void (*doorbell_ring)(int fd);
	void (*doorbell_clear)(int fd);
	void (*close)(int fd);

	int (*listen)(const struct sockaddr *address, socklen_t length, struct tcp_options options);
	int (*accept)(int fd);
	/* The socket is writable when that is done. */
	int (*connect)(const struct sockaddr *address, socklen_t length,
		       struct tcp_options options);
	void (*set_tos)(int fd, int family, uint8_t tos);
	int (*socket_error)(int fd);
	int (*socket_names)(int fd, struct sockaddr *local, struct sockaddr *peer, socklen_t room);
	int (*segment_size)(int fd);
	/*
	 * How many more bytes the peer's receive window takes; INT32_MAX if that is unknown. After
	 * an answer below `least`, and until the next call, the socket is writable only while it
	 * holds nothing unsent.
	 */
	int (*window_room)(int fd, int least);
	ssize_t (*receive)(int fd, struct iovec *iov, size_t count, int flags);
	ssize_t (*send)(int fd, struct iovec *iov, size_t count, int flags);

	ssize_t (*file_read)(int fd, void *data, size_t length, uint64_t offset, int rwf_flags);
	ssize_t (*file_write)(int fd, const void *data, size_t length, uint64_t offset);
	int (*file_sync)(int fd);
	int (*file_allocate)(int fd, int mode, uint64_t offset, uint64_t length);
	int64_t (*file_seek)(int fd, uint64_t offset, int whence);
	int (*device_discard)(int fd, uint64_t offset, uint64_t length);
	/* If both of these fail, the ring's I/O comes through the file calls instead. */
	int (*ring_open)(struct io_uring *ring, unsigned entries);
	int (*aio_open)(unsigned long *context, unsigned entries);

	int (*inotify_open)(void);
	int (*inotify_add)(int fd, int file_fd, uint32_t events); /* It can block. */
	void (*inotify_remove)(int fd, int watch);
	ssize_t (*inotify_read)(int fd, void *events, size_t room);

	/* Has job_execute() called away from the caller's loop. */
	void (*offload)(struct job *job);
};

static inline struct timespec timespec_of_ns(uint64_t ns)
{
	return (struct timespec){ (time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S) };
}

extern const struct sys_ops sys_linux;
extern const struct sys_ops *sys;
