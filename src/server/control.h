/* The control socket: one JSON request a line, and one reply a line. docs/control.md has them. */
#pragma once

#include "server/server.h"

#define CONTROL_LINE_MAX (16 * MIB)

/* NULL, with a line in the log, if the state directory cannot have one. */
struct control *control_open(struct server *server);

/* Turns the home loop until the requests under way are done. It takes NULL. */
void control_close(struct control *control);

/* For a client. It blocks. The caller owns the reply, which is NULL after a failure of any kind. */
json_t *control_ask(const char *state_dir, const json_t *request, struct error *err);
