/*
 * One call of the API, from its request line to its answer. It knows nothing of HTTP's transport,
 * nor of the server: all that it does, it asks for as control requests that are confined to the
 * pools.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"

#define API_BODY_BYTES_MAX (64 * KIB)
#define API_PAGE_MAX 1000
#define API_NAMES_MAX 2

struct api_call {
	/* Its caller sets these, and zeroes the rest. */
	const char *method, *target; /* The target is as it was sent: a path and a query. */
	const char *body;
	size_t body_bytes;
	bool may_change;
	/* Returns the reply for the call to drop, or NULL after setting `err`. */
	json_t *(*ask)(struct api_call *call, const json_t *request);

	/* The outcome. */
	unsigned status;
	json_t *answer;	  /* NULL for no body. */
	char allowed[64]; /* For the Allow header, after a 405. */
	struct error err;

	/* What has been parsed, for resources.c. */
	char *names[API_NAMES_MAX]; /* Of the path's variable parts, decoded. */
	json_t *query;		    /* Each parameter's values, as an array. */
	json_t *fields;		    /* The body; an empty object if there is none. */
};

/* Whether it needs no token. */
bool api_call_is_public(const char *method, const char *target);

bool api_call_changes(const char *method);

/* Blocks. Afterwards `status` and `answer` are set, whether or not it has failed. */
void api_call_run(struct api_call *call);

/* Makes the answer from `err`, for a call that is not run. */
void api_call_refuse(struct api_call *call);
void api_call_end(struct api_call *call);

/* The value of one of the query's parameters, or NULL. */
const char *api_call_parameter(const struct api_call *call, const char *key);
