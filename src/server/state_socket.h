/* A Unix socket in the state directory, to which only the server's own user can connect. */
#pragma once

#include <sys/un.h>

#include "server/acceptor.h"

/* Embedded by its owner, who sets the name and prepares the acceptor. It belongs to that one's
 * loop. */
struct state_socket {
	const char *name;
	struct acceptor acceptor;

	bool is_open;
	int folder;
};

/* Goes through the folder's descriptor, because a socket's path has only 108 bytes. */
struct sockaddr_un state_socket_address(int folder, const char *name);

/* `folder` is the state directory, whose lock the caller holds until state_socket_close(). */
int state_socket_open(struct state_socket *own, int folder, const char *state_dir,
		      struct error *err);

/* Takes over the old server's socket instead. */
void state_socket_adopt(struct state_socket *own, int folder, int fd);

/* These do nothing unless it is open. */
void state_socket_start(struct state_socket *own);
void state_socket_stop(struct state_socket *own);
void state_socket_close(struct state_socket *own);
