/* What each route does. openapi.json describes them, and the tests hold the server to that. */
#pragma once

#include "server/api/call.h"

struct api_route {
	/* In a path, * stands for one part, and ** for all that is left. */
	const char *method, *path;
	/* The query's parameters and the body's keys that it takes, with spaces between them. */
	const char *parameters, *keys;
	/* Returns 0 after setting the status and the answer, or else the code of `call->err`. */
	int (*run)(struct api_call *call);
};

extern const struct api_route api_routes[]; /* It ends with a zeroed one. */

#define API_DOCUMENT_PATH "/v1/openapi.json"
