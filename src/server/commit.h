/* Stores a plan whose storage has been prepared, and then puts it in force. */
#pragma once

#include "server/closing.h"
#include "server/plan.h"

/*
 * For a job of server->changes. It waits for the state directory, but for no volume's storage. A
 * failure changes nothing. Afterwards each step's `served` is its volume, or NULL if that is gone,
 * and the volumes that are to be closed have been added to `closings`.
 */
int plan_commit(struct plan *plan, struct server *server, struct closings **closings,
		struct error *err);

/* Does the parts of plan_commit() that can fail, and takes them back. */
int plan_rehearse(struct plan *plan, struct server *server, struct error *err);
