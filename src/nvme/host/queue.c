/*
 * A queue's entries. A command ID is a generation and an entry's index, so that a stale ID is
 * detected.
 */
#include "nvme/host/core.h"

#define INDEX_MASK 0xff

static_assert(NVME_HOST_ENTRIES < INDEX_MASK, "an index fits, and no ID is 0xffff");

struct nvme_host_command *nvme_host_command_at(const struct nvme_host_queue *queue, unsigned index)
{
	return (void *)(queue->commands + index * queue->host->transport->command_bytes);
}

void nvme_host_queue_open(struct nvme_host *host, uint16_t id, unsigned entries,
			  uint32_t capsule_data_bytes)
{
	struct nvme_host_queue *queue = must(calloc(1, host->transport->queue_bytes));

	queue->host = host;
	queue->id = id;
	queue->entries = entries;
	queue->capsule_data_bytes = capsule_data_bytes;
	queue->open = true;
	queue->commands = must(calloc(entries, host->transport->command_bytes));
	list_init(&queue->spare);
	for (unsigned i = 0; i < entries; i++) {
		struct nvme_host_command *command = nvme_host_command_at(queue, i);

		command->queue = queue;
		command->command.cid = to_le16((uint16_t)i);
		list_append(&queue->spare, &command->link);
	}
	host->queues[id] = queue;
	host->transport->connect(queue);
}

void nvme_host_queue_closed(struct nvme_host_queue *queue)
{
	queue->open = false;
	loop_defer(queue->host->path->loop, &queue->host->teardown);
}

void nvme_host_queue_free(struct nvme_host_queue *queue)
{
	for (unsigned i = 0; i < queue->entries; i++) {
		struct nvme_host_command *command = nvme_host_command_at(queue, i);

		if (command->in_use && command->io)
			command->io->done(command->io, -ECONNRESET, RETRY_COUNTED);
	}
	free(queue->commands);
	free(queue);
}

struct nvme_host_command *nvme_host_command_take(struct nvme_host_queue *queue)
{
	struct nvme_host_command *command = list_pop(&queue->spare, struct nvme_host_command, link);

	assert(command);
	uint16_t cid = (uint16_t)(from_le16(command->command.cid) + INDEX_MASK + 1);
	command->command = (struct nvme_command){ .cid = to_le16(cid) };
	command->data = command->io = NULL;
	command->length = 0;
	command->in_use = true;
	command->answered = false;
	return command;
}

void nvme_host_command_submit(struct nvme_host_command *command)
{
	const struct nvme_host *host = command->queue->host;

	command->command.flags = NVME_FLAGS_SGL;
	if (!host->closing)
		host->transport->submit(command);
}

struct nvme_host_command *nvme_host_command_find(struct nvme_host_queue *queue, le16 cid)
{
	unsigned index = from_le16(cid) & INDEX_MASK;

	if (index < queue->entries && !queue->host->closing) {
		struct nvme_host_command *command = nvme_host_command_at(queue, index);

		if (command->in_use && !command->answered &&
		    from_le16(command->command.cid) == from_le16(cid))
			return command;
	}
	nvme_host_fail(queue->host, -EPROTO, "the target answered a command that we did not send");
	return NULL;
}

static void finish_if_done(struct nvme_host_command *command)
{
	if (!command->answered || command->sending)
		return;
	command->in_use = false;
	list_prepend(&command->queue->spare, &command->link);
	command->done(command, nvme_host_status(&command->completion));
}

void nvme_host_command_answered(struct nvme_host_command *command,
				const struct nvme_completion *completion)
{
	command->completion = *completion;
	command->answered = true;
	finish_if_done(command);
}

void nvme_host_command_sent(struct nvme_host_command *command)
{
	command->sending = false;
	finish_if_done(command);
}
