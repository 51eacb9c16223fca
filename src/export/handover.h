/*
 * Carries a view through an upgrade: for each link its number, its pending events, its lock on the
 * medium, its RESERVE(6), and whether its host has flushed. Every loop is stopped meanwhile.
 *
 * A protocol carries what is for its own use: a link's `flags` and `own`, which it finds again with
 * view_find(), and the like of a mapping or an export. Counters travel with the volume.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"
#include "export/view.h"

/* Never NULL. A view that is not open has no links. */
json_t *view_save(const struct view *view);

/*
 * Follows view_open(), and the loading of whatever `changed` and `on_event` use. Where the new
 * configuration shows the host another disk than it had, or none, the view reports that as it would
 * after a reload: `changed` runs inside this call, and `on_event` once the loop goes on.
 */
int view_load(struct view *view, const json_t *saved, struct error *err);
