/* The control requests that change a server. Each first step runs in REQUEST_CHANGING. */
#pragma once

#include "server/requests.h"

/* config_changes.c: these have one step. */
request_step_fn change_add, change_path, change_apply;

/* storage_changes.c: these wait for one volume's storage while other changes go ahead. */
request_step_fn change_remove, change_resize, change_move, change_clear_reservations;

/* Whether a request is growing the volume. Only a job of server->changes may ask. */
bool change_is_resizing(const struct volume *volume);
