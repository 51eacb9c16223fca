#include "volume/storage_health.h"

#include "volume/backends/file.h"

#define PLANE_LAYOUT "{ss sb si}"

static const char *const plane_keys[PLANE_COUNT] = { "data", "tags" };

json_t *storage_health_save(struct volume *volume)
{
	json_t *saved = NULL;

	for (enum plane plane = 0; plane < PLANE_COUNT && volume_backend(volume, plane); plane++) {
		struct block_backend *backend = volume_backend(volume, plane);
		struct file_backend *file = file_behind(backend);
		/* Only this server's canary has seen a cut from before the next one mapped its own.
		 */
		enum backing_state state = file ? file_glance(file) : backend->state;

		if (state == BACKING_OK && !backend->flush_failed)
			continue;
		saved = saved ? saved : must(json_object());
		json_object_set_new(saved, plane_keys[plane],
				    json_pack(PLANE_LAYOUT, "state",
					      backing_state_texts[state].word, "flush_failed",
					      (int)backend->flush_failed, "sync_errno",
					      file ? -file->sync_failure : 0));
	}
	return saved;
}

static bool load_plane(struct block_backend *backend, json_t *saved)
{
	struct file_backend *file = file_behind(backend);
	int flush_failed, sync_errno;
	uint8_t state = 0;
	const char *word;

	if (!backend ||
	    json_unpack(saved, PLANE_LAYOUT, "state", &word, "flush_failed", &flush_failed,
			"sync_errno", &sync_errno) ||
	    sync_errno < 0)
		return false;
	while (strcmp(word, backing_state_texts[state].word) != 0)
		if (++state == BACKING_STATE_COUNT)
			return false;
	/* The old server has logged it. The watcher may be inspecting the file meanwhile. */
	for (uint8_t own = backend->state;
	     own < state && !atomic_compare_exchange_weak(&backend->state, &own, state);)
		continue;
	if (flush_failed)
		backend->flush_failed = true;
	if (file && sync_errno)
		file->sync_failure = -sync_errno;
	return true;
}

bool storage_health_load(struct volume *volume, const json_t *saved)
{
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		json_t *own = json_object_get(saved, plane_keys[plane]);

		if (own && !load_plane(volume_backend(volume, plane), own))
			return false;
	}
	return !saved || json_is_object(saved);
}
