#include "server/snapshot_names.h"

#include "base/text.h"
#include "server/names.h"
#include "server/refusals.h"

char *snapshot_name_parse(const char *text, char name[SNAPSHOT_NAME_BYTES], struct error *err)
{
	const char *at = strrchr(text, '@');

	if (!at || at == text) {
		error_format(err, -EINVAL, "'%.200s' names no snapshot; write it as NAME@SNAP",
			     text);
		return NULL;
	}
	if (!text_trim(name, SNAPSHOT_NAME_BYTES, at + 1) || !*name || !text_is_clean(name) ||
	    strchr(name, '/')) {
		error_format(err, -EINVAL,
			     "'%.200s': a snapshot's name has 1 to %d bytes of text, without a /",
			     text, SNAPSHOT_NAME_BYTES - 1);
		return NULL;
	}
	return must(strndup(text, (size_t)(at - text)));
}

bool snapshot_name_is(const char *listed, const char *typed)
{
	const char *at = listed ? strrchr(listed, '@') : NULL, *typed_at = strrchr(typed, '@');
	char name[VOLUME_NAME_BYTES];

	if (!at || !typed_at)
		return false;
	name_make(name, typed, (size_t)(typed_at - typed));
	return strlen(name) == (size_t)(at - listed) && strncmp(name, listed, strlen(name)) == 0 &&
	       name_spelling(at + 1, strlen(at + 1)) ==
		       name_spelling(typed_at + 1, strlen(typed_at + 1));
}

struct volume *snapshot_name_split(struct server *server, const char *text,
				   char name[SNAPSHOT_NAME_BYTES], struct error *err)
{
	char *volume_name = snapshot_name_parse(text, name, err);
	struct volume *volume = volume_name ? served_hold(server, volume_name, err) : NULL;

	free(volume_name);
	return volume;
}

int snapshot_name_find(struct volume *volume, const char *typed, struct snapshot_info *found,
		       struct error *err)
{
	uint64_t spelling = name_spelling(typed, strlen(typed));
	struct nearest_name search = { .typed = typed };
	const struct snapshot_info *match = NULL;
	struct snapshot_info *list;
	size_t count;

	if (snapshots_list(volume, &list, &count, err))
		return err->code;
	for (size_t i = 0; i < count; i++) {
		const struct snapshot_info *each = &list[i];

		if (!strcmp(each->name, typed) ||
		    (!match && name_spelling(each->name, strlen(each->name)) == spelling))
			match = each;
		nearest_name_offer(&search, each->name);
	}
	if (match)
		*found = *match;
	else if (search.nearest)
		error_format(err, REFUSED_UNKNOWN,
			     "%s has no snapshot '%.200s'; the nearest is '%s'", volume->name,
			     typed, search.nearest);
	else
		error_format(err, REFUSED_UNKNOWN, "%s has no snapshots", volume->name);
	free(list);
	return match ? 0 : REFUSED_UNKNOWN;
}
