/* Calls a server's HTTPS API, through libcurl. */
#pragma once

#include <jansson.h>
#include <limits.h>

#include "base/error.h"

/* Its owner zeroes it, sets the first three fields, and calls api_client_close() in any case. */
struct api_client {
	char url[1024];
	char token_file[PATH_MAX]; /* If it is empty, the token is $FERRY_TOKEN. */
	char ca_file[PATH_MAX];	   /* If it is empty, the system's authorities are trusted. */

	void *handle; /* It keeps the connection between calls. */
	char *token;
};

/*
 * Blocks. Returns the answer, an empty object if there is none, or NULL after a failure. `path`
 * follows /v1/, and each %s in it is a text that gets encoded. It takes over `body`, which may be
 * NULL.
 */
json_t *api_client_call(struct api_client *client, const char *method, json_t *body,
			struct error *err, const char *path, ...) PRINTF_LIKE(5, 6);

void api_client_close(struct api_client *client);
