/*
 * libferry: byte streams over RDMA and shared memory. See ferry_socket(3).
 *
 * Calls return a negative errno on failure. Any thread may use a socket.
 */
#ifndef FERRY_SOCKET_H
#define FERRY_SOCKET_H

#include <stddef.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ferry_socket;

/*
 * `address` is "HOST:PORT". `options` is NULL, or "KEY=VALUE" strings with NULL after the last. If
 * ferry_socket_listen() or ferry_socket_connect() fails, ferry_error() says why.
 */
int ferry_socket_listen(const char *address, const char *const *options,
			struct ferry_socket **listener);
int ferry_socket_connect(const char *address, const char *const *options, int flags,
			 struct ferry_socket **stream);

/*
 * Flags are those of send(2) and recv(2). With MSG_DONTWAIT a call returns -EAGAIN rather than
 * block.
 */
int ferry_socket_accept(struct ferry_socket *listener, int flags, struct ferry_socket **stream);
ssize_t ferry_socket_send(struct ferry_socket *stream, const void *data, size_t length, int flags);
ssize_t ferry_socket_recv(struct ferry_socket *stream, void *data, size_t length, int flags);
int ferry_socket_shutdown(struct ferry_socket *stream, int how);

/* What was sent is still delivered, unless `abort` is set or input is left unread. */
void ferry_socket_close(struct ferry_socket *socket, int abort);

/*
 * Which of poll(2)'s `events` the socket has now. If none, ferry_socket_fd() becomes readable when
 * that may have changed.
 */
int ferry_socket_events(struct ferry_socket *socket, int events);
int ferry_socket_fd(const struct ferry_socket *socket);

/* "path", "local" or "peer" as text, good until this thread's next call; NULL if it has none. */
const char *ferry_socket_property(struct ferry_socket *socket, const char *name);

#ifdef __cplusplus
}
#endif

#endif
