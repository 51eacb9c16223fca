/*
 * Get LBA Status (NVM Command Set 1.1 section 4.2.1), with the one action Return Allocated LBAs.
 * OACS does not claim the command, because that bit promises the actions, the log page and the
 * event for unrecoverable blocks.
 */
#include "nvme/target/core.h"

#define DESCRIPTOR_BLOCKS_MAX (UINT64_C(1) << 32)

/* It lies in the request's work area. */
struct scan {
	uint64_t offset, end; /* What is left to look at, in bytes. */
	uint32_t count;	      /* The descriptors so far. */
	struct block_extent extent;
};

static struct scan *scan_of(const struct nvme_request *request)
{
	return (struct scan *)request->work->data;
}

static void reply(struct nvme_request *request, uint8_t condition)
{
	struct nvme_lba_status_header header = { .nlsd = to_le32(scan_of(request)->count),
						 .cmpc = condition };

	memcpy(request->data, &header, sizeof(header));
	nvme_request_complete(request, NVME_SUCCESS);
}

/* Describes the extent that was just found. Returns false if the host has left no room for it. */
static bool describe(struct nvme_request *request)
{
	struct scan *scan = scan_of(request);
	uint32_t block_size = request->volume->block_size;
	uint64_t blocks = MIN(scan->extent.length / block_size, DESCRIPTOR_BLOCKS_MAX);
	struct nvme_lba_status_descriptor run = { .dslba = to_le64(scan->offset / block_size),
						  .nlb = to_le32((uint32_t)(blocks - 1)),
						  .status = NVME_LBARS_ALLOCATED };
	size_t at = sizeof(struct nvme_lba_status_header) + scan->count * sizeof(run);

	if (at + sizeof(run) > request->length)
		return false;
	memcpy(request->data + at, &run, sizeof(run));
	scan->count++;
	scan->offset += blocks * block_size;
	return true;
}

static void mapped(struct block_io *io, int code);

static void map_next(struct nvme_request *request)
{
	struct scan *scan = scan_of(request);

	request->io.request = (struct block_request){ .op = BLOCK_MAP,
						      .offset = scan->offset,
						      .length = scan->end - scan->offset,
						      .data = &scan->extent };
	request->io.done = mapped;
	volume_submit(request->volume, request->queue->base.loop, &request->io);
}

static void mapped(struct block_io *io, int code)
{
	struct nvme_request *request = container_of(io, struct nvme_request, io);
	struct scan *scan = scan_of(request);

	if (code || request->queue->base.closing) {
		nvme_request_complete(request, nvme_status_from_errno(code, true));
		return;
	}
	if (scan->extent.hole)
		scan->offset += scan->extent.length;
	if (!scan->extent.hole && !describe(request))
		reply(request, NVME_CMPC_INCOMPLETE);
	else if (scan->offset == scan->end)
		reply(request, NVME_CMPC_COMPLETE);
	else
		map_next(request);
}

static uint16_t prepare(struct nvme_request *request)
{
	const struct nvme_command *command = &request->command;
	uint64_t length = ((uint64_t)from_le32(command->lba_status.mndw) + 1) * 4;
	uint64_t lba = from_le64(command->lba_status.slba);
	uint64_t blocks = from_le16(command->lba_status.rl);
	uint16_t status = nvme_request_find_volume(request);

	if (status)
		return status;
	if (command->lba_status.atype != NVME_ATYPE_ALLOCATED ||
	    length < sizeof(struct nvme_lba_status_header) || length > NVME_TRANSFER_MAX)
		return nvme_final(NVME_INVALID_FIELD);

	uint32_t block_size = request->volume->block_size;
	uint64_t capacity = request->volume->size_bytes / block_size;

	if (!range_within(lba, MAX(blocks, 1), capacity))
		return nvme_final(NVME_LBA_OUT_OF_RANGE);
	request->length = (uint32_t)length;
	nvme_request_work(request, sizeof(struct scan));
	*scan_of(request) = (struct scan){ .offset = lba * block_size,
					   .end = (blocks ? lba + blocks : capacity) * block_size };
	return NVME_SUCCESS;
}

static void execute(struct nvme_request *request)
{
	memset(request->data, 0, request->length);
	map_next(request);
}

const struct nvme_handler nvme_lba_status_handler = { .prepare = prepare, .execute = execute };
