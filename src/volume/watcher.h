/*
 * Inspects a backend when something has happened to its file, so that the operator hears of a cut
 * or deleted one before a host does. Hosts do not depend on it: their own requests notice whatever
 * would cost them data.
 */
#pragma once

#include "volume/backend.h"

/* Call it on `loop`, where it then runs. Volumes name it in their struct volume_config. */
struct volume_watcher *volume_watcher_create(struct loop *loop);

/* On its loop's thread, once its volumes are closed. It turns the loop until its jobs are back. */
void volume_watcher_destroy(struct volume_watcher *watcher);

/* From any thread. It blocks. Gives NULL if `backend` is NULL or has nothing to inspect. */
struct volume_watch *volume_watch_start(struct volume_watcher *watcher,
					struct block_backend *backend);

/* Blocks while the backend is being inspected. Does nothing if `watch` is NULL. */
void volume_watch_stop(struct volume_watch *watch);
