/* Says why a path was denied: who lacks which right to what, and how to grant it. */
#pragma once

#include "base/error.h"

enum right {
	RIGHT_READ,
	RIGHT_WRITE, /* And read. */
	RIGHT_CREATE,
};

/*
 * For a call on `path` that has failed with the negative errno `code`. If a permission or the
 * service's sandbox is the cause, it sets `err` and returns true. It names only what exists, so
 * `path` may be a secret that was given in place of its file. It blocks.
 */
bool rights_explain(struct error *err, int code, const char *path, enum right right);

/* Whether this is the main process of a systemd service. */
bool rights_is_service(void);
