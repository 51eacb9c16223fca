/* Changes to an open volume, split into a part that may block or fail and a part that does not. */
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "volume/backend.h"
#include "volume/nexus.h"
#include "volume/pause.h"
#include "volume/source.h"

void volume_keep(struct volume *volume)
{
	undo_forget(&volume->undo);
}

void volume_abandon(struct volume *volume)
{
	volume_abort_resize(volume);
	volume->abandoned = true;
	volume_close(volume);
}

int volume_check_size(uint64_t size_bytes, uint32_t block_size, struct error *err)
{
	return block_check_size(size_bytes, block_size, "try", err);
}

int volume_check_resize(const struct volume *volume, uint64_t size_bytes, struct error *err)
{
	uint64_t present_bytes = volume->size_bytes;

	if (size_bytes == present_bytes)
		return 0;
	if (size_bytes < present_bytes)
		return error_set(err, -EINVAL, "it has %s, and ferry does not shrink a volume",
				 text_size(present_bytes).text);
	return volume_check_size(size_bytes, volume->block_size, err);
}

int volume_prepare_resize(struct volume *volume, uint64_t size_bytes, struct error *err)
{
	assert(!volume->prepared_bytes);
	if (size_bytes == volume->size_bytes)
		return 0;
	if (volume_check_resize(volume, size_bytes, err) ||
	    volume_claim(volume, "it is being resized", err))
		return err->code;
	if (block_device_grow(volume->admission, size_bytes, err)) {
		volume_unclaim(volume);
		return err->code;
	}
	volume->prepared_bytes = size_bytes;
	if (!volume->source->grown || !volume->source->grown(volume, size_bytes, err))
		return 0;
	volume_abort_resize(volume);
	return err->code;
}

void volume_commit_resize(struct volume *volume)
{
	uint64_t size_bytes = volume->prepared_bytes, before = volume->size_bytes;

	if (!size_bytes)
		return;
	volume->prepared_bytes = 0;
	block_device_end_grow(volume->admission, true);
	/* The gateway of a Ceph image sets the size too, and may have got there first. */
	if (before < size_bytes &&
	    atomic_compare_exchange_strong(&volume->size_bytes, &before, size_bytes))
		volume_announce(volume, VOLUME_EVENT_RESIZED);
	volume_unclaim(volume);
}

void volume_abort_resize(struct volume *volume)
{
	if (!volume->prepared_bytes)
		return;
	block_device_end_grow(volume->admission, false);
	volume->prepared_bytes = 0;
	volume_unclaim(volume);
}

bool volume_can_delete(const struct volume *volume)
{
	return volume->deletable;
}

/* Lists the volume's files as if they had just been made, so that undoing deletes them. */
static int list_files(struct volume *volume, struct undo *files, struct undo *records,
		      struct error *err)
{
	if (!volume->deletable)
		return error_set(err, -EINVAL, "ferry deletes only a file that it serves writable");
	return volume->source->list_files ? volume->source->list_files(volume, files, records, err)
					  : 0;
}

int volume_check_delete(struct volume *volume, struct error *err)
{
	struct undo files = { 0 };

	pthread_rwlock_rdlock(&volume->storage_lock);

	int code = list_files(volume, &files, &files, err);

	pthread_rwlock_unlock(&volume->storage_lock);
	undo_forget(&files);
	return code;
}

int volume_delete(struct volume *volume, struct error *err)
{
	struct undo files = { 0 }, records = { 0 };
	struct error left;
	int code = list_files(volume, &files, &records, err);
	int lock = backend_hold_lock(volume->backend);

	volume->deleted = !code;
	volume_close(volume); /* A failed flush loses nothing that is still wanted. */
	if (!code)
		code = undo_run(&files, err);
	/* The disk is gone by now, and a record without its file does no harm. */
	if (!code && undo_run(&records, &left))
		log_line("%s", left.text);
	undo_forget(&records);
	undo_forget(&files);
	if (lock >= 0)
		close(lock);
	return code;
}
