/* What all ways of keeping snapshots share: names, turns, the pause, and views. */
#include <stdio.h>

#include "base/sys.h"
#include "base/text.h"
#include "volume/pause.h"
#include "volume/rollback.h"
#include "volume/snapshots/ops.h"
#include "volume/source.h"

const char *const snapshot_state_words[SNAPSHOT_STATE_COUNT] = { "ready", "bookmark", "lost" };

static const struct snapshot_ops *ops_of(const struct volume *volume)
{
	return volume->source->snapshots;
}

const struct volume_handover_ops *snapshots_handover(const struct volume *volume)
{
	return ops_of(volume) ? ops_of(volume)->handover : NULL;
}

static int named(const struct volume *volume, int code, struct error *err)
{
	return code ? error_prefix(err, volume->name) : 0;
}

int snapshots_list(struct volume *volume, struct snapshot_info **list, size_t *count,
		   struct error *err)
{
	*list = NULL;
	*count = 0;
	pthread_rwlock_rdlock(&volume->storage_lock);

	int code = ops_of(volume) ? ops_of(volume)->list(volume, list, count, err) : 0;

	pthread_rwlock_unlock(&volume->storage_lock);
	return named(volume, code, err);
}

/* Returns its place in the list; or -ENOENT, with the length of the list in `*count`. */
static int find(struct volume *volume, const char *name, struct snapshot_info *found, size_t *count,
		struct error *err)
{
	struct snapshot_info *list;
	int place = -1;

	if (snapshots_list(volume, &list, count, err))
		return err->code;
	for (size_t i = 0; i < *count; i++)
		if (strcmp(list[i].name, name) == 0)
			*found = list[place = (int)i];
	free(list);
	return place >= 0 ? place
			  : error_set(err, -ENOENT, "%s has no snapshot '%s'", volume->name, name);
}

static int describe_new(struct volume *volume, const char *name, struct snapshot_info *wanted,
			struct error *err)
{
	size_t count;
	int place = find(volume, name, wanted, &count, err);

	if (place >= 0)
		return error_set(err, -EEXIST,
				 "%s@%s exists; choose another name, or remove that one",
				 volume->name, name);
	if (place != -ENOENT)
		return place;
	if (rollback_check_whole(volume, err))
		return error_prefix(err, volume->name);
	if (count >= SNAPSHOTS_MAX)
		return error_set(err, -EMLINK, "%s has the most snapshots, %d; remove one first",
				 volume->name, SNAPSHOTS_MAX);
	if (!ops_of(volume))
		return error_set(err, -ENOTSUP, "%s cannot have snapshots", volume->name);
	text_copy(wanted->name, sizeof(wanted->name), name);
	identity_random_uuid(wanted->id);
	wanted->size_bytes = volume->size_bytes;
	wanted->created_s = (int64_t)(sys->wall_ns() / NS_PER_S);
	return 0;
}

static int cut_all(struct volume *const *volumes, const struct snapshot_info *wanted, size_t count,
		   struct loop *loop, struct error *err)
{
	int code = volumes_pause(volumes, count, loop, err);

	if (code)
		return code;
	for (size_t i = 0; i < count && !code; i++)
		code = named(volumes[i], ops_of(volumes[i])->cut(volumes[i], &wanted[i], err), err);
	volumes_resume(volumes, count, loop);
	return code;
}

static int take_claimed(struct volume *const *volumes, const char *const *names, size_t count,
			bool temporary, struct loop *loop, struct error *err)
{
	struct snapshot_info *wanted = NEW_ARRAY(struct snapshot_info, count);
	size_t prepared = 0;
	int code = 0;

	for (size_t i = 0; i < count && !code; i++) {
		code = describe_new(volumes[i], names[i], &wanted[i], err);
		wanted[i].temporary = temporary;
	}
	for (; prepared < count && !code; prepared++) {
		struct volume *volume = volumes[prepared];

		code = named(volume, ops_of(volume)->prepare(volume, &wanted[prepared], err), err);
	}
	if (!code)
		code = cut_all(volumes, wanted, count, loop, err);
	for (size_t i = 0; i < count && !code; i++)
		code = named(volumes[i], ops_of(volumes[i])->finish(volumes[i], &wanted[i], err),
			     err);
	for (size_t i = 0; i < prepared && code; i++)
		ops_of(volumes[i])->abandon(volumes[i], &wanted[i], loop);
	free(wanted);
	return code;
}

static int by_address(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct volume *));
}

int snapshots_take(struct volume *const *volumes, const char *const *names, size_t count,
		   bool temporary, struct loop *loop, struct error *err)
{
	struct volume **sorted = NEW_ARRAY(struct volume *, count);
	size_t claimed = 0;

	/* Two calls claim the volumes that they share in the same order. */
	memcpy(sorted, volumes, count * sizeof(struct volume *));
	qsort(sorted, count, sizeof(struct volume *), by_address);
	while (claimed < count && !volume_claim(sorted[claimed], "a snapshot is being taken", err))
		claimed++;

	int code = claimed < count ? error_prefix(err, sorted[claimed]->name)
				   : take_claimed(volumes, names, count, temporary, loop, err);

	while (claimed)
		volume_unclaim(sorted[--claimed]);
	free(sorted);
	return code;
}

int snapshot_remove(struct volume *volume, const char *name, bool keep_bookmark, struct loop *loop,
		    struct error *err)
{
	struct snapshot_info found;
	size_t count;

	if (volume_claim(volume, "a snapshot is being removed", err))
		return error_prefix(err, volume->name);

	int code = find(volume, name, &found, &count, err);
	char needed[SNAPSHOT_NAME_BYTES];

	if (code >= 0 && rollback_is_unfinished(volume, needed) && strcmp(needed, name) == 0)
		code = named(volume, rollback_check_whole(volume, err), err);
	if (code >= 0) {
		snapshot_views_revoke(volume, name);
		code = named(volume,
			     ops_of(volume)->remove(volume, &found, keep_bookmark, loop, err), err);
		snapshot_views_revoke(volume, name); /* One may have opened meanwhile. */
	}
	volume_unclaim(volume);
	return code;
}

int snapshot_changes(struct volume *volume, const char *from, const char *to,
		     struct bitmap **changed, struct error *err)
{
	struct snapshot_info ends[2] = { [1].size_bytes = volume->size_bytes };
	size_t count;
	int from_place = find(volume, from, &ends[0], &count, err);
	int to_place = from_place < 0 ? from_place
		       : to	      ? find(volume, to, &ends[1], &count, err)
				      : INT32_MAX;

	if (to_place < 0)
		return to_place;

	const struct snapshot_info *earlier = &ends[from_place > to_place];
	const struct snapshot_info *later = to ? &ends[from_place <= to_place] : NULL;
	struct bitmap *map = bitmap_create(chunks_in(ends[1].size_bytes));

	if (ends[0].size_bytes != ends[1].size_bytes)
		bitmap_set(map, earlier->size_bytes / CHUNK_BYTES, map->count);
	pthread_rwlock_rdlock(&volume->storage_lock);

	int code = !ops_of(volume) ? error_set(err, -ENOENT, "a snapshot has just gone")
		   : from_place != to_place
			   ? ops_of(volume)->changes(volume, earlier, later, map, err)
			   : 0;

	pthread_rwlock_unlock(&volume->storage_lock);
	if (code) {
		free(map);
		return error_prefix(err, volume->name);
	}
	*changed = map;
	return 0;
}

static int check_readable(const struct snapshot_view *view, struct error *err)
{
	const struct snapshot_info *info = &view->info;

	if (info->state == SNAPSHOT_LOST)
		return error_set(err, -ESTALE, "%s@%s is lost: %s", view->origin->name, info->name,
				 info->problem);
	if (info->state == SNAPSHOT_BOOKMARK)
		return error_set(err, -ENODATA, "%s@%s is only a bookmark, and has no data",
				 view->origin->name, info->name);
	return 0;
}

static int enlist(struct snapshot_view *view, struct error *err)
{
	struct volume *origin = view->origin;

	pthread_mutex_lock(&origin->lock);

	const char *refusal = origin->refuses_views;

	if (!refusal)
		list_append(&origin->views, &view->link);
	pthread_mutex_unlock(&origin->lock);
	return refusal ? error_set(err, -EBUSY, "%s: %s", origin->name, refusal) : 0;
}

int snapshot_view_open(struct snapshot_view *view, struct volume *origin, const char *name,
		       struct error *err)
{
	char label[VOLUME_NAME_BYTES + SNAPSHOT_NAME_BYTES];
	size_t count;

	view->origin = origin;
	if (find(origin, name, &view->info, &count, err) < 0 || check_readable(view, err) ||
	    enlist(view, err))
		return err->code;
	volume_hold(origin);
	snprintf(label, sizeof(label), "%s@%s", origin->name, name);
	view->volume = volume_create_view(origin, label);
	if (ops_of(origin)->open_view(origin, &view->info, view->volume, err) == 0)
		return 0;
	snapshot_view_close(view);
	return error_prefix(err, label);
}

int snapshot_view_verify(const struct snapshot_view *view, struct error *err)
{
	struct snapshot_view now = { .origin = view->origin };
	size_t count;

	if (find(view->origin, view->info.name, &now.info, &count, err) < 0 ||
	    check_readable(&now, err))
		return err->code;
	return uuid_compare(now.info.id, view->info.id) != 0
		       ? error_set(err, -ESTALE, "'%s' has been replaced", view->info.name)
		       : 0;
}

void snapshot_view_close(struct snapshot_view *view)
{
	volume_close(view->volume);
	view->volume = NULL;
	pthread_mutex_lock(&view->origin->lock);
	list_remove(&view->link);
	pthread_mutex_unlock(&view->origin->lock);
	volume_release(view->origin);
}

void snapshot_views_revoke(struct volume *origin, const char *name)
{
	pthread_mutex_lock(&origin->lock);
	if (!name)
		origin->refuses_views = "it is being closed";
	list_for_each (view, &origin->views, struct snapshot_view, link) {
		if (name && strcmp(view->info.name, name) != 0)
			continue;
		view->is_revoked = true;
		if (view->revoked)
			loop_post(view->loop, view->revoked);
	}
	pthread_mutex_unlock(&origin->lock);
}
