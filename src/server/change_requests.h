/* The control requests that change a server. */
#pragma once

#include "server/requests.h"

/* change_requests.c: each of these makes a desired state, and has it planned. */
request_step_fn request_add, request_set, request_rename, request_remove, request_resize,
	request_grant, request_revoke, request_path, request_apply, request_reload;

/* volume_requests.c: these act on an open volume, and leave the desired state as it is. */
request_step_fn request_move, request_clear_reservations;

/* snapshot_requests.c */
request_step_fn request_snapshot, request_snapshots, request_remove_snapshot;

/* rollback_request.c, clone_request.c and create_request.c */
request_step_fn request_rollback, request_clone, request_create_volume;
