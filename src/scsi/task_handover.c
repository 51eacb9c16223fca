/*
 * Carries a task through an upgrade. Its command is executed anew, so all that is saved is how far
 * it has got, and the data that has come and is not yet at the volume.
 */
#include "scsi/disk.h"
#include "scsi/handover.h"

static const char what[] = "a SCSI command";

static bool has_begun(const struct scsi_task *task)
{
	return task->state >= SCSI_TASK_SUSPENDED;
}

static uint32_t buffered_bytes(const struct scsi_task *task, const struct scsi_inflow *inflow)
{
	if (!task->buffer.data || (inflow && inflow->dropped))
		return 0;
	if (inflow)
		return inflow->offset - task->chunk_offset;
	return task->state == SCSI_TASK_MOVING ? task->piece.offset - task->chunk_offset
					       : task->early_bytes;
}

json_t *scsi_task_save(const struct scsi_task *task, const struct scsi_inflow *inflow,
		       struct handover *handover)
{
	json_t *saved = must(json_object());
	uint32_t buffered = buffered_bytes(task, inflow);

	if (task->at)
		json_object_set_new(saved, "disk", scsi_save_disk(scsi_volume(task)));
	if (buffered)
		json_object_set_new(saved, "data",
				    handover_put_data(handover, task->buffer.data, buffered));
	if (task->abandon)
		json_object_set_new(
			saved, "progress",
			json_pack("[Ii]", (json_int_t)task->offset,
				  task->cdb[0] == SCSI_EXTENDED_COPY ? task->index : 0));
	handover_set_number(saved, "chunk_bytes", has_begun(task) ? scsi_chunk_max(task) : 0);
	handover_set_number(saved, "done_bytes", task->chunk_offset);
	handover_set_flag(saved, "aborted", task->aborted);
	handover_set_flag(saved, "fenced",
			  nexus_ref_aborted(task->issuer) || (!task->at && task->continues));
	handover_set_flag(saved, "watched", task->span.end);
	handover_set_flag(saved, "torn", task->span.end && task->span.torn);
	return saved;
}

struct saved_task {
	const char *disk;
	const uint8_t *data;
	size_t data_bytes;
	json_int_t chunk_bytes, done_bytes;
	json_t *progress;
	int aborted, fenced, watched, torn;
};

static bool fits(const struct scsi_task *task, const struct saved_task *saved,
		 const struct scsi_inflow *inflow)
{
	uint64_t done = (uint64_t)saved->done_bytes, received = done + saved->data_bytes;
	uint64_t reach = MIN(task->expected_out, done + scsi_chunk_max(task));

	if ((saved->chunk_bytes && saved->chunk_bytes != scsi_chunk_max(task)) ||
	    done > UINT32_MAX || (saved->data_bytes && received > reach))
		return false;
	if (!saved->chunk_bytes && (done || saved->progress || saved->watched || saved->aborted))
		return false;
	return !inflow || (inflow->solicited == (saved->chunk_bytes != 0) && !saved->progress &&
			   (inflow->dropped || (inflow->offset == received &&
						received < inflow->end && inflow->end <= reach)));
}

/* A command must not reach another disk that has come to have its LUN. */
static void bind_disk(struct scsi_task *task, const struct saved_task *saved)
{
	if (saved->disk && task->at && scsi_is_saved_disk(scsi_volume(task), saved->disk)) {
		if (saved->fenced || saved->aborted)
			task->issuer.generation -= GENERATION_STEP;
		return;
	}
	view_drop(&task->nexus->view, task->at);
	task->at = NULL;
	task->issuer = (struct nexus_ref){ 0 };
	task->continues |= saved->disk || saved->fenced;
}

/* Nothing waits for the pool here, since the data is on its way. Returns false without room. */
static bool take_buffer(struct scsi_task *task, size_t needed)
{
	/* One that may have to wait for others must not hold what they need to finish. */
	bool may_wait = !has_begun(task) && task->nexus->ordered_count;

	io_buffer_take_now(&task->buffer, view_buffers(task->nexus->account, task->at),
			   may_wait ? 0 : MIN(task->expected_out, scsi_chunk_max(task)), needed);
	return task->buffer.data;
}

/* The data of a loaded task's fetch is in, and stands where unsolicited data would. */
static void fetched(struct scsi_task *task)
{
	task->early_bytes = task->piece.offset + task->piece.length - task->chunk_offset;
	task->piece.length = 0;
	scsi_dispatch(task);
}

static void await_inflow(struct scsi_task *task, struct scsi_inflow *inflow)
{
	inflow->place = inflow->dropped ? NULL : task->buffer.data + task->early_bytes;
	io_buffer_await_peer(&task->buffer);
	task->state = inflow->solicited ? SCSI_TASK_MOVING : SCSI_TASK_ARRIVING;
	if (!inflow->solicited)
		return;
	task->piece.offset = inflow->offset;
	task->piece.length = inflow->end - inflow->offset;
	task->step = fetched;
}

/* Other nexuses must find these in place as soon as any of them goes on. */
static bool reenter(struct scsi_task *task, const struct saved_task *saved)
{
	uint64_t length;
	json_int_t offset;

	if (saved->watched) {
		if (!scsi_cdb_bytes(task->cdb[0]) || scsi_range(task, UINT64_MAX, &length) ||
		    !length)
			return false;
		scsi_span_begin(task, length, false);
		task->span.torn |= saved->torn;
	}
	if (!saved->progress)
		return true;
	if (json_unpack(saved->progress, "[Ii]", &offset, &task->index))
		return false;
	task->offset = (uint64_t)offset;
	return task->cdb[0] == SCSI_FORMAT_UNIT
		       ? scsi_format_reenter(task)
		       : task->cdb[0] == SCSI_EXTENDED_COPY && scsi_copy_reenter(task);
}

int scsi_task_load(struct scsi_task *task, struct scsi_nexus *nexus, struct scsi_inflow *inflow,
		   const json_t *part, struct handover *handover, struct error *err)
{
	struct saved_task saved = { 0 };
	json_t *data = NULL;

	if (handover_unpack(part, what, err, "{s?s s?o s?o s?I s?I s?b s?b s?b s?b}", "disk",
			    &saved.disk, "data", &data, "progress", &saved.progress, "chunk_bytes",
			    &saved.chunk_bytes, "done_bytes", &saved.done_bytes, "aborted",
			    &saved.aborted, "fenced", &saved.fenced, "watched", &saved.watched,
			    "torn", &saved.torn))
		return err->code;
	scsi_task_arrive(task, nexus, 0);
	if ((data && !(saved.data = handover_bytes(handover, data, &saved.data_bytes))) ||
	    !fits(task, &saved, inflow))
		return handover_refuse(what, err);
	task->continues = saved.chunk_bytes;
	task->state = saved.chunk_bytes ? SCSI_TASK_SUSPENDED : SCSI_TASK_DORMANT;
	task->aborted = saved.aborted;
	task->chunk_offset = (uint32_t)saved.done_bytes;
	task->early_bytes = (uint32_t)saved.data_bytes;
	bind_disk(task, &saved);

	size_t needed =
		inflow && !inflow->dropped ? inflow->end - task->chunk_offset : saved.data_bytes;

	if (needed && !take_buffer(task, needed))
		return error_set(err, -ENOMEM,
				 "no buffer is left for the data of %s; try again under less load",
				 nexus->view.host.name);
	if (saved.data_bytes)
		memcpy(task->buffer.data, saved.data, saved.data_bytes);
	if (inflow)
		await_inflow(task, inflow);
	return !task->at || reenter(task, &saved) ? 0 : handover_refuse(what, err);
}
