/* A task's life: its place in the task set, one buffer, its data a chunk at a time, and its end. */
#include "scsi/disk.h"

static struct loop *loop_of(const struct scsi_task *task)
{
	return task->nexus->account->loop;
}

uint8_t *scsi_task_arrive(struct scsi_task *task, struct scsi_nexus *nexus, uint32_t early_room)
{
	assert(loop_is_current(nexus->view.loop));
	task->nexus = nexus;
	task->at = view_hold(scsi_nexus_find(nexus, task->lun));
	task->pi = (struct pi_params){ 0 };
	task->issuer = task->at ? nexus_ref_take(&task->at->nexus) : (struct nexus_ref){ 0 };
	task->state = SCSI_TASK_ARRIVING;
	task->aborted = task->inbound = task->continues = false;
	task->length = task->piece.length = task->early_bytes = task->chunk_offset = 0;
	task->chunk_bytes = task->limit = 0;
	task->detail = (struct scsi_detail){ 0 };
	list_append(&nexus->tasks, &task->link);
	nexus->ordered_count += task->attribute == SCSI_ORDERED;
	if (!early_room)
		return NULL;
	/* One that may have to wait for others must not hold what they need to finish. */
	io_buffer_take_now(&task->buffer, view_buffers(nexus->account, task->at),
			   nexus->ordered_count ? 0 : MIN(task->expected_out, scsi_chunk_max(task)),
			   early_room);
	io_buffer_await_peer(&task->buffer);
	return task->buffer.data;
}

void scsi_task_finish(struct scsi_task *task, uint32_t outcome)
{
	struct scsi_nexus *nexus = task->nexus;

	if (task->abandon)
		task->abandon(task);
	if (task->span.end)
		outcome = scsi_span_end(task, outcome);
	task->state = SCSI_TASK_DONE;
	task->outcome = outcome;
	if (outcome)
		task->length = task->chunk_offset;
	if (outcome || !task->inbound || task->aborted)
		task->piece.length = 0;
	if (task->piece.length)
		io_buffer_await_peer(&task->buffer);
	else
		io_buffer_end(&task->buffer);
	if (task->early.data)
		io_buffer_end(&task->early);
	list_remove(&task->link);
	if (nexus->ordered_count)
		loop_defer(loop_of(task), &nexus->wake);
	nexus->ordered_count -= task->attribute == SCSI_ORDERED;
	struct view_link *at = task->at;

	nexus->transport->done(task);
	view_drop(&nexus->view, at);
}

void scsi_task_start(struct scsi_task *task, uint32_t early_bytes, uint32_t outcome)
{
	io_buffer_peer_done(&task->buffer);
	task->early_bytes = early_bytes;
	task->state = SCSI_TASK_DORMANT;
	if (outcome)
		scsi_task_finish(task, outcome);
	else if (task->nexus->ordered_count && task->attribute != SCSI_HEAD_OF_QUEUE)
		loop_defer(loop_of(task), &task->nexus->wake);
	else
		scsi_dispatch(task);
}

void scsi_task_abort(struct scsi_task *task)
{
	assert(loop_is_current(loop_of(task)));
	task->aborted = true;
	if (task->state == SCSI_TASK_EMULATED)
		emulated_io_cancel(&task->emulated);
	else if (task->state == SCSI_TASK_SUBMITTED)
		volume_cancel(&task->io);
	else if (task->state <= SCSI_TASK_CLAIMING)
		scsi_task_finish(task, SCSI_TASK_ABORTED);
}

size_t scsi_task_sense(const struct scsi_task *task, uint8_t sense[SCSI_SENSE_BYTES])
{
	bool descriptors = task->at && (scsi_settings(task->at) & SCSI_SETTING_DESCRIPTOR_SENSE);

	return scsi_key_of(task->outcome)
		       ? scsi_sense_format(sense, task->outcome, task->detail, descriptors)
		       : 0;
}

static void set_piece(struct scsi_task *task, uint32_t skipped)
{
	task->piece.data = task->buffer.data + skipped;
	task->piece.offset = task->chunk_offset + skipped;
	task->piece.length = task->chunk_bytes - skipped;
}

static void move(struct scsi_task *task, void (*how)(struct scsi_task *task))
{
	task->state = SCSI_TASK_MOVING;
	io_buffer_await_peer(&task->buffer);
	how(task);
}

static void next_chunk(struct scsi_task *task)
{
	uint32_t most = scsi_chunk_max(task);

	if (task->pi.carried)
		most -= most % scsi_stride(task);
	task->chunk_offset += task->chunk_bytes;
	task->chunk_bytes = MIN(task->limit - task->chunk_offset, most);
	task->state = SCSI_TASK_WORKING;

	uint32_t here = task->early_bytes;

	task->early_bytes = 0;
	if (task->inbound || here >= task->chunk_bytes) {
		task->step(task);
		return;
	}
	set_piece(task, here);
	move(task, task->nexus->transport->fetch);
}

static void suspend(struct scsi_task *task)
{
	task->state = SCSI_TASK_SUSPENDED;
	task->continues = true;
	task->chunk_bytes = task->piece.length = 0;
}

void scsi_task_suspend(struct scsi_task *task)
{
	io_buffer_end(&task->buffer);
	if (task->early.data)
		task->buffer = task->early;
	task->early.data = NULL;
	suspend(task);
}

bool scsi_task_yields(struct scsi_task *task, void (*abandon)(struct scsi_task *task))
{
	if (!task->nexus->paused)
		return false;
	task->early_bytes = task->chunk_bytes;
	task->abandon = abandon;
	suspend(task);
	return true;
}

/* A paused transport keeps what its peer does not take, so a long read must not go on. */
static void next_inbound_chunk(struct scsi_task *task)
{
	if (task->nexus->paused) {
		task->chunk_offset += task->chunk_bytes;
		scsi_task_suspend(task);
	} else {
		next_chunk(task);
	}
}

void scsi_task_moved(struct scsi_task *task, uint32_t outcome)
{
	io_buffer_peer_done(&task->buffer);
	task->state = SCSI_TASK_WORKING;
	if (outcome || task->aborted)
		scsi_task_finish(task, outcome ? outcome : SCSI_TASK_ABORTED);
	else if (task->inbound)
		next_inbound_chunk(task);
	else
		task->step(task);
}

void scsi_task_stepped(struct scsi_task *task, uint32_t outcome)
{
	bool last = task->chunk_offset + task->chunk_bytes == task->limit;

	if (task->inbound)
		set_piece(task, 0);
	if (outcome || last)
		scsi_task_finish(task, outcome);
	else if (task->aborted)
		scsi_task_finish(task, SCSI_TASK_ABORTED);
	else if (task->inbound)
		move(task, task->nexus->transport->send);
	else
		next_chunk(task);
}

static void have_buffer(struct io_buffer *buffer)
{
	struct scsi_task *task = container_of(buffer, struct scsi_task, buffer);

	if (task->early.data) {
		memcpy(buffer->data, task->early.data, task->early_bytes);
		io_buffer_end(&task->early);
	}
	next_chunk(task);
}

static void claim(struct scsi_task *task)
{
	struct io_buffer *buffer = &task->buffer;

	if (task->nexus->paused) {
		suspend(task);
		return;
	}
	if (buffer->data && task->inbound) {
		io_buffer_end(buffer);
	} else if (buffer->data && (!io_buffer_on_heap(buffer) ||
				    task->chunk_offset + task->early_bytes >= task->limit)) {
		next_chunk(task);
		return;
	} else if (buffer->data) {
		/* It is from the heap, so it is too small, and no device can fill it. */
		task->early = *buffer;
		buffer->data = NULL;
	}
	task->state = SCSI_TASK_CLAIMING;
	if (io_buffer_take(buffer, view_buffers(task->nexus->account, task->at), task->buffer_bytes,
			   have_buffer))
		have_buffer(buffer);
}

void scsi_task_transfer(struct scsi_task *task, bool inbound, uint64_t length,
			void (*step)(struct scsi_task *task))
{
	task->inbound = inbound;
	task->length = length;
	task->limit = (uint32_t)MIN(length, inbound ? task->expected_in : task->expected_out);
	task->buffer_bytes = (uint32_t)MIN(length, scsi_chunk_max(task));
	task->step = step;
	if (length && !inbound && task->expected_in)
		scsi_task_finish(task, SCSI_BAD_COMMAND_UNIT);
	else if (task->limit > task->chunk_offset)
		claim(task);
	else if (task->chunk_offset) /* Only a loaded task can begin beyond its end. */
		scsi_task_finish(task, SCSI_INTERNAL_FAILURE);
	else
		scsi_task_finish(task, SCSI_GOOD);
}

void scsi_task_take_list(struct scsi_task *task, size_t length,
			 void (*step)(struct scsi_task *task))
{
	if (length > task->expected_out || length > SCSI_WHOLE_BYTES)
		scsi_task_finish(task, SCSI_BAD_LIST_LENGTH);
	else
		scsi_task_transfer(task, false, length, step);
}

void scsi_task_reply(struct scsi_task *task, size_t room, uint32_t allocation_length,
		     void (*step)(struct scsi_task *task))
{
	task->inbound = true;
	task->length = allocation_length;
	task->buffer_bytes = (uint32_t)room;
	task->step = step;
	claim(task);
}

void scsi_task_replied(struct scsi_task *task, size_t length)
{
	assert(length <= task->buffer_bytes);
	task->length = MIN(task->length, length);
	task->chunk_bytes = task->limit = (uint32_t)MIN(task->length, task->expected_in);
	scsi_task_stepped(task, SCSI_GOOD);
}

static void describe_now(struct scsi_task *task)
{
	int length = task->describe(task, memset(task->buffer.data, 0, task->buffer_bytes));

	if (length < 0)
		scsi_task_finish(task, (uint32_t)-length);
	else
		scsi_task_replied(task, (size_t)length);
}

void scsi_task_describe(struct scsi_task *task, size_t room, uint32_t allocation_length,
			int (*describe)(struct scsi_task *task, uint8_t *out))
{
	task->describe = describe;
	scsi_task_reply(task, room, allocation_length, describe_now);
}

void scsi_task_submit(struct scsi_task *task, struct block_request request,
		      void (*done)(struct block_io *io, int status))
{
	task->state = SCSI_TASK_SUBMITTED;
	task->io.request = request;
	task->io.issuer = task->issuer;
	task->io.done = done;
	volume_submit(scsi_volume(task), loop_of(task), &task->io);
}

void scsi_task_emulated(struct scsi_task *task)
{
	task->state = SCSI_TASK_EMULATED;
	emulated_io_start(&task->emulated, loop_of(task));
}
