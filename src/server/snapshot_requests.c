/* The requests that take, list and remove snapshots. Each waits for its volumes' storage alone. */
#include <time.h>

#include "base/log.h"
#include "server/change_requests.h"
#include "server/refusals.h"
#include "server/reports.h"
#include "server/snapshot_names.h"

#define NAMED_MAX 1024

/* The snapshots that a request names, with a hold on each one's volume. */
struct named {
	struct volume *volumes[NAMED_MAX];
	const char *names[NAMED_MAX];
	char texts[NAMED_MAX][SNAPSHOT_NAME_BYTES];
	size_t count;
};

static int named_free(struct named *named, int code)
{
	while (named->count)
		volume_release(named->volumes[--named->count]);
	free(named);
	return code;
}

static struct named *named_create(struct request *request, const json_t *texts)
{
	struct named *named = NEW(struct named);
	size_t count = json_array_size(texts);

	for (size_t i = 0; i < MIN(count, NAMED_MAX); i++) {
		const char *text = json_string_value(json_array_get(texts, i));

		named->names[i] = named->texts[i];
		named->volumes[i] = snapshot_name_split(request->server, text ? text : "",
							named->texts[i], &request->err);
		if (!named->volumes[i])
			break;
		named->count++;
	}
	if (!count || count > NAMED_MAX)
		error_format(&request->err, -EINVAL, "name 1 to %d snapshots, each as NAME@SNAP",
			     NAMED_MAX);
	if (count && named->count == count)
		return named;
	named_free(named, 0);
	return NULL;
}

static json_t *report_snapshot(const struct volume *volume, const struct snapshot_info *info)
{
	char id[UUID_STR_LEN], uuid[UUID_STR_LEN], created[32] = "";
	time_t seconds = info->created_s;
	struct tm parts;

	uuid_unparse_lower(info->id, id);
	uuid_unparse_lower(volume->identity.uuid, uuid);
	if (gmtime_r(&seconds, &parts))
		strftime(created, sizeof(created), "%FT%TZ", &parts);
	return must(
		json_pack("{s:s, s:o, s:s, s:s, s:s, s:I, s:o?, s:s?, s:b, s:o?, s:s, s:i, s:i}",
			  "volume", volume->name, "name", report_text(info->name), "id", id,
			  "state", snapshot_state_words[info->state], "created", created,
			  "size_bytes", (json_int_t)info->size_bytes, "used_bytes",
			  info->used_bytes < 0 ? NULL : json_integer(info->used_bytes), "method",
			  info->method, "temporary", info->temporary, "problem",
			  *info->problem ? report_text(info->problem) : NULL, "volume_uuid", uuid,
			  "block_size", (int)volume->block_size, "protection", volume->protection));
}

static int check_new(struct request *request, const struct named *named, size_t index)
{
	struct volume *volume = named->volumes[index];
	struct snapshot_info found;

	for (size_t i = 0; i < index; i++)
		if (named->volumes[i] == volume)
			return error_set(&request->err, -EINVAL, "%s is named twice", volume->name);
	if (snapshot_name_find(volume, named->names[index], &found, &request->err) == 0)
		return error_set(&request->err, -EEXIST,
				 "%s@%s exists; choose another name, or remove that one",
				 volume->name, found.name);
	return request->err.code == REFUSED_UNKNOWN ? 0 : request->err.code;
}

int request_snapshot(struct request *request)
{
	struct named *named;
	int temporary = false;
	json_t *texts;

	if (request_unpack(request, "{s:o, s?b}", "snapshots", &texts, "temporary", &temporary) ||
	    !(named = named_create(request, texts)))
		return request->err.code;
	for (size_t i = 0; i < named->count; i++)
		if (check_new(request, named, i))
			return named_free(named, request->err.code);
	if (snapshots_take(named->volumes, named->names, named->count, temporary,
			   request->server->main_loop, &request->err))
		return named_free(named, request->err.code);

	json_t *entries = json_array();
	struct snapshot_info info;

	for (size_t i = 0; i < named->count; i++) {
		log_news("took the snapshot %s@%s", named->volumes[i]->name, named->names[i]);
		if (snapshot_name_find(named->volumes[i], named->names[i], &info, &request->err) ==
		    0)
			json_array_append_new(entries, report_snapshot(named->volumes[i], &info));
	}
	request->temporaries = temporary ? json_deep_copy(texts) : NULL;
	return named_free(named, request_put(request, "snapshots", entries));
}

static int list_one(struct request *request, const char *name, json_t *entries)
{
	struct volume *volume = served_hold(request->server, name, &request->err);
	struct snapshot_info *list = NULL;
	size_t count = 0;

	if (!volume)
		return request->err.code;

	int code = snapshots_list(volume, &list, &count, &request->err);

	for (size_t i = 0; i < count; i++)
		json_array_append_new(entries, report_snapshot(volume, &list[i]));
	free(list);
	volume_release(volume);
	return code;
}

static int list_named(struct request *request, const char *text, json_t *entries)
{
	char name[SNAPSHOT_NAME_BYTES];
	struct volume *volume = snapshot_name_split(request->server, text, name, &request->err);
	struct snapshot_info info;

	if (!volume)
		return request->err.code;

	int code = snapshot_name_find(volume, name, &info, &request->err);

	if (!code)
		json_array_append_new(entries, report_snapshot(volume, &info));
	volume_release(volume);
	return code;
}

int request_snapshots(struct request *request)
{
	const char *name = NULL, *snapshot = NULL;

	if (request_unpack(request, "{s?s, s?s}", "name", &name, "snapshot", &snapshot))
		return request->err.code;

	json_t *entries = json_array();

	request_put(request, "snapshots", entries);
	if (name)
		return list_one(request, name, entries);
	if (snapshot)
		return list_named(request, snapshot, entries);

	json_t *names = json_array(), *each;
	size_t i;

	pthread_mutex_lock(&request->server->lock);
	list_for_each (served, &request->server->volumes, struct served_volume, link)
		json_array_append_new(names, json_string(served->name));
	pthread_mutex_unlock(&request->server->lock);
	json_array_foreach (names, i, each) {
		int code = list_one(request, json_string_value(each), entries);

		if (code && code != REFUSED_UNKNOWN)
			json_array_append_new(request->warnings, report_text(request->err.text));
	}
	json_decref(names);
	return 0;
}

/* Removing what is not there succeeds, so that a request can be repeated. */
int request_remove_snapshot(struct request *request)
{
	int keep_bookmark = false, if_temporary = false, dry_run = false, code = 0;
	struct snapshot_info info;
	struct named *named;
	json_t *texts;

	if (request_unpack(request, "{s:o, s?b, s?b, s?b}", "snapshots", &texts, "keep_bookmark",
			   &keep_bookmark, "if_temporary", &if_temporary, "dry_run", &dry_run) ||
	    !(named = named_create(request, texts)))
		return request->err.code;

	json_t *changes = json_array();

	for (size_t i = 0; i < named->count && !code; i++) {
		struct volume *volume = named->volumes[i];

		code = snapshot_name_find(volume, named->names[i], &info, &request->err);
		if (!code && if_temporary && !info.temporary)
			continue;
		if (!code && !dry_run &&
		    !(code = snapshot_remove(volume, info.name, keep_bookmark,
					     request->server->main_loop, &request->err)))
			log_news(keep_bookmark ? "removed the data of the snapshot %s@%s"
					       : "removed the snapshot %s@%s",
				 volume->name, info.name);
		if (!code)
			json_array_append_new(
				changes, json_pack("{s:s, s:o}", "action", "remove", "name",
						   json_sprintf("%s@%s", volume->name, info.name)));
		if ((code == REFUSED_UNKNOWN || code == -ENOENT) && !keep_bookmark) {
			json_array_append_new(request->warnings, report_text(request->err.text));
			code = 0;
		}
	}
	request_put(request, "removed", json_boolean(json_array_size(changes)));
	request_put(request, "changes", changes);
	return named_free(named, code);
}
