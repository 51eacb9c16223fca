/* Facts about a disk as text, so that a new one needs no new symbol. */
#include <inttypes.h>
#include <stdio.h>

#include "base/text.h"
#include "lib/disk.h"

static const char *yes_or_no(bool value)
{
	return value ? "yes" : "no";
}

static const char *number(struct ferry_disk *disk, uint64_t value)
{
	snprintf(disk->property, sizeof(disk->property), "%" PRIu64, value);
	return disk->property;
}

static const char *foreign_text(struct ferry_disk *disk, const char *text)
{
	text_escape(disk->property, sizeof(disk->property), text);
	return *text ? disk->property : NULL;
}

const char *ferry_property(struct ferry_disk *disk, const char *name)
{
	const struct disk_info *info = &disk->session.info;

	if (strcmp(name, "uuid") == 0 && !uuid_is_null(info->uuid)) {
		uuid_unparse_lower(info->uuid, disk->property);
		return disk->property;
	}
	if (strcmp(name, "nguid") == 0 && !all_zero(info->nguid, sizeof(info->nguid))) {
		text_hex(disk->property, info->nguid, sizeof(info->nguid));
		return disk->property;
	}
	if (strcmp(name, "serial") == 0)
		return foreign_text(disk, info->serial);
	if (strcmp(name, "model") == 0)
		return foreign_text(disk, info->model);
	if (strcmp(name, "firmware") == 0)
		return foreign_text(disk, info->firmware);
	if (strcmp(name, "carrier") == 0)
		return info->carrier;
	if (strcmp(name, "address") == 0)
		return foreign_text(disk, address_text(&disk->session.home->address).text);
	if (strcmp(name, "read_only") == 0)
		return yes_or_no(info->read_only);
	if (strcmp(name, "write_cache") == 0)
		return yes_or_no(info->write_cache);
	if (strcmp(name, "discard") == 0)
		return yes_or_no(info->limit_bytes[BLOCK_DISCARD]);
	if (strcmp(name, "write_zeroes") == 0)
		return yes_or_no(info->limit_bytes[BLOCK_ZERO]);
	if (strcmp(name, "map") == 0)
		return yes_or_no(info->limit_bytes[BLOCK_MAP]);
	if (strcmp(name, "max_transfer_bytes") == 0)
		return number(disk, info->limit_bytes[BLOCK_READ]);
	if (strcmp(name, "protection") == 0)
		return number(disk, info->protection);
	if (strcmp(name, "queue_depth") == 0)
		return number(disk, info->depth);
	if (strcmp(name, "reconnects") == 0)
		return number(disk, disk->session.reconnects);
	return NULL;
}
