/* Opens a volume, builds its stack, changes it and closes it. submit.c has the way of a request. */
#include "volume/volume.h"

#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "volume/backends/file.h"
#include "volume/layers/layers.h"
#include "volume/move.h"
#include "volume/pause.h"
#include "volume/rollback.h"
#include "volume/snapshots/ops.h"
#include "volume/source.h"
#include "volume/submit.h"
#include "volume/watcher.h"

const struct source_ops *volume_source_kind(const char *text)
{
	static const struct source_ops *const named[] = { &memory_source, &null_source,
							  &ceph_source };

	for (size_t i = 0; i < ARRAY_SIZE(named); i++)
		if (strncasecmp(text, named[i]->scheme, strlen(named[i]->scheme)) == 0)
			return named[i];
	return &file_source;
}

bool volume_source_has_scheme(const char *source)
{
	return *volume_source_kind(source)->scheme;
}

void volume_set_backend(struct volume *volume, struct block_backend *backend)
{
	volume->backend = backend;
	backend->name = volume->name;
	volume->admission->below = &backend->device;
	volume->size_bytes = backend->opened_bytes;
	/* Nothing is discarded from a read-only volume, and its holes read as zeros. */
	volume->discard_zeroes = backend->discard_zeroes || volume->read_only;
}

void volume_protect(struct volume *volume, struct block_backend *pi_backend)
{
	volume->pi_backend = pi_backend;
	pi_backend->name = volume->names->of_tags;
	volume->admission->below = volume->protector =
		protection_layer_create(&volume->backend->device, &pi_backend->device,
					&volume->name, volume->protection, volume->block_size);
	volume->discard_zeroes |= !volume->read_only;
}

/* The source then puts the storage under it. */
static void build_stack(struct volume *volume)
{
	volume->admission = reservations_layer_create(NULL, volume);
	volume->quiesce =
		quiesce_layer_create(ordering_layer_create(update_layer_create(volume->admission)));
	volume->throttle = throttle_layer_create(volume->quiesce);
	volume->top = (struct block_device){ &volume_top_ops, volume->throttle };
}

void volume_rename(struct volume *volume, const char *name)
{
	struct volume_name *names = NEW(struct volume_name);

	text_copy(names->own, sizeof(names->own), name);
	snprintf(names->of_tags, sizeof(names->of_tags), "%s's tags", names->own);
	pthread_mutex_lock(&volume->source_lock);
	names->former = volume->names;
	volume->names = names;
	volume->name = names->own;
	if (volume->backend)
		volume->backend->name = names->own;
	if (volume->pi_backend)
		volume->pi_backend->name = names->of_tags;
	if (volume->source_state && volume->source->renamed)
		volume->source->renamed(volume);
	pthread_mutex_unlock(&volume->source_lock);
}

struct volume *volume_create(const struct volume_config *config)
{
	struct volume *volume = NEW(struct volume);

	volume->block_size = config->block_size;
	volume->read_only = config->read_only;
	volume->write_through = config->write_through;
	volume->source = volume_source_kind(config->source);
	volume->holds = 1;
	pthread_mutex_init(&volume->source_lock, NULL);
	pthread_rwlock_init(&volume->storage_lock, NULL);
	volume_rename(volume, config->name);
	pthread_mutex_init(&volume->lock, NULL);
	list_init(&volume->nexuses);
	list_init(&volume->views);
	list_init(&volume->atomic_spans);
	list_init(&volume->chunked_spans);
	build_stack(volume);
	return volume;
}

struct volume *volume_create_view(const struct volume *origin, const char *name)
{
	static const struct source_ops view_source = { .scheme = "" };
	struct volume_config config = { .source = "",
					.block_size = origin->block_size,
					.read_only = true };

	text_copy(config.name, sizeof(config.name), name);

	struct volume *view = volume_create(&config);

	view->source = &view_source;
	view->identity = origin->identity;
	view->geometry = origin->geometry;
	return view;
}

static int call_source(struct volume *volume, source_open_fn *call,
		       const struct volume_config *config, struct error *err)
{
	int code =
		config->protection && !volume->source->protects
			? error_set(err, -EINVAL, "only a file, a device or mem: can be protected")
			: call(volume, config->source + strlen(volume->source->scheme), config,
			       err);

	return code ? error_prefix(err, config->source) : 0;
}

int volume_open_source(struct volume *volume, const struct volume_config *config, bool only_checks,
		       struct error *err)
{
	const struct source_ops *source = volume->source;
	const struct snapshot_ops *snapshots = only_checks ? NULL : source->snapshots;
	int code = call_source(volume, only_checks && source->check ? source->check : source->open,
			       config, err);

	if (!code && snapshots && snapshots->open && snapshots->open(volume, config, err))
		code = error_prefix(err, config->source);
	return code;
}

int volume_check(const struct volume_config *config, struct error *err)
{
	struct volume *volume = volume_open_following(config, true, err);

	if (!volume)
		return err->code;
	volume_close(volume);
	return 0;
}

void volume_start_watches(struct volume *volume, struct volume_watcher *watcher)
{
	if (!watcher)
		return;
	volume->watch = volume_watch_start(watcher, volume->backend);
	volume->pi_watch = volume_watch_start(watcher, volume->pi_backend);
}

int volume_open(struct volume **out, const struct volume_config *config, struct error *err)
{
	struct volume *volume = config->offer ? volume_open_offered(config, err)
					      : volume_open_following(config, false, err);
	struct error unfinished;

	if (!volume)
		return err->code;
	if (rollback_check_whole(volume, &unfinished))
		log_line("%s: %s", volume->name, unfinished.text);
	if (!config->offer)
		volume->geometry =
			geometry_for_blocks(&volume->backend->geometry, volume->block_size);
	volume->source_identity = volume->identity;
	volume_start_watches(volume, config->watcher);
	*out = volume;
	return 0;
}

int volume_close(struct volume *volume)
{
	assert(list_empty(&volume->nexuses));
	volume_watch_stop(volume->watch);
	volume_watch_stop(volume->pi_watch);
	block_entries_close(&volume->channels);
	if (volume->snapshot_state && volume->source->snapshots->close)
		volume->source->snapshots->close(volume, volume->deleted);

	/* Nobody else may begin to serve a file that is about to be removed. */
	int lock = volume->abandoned ? backend_hold_lock(volume->backend) : -1;
	int code = block_device_close(volume->top.below);
	struct error err;

	if (volume->source->close)
		volume->source->close(volume);
	if (volume->abandoned && undo_run(&volume->undo, &err))
		log_line("%s: a refused change has left a trace: %s", volume->name, err.text);
	undo_discard(&volume->undo);
	if (lock >= 0)
		close(lock);
	for (struct volume_name *names; (names = volume->names); free(names))
		volume->names = names->former;
	volume_close_moves(volume);
	free(volume->followed_source);
	free(volume->refused_for);
	free(volume->reservations.persistent);
	free(volume->past_usage.hosts);
	free(volume->availability.portals);
	free(volume);
	return code;
}

void volume_release(struct volume *volume)
{
	if (--volume->holds == 0)
		loop_post(volume->released_loop, volume->released);
}

void volume_disown(struct volume *volume, struct loop *loop, struct task *released)
{
	volume->released_loop = loop;
	volume->released = released;
	snapshot_views_revoke(volume, NULL);
	volume_disown_moves(volume);
	volume_release(volume);
}

void volume_set_limits(struct volume *volume, uint64_t requests_per_s, uint64_t bytes_per_s)
{
	throttle_set_limits(volume->throttle, requests_per_s, bytes_per_s);
}

void volume_quiesce(struct volume *volume, struct loop *loop, struct task *done)
{
	quiesce_set(volume->quiesce, true, loop, done);
}

void volume_resume(struct volume *volume, struct loop *loop, struct task *done)
{
	quiesce_set(volume->quiesce, false, loop, done);
}

int volume_insert_layer(struct volume *volume, struct block_device *layer)
{
	assert(quiesce_is_paused(volume->quiesce) && !layer->below);
	if (block_device_context_bytes(&volume->top) + block_device_context_bytes(layer) >
	    BLOCK_IO_CONTEXT_BYTES)
		return -E2BIG;
	layer->below = volume->admission->below;
	volume->admission->below = layer;
	return 0;
}

/* The pointer that leads to `device` in the stack. */
static struct block_device **link_to(struct volume *volume, const struct block_device *device)
{
	struct block_device **link = &volume->admission->below;

	assert(!volume->channels || quiesce_is_paused(volume->quiesce));
	while (*link && *link != device)
		link = &(*link)->below;
	if (!*link)
		link = protection_store_link(volume->protector);
	while (*link != device)
		link = &(*link)->below;
	return link;
}

void volume_insert_in_plane(struct volume *volume, enum plane plane, struct block_device *layer)
{
	layer->below = &volume_backend(volume, plane)->device;
	*link_to(volume, layer->below) = layer;
}

void volume_remove_layer(struct volume *volume, struct block_device *layer)
{
	*link_to(volume, layer) = layer->below;
	layer->below = NULL;
}

struct block_backend *volume_replace_backend(struct volume *volume, enum plane plane,
					     struct block_backend *backend)
{
	struct block_backend *former = volume_backend(volume, plane);

	backend->name = former->name;
	*link_to(volume, &former->device) = &backend->device;
	if (plane == PLANE_DATA)
		volume->backend = backend;
	else
		volume->pi_backend = backend;
	return former;
}

void volume_zero_discards(struct volume *volume, bool wanted)
{
	if (wanted && !volume->zeroing) {
		volume->zeroing = zeroing_layer_create();
		volume_insert_in_plane(volume, PLANE_DATA, volume->zeroing);
	} else if (!wanted && volume->zeroing) {
		volume_remove_layer(volume, volume->zeroing);
		block_device_close(volume->zeroing);
		volume->zeroing = NULL;
	}
}

bool volume_flush_failed(const struct volume *volume)
{
	return volume->backend->flush_failed ||
	       (volume->pi_backend && volume->pi_backend->flush_failed);
}

int64_t volume_used_bytes(const struct volume *volume)
{
	int64_t of_data = volume->backend->used_bytes;
	int64_t of_pi = volume->pi_backend ? volume->pi_backend->used_bytes : 0;

	return of_data < 0 || of_pi < 0 ? -1 : of_data + of_pi;
}

bool volume_file_numbers(const struct volume *volume, uint64_t *device_number, uint64_t *inode)
{
	const struct file_backend *file = file_behind(volume->backend);

	*device_number = file ? file->watch.device_number : 0;
	*inode = file ? file->watch.inode : 0;
	return file;
}

enum backing_state volume_backing_state(const struct volume *volume)
{
	enum backing_state of_data = volume->backend->state;
	enum backing_state of_pi = volume->pi_backend ? volume->pi_backend->state : BACKING_OK;

	return MAX(of_data, of_pi);
}

bool volume_zero_erases(const struct volume *volume)
{
	const struct block_backend *backend = volume->backend;

	return !volume->snapshot_counts[SNAPSHOT_READY] && volume->claim != volume_claim_of_move &&
	       backend->zero_erases && backend->zero_erases();
}

/* With protection, a write changes two devices. */
bool volume_writes_atomically(const struct volume *volume)
{
	return volume->backend->writes_atomically && !volume->protection;
}
