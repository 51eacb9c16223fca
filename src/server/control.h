/* The control socket: one JSON request a line, and one reply a line. docs/control.md has them. */
#pragma once

#include "server/server.h"

#define CONTROL_LINE_MAX (16 * MIB)

/* NULL if the state directory cannot have one. While it is open, the directory is this server's. */
struct control *control_open(struct server *server, struct error *err);

/* Both take NULL. The first turns the main loop until the requests under way are done. */
void control_quiesce(struct control *control);
void control_close(struct control *control);

/* For a client. It blocks. The caller owns the reply, which is NULL after a failure of any kind. */
json_t *control_ask(const char *state_dir, const json_t *request, struct error *err);
