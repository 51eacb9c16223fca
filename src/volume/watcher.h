/*
 * Inspects the storage of idle volumes, so that the operator hears of a cut or deleted file before
 * a host does. Hosts do not depend on it: their own I/O notices whatever would cost them data.
 */
#pragma once

#include "volume/volume.h"

/* Call it on `loop`, where it then runs. Volumes name it in their struct volume_config. */
struct volume_watcher *volume_watcher_create(struct loop *loop);

/* On its loop's thread, once its volumes are closed. It turns the loop until its jobs are back. */
void volume_watcher_destroy(struct volume_watcher *watcher);

/* For volume.c, from any thread. */
struct volume_watch *volume_watch_start(struct volume_watcher *watcher, struct volume *volume);

/* Blocks while the volume is being inspected. Does nothing if `watch` is NULL. */
void volume_watch_stop(struct volume_watch *watch);
