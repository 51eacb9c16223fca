/* A file source in an upgrade. No path is opened, since the files may have left theirs. */
#include "base/text.h"
#include "volume/backends/file.h"
#include "volume/handover_ops.h"
#include "volume/pi_store.h"
#include "volume/source.h"
#include "volume/sources/file.h"

#define RECORD_LAYOUT "{so sI sI ss ss ss ss ss}"

static json_t *offer_record(const struct file_record *stored, struct handover *handover)
{
	struct fingerprint source;

	memcpy(&source, stored->fingerprint, stored->fingerprint_bytes);
	return must(json_pack(RECORD_LAYOUT, "path", handover_put_text(handover, stored->path),
			      "size_bytes", (json_int_t)stored->size_bytes, "limit_bytes",
			      (json_int_t)stored->limit_bytes, "place", source.place, "inode",
			      source.mark.inode, "birth", source.mark.birth, "generation",
			      source.mark.generation, "file_system", source.file_system));
}

static json_t *offer(struct volume *volume, struct handover *handover, struct error *err)
{
	const struct file_backend *tags = file_behind(volume->pi_backend);

	return must(json_pack("{so so so*}", "record", offer_record(volume->source_state, handover),
			      "data", file_backend_offer(file_behind(volume->backend), handover),
			      "tags", tags ? file_backend_offer(tags, handover) : NULL));
}

static int take_record(struct volume *volume, const json_t *offered, struct handover *handover,
		       struct error *err)
{
	const char *place, *inode, *birth, *generation, *file_system;
	json_int_t size_bytes, limit_bytes;
	struct fingerprint source = { 0 };
	json_t *path;

	if (handover_unpack(offered, "a record", err, RECORD_LAYOUT, "path", &path, "size_bytes",
			    &size_bytes, "limit_bytes", &limit_bytes, "place", &place, "inode",
			    &inode, "birth", &birth, "generation", &generation, "file_system",
			    &file_system))
		return err->code;
	if (!handover_text(handover, path) || size_bytes < 0 || limit_bytes < 0)
		return handover_refuse("a record", err);
	text_copy(source.place, sizeof(source.place), place);
	text_copy(source.mark.inode, FINGERPRINT_FIELD, inode);
	text_copy(source.mark.birth, FINGERPRINT_FIELD, birth);
	text_copy(source.mark.generation, FINGERPRINT_FIELD, generation);
	text_copy(source.file_system, FINGERPRINT_FIELD, file_system);
	volume->source_state = file_record_create(handover_text(handover, path), &source,
						  (uint64_t)size_bytes, (uint64_t)limit_bytes);
	return 0;
}

static int open_offered(struct volume *volume, const struct volume_config *config,
			const json_t *offered, struct error *err)
{
	struct file_options options = { volume->block_size, volume->read_only };
	struct file_backend *file;

	if (take_record(volume, json_object_get(offered, "record"), config->handover, err) ||
	    file_backend_open_offered(&file, json_object_get(offered, "data"), config->handover,
				      &options, err))
		return err->code;
	volume_set_backend(volume, &file->backend);
	volume->is_device = file->is_device;
	volume->deletable = !file->is_device && !volume->read_only;
	if (!volume->protection)
		return 0;
	options.block_size = sizeof(struct pi_entry);
	if (file_backend_open_offered(&file, json_object_get(offered, "tags"), config->handover,
				      &options, err))
		return err->code;
	volume_protect(volume, &file->backend);
	return 0;
}

static void take_over(struct volume *volume)
{
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		if (volume_backend(volume, plane))
			file_behind(volume_backend(volume, plane))->is_on_standby = false;
}

const struct volume_handover_ops file_handover_ops = { .offer = offer,
						       .open = open_offered,
						       .take_over = take_over };
