/* A Unix socket in the state directory, to which only the server's own user can connect. */
#pragma once

#include <sys/un.h>

#include "base/loop.h"

/* Embedded by its owner, who sets the first four fields. It belongs to `loop`. */
struct state_socket {
	const char *name;
	struct loop *loop;
	void (*accepted)(struct state_socket *own, int fd);
	int (*accept)(struct state_socket *own); /* In place of sys->accept(). May be NULL. */

	bool is_open;
	int folder;
	struct watch listener;
	struct timer pause;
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
