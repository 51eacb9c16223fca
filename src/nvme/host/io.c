/* Block requests as NVM commands. */
#include "nvme/host/core.h"

#define STATUS_TYPE_MASK 0x700
#define STATUS_TYPE_PATH 0x300
#define ANA_PERSISTENT_LOSS 0x301
#define ANA_TRANSITION 0x303
#define ABORTED_WITH_QUEUE 0x008
#define COMMAND_INTERRUPTED 0x021
#define FORMAT_IN_PROGRESS 0x084

static enum retry retry_after(uint16_t status)
{
	unsigned code = status & NVME_STATUS_MASK;

	/* An ANA state holds for one controller, so another may serve whatever this one advises. */
	if (code >= ANA_PERSISTENT_LOSS && code <= ANA_TRANSITION)
		return RETRY_ELSEWHERE;
	if (status & NVME_DO_NOT_RETRY)
		return RETRY_NEVER;
	if ((code & STATUS_TYPE_MASK) == STATUS_TYPE_PATH)
		return RETRY_ELSEWHERE;
	switch (code) {
	case NVME_NOT_READY:
	case NVME_ABORT_REQUESTED:
	case NVME_PREEMPTED:
	case ABORTED_WITH_QUEUE:
	case COMMAND_INTERRUPTED:
	case FORMAT_IN_PROGRESS:
		return RETRY_LATER;
	default:
		return RETRY_COUNTED;
	}
}

static void io_done(struct nvme_host_command *command, uint16_t status)
{
	enum retry retry = retry_after(status);

	command->io->done(command->io,
			  retry == RETRY_ELSEWHERE ? -ENOLINK : nvme_status_to_errno(status),
			  retry);
}

static void describe_pi(struct nvme_command *command, const struct block_request *request,
			uint8_t type)
{
	unsigned checks = request->pi.checks & (type == 3 ? PI_GUARD : ~0U);

	command->rw.control = to_le16(
		(uint16_t)(from_le16(command->rw.control) |
			   (request->pi.carried ? checks << NVME_RW_PRCHK_SHIFT : NVME_RW_PRACT)));
	command->rw.reference_tag = to_le32((uint32_t)from_le64(command->rw.slba));
}

/* The descriptors name the allocated blocks, so the holes are what lies between them. */
static void got_lba_status(struct nvme_host_command *command, uint16_t status)
{
	const struct disk_info *info = &command->queue->host->path->info;
	struct extent_map *map = command->io->request.data;
	struct nvme_lba_status_header header;
	struct nvme_lba_status_descriptor run;

	memcpy(&header, map->answer, sizeof(header));
	extent_map_begin(map, &command->io->request, info->size_bytes, info->block_size, true);
	if (!status &&
	    from_le32(header.nlsd) <= (sizeof(map->answer) - sizeof(header)) / sizeof(run)) {
		for (size_t i = 0; i < from_le32(header.nlsd); i++) {
			memcpy(&run, map->answer + sizeof(header) + i * sizeof(run), sizeof(run));
			extent_map_add(map, from_le64(run.dslba), (uint64_t)from_le32(run.nlb) + 1,
				       false);
		}
		if (header.cmpc == NVME_CMPC_COMPLETE)
			extent_map_complete(map);
	}
	io_done(command, status);
}

static void get_lba_status(struct nvme_host *host, struct path_io *io)
{
	struct nvme_host_command *entry = nvme_host_command_take(host->queues[0]);
	struct nvme_command *command = &entry->command;
	struct extent_map *map = io->request.data;
	uint64_t blocks = io->request.length / host->path->info.block_size;

	command->opcode = NVME_GET_LBA_STATUS;
	command->nsid = to_le32(host->nsid);
	command->lba_status.slba = to_le64(io->request.offset / host->path->info.block_size);
	command->lba_status.mndw = to_le32(sizeof(map->answer) / 4 - 1);
	command->lba_status.rl = to_le16(blocks > UINT16_MAX ? 0 : (uint16_t)blocks);
	command->lba_status.atype = NVME_ATYPE_ALLOCATED;
	entry->data = map->answer;
	entry->length = sizeof(map->answer);
	entry->io = io;
	entry->done = got_lba_status;
	nvme_host_command_submit(entry);
}

static void submit_io(struct path *path, struct path_io *io)
{
	static const uint8_t opcodes[] = {
		[BLOCK_READ] = NVME_READ,	  [BLOCK_WRITE] = NVME_WRITE,
		[BLOCK_FLUSH] = NVME_FLUSH,	  [BLOCK_DISCARD] = NVME_DATASET_MANAGEMENT,
		[BLOCK_ZERO] = NVME_WRITE_ZEROES,
	};
	struct nvme_host *host = path->state;
	struct nvme_host_command *entry = nvme_host_command_take(host->queues[1]);
	struct nvme_command *command = &entry->command;
	const struct block_request *request = &io->request;
	int shift = __builtin_ctz(path->info.block_size);

	command->opcode = opcodes[request->op];
	command->nsid = to_le32(host->nsid);
	if (request->op == BLOCK_DISCARD) {
		command->cdw11 = to_le32(NVME_DSM_DEALLOCATE);
		entry->range.blocks = to_le32((uint32_t)(request->length >> shift));
		entry->range.slba = to_le64(request->offset >> shift);
		entry->data = &entry->range;
		entry->length = sizeof(entry->range);
	} else if (request->op != BLOCK_FLUSH) {
		command->rw.slba = to_le64(request->offset >> shift);
		command->rw.nlb = to_le16((uint16_t)((request->length >> shift) - 1));
		command->rw.control = to_le16((request->fua ? NVME_RW_FUA : 0) |
					      (request->may_deallocate && host->zeroes_deallocate
						       ? NVME_RW_DEALLOCATE
						       : 0));
		if (path->info.carries_pi)
			describe_pi(command, request, path->info.protection);
		entry->data = request->data;
		entry->length =
			request->op == BLOCK_ZERO
				? 0
				: (uint32_t)block_data_bytes(request, path->info.block_size);
	}
	entry->io = io;
	entry->done = io_done;
	nvme_host_command_submit(entry);
}

void nvme_host_submit(struct path *path, struct path_io *io)
{
	if (io->request.op == BLOCK_MAP)
		get_lba_status(path->state, io);
	else
		submit_io(path, io);
}
