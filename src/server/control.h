/* The control socket: one JSON request a line, and one reply a line. docs/control.md has them. */
#pragma once

#include "server/control_connections.h"

#define CONTROL_SOCKET "control"
#define NBD_SOCKET "nbd" /* Whoever has the control socket has this one too. */
#define CONTROL_LINE_MAX (16 * MIB)

/*
 * Listens in the state directory, and locks that against other servers until control_close().
 * Returns NULL if the directory cannot have a socket.
 */
struct control *control_open(struct server *server, struct error *err);

/* Takes requests, for the first time or after a hold. Does nothing if control is NULL. */
void control_release(struct control *control);

/* For an upgrade: takes no further request. Returns whether only its own is left. Idempotent. */
bool control_hold(struct control *control);

/* The state directory and its sockets. On standby, control_open() takes them from the offer. */
json_t *control_offer(const struct control *control, struct handover *handover);
struct control_connections *control_clients(struct control *control);

/* Turns the main loop until the requests under way are done. Does nothing if control is NULL. */
void control_quiesce(struct control *control);

/* Does nothing if control is NULL. */
void control_close(struct control *control);

/* Returns the document as a line with no terminator, for the caller to free. Drops the reference.
 */
char *control_line(json_t *document, size_t *length);

/* For a client: returns a blocking socket, or the error's code. */
int control_connect(const char *state_dir, const char *socket_name, struct error *err);

/* It blocks. The caller owns the reply. Returns NULL after any failure. */
json_t *control_exchange(int fd, const json_t *request, struct error *err);
