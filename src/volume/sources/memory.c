/* mem:SIZE and null:SIZE. They start empty, so they have a new identity each time and no record. */
#include "base/text.h"
#include "volume/backend.h"
#include "volume/handover_ops.h"
#include "volume/pi_store.h"
#include "volume/snapshots/ops.h"
#include "volume/source.h"

static int size_and_identify(struct volume *volume, const char *location,
			     const struct volume_config *config, uint64_t *size_bytes,
			     struct error *err)
{
	if (text_parse_size(location, size_bytes, err) ||
	    block_check_size(*size_bytes, volume->block_size, "try", err))
		return err->code;
	if (!uuid_is_null(config->adopt))
		return error_set(err, -EINVAL, "it starts empty, so it cannot adopt an identity");
	volume->deletable = true;
	identity_generate(&volume->identity);
	return 0;
}

static int memory_open(struct volume *volume, const char *location,
		       const struct volume_config *config, struct error *err)
{
	struct block_backend *backend;
	uint64_t size_bytes;

	if (size_and_identify(volume, location, config, &size_bytes, err) ||
	    memory_backend_open(&backend, size_bytes, err))
		return err->code;
	volume_set_backend(volume, backend);
	volume->protection = config->protection;
	return volume->protection ? pi_open_memory(volume, err) : 0;
}

static int null_open(struct volume *volume, const char *location,
		     const struct volume_config *config, struct error *err)
{
	uint64_t size_bytes;

	if (size_and_identify(volume, location, config, &size_bytes, err))
		return err->code;
	volume_set_backend(volume, null_backend_create(size_bytes));
	return 0;
}

const struct source_ops memory_source = { .scheme = "mem:",
					  .protects = true,
					  .open = memory_open,
					  .snapshots = &history_ops,
					  .handover = &memory_handover_ops };
const struct source_ops null_source = { .scheme = "null:",
					.open = null_open,
					.snapshots = &history_ops,
					.handover = &null_handover_ops };
