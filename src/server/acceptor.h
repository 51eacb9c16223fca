/* Takes the connections of a listening socket, and waits a little after a failure such as EMFILE.
 */
#pragma once

#include "base/loop.h"

/* Embedded by its owner, who sets the first three fields. It belongs to `loop`. */
struct acceptor {
	struct loop *loop;
	void (*accepted)(struct acceptor *acceptor, int fd);
	int (*accept)(struct acceptor *acceptor); /* In place of sys->accept(). May be NULL. */

	struct watch listener;
	struct timer pause;
};

/* The owner keeps the socket, and closes it once this has been stopped. */
void acceptor_init(struct acceptor *acceptor, int fd);
void acceptor_start(struct acceptor *acceptor);
void acceptor_stop(struct acceptor *acceptor);
