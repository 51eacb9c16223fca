/* EXTENDED COPY (LID1) between the disks of one server, and what reports on it. */
#include "export/reach.h"
#include "scsi/disk.h"

#define TARGETS_MAX REACH_DISKS_MAX
#define SEGMENTS_MAX 64
#define COPIES_MAX UINT8_MAX
#define TARGET_BY_DESIGNATOR 0xe4
#define SEGMENT_BLOCK_TO_BLOCK 0x02
#define SEGMENT_COUNTS_DESTINATION 0x02
#define LIST_ID_USAGE 0x18 /* 0: keep the status. */

/* As they are reported: their number comes first. */
static const uint8_t descriptor_types[] = { 2, SEGMENT_BLOCK_TO_BLOCK, TARGET_BY_DESIGNATOR };

struct list_header {
	uint8_t id, flags;
	be16 targets_bytes;
	uint8_t reserved[4];
	be32 segments_bytes, inline_bytes;
};
WIRE_SIZE(struct list_header, 16);

struct copy_target {
	uint8_t type, flags;
	be16 port;
	uint8_t code_set, designator_kind, reserved, designator_bytes;
	uint8_t designator[20];
	uint8_t pad, block_size[3];
};
WIRE_SIZE(struct copy_target, 32);

struct segment {
	uint8_t type, flags;
	be16 length, source, destination, reserved, blocks;
	be64 source_lba, destination_lba;
};
WIRE_SIZE(struct segment, 28);

#define DESCRIPTORS_BYTES_MAX \
	(TARGETS_MAX * sizeof(struct copy_target) + SEGMENTS_MAX * sizeof(struct segment))

/* A task has one from when its list is found to be well formed until it ends. */
struct scsi_copy {
	struct scsi_task *task;
	struct reach reach;
	struct view_link *from, *to; /* Held for the current segment. */
};

static const struct list_header *header_of(const struct scsi_task *task)
{
	return (const void *)task->buffer.data;
}

static const struct copy_target *targets_of(const struct scsi_task *task, size_t *count)
{
	*count = from_be16(header_of(task)->targets_bytes) / sizeof(struct copy_target);
	return (const void *)(header_of(task) + 1);
}

static const struct segment *segments_of(const struct scsi_task *task, size_t *count)
{
	const struct copy_target *targets = targets_of(task, count);
	const struct segment *segments = (const void *)(targets + *count);

	*count = from_be32(header_of(task)->segments_bytes) / sizeof(struct segment);
	return segments;
}

static void release_segment(struct scsi_copy *copy)
{
	if (copy->from) {
		view_drop(copy->from->view, copy->from);
		view_drop(copy->to->view, copy->to);
	}
	copy->from = copy->to = NULL;
}

static void release_disks(struct scsi_task *task)
{
	release_segment(task->copy);
	reach_close(&task->copy->reach);
	free(task->copy);
}

static void finish(struct scsi_task *task, uint32_t outcome)
{
	release_disks(task);
	scsi_task_stepped(task, outcome);
}

static bool locate(const struct volume *volume, be64 lba, uint64_t length, uint64_t *offset)
{
	return !__builtin_mul_overflow(from_be64(lba), volume->block_size, offset) &&
	       range_within(*offset, length, volume->size_bytes);
}

static struct nexus_ref issuer_for(const struct scsi_task *task, struct view_link *link)
{
	return link == task->at ? task->issuer : nexus_ref_take(&link->nexus);
}

static uint32_t plan(struct scsi_task *task, const struct segment *segment)
{
	struct view_link *from = reach_find(&task->copy->reach, from_be16(segment->source)),
			 *to = reach_find(&task->copy->reach, from_be16(segment->destination));
	struct emulated_io *copy = &task->emulated;

	/* Another disk's own sense data would be taken for that of the LUN that was addressed. */
	if (!from || !to || scsi_check_ready(from) || scsi_check_ready(to))
		return SCSI_COPY_UNREACHABLE;
	if ((volume_denied(from->mapping->volume, &from->nexus) & DENY_READ) ||
	    (volume_denied(to->mapping->volume, &to->nexus) & DENY_WRITE))
		return SCSI_CONFLICT;
	release_segment(task->copy);
	task->copy->from = view_hold(from);
	task->copy->to = view_hold(to);
	*copy = (struct emulated_io){ .op = EMULATED_COPY,
				      .volume = to->mapping->volume,
				      .source = from->mapping->volume,
				      .issuer = issuer_for(task, to),
				      .source_issuer = issuer_for(task, from) };
	copy->length = (uint64_t)from_be16(segment->blocks) *
		       (segment->flags & SEGMENT_COUNTS_DESTINATION ? copy->volume : copy->source)
			       ->block_size;
	if (copy->length % MAX(copy->volume->block_size, copy->source->block_size))
		return SCSI_COPY_INEXACT;
	if (!locate(copy->source, segment->source_lba, copy->length, &copy->source_offset) ||
	    !locate(copy->volume, segment->destination_lba, copy->length, &copy->offset))
		return SCSI_COPY_FAILED;
	return scsi_check_writable(to);
}

static uint32_t check_list(struct scsi_task *task)
{
	const struct list_header *header = header_of(task);
	uint64_t targets_bytes = from_be16(header->targets_bytes),
		 segments_bytes = from_be32(header->segments_bytes);
	size_t count;

	if (targets_bytes + segments_bytes >
	    MIN(task->chunk_bytes - sizeof(*header), DESCRIPTORS_BYTES_MAX))
		return SCSI_BAD_LIST_LENGTH;
	if (from_be32(header->inline_bytes))
		return SCSI_INLINE_DATA_TOO_LONG;

	const struct copy_target *targets = targets_of(task, &count);
	for (size_t i = 0; i < count; i++)
		if (targets[i].type != TARGET_BY_DESIGNATOR)
			return SCSI_BAD_COPY_TARGET_TYPE;
	if (count > TARGETS_MAX)
		return SCSI_TOO_MANY_COPY_TARGETS;
	if (targets_bytes % sizeof(*targets))
		return SCSI_BAD_LIST_LENGTH;

	const struct segment *segments = segments_of(task, &count);
	for (size_t i = 0; i * sizeof(*segments) < segments_bytes; i++) {
		if (segments[i].type != SEGMENT_BLOCK_TO_BLOCK)
			return SCSI_BAD_SEGMENT_TYPE;
		if (i == count || from_be16(segments[i].length) != sizeof(*segments) - 4)
			return SCSI_BAD_LIST_LENGTH;
	}
	return count > SEGMENTS_MAX ? SCSI_TOO_MANY_SEGMENTS : SCSI_GOOD;
}

struct scsi_copy_status *scsi_copy_status(struct view_link *link, uint8_t list_id)
{
	if (!link->own)
		link->own = NEW_ARRAY(struct scsi_copy_status, SCSI_COPY_LIST_IDS);
	return (struct scsi_copy_status *)link->own + list_id;
}

static void record(const struct scsi_task *task, int state)
{
	if (!(header_of(task)->flags & LIST_ID_USAGE))
		*scsi_copy_status(task->at, header_of(task)->id) =
			(struct scsi_copy_status){ state, (uint16_t)task->index, task->offset };
}

static void abandon(struct scsi_task *task)
{
	record(task, COPY_FAILED);
	task->abandon = NULL;
}

bool scsi_copy_reenter(struct scsi_task *task)
{
	task->abandon = abandon;
	return task->early_bytes >= sizeof(struct list_header) && task->index < SEGMENTS_MAX;
}

static void copy_next(struct emulated_io *copy, int status)
{
	struct scsi_task *task = container_of(copy, struct scsi_task, emulated);
	bool aborted = task->aborted || nexus_ref_aborted(task->issuer);
	uint32_t outcome = scsi_outcome_from_errno(aborted ? -ECANCELED : status, false);
	size_t count;
	const struct segment *segments = segments_of(task, &count);

	if (outcome == SCSI_IN_TRANSITION)
		outcome = SCSI_COPY_UNREACHABLE;
	task->offset += copy->done_bytes;
	if (!outcome && task->index < count && scsi_task_yields(task, abandon)) {
		release_disks(task);
		return;
	}
	task->abandon = NULL;
	while (!outcome && task->index < count) {
		outcome = plan(task, &segments[task->index++]);
		if (outcome || !copy->length)
			continue;
		record(task, COPY_RUNNING);
		copy->done = copy_next;
		scsi_task_emulated(task);
		return;
	}
	record(task, outcome ? COPY_FAILED : COPY_SUCCEEDED);
	finish(task, outcome);
}

/* The whole list is checked before anything is copied. */
static void reached(struct reach *reach)
{
	struct scsi_task *task = container_of(reach, struct scsi_copy, reach)->task;
	uint32_t outcome = SCSI_GOOD;
	size_t count;
	const struct segment *segments = segments_of(task, &count);

	if (!task->abandon)
		task->offset = task->index = 0;
	for (size_t i = task->index; i < count && !outcome; i++)
		outcome = plan(task, &segments[i]);
	task->emulated.done_bytes = 0;
	if (outcome)
		finish(task, outcome);
	else
		copy_next(&task->emulated, 0);
}

static void take_list(struct scsi_task *task)
{
	uint32_t outcome = check_list(task);

	if (outcome) {
		scsi_task_finish(task, outcome);
		return;
	}
	task->copy = NEW(struct scsi_copy);
	task->copy->task = task;

	struct reach *reach = &task->copy->reach;
	const struct copy_target *targets = targets_of(task, &reach->count);

	for (size_t i = 0; i < reach->count; i++)
		if ((targets[i].designator_kind & SCSI_DESIGNATOR_MASK) == SCSI_DESIGNATOR_NAA &&
		    targets[i].designator_bytes == REACH_NAA_BYTES)
			reach->disks[i].naa = targets[i].designator;
	reach_open(reach, &task->nexus->view, &task->nexus->proven, reached);
}

static uint32_t length_field(const struct scsi_task *task)
{
	return (uint32_t)be_load(task->cdb + 10, 4);
}

void scsi_extended_copy(struct scsi_task *task)
{
	if (length_field(task) && length_field(task) < sizeof(struct list_header))
		scsi_task_finish(task, SCSI_BAD_LIST_LENGTH);
	else
		scsi_task_take_list(task, length_field(task), take_list);
}

static int describe_status(struct scsi_task *task, uint8_t *out)
{
	struct scsi_copy_status *status =
		task->at->own ? (struct scsi_copy_status *)task->at->own + task->cdb[2] : NULL;

	if (!status || status->state == COPY_UNKNOWN)
		return -scsi_bad_field(task, 2);
	be_store(out, 4, 8);
	out[4] = (uint8_t)(status->state - COPY_RUNNING);
	be_store(out + 5, 2, status->segments);
	out[7] = status->bytes > UINT32_MAX; /* The unit is then KiB. */
	be_store(out + 8, 4, out[7] ? status->bytes / KIB : status->bytes);
	if (status->state != COPY_RUNNING)
		status->state = COPY_UNKNOWN;
	return 12;
}

void scsi_receive_copy_status(struct scsi_task *task)
{
	scsi_task_describe(task, 12, length_field(task), describe_status);
}

static int describe_parameters(struct scsi_task *task, uint8_t *out)
{
	uint32_t block_size = scsi_volume(task)->block_size;

	be_store(out, 4, 42);
	out[4] = 1; /* A list needs no identifier. */
	be_store(out + 8, 2, TARGETS_MAX);
	be_store(out + 10, 2, SEGMENTS_MAX);
	be_store(out + 12, 4, DESCRIPTORS_BYTES_MAX);
	be_store(out + 16, 4, (uint64_t)UINT16_MAX * block_size);
	be_store(out + 34, 2, COPIES_MAX); /* Copies at once, in all and with an identifier. */
	out[36] = COPIES_MAX;
	out[37] = (uint8_t)__builtin_ctz(block_size);
	memcpy(out + 43, descriptor_types, sizeof(descriptor_types));
	return 46;
}

void scsi_receive_copy_parameters(struct scsi_task *task)
{
	scsi_task_describe(task, 46, length_field(task), describe_parameters);
}

static uint8_t *add_descriptor(uint8_t *at, uint16_t type, const uint8_t *body, size_t length)
{
	be_store(at, 2, type);
	be_store(at + 2, 2, round_up(length, 4));
	memcpy(at + 4, body, length);
	return at + 4 + round_up(length, 4);
}

size_t scsi_copy_page(const struct scsi_task *task, uint8_t *out)
{
	enum {
		COMMANDS = 0x0001,
		PARAMETER_DATA = 0x0004,
		DESCRIPTORS = 0x0008,
		CSCD_IDS = 0x000c,
		GENERAL = 0x8001
	};
	/* The list's length, and then each code with the count and list of its service actions. */
	static const uint8_t commands[] = {
		7, SCSI_EXTENDED_COPY, 1, 0, SCSI_RECEIVE_COPY_RESULTS, 2, 0, 3
	};
	static const uint8_t no_special_ids[2];
	uint32_t block_size = scsi_volume(task)->block_size;
	uint8_t limits[28] = { 0 }, general[32] = { 0 }, *at = out + 4;

	be_store(limits + 4, 2, TARGETS_MAX);
	be_store(limits + 6, 2, SEGMENTS_MAX);
	be_store(limits + 8, 4, DESCRIPTORS_BYTES_MAX);
	be_store(general, 4, COPIES_MAX);
	be_store(general + 4, 4, COPIES_MAX);
	be_store(general + 8, 4, (uint64_t)UINT16_MAX * block_size);
	general[12] = (uint8_t)__builtin_ctz(block_size);
	at = add_descriptor(at, COMMANDS, commands, sizeof(commands));
	at = add_descriptor(at, PARAMETER_DATA, limits, sizeof(limits));
	at = add_descriptor(at, DESCRIPTORS, descriptor_types, sizeof(descriptor_types));
	at = add_descriptor(at, CSCD_IDS, no_special_ids, sizeof(no_special_ids));
	return (size_t)(add_descriptor(at, GENERAL, general, sizeof(general)) - out);
}
