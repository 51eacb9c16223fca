/* Faults that can be planted in ferry, to show that the model finds them. The linker wraps calls.
 */
#include "base/text.h"
#include "nvme/target/core.h"
#include "sim.h"
#include "volume/backends/file.h"
#include "volume/range_lock.h"
#include "volume/store.h"

static const char *const names[] = { "skipped-flush", "ignored-fua",  "late-write",
				     "stale-session", "missed-fence", "forgotten-reservation",
				     "early-data" };

static enum {
	NONE = -1,
	SKIPPED_FLUSH,
	IGNORED_FUA,
	LATE_WRITE,
	STALE_SESSION,
	MISSED_FENCE,
	FORGOTTEN_RESERVATION,
	EARLY_DATA
} planted = NONE;

bool plant(const char *name)
{
	planted = text_choice(name, names, ARRAY_SIZE(names));
	return planted != NONE;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses them.
#define WRAP(type, name, ...)            \
	type __real_##name(__VA_ARGS__); \
	type __wrap_##name(__VA_ARGS__); \
	type __wrap_##name(__VA_ARGS__)

WRAP(void, volume_submit, struct volume *volume, struct loop *loop, struct block_io *io)
{
	if (planted == SKIPPED_FLUSH && io->request.op == BLOCK_FLUSH)
		io->request = (struct block_request){ .op = BLOCK_READ };
	if (planted == IGNORED_FUA)
		io->request.fua = false;
	__real_volume_submit(volume, loop, io);
}

WRAP(bool, range_lock_take, struct range_lock *lock, struct range_hold *hold, uint64_t offset,
     uint64_t length, struct loop *loop, struct task *granted)
{
	if (planted != LATE_WRITE)
		return __real_range_lock_take(lock, hold, offset, length, loop, granted);
	*hold = (struct range_hold){ .places = hold->own_places };
	return true;
}

/* Skipping the sync of the protection information lets a block's data overtake it. */
WRAP(int, file_sync, struct file_backend *file)
{
	return planted == EARLY_DATA && &file->backend == rig.volume->pi_backend
		       ? 0
		       : __real_file_sync(file);
}

WRAP(uint16_t, nvme_controller_create, struct nvme_queue *queue, struct export *subsystem,
     const struct nvme_connect_data *host, uint32_t keep_alive_ms)
{
	struct nvme_connect_data copy = *host;

	if (planted == STALE_SESSION)
		memset(copy.session_id, 0, sizeof(copy.session_id));
	return __real_nvme_controller_create(queue, subsystem, &copy, keep_alive_ms);
}

WRAP(unsigned, volume_denied, struct volume *volume, struct volume_nexus *nexus)
{
	return planted == MISSED_FENCE && nexus && nexus->protocol == PROTOCOL_RNBD
		       ? 0
		       : __real_volume_denied(volume, nexus);
}

WRAP(int, store_save, const char *path, const struct record *record, struct error *err)
{
	return planted == FORGOTTEN_RESERVATION && record->reservations.type
		       ? 0
		       : __real_store_save(path, record, err);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
