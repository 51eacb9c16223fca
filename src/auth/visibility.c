#include "auth/visibility.h"

#include <strings.h>

#include "auth/access.h"
#include "base/text.h"

static struct access_pattern pattern_of(const struct visible_host *entry)
{
	return (struct access_pattern){ .type = ACCESS_NAME,
					.kind = entry->kind,
					.name = entry->name };
}

/* The array moves as it grows, so the index's values are places in it. */
static const struct visible_host *find(const struct visibility *visibility, enum access_name kind,
				       const char *name)
{
	const void *place;

	return access_index_find(&visibility->index, NULL, kind, name, &place)
		       ? &visibility->hosts[(uintptr_t)place]
		       : NULL;
}

struct visibility *visibility_create(void)
{
	return visibility_hold(NEW(struct visibility));
}

int visibility_add(struct visibility *visibility, const char *who, int lun, bool read_only,
		   struct error *err)
{
	struct visible_host entry = { .lun = lun, .read_only = read_only };

	if (!text_trim(entry.name, sizeof(entry.name), who))
		return error_set(err, -EINVAL, "a host's name has at most %d bytes",
				 VISIBLE_HOST_BYTES - 1);
	entry.kind = access_name_kind(entry.name);
	if (entry.kind == ACCESS_NAMELESS)
		return error_set(err, -EINVAL,
				 "'%s' is not a host's NQN or IQN; addresses belong in 'allow'",
				 entry.name);
	if (entry.kind == ACCESS_IQN && strpbrk(entry.name, ", "))
		return error_set(err, -EINVAL, "'%s' names several hosts; give each on its own",
				 entry.name);
	if (entry.kind == ACCESS_NQN && lun != VISIBLE_OWN_NUMBER)
		return error_set(err, -EINVAL,
				 "%s cannot have a 'lun': a namespace has one ID for all hosts",
				 entry.name);
	if (find(visibility, entry.kind, entry.name))
		return error_set(err, -EINVAL, "%s is given twice", entry.name);
	visibility->hosts =
		must(reallocarray(visibility->hosts, visibility->count + 1, sizeof(entry)));
	visibility->hosts[visibility->count] = entry;
	// NOLINTNEXTLINE(performance-no-int-to-ptr): it is never used as a pointer.
	access_index_add(&visibility->index, pattern_of(&entry), (void *)visibility->count++);
	return 0;
}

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
	for (size_t i = 0; i < visibility->count; i++)
		access_index_remove(&visibility->index, pattern_of(&visibility->hosts[i]));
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
	return !visibility || visibility->index.name_counts[kind];
}

static int number_for(const struct visible_host *entry, int own_number)
{
	return entry->lun == VISIBLE_OWN_NUMBER ? own_number : entry->lun;
}

int visibility_number(const struct visibility *visibility, enum access_name kind, const char *host,
		      int number, bool *read_only)
{
	const struct visible_host *entry = visibility && host ? find(visibility, kind, host) : NULL;

	*read_only = entry && entry->read_only;
	if (!visibility)
		return number;
	return entry ? number_for(entry, number) : -1;
}

/* A host's use of a LUN for a volume. */
struct lun_use {
	const char *host; /* Empty for every host. */
	int lun;
	unsigned volume;
};

static int compare_uses(const void *left, const void *right)
{
	const struct lun_use *a = left, *b = right;
	int order = a->lun != b->lun ? a->lun - b->lun : strcasecmp(a->host, b->host);

	return order ? order : (int)a->volume - (int)b->volume;
}

/* By LUN and then by host, so that two which collide are neighbours. The caller frees them. */
static struct lun_use *sorted_uses(const struct visible_volume *volumes, size_t count, size_t *used)
{
	size_t most = count;

	for (size_t i = 0; i < count; i++)
		most += volumes[i].visibility ? volumes[i].visibility->count : 0;

	struct lun_use *uses = NEW_ARRAY(struct lun_use, most);

	*used = 0;
	for (unsigned i = 0; i < count; i++) {
		const struct visibility *visibility = volumes[i].visibility;

		if (!visibility)
			uses[(*used)++] = (struct lun_use){ "", volumes[i].number, i };
		for (size_t j = 0; visibility && j < visibility->count; j++) {
			const struct visible_host *entry = &visibility->hosts[j];

			if (entry->kind == ACCESS_IQN)
				uses[(*used)++] =
					(struct lun_use){ entry->name,
							  number_for(entry, volumes[i].number), i };
		}
	}
	if (*used)
		qsort(uses, *used, sizeof(*uses), compare_uses);
	return uses;
}

int visibility_check_numbers(const struct visible_volume *volumes, size_t count, size_t *culprit,
			     struct error *err)
{
	size_t used;
	struct lun_use *uses = sorted_uses(volumes, count, &used);
	int code = 0;

	for (size_t i = 1; i < used && !code; i++) {
		const struct lun_use *a = &uses[i - 1], *b = &uses[i];

		if (a->lun != b->lun || (*a->host && strcasecmp(a->host, b->host) != 0))
			continue;
		*culprit = MAX(a->volume, b->volume);
		code = error_set(err, -EINVAL,
				 "%s would see both '%s' and '%s' as LUN %d; give one of them "
				 "another 'lun'",
				 *b->host ? b->host : "every host",
				 volumes[MIN(a->volume, b->volume)].name, volumes[*culprit].name,
				 a->lun);
	}
	free(uses);
	return code;
}
