#include "auth/visibility.h"

#include <strings.h>

struct visibility *visibility_hold(struct visibility *visibility)
{
	if (visibility)
		visibility->references++;
	return visibility;
}

void visibility_drop(struct visibility *visibility)
{
	if (!visibility || --visibility->references)
		return;
	free(visibility->hosts);
	free(visibility);
}

bool visibility_equal(const struct visibility *a, const struct visibility *b)
{
	if (!a || !b)
		return a == b;
	for (size_t i = 0; a->count == b->count && i < a->count; i++)
		if (strcmp(a->hosts[i].name, b->hosts[i].name) != 0 ||
		    a->hosts[i].lun != b->hosts[i].lun ||
		    a->hosts[i].read_only != b->hosts[i].read_only)
			return false;
	return a->count == b->count;
}

bool visibility_has_kind(const struct visibility *visibility, enum access_name kind)
{
	for (size_t i = 0; visibility && i < visibility->count; i++)
		if (visibility->hosts[i].kind == kind)
			return true;
	return !visibility;
}

int visibility_number(const struct visibility *visibility, enum access_name kind, const char *host,
		      int number, bool *read_only)
{
	*read_only = false;
	for (size_t i = 0; visibility && host && i < visibility->count; i++) {
		const struct visible_host *entry = &visibility->hosts[i];

		if (entry->kind != kind ||
		    (kind == ACCESS_NQN ? strcmp : strcasecmp)(entry->name, host) != 0)
			continue;
		*read_only = entry->read_only;
		return entry->lun == VISIBLE_OWN_NUMBER ? number : entry->lun;
	}
	return visibility ? -1 : number;
}
