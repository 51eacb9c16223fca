/*
 * The control requests that wait for one volume's storage. Each finds its volume in turn with all
 * other changes, and then leaves their work queue to wait, so a stuck disk holds up only requests
 * that name its volume.
 */
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "server/changes.h"
#include "volume/nexus.h"

#define REMOVAL_POLL_US 1000

/* The requests that are growing a volume. Only jobs of server->changes touch the list. */
static struct list resizes = { &resizes, &resizes };

static int wait_for_storage(struct request *request, struct volume *volume, request_step_fn *step)
{
	volume_hold(volume);
	request->volume = volume;
	return request_then(request, REQUEST_STORAGE, step);
}

/* Ends the hold of wait_for_storage(), and returns `code`. */
static int release_volume(struct request *request, int code)
{
	volume_release(request->volume);
	request->volume = NULL;
	return code;
}

/* Takes the latest volume of that name off the list of those still to be closed, if it has one. */
static struct served_volume *take_removed(struct server *server, const char *name)
{
	struct served_volume *latest = NULL;

	list_for_each (removed, &server->removed, struct served_volume, link)
		if (strcmp(removed->volume->name, name) == 0)
			latest = removed;
	if (latest)
		list_remove(&latest->link);
	return latest;
}

/* Leaves the volume to the server's periodic retry. */
static int postpone_close(struct request *request)
{
	list_append(&request->server->removed, &request->removed->link);
	request->removed = NULL;
	return error_set(&request->err, -EBUSY,
			 "hosts have lost %s, but its storage has yet to finish some I/O; it is "
			 "closed when that is done",
			 request->name);
}

static int close_removed(struct request *request)
{
	struct volume *volume = request->removed->volume;
	bool repeated = json_is_false(json_object_get(request->reply, "removed"));
	uint64_t deadline_ns = sys->now_ns() + (repeated ? 0 : REMOVAL_PATIENCE_MS * NS_PER_MS);

	while (volume->holds > 1) {
		if (sys->now_ns() >= deadline_ns)
			return request_then(request, REQUEST_CHANGING, postpone_close);
		usleep(REMOVAL_POLL_US);
	}

	int code = volume_close(volume);

	free(request->removed);
	request->removed = NULL;
	request->server->unsettled--;
	return code ? error_set(&request->err, -EIO,
				"a volume's last flush has failed; see the log")
		    : 0;
}

/* Removing what is not there succeeds, so that a request can be repeated. It may be a typo, too. */
static void warn_of_no_volume(struct request *request, const char *name)
{
	const char *nearest = NULL;
	unsigned best = UINT_MAX;

	list_for_each (served, &request->server->volumes, struct served_volume, link) {
		unsigned distance = text_distance(name, served->name);

		nearest = distance < best ? served->name : nearest;
		best = MIN(best, distance);
	}
	json_array_append_new(request->warnings,
			      json_sprintf(nearest ? "no volume is named '%s'; the nearest is '%s'"
						   : "no volume is named '%s'",
					   name, nearest));
}

int change_remove(struct request *request)
{
	struct server *server = request->server;
	char name[VOLUME_NAME_BYTES];
	const char *text;

	if (request_unpack(request, "{s:s}", "name", &text))
		return request->err.code;
	spec_make_name(name, text, strlen(text));

	struct served_volume *served = served_find(server, name);
	bool described = served && served->spec->origin != FROM_CONTROL;

	if (!described && saved_exports_forget(&server->saved_exports, name, &request->err))
		return request->err.code;
	if (described)
		json_array_append_new(
			request->warnings,
			json_sprintf("%s returns with a reload or a restart, unless it is taken "
				     "out of the %s",
				     name,
				     served->spec->origin == FROM_FILE ? "file" : "command line"));
	request_put(request, "removed", json_boolean(served));
	if (served) {
		mappings_release(server->claims, served->spec, true);
		served_remove(server, served);
		log_news("removed %s", name);
	} else {
		warn_of_no_volume(request, name);
	}
	request->removed = take_removed(server, name);
	return request->removed ? request_then(request, REQUEST_STORAGE, close_removed) : 0;
}

bool change_is_resizing(const struct volume *volume)
{
	list_for_each (request, &resizes, struct request, resize_link)
		if (request->volume == volume)
			return true;
	return false;
}

static int finish_resize(struct request *request)
{
	list_remove(&request->resize_link);
	return release_volume(request,
			      request->status ? error_prefix(&request->err, request->name) : 0);
}

static uint64_t wanted_bytes(const struct request *request)
{
	json_int_t bytes = json_integer_value(json_object_get(request->arguments, "size_bytes"));

	return (uint64_t)MAX(bytes, 0);
}

static int grow_storage(struct request *request)
{
	request->status = volume_resize(request->volume, wanted_bytes(request), &request->err);
	return request_then(request, REQUEST_CHANGING, finish_resize);
}

int change_resize(struct request *request)
{
	struct served_volume *served;
	json_int_t size_bytes;
	const char *name;

	if (request_unpack(request, "{s:s, s:I}", "name", &name, "size_bytes", &size_bytes) ||
	    !(served = request_find_open(request, name)))
		return request->err.code;
	/* A volume in memory has no storage to wait for, and its size is saved with its export. */
	if (!volume_can_persist(served->volume))
		return served_resize(request->server, served, wanted_bytes(request), &request->err);
	list_append(&resizes, &request->resize_link);
	return wait_for_storage(request, served->volume, grow_storage);
}

static int hand_over(struct request *request)
{
	const char *text = json_string_value(json_object_get(request->arguments, "gateway"));
	char server_name[SERVER_NAME_BYTES];

	if (text)
		spec_make_name(server_name, text, strlen(text));

	int code = volume_availability_ops(request->volume)
			   ->move(request->volume, text ? server_name : NULL, &request->err);

	return release_volume(request, code ? error_prefix(&request->err, request->name) : 0);
}

int change_move(struct request *request)
{
	const struct served_volume *served;
	const char *name, *server_name;

	if (request_unpack(request, "{s:s, s?s}", "name", &name, "gateway", &server_name) ||
	    !(served = request_find_open(request, name)))
		return request->err.code;
	if (!volume_availability_ops(served->volume))
		return error_set(&request->err, -EINVAL,
				 "%s is not an rbd: volume, so it has no other gateway",
				 served->name);
	return wait_for_storage(request, served->volume, hand_over);
}

struct clearing {
	struct main_call call;
	struct reservation_request reservation;
	int status;
};

static void cleared(struct reservation_request *reservation, int status)
{
	struct clearing *clearing = container_of(reservation, struct clearing, reservation);

	clearing->status = status;
	server_main_call_done(&clearing->call);
}

static void clear_on_main_loop(struct main_call *call)
{
	volume_submit_reservation(&container_of(call, struct clearing, call)->reservation,
				  call->server->main_loop);
}

static int await_clearing(struct request *request)
{
	struct clearing clearing = { .reservation = { RESERVATION_OP_CLEAR_ALL,
						      .volume = request->volume,
						      .done = cleared } };

	server_call_on_main_loop(request->server, &clearing.call, clear_on_main_loop);
	release_volume(request, 0);
	if (clearing.status)
		return error_set(&request->err, -EIO, "cannot clear the reservations of %s: %s",
				 request->name,
				 clearing.status == -ENOLINK
					 ? "another gateway has it"
					 : "they cannot be stored; see the log");
	log_news("cleared the reservations of %s", request->name);
	return 0;
}

int change_clear_reservations(struct request *request)
{
	const struct served_volume *served;
	const char *name;

	if (request_unpack(request, "{s:s}", "name", &name) ||
	    !(served = request_find_open(request, name)))
		return request->err.code;
	return wait_for_storage(request, served->volume, await_clearing);
}
