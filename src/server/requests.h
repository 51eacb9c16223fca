/*
 * One request on the control socket, from its line to its reply. docs/control.md lists them.
 *
 * A request is a series of steps, each of which runs on a worker. What a step may wait for decides
 * which work queue runs it, so that a request that is stuck holds up no request of another kind.
 */
#pragma once

#include "server/change.h"
#include "server/listing.h"

enum request_stage {
	REQUEST_READING,  /* Parses the line, and answers a short question. Waits for nothing. */
	REQUEST_LISTING,  /* Makes the next piece of a long reply. Waits for nothing. */
	REQUEST_WORKING,  /* May wait for files or storage, on a work queue of its own. */
	REQUEST_CHANGING, /* Waits for its `change`, and then goes on as REQUEST_WORKING. */
	REQUEST_DONE,
};

struct request;

/* Returns 0 or the code of request->err. The request ends unless it has called request_then(). */
typedef int request_step_fn(struct request *request);

/* It belongs to the main loop, except while a worker is in request_run(). */
struct request {
	struct server *server;
	enum request_stage stage;
	request_step_fn *step;
	bool changes;
	bool is_confined;	      /* It may reach only the pools' volumes. */
	char name[VOLUME_NAME_BYTES]; /* Of the volume that it changes; otherwise empty. */
	char *line;
	size_t line_bytes;
	char *output; /* The reply or a piece of it, which the main loop sends and frees. */
	size_t output_bytes;

	json_t *arguments, *reply, *warnings;
	json_t *temporaries; /* Snapshots that go when the client does; or NULL. */
	struct error err;

	/* A long reply ends with an array of the listing's entries. */
	struct listing listing;
	const char *listing_key;
	size_t listed;

	/* What the steps of a change pass on to each other. */
	struct change *change;
	char new_name[VOLUME_NAME_BYTES];
	struct main_call call;
	void *context; /* For a handler's own steps, the last of which frees it. */
};

/* Takes ownership of `line`. */
struct request *request_create(struct server *server, char *line, size_t line_bytes);

/* Runs the next step, after any change that it waits for. Afterwards `stage` says where the
 * following one runs. */
void request_run(struct request *request);

/* Makes the next step refuse a change that has not begun, because too many are waiting. */
void request_refuse(struct request *request);

/* A change must have reached REQUEST_DONE. A listing may be abandoned between two steps. */
void request_destroy(struct request *request);

/* The calls below are for steps. */

/* Makes `step` the next one, and returns 0. */
int request_then(struct request *request, enum request_stage stage, request_step_fn *step);

/* Adds a key to the reply, takes ownership of the value, and returns 0. */
int request_put(struct request *request, const char *key, json_t *value);

/* Reads the arguments as json_unpack() does, and refuses unknown keys. Returns 0 or -EINVAL. */
int request_unpack(struct request *request, const char *format, ...);

/*
 * Each finds a volume by its name as typed, or sets request->err and returns NULL. The caller holds
 * server->lock.
 */
struct served_volume *request_find(struct request *request, const char *text);
struct served_volume *request_find_open(struct request *request, const char *text);

/* These two take the lock themselves. The second adds "volume" to the reply, unless it has gone. */
int request_require_volume(struct request *request, const char *text);
bool request_put_volume(struct request *request, const char *name);

/* Ends the reply with the listing's entries, under `key`. */
int request_begin_listing(struct request *request, const char *key, enum listing_kind kind);
