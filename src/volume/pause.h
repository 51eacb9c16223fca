/* For a worker that changes open volumes. These calls block, and are never made on a loop. */
#pragma once

#include "volume/volume.h"

#define VOLUME_PAUSE_PATIENCE_S 5
#define VOLUME_CLAIM_PATIENCE_S 10

/*
 * Only one resize, snapshot or other change of the stack is under way at a time. This waits a while
 * for the turn. `task` tells the others why, as in "a snapshot is being taken".
 */
int volume_claim(struct volume *volume, const char *task, struct error *err);

/* The task of a move. That takes long, so nobody waits for it. */
extern const char volume_claim_of_move[];

/* It does not block, and any thread may call it. */
void volume_unclaim(struct volume *volume);

/*
 * Quiesces volumes that the caller has claimed, all at once. If the I/O of one does not finish in
 * time, all go on serving and the error names it. `loop` is any loop that is being turned.
 */
int volumes_pause(struct volume *const *volumes, size_t count, struct loop *loop,
		  struct error *err);
int volumes_pause_within(struct volume *const *volumes, size_t count, struct loop *loop,
			 unsigned patience_ms, struct error *err);
void volumes_resume(struct volume *const *volumes, size_t count, struct loop *loop);
