/* The control socket: one JSON request a line, and one reply a line. docs/control.md has them. */
#pragma once

#include "server/server.h"

#define CONTROL_LINE_MAX (16 * MIB)

/*
 * Listens in the state directory, and locks that against other servers until control_close().
 * Returns NULL if the directory cannot have a socket.
 */
struct control *control_open(struct server *server, struct error *err);

/* Begins to take requests. Does nothing if control is NULL. */
void control_start(struct control *control);

/* Turns the main loop until the requests under way are done. Does nothing if control is NULL. */
void control_quiesce(struct control *control);

/* Does nothing if control is NULL. */
void control_close(struct control *control);

/* A client's call, which blocks. The caller owns the reply. Returns NULL after any failure. */
json_t *control_ask(const char *state_dir, const json_t *request, struct error *err);
