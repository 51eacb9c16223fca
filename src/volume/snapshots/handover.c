/*
 * A history in an upgrade. The next server takes what this one has in memory, with its descriptors,
 * so the folder is neither read nor written, and its lock is never let go.
 *
 * While the volume is claimed, points can only be lost and bitmaps only gain bits. So the offer has
 * everything, and hosts wait only for what has changed since.
 */
#include "base/text.h"
#include "volume/handover_ops.h"
#include "volume/snapshots/history.h"

#define SEAL_LAYOUT "[IIIIIII]"

static struct history *history_of(const struct volume *volume)
{
	return volume->snapshot_state;
}

/* It rises whenever something that a point's entry says has changed. */
static unsigned count_losses(const struct history *history)
{
	unsigned count = 0;

	for_each_point (point, history) {
		count += !point_has_data(point) + !point->has_bitmap;
		for (int i = 0; i < PLANE_COUNT; i++)
			count += !point->planes[i].is_copied + !point->planes[i].is_reflinked;
	}
	return count;
}

static json_t *save_points(const struct history *history)
{
	json_t *points = must(json_array());

	for_each_point (point, history) {
		json_t *entry = manifest_format_point(point);

		json_object_set_new(entry, "has_bitmap", json_boolean(point->has_bitmap));
		json_array_append_new(points, entry);
	}
	return points;
}

/* A temporary snapshot goes with its client's connection, which no upgrade carries. */
static int refuse_temporaries(const struct history *history, struct error *err)
{
	for_each_point (point, history)
		if (point->stage != POINT_REMOVED && point->info.temporary)
			return error_set(err, -EBUSY,
					 "it has a temporary snapshot, '%s'; remove that first",
					 point->info.name);
	return 0;
}

/* The caller holds either lock. With `only_news`, it is NULL if no segment has gained a chunk. */
static json_t *save_segments(struct history *history, bool only_news, struct handover *handover)
{
	json_t *segments = only_news ? NULL : must(json_array());

	for_each_point (point, history) {
		for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
			struct segment *segment = point->planes[plane].segment;

			if (!segment || (!atomic_exchange(&segment->has_news, false) && only_news))
				continue;
			segments = segments ? segments : must(json_array());
			json_array_append_new(
				segments,
				must(json_pack(
					"{sI ss so* so*}", "point", (json_int_t)point->number,
					"plane", segment_suffixes[plane], "fd",
					only_news ? NULL : handover_put_fd(handover, segment->fd),
					"kept",
					bitmap_hand_over(segment->kept, only_news, handover))));
		}
	}
	return segments;
}

static json_t *offer_tracker(struct tracker *tracker, struct handover *handover)
{
	if (!tracker->point)
		return NULL;
	return must(json_pack("{sI so* si so*}", "point", (json_int_t)tracker->point->number, "fd",
			      tracker->fd < 0 ? NULL : handover_put_fd(handover, tracker->fd),
			      "region_shift", (int)tracker->region_shift, "changed",
			      bitmap_hand_over(tracker->changed, false, handover)));
}

static json_t *offer(struct volume *volume, struct handover *handover, struct error *err)
{
	struct history *history = history_of(volume);
	json_t *offered =
		must(json_pack("{so*}", "folder", handover_put_text(handover, history->folder)));

	history_lock(history);

	int code = refuse_temporaries(history, err);
	bool is_attached = !code && history->seal_fd >= 0;

	if (is_attached) {
		history->is_offered = true;
		history->offered_losses = count_losses(history);
		json_object_update_new(offered,
				       must(json_pack("{so sI so sb sb}", "seal_fd",
						      handover_put_fd(handover, history->seal_fd),
						      "next", (json_int_t)history->next_number,
						      "points", save_points(history), "tracks",
						      history->dirty_bitmap != NULL, "copies",
						      history->copiers[PLANE_DATA] != NULL)));
	}
	history_unlock(history);
	if (code) {
		json_decref(offered);
		return NULL;
	}
	if (!is_attached)
		return offered;
	/* Hosts' writes need the other lock, and large bitmaps take long. */
	pthread_rwlock_rdlock(&history->chain_lock);
	json_object_update_new(
		offered,
		must(json_pack("{so so*}", "segments", save_segments(history, false, handover),
			       "tracker", offer_tracker(&history->tracker, handover))));
	pthread_rwlock_unlock(&history->chain_lock);
	return offered;
}

static struct point *point_numbered(const struct history *history, json_int_t number)
{
	for_each_point (point, history)
		if (point->number == (uint64_t)number)
			return point;
	return NULL;
}

static bool load_segment(struct history *history, json_t *saved, struct handover *handover)
{
	json_t *fd = NULL, *kept = NULL;
	json_int_t number;
	const char *suffix;

	if (json_unpack(saved, "{sI ss s?o s?o}", "point", &number, "plane", &suffix, "fd", &fd,
			"kept", &kept))
		return false;

	struct point *point = point_numbered(history, number);
	int plane = text_choice(suffix, segment_suffixes, PLANE_COUNT);

	if (!point || plane < 0)
		return false;

	struct segment **segment = &point->planes[plane].segment;

	if (fd && !*segment)
		*segment = segment_create(handover_take_fd(handover, fd),
					  plane_bytes(history, point, plane));
	return *segment && (*segment)->fd >= 0 &&
	       bitmap_take_over((*segment)->kept, kept, handover);
}

static bool load_segments(struct history *history, const json_t *saved, struct handover *handover)
{
	for (size_t i = 0; i < json_array_size(saved); i++)
		if (!load_segment(history, json_array_get(saved, i), handover))
			return false;
	return true;
}

static bool load_tracker(struct history *history, json_t *offered, struct handover *handover)
{
	json_t *fd = NULL, *changed = NULL;
	struct tracker *tracker = &history->tracker;
	struct point *point;
	json_int_t number;
	int shift;

	if (json_unpack(offered, "{sI s?o si s?o}", "point", &number, "fd", &fd, "region_shift",
			&shift, "changed", &changed) ||
	    !(point = point_numbered(history, number)) || shift < 0 || shift >= 48)
		return false;
	changes_start_tracker(tracker, point, (unsigned)shift);
	tracker->fd = fd ? handover_take_fd(handover, fd) : -1;
	return (tracker->fd >= 0 || !point->has_bitmap) &&
	       bitmap_take_over(tracker->changed, changed, handover);
}

static bool load_points(struct history *history, const json_t *saved, json_int_t next)
{
	for (size_t i = 0; i < json_array_size(saved); i++) {
		json_t *entry = json_array_get(saved, i);
		struct point *point = manifest_add_point(history, entry, next);

		if (!point)
			return false;
		point->has_bitmap = json_is_true(json_object_get(entry, "has_bitmap"));
	}
	history->next_number = (uint64_t)next;
	return true;
}

static bool load_offer(struct history *history, json_t *offered, struct handover *handover)
{
	json_t *seal_fd, *points, *segments, *tracker = NULL;
	int tracks, copies;
	json_int_t next;

	if (json_unpack(offered, "{so sI so sb sb so s?o}", "seal_fd", &seal_fd, "next", &next,
			"points", &points, "tracks", &tracks, "copies", &copies, "segments",
			&segments, "tracker", &tracker) ||
	    !history->folder || next < 0 ||
	    (history->seal_fd = handover_take_fd(handover, seal_fd)) < 0 ||
	    !load_points(history, points, next) || !load_segments(history, segments, handover) ||
	    (tracker ? !load_tracker(history, tracker, handover) : tracks))
		return false;
	history_set_layers(history, copies, tracks);
	return true;
}

static int open_offered(struct volume *volume, const struct volume_config *config,
			const json_t *offered, struct error *err)
{
	const char *folder = handover_text(config->handover, json_object_get(offered, "folder"));
	struct history *history = volume->snapshot_state = history_create(volume, config);
	bool is_valid = json_is_object(offered);

	history_lock(history);
	if (folder) {
		free(history->folder);
		history->folder = must(strdup(folder));
	}
	if (json_object_get(offered, "seal_fd"))
		is_valid = load_offer(history, (json_t *)offered, config->handover);
	/* A copier may know of fewer safe chunks than there are, so the news need not reach it. */
	for (enum plane plane = 0; plane < PLANE_COUNT && is_valid; plane++)
		history_aim_copier(history, plane);
	history_unlock(history);
	return is_valid ? 0 : handover_refuse("its snapshots", err);
}

/* Only a worker that lists or opens snapshots can be at work, since the volume is quiesced. */
static bool settle(struct volume *volume)
{
	struct history *history = history_of(volume);

	if (history->is_frozen)
		return true;
	if (pthread_mutex_trylock(&history->lock))
		return false;
	history->is_frozen = true;
	pthread_mutex_unlock(&history->lock);
	return true;
}

static json_t *save(struct volume *volume, struct handover *handover)
{
	struct history *history = history_of(volume);
	struct tracker *tracker = &history->tracker;

	if (history->seal_fd < 0)
		return NULL;
	return must(json_pack(
		"{s" SEAL_LAYOUT " so* so* so* so* so* so*}", "seal",
		(json_int_t)history->stamp.epoch, (json_int_t)history->stamp.progress,
		(json_int_t)history->stamp.size_bytes, (json_int_t)history->lease_end_ns,
		(json_int_t)history->covered_until_ns, (json_int_t)tracker->renew_ns,
		(json_int_t)tracker->lease_ns, "unrecorded",
		history->has_unrecorded ? json_true() : NULL, "unsynced",
		history->has_unsynced ? json_true() : NULL, "points",
		count_losses(history) == history->offered_losses ? NULL : save_points(history),
		"segments", save_segments(history, true, handover), "changed",
		tracker->point ? bitmap_hand_over(tracker->changed, true, handover) : NULL,
		"intents",
		tracker->point ? bitmap_hand_over(tracker->intents, false, handover) : NULL));
}

static bool load_seal(struct history *history, json_t *saved)
{
	json_int_t epoch, progress, size_bytes, lease_end_ns, covered_until_ns, renew_ns, lease_ns;

	if (json_unpack(saved, SEAL_LAYOUT, &epoch, &progress, &size_bytes, &lease_end_ns,
			&covered_until_ns, &renew_ns, &lease_ns))
		return false;
	history->stamp = (struct file_stamp){ history->volume->is_device, (uint64_t)epoch,
					      (uint64_t)progress, (uint64_t)size_bytes };
	history->lease_end_ns = (uint64_t)lease_end_ns;
	history->covered_until_ns = (uint64_t)covered_until_ns;
	history->tracker.renew_ns = (uint64_t)renew_ns;
	history->tracker.lease_ns = (uint64_t)lease_ns;
	return true;
}

static bool load_losses(struct history *history, const json_t *saved)
{
	size_t index = 0;

	for_each_point (point, history) {
		json_t *entry = json_array_get(saved, index++);
		uint64_t number = point->number, size_bytes = point->info.size_bytes;

		if (!manifest_parse_point(point, entry) || point->number != number ||
		    point->info.size_bytes != size_bytes)
			return false;
		point->has_bitmap &= json_is_true(json_object_get(entry, "has_bitmap"));
	}
	return true;
}

/* Drops the segments that have been deleted since the offer, and checks that none is missing. */
static bool match_segments(struct history *history, enum plane plane)
{
	for_each_point (point, history) {
		struct point_plane *own = &point->planes[plane];

		if (point_needs_copies(point, plane) && !own->segment)
			return false;
		if (own->is_copied)
			continue;
		segment_close(own->segment);
		own->segment = NULL;
	}
	return true;
}

static bool load_news(struct history *history, const json_t *saved, struct handover *handover)
{
	const json_t *points = json_object_get(saved, "points");
	struct tracker *tracker = &history->tracker;

	history->has_unrecorded = json_is_true(json_object_get(saved, "unrecorded"));
	history->has_unsynced = json_is_true(json_object_get(saved, "unsynced"));
	return load_seal(history, json_object_get(saved, "seal")) &&
	       (!points || load_losses(history, points)) &&
	       load_segments(history, json_object_get(saved, "segments"), handover) &&
	       match_segments(history, PLANE_DATA) && match_segments(history, PLANE_PI) &&
	       (!tracker->point ||
		(bitmap_take_over(tracker->changed, json_object_get(saved, "changed"), handover) &&
		 bitmap_take_over(tracker->intents, json_object_get(saved, "intents"), handover)));
}

static int load(struct volume *volume, const json_t *saved, struct handover *handover,
		struct error *err)
{
	struct history *history = history_of(volume);

	history_lock(history);

	bool is_valid = history->seal_fd < 0 ? !saved : load_news(history, saved, handover);

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		if (history->copiers[plane] && !copies_target(history, plane))
			copier_rest(history->copiers[plane]);
	history_unlock(history);
	return is_valid ? 0 : handover_refuse("its snapshots", err);
}

/* Nobody keeps the lock of a frozen history for long. */
static void retain(struct volume *volume)
{
	struct history *history = history_of(volume);

	history->is_offered = false;
	if (!history->is_frozen)
		return;
	pthread_mutex_lock(&history->lock);
	history->is_frozen = false;
	pthread_cond_broadcast(&history->thawed);
	pthread_mutex_unlock(&history->lock);
}

const struct volume_handover_ops history_handover_ops = { .offer = offer,
							  .open = open_offered,
							  .settle = settle,
							  .save = save,
							  .load = load,
							  .retain = retain };
