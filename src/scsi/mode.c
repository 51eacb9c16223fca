/* MODE SENSE and MODE SELECT. A LUN's settings hold for all its initiators, until a reset. */
#include "scsi/disk.h"

#define PAGE_CONTROL 0x0a
#define PAGE_ALL 0x3f
#define PAGE_BYTES_MAX 20
#define ROOM_BYTES 128
#define LONG_LBA 0x10
#define PAGE_FORMAT 0x10

/*
 * WCE follows the volume's configuration, and a host cannot change it. If a host could turn it off,
 * Linux would go on sending no flushes after a restart of the server had turned it on again.
 */
static const uint8_t pages[][PAGE_BYTES_MAX] = {
	{ 0x01, 10 }, /* Error recovery. */
	{ SCSI_PAGE_CACHING, 18, SCSI_CACHING_WCE },
	/* A task set for each nexus; no log saving; any order; TASK ABORTED; no limit on BUSY. */
	{ PAGE_CONTROL, 10, 0x22, 0x10, 0, 0x40, [8] = 0xff, 0xff },
	{ 0x1c, 10, 0, 6 }, /* Informational exceptions are reported only on request. */
};

static const struct {
	uint8_t page, byte, bit;
	unsigned setting;
} switches[] = {
	{ PAGE_CONTROL, 2, 0x04, SCSI_SETTING_DESCRIPTOR_SENSE },
	{ PAGE_CONTROL, 4, 0x08, SCSI_SETTING_WRITE_PROTECT },
};

static bool is_short(const struct scsi_task *task)
{
	return scsi_cdb_bytes(task->cdb[0]) == 6;
}

static size_t header_bytes(const struct scsi_task *task)
{
	return is_short(task) ? 4 : 8;
}

static uint32_t data_length(const struct scsi_task *task)
{
	return is_short(task) ? task->cdb[4] : (uint32_t)be_load(task->cdb + 7, 2);
}

static size_t fill_page(const struct volume *volume, uint8_t *out, const uint8_t *page,
			unsigned settings, bool switches_only)
{
	size_t length = 2U + page[1];

	memcpy(out, page, switches_only ? 2 : length);
	if (page[0] == SCSI_PAGE_CACHING && volume->write_through)
		out[2] &= (uint8_t)~SCSI_CACHING_WCE;
	for (size_t i = 0; i < ARRAY_SIZE(switches); i++)
		if (switches[i].page == page[0] && (settings & switches[i].setting))
			out[switches[i].byte] |= switches[i].bit;
	return length;
}

static size_t fill_block_descriptor(const struct scsi_task *task, uint8_t *out)
{
	const struct volume *volume = scsi_volume(task);
	uint64_t blocks = volume->size_bytes / volume->block_size;
	size_t length = task->cdb[1] & LONG_LBA ? 16 : 8;

	if (task->cdb[1] & SCSI_NO_BLOCK_DESCRIPTOR)
		return 0;
	be_store(out, length / 2, length == 16 ? blocks : MIN(blocks, UINT32_MAX));
	be_store(out + length - 4, 4, volume->block_size);
	return length;
}

static int describe(struct scsi_task *task, uint8_t *out)
{
	enum {
		CURRENT,
		CHANGEABLE,
		DEFAULT,
		SAVED
	} control = task->cdb[2] >> 6;
	unsigned settings = control == CURRENT	    ? scsi_settings(task->at)
			    : control == CHANGEABLE ? ~0U
						    : 0;
	uint8_t code = task->cdb[2] & PAGE_ALL;
	uint8_t specific = SCSI_MODE_DPO_AND_FUA |
			   (scsi_check_writable(task->at) ? SCSI_MODE_WRITE_PROTECTED : 0);
	size_t descriptor = fill_block_descriptor(task, out + header_bytes(task));
	size_t before = header_bytes(task) + descriptor, length = before;

	if (control == SAVED)
		return -SCSI_CANNOT_SAVE;
	if (task->cdb[3] && task->cdb[3] != 0xff)
		return -scsi_bad_field(task, 3);
	for (size_t i = 0; i < ARRAY_SIZE(pages); i++)
		if (code == PAGE_ALL || code == pages[i][0])
			length += fill_page(scsi_volume(task), out + length, pages[i], settings,
					    control == CHANGEABLE);
	if (length == before)
		return -scsi_bad_field(task, 2);
	if (is_short(task))
		memcpy(out, (uint8_t[]){ (uint8_t)(length - 1), 0, specific, (uint8_t)descriptor },
		       4);
	else
		memcpy(out,
		       (uint8_t[]){ 0, (uint8_t)(length - 2), 0, specific, descriptor == 16, 0, 0,
				    (uint8_t)descriptor },
		       8);
	return (int)length;
}

void scsi_mode_sense(struct scsi_task *task)
{
	scsi_task_describe(task, ROOM_BYTES, data_length(task), describe);
}

/* Takes a page that differs from ours in nothing but its switches. */
static bool take_page(const struct volume *volume, const uint8_t *given, unsigned *settings)
{
	uint8_t code = given[0] & 0x7f; /* Hosts send back the bit that says "can be saved". */
	uint8_t expected[PAGE_BYTES_MAX];

	for (size_t i = 0; i < ARRAY_SIZE(pages); i++) {
		if (pages[i][0] != code || pages[i][1] != given[1])
			continue;
		for (size_t j = 0; j < ARRAY_SIZE(switches); j++)
			if (switches[j].page == code)
				*settings = given[switches[j].byte] & switches[j].bit
						    ? *settings | switches[j].setting
						    : *settings & ~switches[j].setting;
		return memcmp(expected + 2, given + 2,
			      fill_page(volume, expected, pages[i], *settings, false) - 2) == 0;
	}
	return false;
}

static uint32_t parse_list(struct scsi_task *task, unsigned *settings)
{
	const uint8_t *list = task->buffer.data;
	size_t at = header_bytes(task), length = task->chunk_bytes;

	if (length < at)
		return SCSI_BAD_LIST_LENGTH;
	size_t descriptor = is_short(task) ? list[3] : be_load(list + 6, 2);
	at += descriptor;
	if (length < at)
		return SCSI_BAD_LIST_LENGTH;
	if (descriptor && ((descriptor != 8 && descriptor != 16) ||
			   be_load(list + at - 3, 3) != scsi_volume(task)->block_size))
		return SCSI_BAD_LIST;
	if (at < length && !(task->cdb[1] & PAGE_FORMAT))
		return scsi_bad_field(task, 1);
	for (; at < length; at += 2U + list[at + 1]) {
		if (length - at < 2 || length - at - 2 < list[at + 1])
			return SCSI_BAD_LIST_LENGTH;
		if (!take_page(scsi_volume(task), list + at, settings))
			return SCSI_BAD_LIST;
	}
	return SCSI_GOOD;
}

static void select_list(struct scsi_task *task)
{
	unsigned settings = scsi_settings(task->at);
	uint32_t outcome = scsi_may_affect_others(task->issuer) ? parse_list(task, &settings)
								: SCSI_TASK_ABORTED;

	if (!outcome && atomic_exchange(&task->at->mapping->settings, settings) != settings)
		nexus_announce(&task->at->nexus, VOLUME_EVENT_SETTINGS);
	scsi_task_stepped(task, outcome);
}

void scsi_mode_select(struct scsi_task *task)
{
	scsi_task_take_list(task, data_length(task), select_list);
}
