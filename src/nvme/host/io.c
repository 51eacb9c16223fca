/* Block requests as NVM commands. */
#include "nvme/host/core.h"

static void io_done(struct nvme_host_command *command, uint16_t status)
{
	command->io->done(command->io, nvme_status_to_errno(status), !(status & NVME_DO_NOT_RETRY));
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

void nvme_host_submit(struct path *path, struct path_io *io)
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
