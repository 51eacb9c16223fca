/* mem: and null: in an upgrade. Both servers map the same memory, and only one touches it. */
#include "volume/backend.h"
#include "volume/backends/memory_file.h"
#include "volume/handover_ops.h"
#include "volume/source.h"

#define MEMORY_LAYOUT "{so sI sI sI}"

static json_t *offer_plane(struct block_backend *backend, struct handover *handover)
{
	if (!backend)
		return NULL;

	const struct memory_file *file = memory_backend_file(backend);

	return must(json_pack(MEMORY_LAYOUT, "fd", handover_put_fd(handover, file->fd),
			      "size_bytes", (json_int_t)file->size_bytes, "reserved_bytes",
			      (json_int_t)file->reserved_bytes, "data_offset",
			      (json_int_t)file->data_offset));
}

static json_t *offer_memory(struct volume *volume, struct handover *handover, struct error *err)
{
	return must(json_pack("{so so*}", "data", offer_plane(volume->backend, handover), "tags",
			      offer_plane(volume->pi_backend, handover)));
}

/* NULL after a failure. */
static struct block_backend *open_plane(const json_t *offered, struct handover *handover,
					struct error *err)
{
	json_int_t size_bytes, reserved_bytes, data_offset;
	json_t *fd;

	if (handover_unpack(offered, "its memory", err, MEMORY_LAYOUT, "fd", &fd, "size_bytes",
			    &size_bytes, "reserved_bytes", &reserved_bytes, "data_offset",
			    &data_offset))
		return NULL;

	struct memory_file file = { handover_take_fd(handover, fd), (uint64_t)size_bytes,
				    (uint64_t)reserved_bytes,
				    .data_offset = (uint64_t)data_offset };
	int code = file.fd < 0 ? handover_refuse("its memory", err) : memory_file_map(&file, err);

	return code ? NULL : memory_backend_create(&file);
}

static int open_memory(struct volume *volume, const struct volume_config *config,
		       const json_t *offered, struct error *err)
{
	struct block_backend *backend =
		open_plane(json_object_get(offered, "data"), config->handover, err);

	if (!backend)
		return err->code;
	volume_set_backend(volume, backend);
	volume->deletable = true;
	if (!volume->protection)
		return 0;
	if (!(backend = open_plane(json_object_get(offered, "tags"), config->handover, err)))
		return err->code;
	volume_protect(volume, backend);
	return 0;
}

static json_t *offer_null(struct volume *volume, struct handover *handover, struct error *err)
{
	return must(json_object());
}

/* The volume has the offered size already. */
static int open_null(struct volume *volume, const struct volume_config *config,
		     const json_t *offered, struct error *err)
{
	volume_set_backend(volume, null_backend_create(volume->size_bytes));
	volume->deletable = true;
	return 0;
}

const struct volume_handover_ops memory_handover_ops = { .offer = offer_memory,
							 .open = open_memory };
const struct volume_handover_ops null_handover_ops = { .offer = offer_null, .open = open_null };
