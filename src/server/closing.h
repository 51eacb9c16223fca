/* Closes volumes that hosts have lost, each once its storage has finished what it was doing. */
#pragma once

#include "server/plan.h"

#define CLOSING_PATIENCE_MS 10000

/* Volumes that are closed together. It frees itself once they are. */
struct closings;

/* Makes `*closings` if it is NULL. Does nothing if `volume` is. Any one thread may call.
 * `step` says whether it is deleted, and may be NULL. */
void closings_add(struct closings **closings, struct volume *volume, const struct step *step);

/*
 * On the main loop. `done` is called once, never inside this call: when all are closed; or with
 * -EBUSY if one still has I/O after CLOSING_PATIENCE_MS, unless the caller is `patient`.
 */
typedef void closings_done_fn(void *context, const struct error *err);
void closings_start(struct closings *closings, struct server *server, bool patient,
		    closings_done_fn *done, void *context);

/* On the main loop: fails if a volume of that name is still waiting for its storage. */
int closings_check(const struct server *server, const char *name, struct error *err);
