/* Block requests as SCSI commands. */
#include "iscsi/initiator/core.h"

/* The parameter data of GET LBA STATUS (SBC-3) is a header, and then these. */
struct lba_status_descriptor {
	be64 lba;
	be32 blocks;
	uint8_t provisioning;
	uint8_t reserved[3];
};
WIRE_SIZE(struct lba_status_descriptor, 16);

#define LBA_STATUS_HEADER_BYTES 8
#define PROVISIONING_MASK 0x0f
#define PROVISIONING_DEALLOCATED 1
#define PROVISIONING_ANCHORED 2

#define BECOMING_READY SCSI_CHECK(NOT_READY, 0x0401)
#define OPERATION_IN_PROGRESS SCSI_CHECK(NOT_READY, 0x0407)

static enum retry retry_after(uint32_t outcome)
{
	enum scsi_sense_key key = scsi_key_of(outcome);

	if (scsi_outcome_to_errno(outcome) == -ENOLINK)
		return RETRY_ELSEWHERE;
	if (key == SCSI_KEY_ATTENTION || outcome == SCSI_BUSY || outcome == SCSI_TASK_SET_FULL ||
	    outcome == SCSI_TASK_ABORTED || outcome == BECOMING_READY ||
	    outcome == OPERATION_IN_PROGRESS)
		return RETRY_LATER;
	return outcome == SCSI_CONFLICT || key == SCSI_KEY_ILLEGAL || key == SCSI_KEY_PROTECT
		       ? RETRY_NEVER
		       : RETRY_COUNTED;
}

static void send_flush(struct iscsi_client *client, struct path_io *io);

static void io_done(struct iscsi_entry *entry)
{
	struct iscsi_client *client = entry->conn->client;
	struct path_io *io = entry->io;
	uint8_t opcode = entry->header.cdb[0];
	bool flush = opcode == SCSI_SYNCHRONIZE_CACHE_10;
	int status = scsi_outcome_to_errno(entry->outcome);

	if (!status && entry->moved_bytes != entry->length)
		status = -EIO;
	if (flush && status == -EOPNOTSUPP && !client->path->info.write_cache)
		status = 0;
	/* FUA works only in a WRITE to a disk that supports it. Otherwise a flush follows. */
	if (!status && !flush && io->request.fua && !(opcode == SCSI_WRITE_16 && client->can_fua))
		send_flush(client, io);
	else
		io->done(io, status, retry_after(entry->outcome));
}

static void send_flush(struct iscsi_client *client, struct path_io *io)
{
	struct iscsi_entry *entry = iscsi_command_take(client, io_done);

	entry->io = io;
	entry->header.cdb[0] = SCSI_SYNCHRONIZE_CACHE_10;
	iscsi_entry_submit(entry);
}

static void describe_unmap(struct iscsi_entry *entry, uint64_t lba, uint32_t blocks)
{
	entry->header.cdb[0] = SCSI_UNMAP;
	entry->header.cdb[8] = sizeof(entry->unmap);
	entry->unmap.header[1] = sizeof(entry->unmap) - 2;
	entry->unmap.header[3] = sizeof(entry->unmap.range);
	entry->unmap.range =
		(struct scsi_unmap_descriptor){ .lba = to_be64(lba), .blocks = to_be32(blocks) };
	entry->data = (uint8_t *)&entry->unmap;
	entry->length = sizeof(entry->unmap);
}

static void got_lba_status(struct iscsi_entry *entry)
{
	const struct disk_info *info = &entry->conn->client->path->info;
	struct path_io *io = entry->io;
	struct extent_map *map = io->request.data;
	uint64_t end = entry->outcome ? 0 : MIN(4 + be_load(map->answer, 4), entry->moved_bytes);
	struct lba_status_descriptor run;

	extent_map_begin(map, &io->request, info->size_bytes, info->block_size, false);
	for (size_t at = LBA_STATUS_HEADER_BYTES; at + sizeof(run) <= end; at += sizeof(run)) {
		memcpy(&run, map->answer + at, sizeof(run));
		unsigned state = run.provisioning & PROVISIONING_MASK;

		extent_map_add(map, from_be64(run.lba), from_be32(run.blocks),
			       state == PROVISIONING_DEALLOCATED || state == PROVISIONING_ANCHORED);
	}
	io->done(io, scsi_outcome_to_errno(entry->outcome), retry_after(entry->outcome));
}

static void get_lba_status(struct iscsi_client *client, struct path_io *io)
{
	struct iscsi_entry *entry = iscsi_command_take(client, got_lba_status);
	struct extent_map *map = io->request.data;
	uint8_t *cdb = entry->header.cdb;

	entry->io = io;
	entry->inbound = true;
	entry->data = map->answer;
	/* SBC-3 recommends a length that holds whole descriptors. */
	entry->length = sizeof(map->answer) - sizeof(struct lba_status_descriptor) +
			LBA_STATUS_HEADER_BYTES;
	cdb[0] = SCSI_SERVICE_ACTION_IN;
	cdb[1] = SCSI_ACTION_GET_LBA_STATUS;
	be_store(cdb + 2, 8, io->request.offset / client->path->info.block_size);
	be_store(cdb + 10, 4, entry->length);
	iscsi_entry_submit(entry);
}

void iscsi_submit(struct path *path, struct path_io *io)
{
	static uint8_t zeros[4096];
	struct iscsi_client *client = path->state;
	const struct block_request *request = &io->request;
	int shift = __builtin_ctz(path->info.block_size);

	if (request->op == BLOCK_FLUSH) {
		send_flush(client, io);
		return;
	}
	if (request->op == BLOCK_MAP) {
		get_lba_status(client, io);
		return;
	}

	struct iscsi_entry *entry = iscsi_command_take(client, io_done);
	uint8_t *cdb = entry->header.cdb;
	entry->io = io;
	entry->inbound = request->op == BLOCK_READ;
	if (request->op == BLOCK_DISCARD) {
		describe_unmap(entry, request->offset >> shift,
			       (uint32_t)(request->length >> shift));
	} else {
		bool zero = request->op == BLOCK_ZERO;

		cdb[0] = zero ? SCSI_WRITE_SAME_16 : entry->inbound ? SCSI_READ_16 : SCSI_WRITE_16;
		if (zero ? request->may_deallocate && client->zeroes_may_unmap
			 : request->fua && client->can_fua)
			cdb[1] = zero ? SCSI_WRITE_SAME_UNMAP : SCSI_FUA;
		cdb[1] |= request->pi.carried ? SCSI_PROTECT_AND_CHECK : 0;
		be_store(cdb + 2, 8, request->offset >> shift);
		be_store(cdb + 10, 4, request->length >> shift);
		entry->data = zero ? zeros : request->data;
		entry->length = zero ? path->info.block_size
				     : (uint32_t)block_data_bytes(request, path->info.block_size);
	}
	iscsi_entry_submit(entry);
}
