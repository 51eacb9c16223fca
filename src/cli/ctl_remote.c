#include "cli/ctl_remote.h"

#include <stdio.h>

#include "base/text.h"
#include "cli/command.h"
#include "server/api/settings.h"
#include "server/refusals.h"
#include "server/snapshot_names.h"

#define PAGES_MAX 1000

struct remote {
	struct api_client *client;
	json_t *request;
	const char *name; /* Of the request's volume; or NULL. */
	bool force;
	struct error *err;
};

#define CALL(remote, method, body, ...) \
	api_client_call((remote)->client, method, body, (remote)->err, __VA_ARGS__)

/* Takes over `answer`, which is NULL after a failure. */
static json_t *reply_with(const char *key, json_t *answer)
{
	return answer ? json_pack("{s:b, s:o}", "ok", true, key, answer) : NULL;
}

static json_t *reply_plainly(json_t *answer)
{
	json_object_set_new(answer, "ok", json_true());
	return answer;
}

/* Appends every page of a list. `volume` is NULL unless the list is one volume's. */
static bool gather(struct remote *remote, const char *volume, const char *key, json_t *entries)
{
	json_t *page = NULL;

	for (int count = 0; count < PAGES_MAX; count++) {
		const char *after = json_string_value(json_object_get(page, "next")) ?: "";
		json_t *next = volume ? CALL(remote, "GET", NULL, "volumes/%s/%s?after=%s", volume,
					     key, after)
				      : CALL(remote, "GET", NULL, "%s?after=%s", key, after);

		json_decref(page);
		page = next;
		json_array_extend(entries, json_object_get(page, key));
		if (!json_is_string(json_object_get(page, "next")))
			break;
	}
	json_decref(page);
	return page;
}

static json_t *list_all(struct remote *remote, const char *volume, const char *key)
{
	json_t *entries = json_array();

	if (gather(remote, volume, key, entries))
		return reply_with(key, entries);
	json_decref(entries);
	return NULL;
}

static json_t *list_volumes(struct remote *remote)
{
	return list_all(remote, NULL, "volumes");
}

static json_t *list_pools(struct remote *remote)
{
	return list_all(remote, NULL, "pools");
}

static json_t *list_sessions(struct remote *remote)
{
	return list_all(remote, NULL, "sessions");
}

static json_t *list_snapshots(struct remote *remote)
{
	if (remote->name)
		return list_all(remote, remote->name, "snapshots");

	json_t *listed = list_volumes(remote), *entries = json_array(), *volume;
	bool is_whole = listed;
	size_t i;

	json_array_foreach (json_object_get(listed, "volumes"), i, volume)
		if (is_whole && strcmp(text_in(volume, "state"), "serving") == 0)
			is_whole = gather(remote, text_in(volume, "name"), "snapshots", entries) ||
				   remote->err->code == REFUSED_UNKNOWN;
	json_decref(listed);
	if (is_whole)
		return reply_with("snapshots", entries);
	json_decref(entries);
	return NULL;
}

static json_t *create(struct remote *remote)
{
	json_t *description = json_object_get(remote->request, "volume"),
	       *snapshot = json_object_get(remote->request, "snapshot");
	json_t *name = json_incref(json_object_get(description, "name"));

	json_object_del(description, "name");

	json_t *body = api_settings_as_fields(description, remote->err);

	if (body && snapshot)
		json_object_set(body, "cloned_from", snapshot);

	json_t *volume =
		body ? CALL(remote, "PUT", body, "volumes/%s", json_string_value(name)) : NULL;

	json_decref(name);
	return reply_with("volume", volume);
}

static json_t *patch(struct remote *remote, json_t *body)
{
	return reply_with("volume",
			  body ? CALL(remote, "PATCH", body, "volumes/%s", remote->name) : NULL);
}

static json_t *set(struct remote *remote)
{
	json_t *body =
		api_settings_as_fields(json_object_get(remote->request, "settings"), remote->err);
	json_t *hosts = json_pack("{s:O*}", "hosts", json_object_get(body, "allow"));

	json_object_del(body, "allow");

	json_t *reply = patch(remote, body);

	if (reply && json_object_size(hosts)) {
		json_t *access =
			CALL(remote, "PUT", json_incref(hosts), "volumes/%s/access", remote->name);

		json_decref(reply);
		reply = access ? reply_with("volume",
					    CALL(remote, "GET", NULL, "volumes/%s", remote->name))
			       : NULL;
		json_decref(access);
	}
	json_decref(hosts);
	return reply;
}

static json_t *rename_volume(struct remote *remote)
{
	return patch(remote,
		     json_pack("{s:O}", "name", json_object_get(remote->request, "new_name")));
}

static json_t *resize(struct remote *remote)
{
	return patch(remote,
		     json_pack("{s:O}", "size", json_object_get(remote->request, "size_bytes")));
}

static json_t *call_for_snapshot(struct remote *remote, const char *method, const char *text)
{
	char name[SNAPSHOT_NAME_BYTES], *volume = snapshot_name_parse(text, name, remote->err);
	json_t *answer =
		!volume ? NULL
		: strcmp(method, "POST") == 0
			? CALL(remote, method, NULL, "volumes/%s/snapshots/%s/rollback", volume,
			       name)
			: CALL(remote, method, NULL, "volumes/%s/snapshots/%s", volume, name);

	free(volume);
	return answer;
}

static json_t *remove_volume(struct remote *remote)
{
	if (strchr(remote->name, '@'))
		return reply_plainly(call_for_snapshot(remote, "DELETE", remote->name));
	if (json_object_get(remote->request, "delete"))
		return reply_plainly(CALL(remote, "DELETE", NULL, "volumes/%s?force=%s",
					  remote->name, remote->force ? "true" : "false"));
	error_format(remote->err, -EINVAL,
		     "the API removes a volume only with its data; give --delete if that is meant");
	return NULL;
}

/* NULL if it names several, or keeps a bookmark. */
static const char *sole_snapshot(struct remote *remote)
{
	const json_t *texts = json_object_get(remote->request, "snapshots");

	if (json_array_size(texts) == 1 && !json_object_get(remote->request, "keep_bookmark"))
		return json_string_value(json_array_get(texts, 0));
	error_format(remote->err, -EINVAL,
		     "with --server, name one snapshot, and no --keep-bookmark");
	return NULL;
}

static json_t *take_snapshot(struct remote *remote)
{
	const char *text = sole_snapshot(remote);
	json_t *snapshot = text ? call_for_snapshot(remote, "PUT", text) : NULL;

	return snapshot ? reply_with("snapshots", json_pack("[o]", snapshot)) : NULL;
}

static json_t *remove_snapshot(struct remote *remote)
{
	const char *text = sole_snapshot(remote);

	return text ? reply_plainly(call_for_snapshot(remote, "DELETE", text)) : NULL;
}

static json_t *roll_back(struct remote *remote)
{
	return reply_plainly(
		call_for_snapshot(remote, "POST", text_in(remote->request, "snapshot")));
}

static json_t *change_access(struct remote *remote)
{
	const char *method =
		strcmp(text_in(remote->request, "command"), "grant") == 0 ? "PUT" : "DELETE";
	json_t *host, *answer;
	size_t i;

	json_array_foreach (json_object_get(remote->request, "hosts"), i, host) {
		if (!(answer = CALL(remote, method, NULL, "volumes/%s/access/%s", remote->name,
				    json_string_value(host))))
			return NULL;
		json_decref(answer);
	}
	return reply_with("volume", CALL(remote, "GET", NULL, "volumes/%s", remote->name));
}

static json_t *drop(struct remote *remote)
{
	return reply_plainly(
		CALL(remote, "DELETE", NULL, "sessions/%s", text_in(remote->request, "host")));
}

json_t *ctl_ask_remote(struct api_client *client, json_t *request, bool force, struct error *err)
{
	static const struct {
		const char *command;
		json_t *(*run)(struct remote *remote);
	} commands[] = {
		{ "list", list_volumes },
		{ "pools", list_pools },
		{ "sessions", list_sessions },
		{ "snapshots", list_snapshots },
		{ "create", create },
		{ "set", set },
		{ "rename", rename_volume },
		{ "resize", resize },
		{ "remove", remove_volume },
		{ "grant", change_access },
		{ "revoke", change_access },
		{ "snapshot", take_snapshot },
		{ "remove-snapshot", remove_snapshot },
		{ "rollback", roll_back },
		{ "drop", drop },
	};
	struct remote remote = { client, request,
				 json_string_value(json_object_get(request, "name")), force, err };
	const char *command = text_in(request, "command");

	if (json_object_get(request, "dry_run") || json_object_get(request, "give_up")) {
		error_format(err, -EINVAL,
			     "--dry-run and --give-up work only on the server itself");
		return NULL;
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (strcmp(command, commands[i].command) == 0)
			return commands[i].run(&remote);
	error_format(err, -EINVAL, "'%s' works only on the server itself%s", command,
		     strcmp(command, "add") == 0     ? "; 'create' makes a volume in a pool"
		     : strcmp(command, "clone") == 0 ? ", unless it is given a --pool"
						     : "");
	return NULL;
}
