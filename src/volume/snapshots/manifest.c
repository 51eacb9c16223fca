/* The list of a history's points, as JSON. */
#include "base/files.h"
#include "base/text.h"
#include "volume/snapshots/history.h"

#define SIZE_MAX_BYTES (INT64_C(1) << 50)

json_t *manifest_format_point(const struct point *point)
{
	const struct snapshot_info *info = &point->info;
	const struct point_plane *planes = point->planes;
	char id[UUID_STR_LEN], problem[4 * sizeof(info->problem)];

	uuid_unparse_lower(info->id, id);
	text_escape(problem, sizeof(problem), info->problem);
	return must(json_pack("{s:I, s:s, s:s, s:I, s:I, s:b, s:s, s:b, s:s, s:[bb], s:[bb]}",
			      "number", (json_int_t)point->number, "name", info->name, "id", id,
			      "created", (json_int_t)info->created_s, "size_bytes",
			      (json_int_t)info->size_bytes, "listed", point->stage == POINT_LISTED,
			      "state", snapshot_state_words[info->state], "temporary",
			      info->temporary, "problem", problem, "copied",
			      planes[PLANE_DATA].is_copied, planes[PLANE_PI].is_copied, "reflinked",
			      planes[PLANE_DATA].is_reflinked, planes[PLANE_PI].is_reflinked));
}

int manifest_save(const struct history *history, struct error *err)
{
	json_t *points = json_array();
	json_t *root = must(json_pack("{s:i, s:I, s:o}", "version", MANIFEST_VERSION, "next",
				      (json_int_t)history->next_number, "points", points));

	for_each_point (point, history)
		json_array_append_new(points, manifest_format_point(point));

	char *text = must(json_dumps(root, JSON_INDENT(1)));

	err->code = file_replace(history_path(history, NULL, "snapshots.json").text, text, err);
	free(text);
	json_decref(root);
	return err->code;
}

bool manifest_parse_point(struct point *point, json_t *entry)
{
	json_int_t number, created_s, size_bytes;
	const char *name, *id, *word, *problem;
	int listed, temporary, copied[PLANE_COUNT], reflinked[PLANE_COUNT], state;
	uuid_t uuid;

	if (json_unpack(entry, "{s:I, s:s, s:s, s:I, s:I, s:b, s:s, s:b, s:s, s:[bb], s:[bb]}",
			"number", &number, "name", &name, "id", &id, "created", &created_s,
			"size_bytes", &size_bytes, "listed", &listed, "state", &word, "temporary",
			&temporary, "problem", &problem, "copied", &copied[PLANE_DATA],
			&copied[PLANE_PI], "reflinked", &reflinked[PLANE_DATA],
			&reflinked[PLANE_PI]) ||
	    size_bytes <= 0 || size_bytes > SIZE_MAX_BYTES || size_bytes % 512 ||
	    uuid_parse(id, uuid) || strlen(name) >= SNAPSHOT_NAME_BYTES ||
	    (state = text_choice(word, snapshot_state_words, SNAPSHOT_STATE_COUNT)) < 0)
		return false;
	point->number = (uint64_t)number;
	point->info = (struct snapshot_info){ .created_s = created_s,
					      .size_bytes = (uint64_t)size_bytes,
					      .state = (enum snapshot_state)state,
					      .temporary = temporary };
	text_copy(point->info.name, sizeof(point->info.name), name);
	text_copy(point->info.problem, sizeof(point->info.problem), problem);
	uuid_copy(point->info.id, uuid);
	point->stage = listed && !temporary ? POINT_LISTED : POINT_REMOVED;
	for (int i = 0; i < PLANE_COUNT; i++) {
		point->planes[i].is_copied = copied[i];
		point->planes[i].is_reflinked = reflinked[i];
	}
	return true;
}

struct point *manifest_add_point(struct history *history, json_t *entry, json_int_t next)
{
	json_int_t number = json_integer_value(json_object_get(entry, "number"));

	if (number < (json_int_t)history->next_number || number >= next)
		return NULL;
	history->next_number = (uint64_t)number;

	struct point *point = point_create(history);

	if (manifest_parse_point(point, entry))
		return point;
	point_destroy(history, point);
	return NULL;
}

int manifest_parse(struct history *history, const char *text, size_t length, struct error *err)
{
	json_t *root = json_loadb(text, length, 0, NULL), *points = NULL;
	json_int_t version = json_integer_value(json_object_get(root, "version")), next = 0;
	bool sound = version == MANIFEST_VERSION &&
		     !json_unpack(root, "{s:I, s:o}", "next", &next, "points", &points) &&
		     json_is_array(points) && next >= 0 && next < INT64_MAX / 2;

	for (size_t i = 0; sound && i < json_array_size(points); i++)
		sound = manifest_add_point(history, json_array_get(points, i), next) != NULL;
	json_decref(root);
	history->next_number = (uint64_t)next;
	if (version > MANIFEST_VERSION)
		return error_set(err, -ENOTSUP, "it has version %lld, from a newer ferry", version);
	return sound ? 0 : error_set(err, -EBADMSG, "it is damaged");
}
