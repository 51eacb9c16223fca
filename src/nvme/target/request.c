/* A command's life: checks, a buffer, the host's data, the handler, the response. */
#include "nvme/target/core.h"

static void wait_for_host(struct nvme_request *request, int state)
{
	request->state = state;
	io_buffer_await_peer(&request->buffer);
}

struct nvme_request *nvme_request_take(struct nvme_queue *queue)
{
	if (queue->base.outstanding >= queue->entries)
		return NULL;

	struct nvme_request *request = list_pop(&queue->spare, struct nvme_request, link);
	if (!request)
		request = must(calloc(1, queue->transport->request_bytes));
	request->queue = queue;
	request->borrowed = request->data = NULL;
	request->error_lba = UINT64_MAX;
	request->sgl_bytes = request->length = request->reply_bytes = 0;
	request->completion.result = to_le64(0);
	request->state = NVME_REQUEST_EXECUTING;
	list_append(&queue->active, &request->link);
	queue->base.outstanding++;
	return request;
}

void *nvme_request_capsule_buffer(struct nvme_request *request, size_t length)
{
	struct nvme_queue *queue = request->queue;
	const struct view_link *link =
		queue->id ? view_find(&queue->view, from_le32(request->command.nsid)) : NULL;

	io_buffer_take_now(&request->buffer, view_buffers(&queue->base.account, link), length,
			   length);
	wait_for_host(request, NVME_REQUEST_FETCHING);
	return request->buffer.data;
}

uint16_t nvme_request_use_capsule(struct nvme_request *request, uint8_t *data, size_t length)
{
	uint64_t offset = from_le64(request->command.sgl.address);

	request->sgl_bytes = from_le32(request->command.sgl.length);
	if (!request->sgl_bytes)
		return NVME_SUCCESS;
	if (!nvme_command_sends_data(&request->command))
		return nvme_final(NVME_SGL_TYPE_INVALID);
	if (offset > length)
		return nvme_final(NVME_SGL_OFFSET_INVALID);
	if (!range_within(offset, request->sgl_bytes, length))
		return nvme_final(NVME_SGL_LENGTH_INVALID);
	request->data = data + offset;
	return NVME_SUCCESS;
}

uint16_t nvme_request_find_volume(struct nvme_request *request)
{
	request->at = view_hold(view_find(&request->queue->view, from_le32(request->command.nsid)));
	if (!request->at)
		return nvme_final(NVME_INVALID_NAMESPACE);
	request->volume = request->at->mapping->volume;
	request->io.issuer = nexus_ref_take(&request->at->nexus);
	return request->queue->id && view_path(request->at) >= PATH_STANDBY ? NVME_ANA_INACCESSIBLE
									    : NVME_SUCCESS;
}

bool nvme_request_next_volume(struct nvme_request *request)
{
	struct view *view = &request->queue->view;

	view_drop(view, request->at);
	request->at = view_hold(view_find_from(view, request->step + 1));
	if (!request->at)
		return false;
	request->step = request->at->mapping->number;
	request->volume = request->at->mapping->volume;
	return true;
}

struct nvme_work *nvme_request_work(struct nvme_request *request, size_t data_bytes)
{
	request->work = must(realloc(request->work, sizeof(struct nvme_work) + data_bytes));
	request->work->request = request;
	return request->work;
}

void nvme_request_end(struct nvme_request *request)
{
	struct nvme_queue *queue = request->queue;

	if (request->aborted)
		nvme_abort_victim_ended(request);
	io_buffer_end(&request->buffer);
	view_drop(&queue->view, request->at);
	if (request->work)
		free(request->work);
	if (request->partner)
		request->partner->partner = NULL;
	if (queue->first_of_pair == request)
		queue->first_of_pair = NULL;
	request->at = NULL;
	request->work = NULL;
	request->partner = NULL;
	list_remove(&request->link);
	list_prepend(&queue->spare, &request->link);
	if (target_conn_request_ended(&queue->base) && queue->transport->room)
		queue->transport->room(queue);
}

void nvme_request_complete(struct nvme_request *request, uint16_t status)
{
	struct nvme_queue *queue = request->queue;

	if (queue->base.closing) {
		nvme_request_end(request);
		return;
	}
	queue->head = queue->head + 1U < queue->entries ? queue->head + 1 : 0;
	request->completion.sqhd = to_le16(queue->flow_control ? queue->head : UINT16_MAX);
	request->completion.sqid = to_le16(queue->id);
	request->completion.cid = request->command.cid;
	request->completion.status = to_le16((uint16_t)(status << 1));
	if (status && queue->controller)
		nvme_controller_log_error(request);
	if (!status && !nvme_command_sends_data(&request->command))
		request->reply_bytes = request->length;
	if (!request->reply_bytes)
		io_buffer_end(&request->buffer);
	wait_for_host(request, NVME_REQUEST_RESPONDING);
	queue->transport->respond(request);
}

/* A command that gets here after its connection has begun to close never reaches a volume. */
void nvme_request_fetched(struct nvme_request *request, uint16_t status)
{
	request->state = NVME_REQUEST_EXECUTING;
	io_buffer_peer_done(&request->buffer);
	if (request->aborted)
		status = NVME_ABORT_REQUESTED;
	if (nvme_request_is_fused(request) && !request->queue->base.closing)
		nvme_fused_ready(request, status);
	else if (status || request->queue->base.closing)
		nvme_request_complete(request, status);
	else
		request->handler->execute(request);
}

static void have_buffer(struct io_buffer *buffer)
{
	struct nvme_request *request = container_of(buffer, struct nvme_request, buffer);

	request->data = buffer->data;
	if (!nvme_command_sends_data(&request->command) || request->queue->base.closing) {
		nvme_request_fetched(request, NVME_SUCCESS);
		return;
	}
	wait_for_host(request, NVME_REQUEST_FETCHING);
	request->queue->transport->fetch(request);
}

void nvme_request_claim(struct nvme_request *request)
{
	request->state = NVME_REQUEST_CLAIMING;
	if (io_buffer_take(&request->buffer,
			   view_buffers(&request->queue->base.account, request->at),
			   request->length, have_buffer))
		have_buffer(&request->buffer);
}

static uint16_t find_handler(struct nvme_request *request)
{
	const struct nvme_queue *queue = request->queue;
	const struct nvme_controller *controller = queue->controller;
	const struct nvme_command *command = &request->command;

	if (queue->must_authenticate &&
	    (command->opcode != NVME_FABRICS || command->fctype < NVME_AUTHENTICATION_SEND))
		return nvme_final(NVME_AUTHENTICATION_REQUIRED);
	if (command->opcode == NVME_FABRICS) {
		if (!controller && command->fctype != NVME_CONNECT)
			return nvme_final(NVME_SEQUENCE_ERROR);
		request->handler = nvme_fabrics_handler(command->fctype, queue->id == 0);
	} else if (queue->id) {
		request->handler = nvme_io_handler(command->opcode);
	} else {
		if (!controller ||
		    (!(controller->csts & NVME_CSTS_READY) && command->opcode != NVME_KEEP_ALIVE))
			return nvme_final(NVME_SEQUENCE_ERROR);
		request->handler = nvme_admin_handler(command->opcode, !controller->subsystem);
	}
	return request->handler ? NVME_SUCCESS : nvme_final(NVME_INVALID_OPCODE);
}

uint16_t nvme_request_prepare(struct nvme_request *request)
{
	uint8_t flags = request->command.flags;
	uint16_t status = find_handler(request);

	if (status)
		return status;
	unsigned fuse = flags & NVME_FLAGS_FUSED;
	bool fusible =
		nvme_request_is_fused(request) &&
		request->command.opcode == (fuse == NVME_FUSED_FIRST ? NVME_COMPARE : NVME_WRITE) &&
		fuse != NVME_FLAGS_FUSED;

	if ((fuse && !fusible) ||
	    (request->sgl_bytes && (flags & NVME_FLAGS_POINTER_MASK) != NVME_FLAGS_SGL))
		return nvme_final(NVME_INVALID_FIELD);
	if (request->handler->prepare)
		status = request->handler->prepare(request);
	if (status)
		return status;
	if (request->length > request->queue->transfer_max)
		return nvme_final(NVME_INVALID_FIELD);
	if (request->length && request->length != request->sgl_bytes)
		return nvme_final(NVME_SGL_LENGTH_INVALID);
	return NVME_SUCCESS;
}

void nvme_request_start(struct nvme_request *request, uint16_t status)
{
	struct nvme_queue *queue = request->queue;

	assert(loop_is_current(queue->base.loop));
	if (queue->first_of_pair || nvme_request_is_fused(request))
		nvme_fused_arrived(request);
	if (!status && !queue->base.closing)
		status = nvme_request_prepare(request);
	if (status || request->data || !request->length)
		nvme_request_fetched(request, status);
	else
		nvme_request_claim(request);
}
