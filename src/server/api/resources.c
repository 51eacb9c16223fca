#include "server/api/resources.h"

#include <microhttpd.h>

#include "auth/access.h"
#include "base/text.h"
#include "server/api/pages.h"
#include "server/api/settings.h"
#include "server/refusals.h"
#include "volume/volume.h"

static const unsigned char document[] = {
#include "server/openapi.inc"
};

/* Takes over `answer`. */
static int answer(struct api_call *call, unsigned status, json_t *answer)
{
	json_decref(call->answer);
	call->status = status;
	call->answer = answer;
	return 0;
}

/* Takes over `arguments`. Returns the reply's `key`, or the whole reply for NULL; NULL after a
 * failure. */
static json_t *ask(struct api_call *call, const char *command, json_t *arguments, const char *key)
{
	json_object_update_new(must(arguments),
			       json_pack("{s:s, s:b}", "command", command, "within_pools", true));

	json_t *reply = call->ask(call, arguments);
	json_t *part = json_incref(key ? json_object_get(reply, key) : reply);

	if (reply && !part)
		error_format(&call->err, -EAGAIN, "it has been changed meanwhile; try again");
	json_decref(reply);
	json_decref(arguments);
	return part;
}

/* The same for a request whose reply says nothing. */
static int order(struct api_call *call, const char *command, json_t *arguments)
{
	json_t *reply = ask(call, command, arguments, NULL);

	json_decref(reply);
	return reply ? 0 : call->err.code;
}

/* Deleting what is not there succeeds, so that a call can be repeated. */
static int answer_deleted(struct api_call *call, int code)
{
	return code && code != REFUSED_UNKNOWN ? code : answer(call, MHD_HTTP_NO_CONTENT, NULL);
}

static json_t *named(const struct api_call *call)
{
	return json_pack("{s:s}", "name", call->names[0]);
}

/* ferry would make a name of any text. But a caller that sends a path means something else by it.
 */
static int check_name(struct api_call *call, const char *name)
{
	return name && !strpbrk(name, "/\\@") && *name != '.' && strlen(name) < VOLUME_NAME_BYTES
		       ? 0
		       : error_set(&call->err, -EINVAL,
				   "a name is a text of up to %d bytes, with no /, \\ or @, and no "
				   "dot at its start",
				   VOLUME_NAME_BYTES - 1);
}

static int get_document(struct api_call *call)
{
	return answer(call, MHD_HTTP_OK,
		      must(json_loadb((const char *)document, sizeof(document), 0, NULL)));
}

static int list_pools(struct api_call *call)
{
	json_t *pools = ask(call, "pools", json_object(), "pools");

	return pools ? api_answer_page(call, "pools", pools, (const char *[]){ "name", NULL })
		     : call->err.code;
}

static int get_pool(struct api_call *call)
{
	json_t *pools = ask(call, "pools", json_pack("{s:s}", "pool", call->names[0]), "pools");

	if (pools)
		answer(call, MHD_HTTP_OK, json_incref(json_array_get(pools, 0)));
	json_decref(pools);
	return pools ? 0 : call->err.code;
}

static int change_pool(struct api_call *call)
{
	return error_set(
		&call->err, REFUSED_DECLARED,
		"pools are declared in the server's configuration file; change that, and reload");
}

/* Leaves of a volume's report what the document describes. */
static json_t *shape_volume(json_t *volume)
{
	static const char *const local_keys[] = { "origin",    "file_id", "move",  "visible_to",
						  "removable", "ejected", "paths", "granted" };

	json_object_set(volume, "allow", json_object_get(volume, "granted"));
	for (size_t i = 0; i < ARRAY_SIZE(local_keys); i++)
		json_object_del(volume, local_keys[i]);
	return volume;
}

static int answer_volume(struct api_call *call, json_t *volume)
{
	return volume ? answer(call, MHD_HTTP_OK, shape_volume(volume)) : call->err.code;
}

static int list_volumes(struct api_call *call)
{
	json_t *reply, *volume;
	uint64_t limit;
	size_t i;

	if (api_page_limit(call, &limit) ||
	    !(reply = ask(call, "volumes",
			  json_pack("{s:s*, s:O*, s:s*, s:s*, s:i}", "pool",
				    api_call_parameter(call, "pool"), "labels",
				    json_object_get(call->query, "label"), "cloned_from",
				    api_call_parameter(call, "cloned_from"), "after",
				    api_call_parameter(call, "after"), "limit", (int)limit),
			  NULL)))
		return call->err.code;
	json_object_del(reply, "ok");
	json_array_foreach (json_object_get(reply, "volumes"), i, volume)
		shape_volume(volume);
	return answer(call, MHD_HTTP_OK, reply);
}

static int get_volume(struct api_call *call)
{
	return answer_volume(call, ask(call, "volume", named(call), "volume"));
}

static int put_volume(struct api_call *call)
{
	json_t *snapshot = json_object_get(call->fields, "cloned_from"), *description, *reply;

	if (check_name(call, call->names[0]) ||
	    !(description = api_settings_for_creation(call->fields, &call->err)))
		return call->err.code;
	json_object_set_new(description, "name", json_string(call->names[0]));
	if (!(reply = ask(call, "create",
			  json_pack("{s:o, s:O*}", "volume", description, "snapshot", snapshot),
			  NULL)))
		return call->err.code;

	json_t *volume = json_incref(json_object_get(reply, "volume"));
	bool is_new = json_is_true(json_object_get(reply, "created"));

	json_decref(reply);
	if (!volume)
		return error_set(&call->err, -EAGAIN, "it has been removed meanwhile");
	return answer(call, is_new ? MHD_HTTP_CREATED : MHD_HTTP_OK, shape_volume(volume));
}

/* `changes` has a request's arguments under each command. */
static int make_changes(struct api_call *call, json_t *changes, bool dry_run)
{
	const char *command;
	json_t *arguments;

	json_object_foreach (changes, command, arguments) {
		json_t *whole = json_pack("{s:s, s:b}", "name", call->names[0], "dry_run", dry_run);

		json_object_update(whole, arguments);
		if (order(call, command, whole))
			return call->err.code;
	}
	return 0;
}

/* Several changes are each tried first, so that a slip in one makes none. */
static int patch_volume(struct api_call *call)
{
	const json_t *new_name = json_object_get(call->fields, "name");
	json_t *changes;

	if ((new_name && check_name(call, json_string_value(new_name))) ||
	    !(changes = api_settings_for_change(call->fields, &call->err)))
		return call->err.code;

	bool failed = (json_object_size(changes) > 1 && make_changes(call, changes, true)) ||
		      make_changes(call, changes, false);

	json_decref(changes);
	if (failed)
		return call->err.code;
	return answer_volume(
		call, ask(call, "volume",
			  new_name ? json_pack("{s:O}", "name", new_name) : named(call), "volume"));
}

static int delete_volume(struct api_call *call)
{
	const char *force = api_call_parameter(call, "force");
	bool is_forced = false;

	if (force && text_parse_switch(force, &is_forced, &call->err))
		return error_prefix(&call->err, "force");
	return answer_deleted(call, order(call, "remove",
					  json_pack("{s:s, s:b, s:b}", "name", call->names[0],
						    "delete", true, "unless_in_use", !is_forced)));
}

static int list_snapshots(struct api_call *call)
{
	json_t *snapshots = ask(call, "snapshots", named(call), "snapshots");

	return snapshots ? api_answer_page(call, "snapshots", snapshots,
					   (const char *[]){ "created", "name", NULL })
			 : call->err.code;
}

/* NULL after a failure. */
static json_t *snapshot_text(struct api_call *call)
{
	return check_name(call, call->names[1])
		       ? NULL
		       : json_sprintf("%s@%s", call->names[0], call->names[1]);
}

static int answer_snapshot(struct api_call *call, unsigned status, json_t *snapshots)
{
	if (snapshots)
		answer(call, status, json_incref(json_array_get(snapshots, 0)));
	json_decref(snapshots);
	return snapshots ? 0 : call->err.code;
}

static int get_snapshot(struct api_call *call)
{
	json_t *text = snapshot_text(call);

	return answer_snapshot(
		call, MHD_HTTP_OK,
		text ? ask(call, "snapshots", json_pack("{s:o}", "snapshot", text), "snapshots")
		     : NULL);
}

static int put_snapshot(struct api_call *call)
{
	json_t *text = snapshot_text(call);
	int code = answer_snapshot(
		call, MHD_HTTP_CREATED,
		text ? ask(call, "snapshot", json_pack("{s:[o]}", "snapshots", text), "snapshots")
		     : NULL);

	if (code != -EEXIST || get_snapshot(call))
		return code;

	const char *state = json_string_value(json_object_get(call->answer, "state"));

	/* Whoever repeats a call counts on the data, which such a one does not keep. */
	if (!state || strcmp(state, "ready") != 0 ||
	    json_is_true(json_object_get(call->answer, "temporary")))
		return error_set(&call->err, -EEXIST,
				 "a snapshot of that name is lost, temporary or only a bookmark; "
				 "delete it first");
	return 0;
}

static int delete_snapshot(struct api_call *call)
{
	json_t *text = snapshot_text(call);

	return text ? answer_deleted(call, order(call, "remove-snapshot",
						 json_pack("{s:[o]}", "snapshots", text)))
		    : call->err.code;
}

static int roll_back(struct api_call *call)
{
	json_t *text = snapshot_text(call);
	json_t *reply =
		text ? ask(call, "rollback", json_pack("{s:o}", "snapshot", text), NULL) : NULL;

	json_object_del(reply, "ok");
	json_object_del(reply, "changes");
	return reply ? answer(call, MHD_HTTP_OK, reply) : call->err.code;
}

static int answer_access(struct api_call *call, unsigned status, json_t *volume)
{
	if (volume)
		answer(call, status,
		       json_pack("{s:O*}", "hosts", json_object_get(volume, "granted")));
	json_decref(volume);
	return volume ? 0 : call->err.code;
}

static int get_access(struct api_call *call)
{
	return answer_access(call, MHD_HTTP_OK, ask(call, "volume", named(call), "volume"));
}

static json_t *grant_only(struct api_call *call, json_t *hosts)
{
	return ask(
		call, "grant",
		json_pack("{s:s, s:o, s:b}", "name", call->names[0], "hosts", hosts, "only", true),
		"volume");
}

static int put_access(struct api_call *call)
{
	json_t *hosts = json_object_get(call->fields, "hosts");

	return hosts ? answer_access(call, MHD_HTTP_OK, grant_only(call, json_incref(hosts)))
		     : error_set(&call->err, -EINVAL, "give 'hosts', a list");
}

static int delete_access(struct api_call *call)
{
	return answer_deleted(call,
			      answer_access(call, MHD_HTTP_OK, grant_only(call, json_array())));
}

static json_t *named_with_host(const struct api_call *call)
{
	return json_pack("{s:s, s:[s]}", "name", call->names[0], "hosts", call->names[1]);
}

static int get_grant(struct api_call *call)
{
	const json_t *host;
	size_t i;

	if (get_access(call))
		return call->err.code;
	json_array_foreach (json_object_get(call->answer, "hosts"), i, host)
		if (access_same_entry(json_string_value(host) ?: "", call->names[1]))
			return answer(call, MHD_HTTP_OK, json_pack("{s:O}", "host", host));
	return error_set(&call->err, REFUSED_UNKNOWN, "'%.300s' is not on its list",
			 call->names[1]);
}

static int put_grant(struct api_call *call)
{
	json_t *changes = ask(call, "grant", named_with_host(call), "changes");
	bool is_new = json_array_size(changes);

	json_decref(changes);
	return changes ? answer(call, is_new ? MHD_HTTP_CREATED : MHD_HTTP_OK,
				json_pack("{s:s}", "host", call->names[1]))
		       : call->err.code;
}

static int delete_grant(struct api_call *call)
{
	return answer_deleted(call, order(call, "revoke", named_with_host(call)));
}

static int list_sessions(struct api_call *call)
{
	json_t *sessions = ask(
		call, "sessions",
		json_pack("{s:s*}", "name", call->names[0] ?: api_call_parameter(call, "volume")),
		"sessions");

	return sessions ? api_answer_page(
				  call, "sessions", sessions,
				  (const char *[]){ "export", "protocol", "host", "address", NULL })
			: call->err.code;
}

static int delete_sessions(struct api_call *call)
{
	const char *volume = call->names[1] ? call->names[0] : NULL;

	return answer_deleted(call, order(call, "drop",
					  json_pack("{s:s*, s:s}", "name", volume, "host",
						    call->names[1] ?: call->names[0])));
}

#define VOLUME "/v1/volumes/*"
#define PAGED "limit after "
#define LIMITS "labels iops_limit bandwidth_limit read_only "

const struct api_route api_routes[] = {
	{ "GET", API_DOCUMENT_PATH, "", "", get_document },
	{ "GET", "/v1/pools", PAGED, "", list_pools },
	{ "GET", "/v1/pools/*", "", "", get_pool },
	{ "PUT", "/v1/pools/*", "", "path quota ", change_pool },
	{ "DELETE", "/v1/pools/*", "", "", change_pool },
	{ "GET", "/v1/volumes", PAGED "pool label cloned_from ", "", list_volumes },
	{ "GET", VOLUME, "", "", get_volume },
	{ "PUT", VOLUME, "",
	  LIMITS "pool size cloned_from allow block_size protection write_cache ", put_volume },
	{ "PATCH", VOLUME, "", LIMITS "size name ", patch_volume },
	{ "DELETE", VOLUME, "force ", "", delete_volume },
	{ "GET", VOLUME "/snapshots", PAGED, "", list_snapshots },
	{ "GET", VOLUME "/snapshots/*", "", "", get_snapshot },
	{ "PUT", VOLUME "/snapshots/*", "", "", put_snapshot },
	{ "DELETE", VOLUME "/snapshots/*", "", "", delete_snapshot },
	{ "POST", VOLUME "/snapshots/*/rollback", "", "", roll_back },
	{ "GET", VOLUME "/access", "", "", get_access },
	{ "PUT", VOLUME "/access", "", "hosts ", put_access },
	{ "DELETE", VOLUME "/access", "", "", delete_access },
	{ "GET", VOLUME "/access/**", "", "", get_grant },
	{ "PUT", VOLUME "/access/**", "", "", put_grant },
	{ "DELETE", VOLUME "/access/**", "", "", delete_grant },
	{ "GET", VOLUME "/sessions", PAGED, "", list_sessions },
	{ "DELETE", VOLUME "/sessions/**", "", "", delete_sessions },
	{ "GET", "/v1/sessions", PAGED "volume ", "", list_sessions },
	{ "DELETE", "/v1/sessions/**", "", "", delete_sessions },
	{ 0 },
};
