/*
 * Carries a queue's commands through an upgrade. Those that are executing finish first, and a
 * response travels as the transport's unsent output. That leaves the commands that wait:
 *
 *   "buffer"   for a buffer, or for data that the transport can fetch anew
 *   "data"     for the rest of the data that the host has been asked for
 *   "event"    an Asynchronous Event Request
 *   "partner"  a fused command that has its data, or has failed
 *
 * The new server checks each again, as it does a command that has just come.
 */
#include "nvme/target/handover.h"

#include "base/text.h"

#define WHAT "an NVMe command"
#define STATUS_MAX (NVME_DO_NOT_RETRY | NVME_STATUS_MASK)

enum wait {
	FOR_BUFFER,
	FOR_DATA,
	FOR_EVENT,
	FOR_PARTNER,
	WAIT_COUNT,
};

static const char *const wait_names[WAIT_COUNT] = { "buffer", "data", "event", "partner" };

/* A command that got its buffer now would start to execute, so it leaves the line. */
void nvme_requests_pause(struct nvme_queue *queue)
{
	list_for_each (request, &queue->active, struct nvme_request, link) {
		if (request->state == NVME_REQUEST_CLAIMING) {
			io_buffer_end(&request->buffer);
			request->first_failure = NVME_SUCCESS;
		} else if (request->state == NVME_REQUEST_FETCHING) {
			io_buffer_peer_done(&request->buffer);
		}
		nvme_abort_hurry(request);
	}
}

bool nvme_requests_at_rest(const struct nvme_queue *queue)
{
	bool at_rest = true;

	list_for_each (request, &queue->active, struct nvme_request, link)
		at_rest &= request->state != NVME_REQUEST_EXECUTING;
	return at_rest;
}

/* A command whose check has failed in the new server has that status as its `first_failure`. */
void nvme_requests_resume(struct nvme_queue *queue)
{
	list_for_each (request, &queue->active, struct nvme_request, link) {
		if (request->state == NVME_REQUEST_FETCHING)
			io_buffer_await_peer(&request->buffer);
		else if (request->state == NVME_REQUEST_CLAIMING && request->first_failure)
			nvme_request_fetched(request, request->first_failure);
		else if (request->state == NVME_REQUEST_CLAIMING)
			nvme_request_claim(request);
	}
}

/* What a fused command keeps of its data. The first has had the host's PI taken out. */
static size_t kept_bytes(const struct nvme_request *request)
{
	return request->command.opcode == NVME_COMPARE ? request->io.request.length
						       : request->length;
}

static enum wait wait_of(const struct nvme_request *request)
{
	if (request->state == NVME_REQUEST_HELD)
		return request->queue->id ? FOR_PARTNER : FOR_EVENT;
	return request->state == NVME_REQUEST_FETCHING &&
			       request->queue->transport->handover->save_fetch
		       ? FOR_DATA
		       : FOR_BUFFER;
}

/* Returns NULL for a command that the transport carries as input. */
static json_t *save_request(struct nvme_request *request, struct handover *handover)
{
	const struct nvme_queue *queue = request->queue;
	enum wait wait = wait_of(request);
	json_t *saved = wait == FOR_DATA ? queue->transport->handover->save_fetch(request, handover)
					 : must(json_object());

	if (!saved)
		return NULL;
	json_object_set_new(saved, "awaits", json_string(wait_names[wait]));
	nvme_save_bytes(saved, "sqe", &request->command, sizeof(request->command), handover);
	handover_set_flag(saved, "aborted", request->aborted);
	handover_set_flag(saved, "awaits_second", queue->first_of_pair == request);
	handover_set_flag(saved, "follows_first",
			  request->partner && request->link.prev == &request->partner->link);
	if (request->state != NVME_REQUEST_FETCHING && wait != FOR_EVENT)
		handover_set_number(saved, "status", request->first_failure);
	if (wait == FOR_PARTNER && request->first_failure)
		return saved;
	handover_set_number(saved, "length", request->length);
	if (request->at && !nexus_ref_aborted(request->io.issuer))
		nvme_save_hex(saved, "volume", request->volume->identity.uuid, sizeof(uuid_t));
	if (wait == FOR_PARTNER)
		nvme_save_bytes(saved, "data", request->work->data, kept_bytes(request), handover);
	return saved;
}

json_t *nvme_requests_save(struct nvme_queue *queue, struct handover *handover)
{
	json_t *list = must(json_array());

	list_for_each (request, &queue->active, struct nvme_request, link) {
		json_t *saved = request->state == NVME_REQUEST_RESPONDING
					? NULL
					: save_request(request, handover);

		if (saved)
			json_array_append_new(list, saved);
	}
	return list;
}

/*
 * Returns the status that the command has to end with. One that has been fenced stays fenced, and
 * so is one whose namespace ID now leads to another volume.
 */
static uint16_t check_again(struct nvme_request *request, struct nvme_reader *reader)
{
	uint32_t length =
		(uint32_t)nvme_load_number(reader, "length", request->queue->transfer_max);
	uint16_t status = (uint16_t)nvme_load_number(reader, "status", STATUS_MAX);
	uuid_t volume;

	nvme_load_hex(reader, "volume", volume, sizeof(volume));
	request->sgl_bytes = length;
	if (!status)
		status = nvme_request_prepare(request);
	if (!status && request->length != length)
		status = NVME_INTERNAL_ERROR;
	request->length = length;
	if (request->at && uuid_compare(volume, request->volume->identity.uuid))
		request->io.issuer.generation -= GENERATION_STEP;
	return status;
}

static void load_fused(struct nvme_request *request, struct nvme_reader *reader)
{
	request->first_failure = check_again(request, reader);
	if (request->first_failure || !nvme_request_is_fused(request))
		return;
	if (request->command.opcode == NVME_COMPARE)
		request->io.request.pi.carried = false;

	size_t length = kept_bytes(request);

	reader->invalid |= nvme_load_bytes(reader, "data", nvme_request_work(request, length)->data,
					   length) != length;
}

/* The host has been asked for the data, so the command cannot wait for the pool. */
static int load_fetching(struct nvme_request *request, struct nvme_reader *reader,
			 struct error *err)
{
	struct nvme_queue *queue = request->queue;
	uint16_t status = check_again(request, reader);

	if (!request->length || !queue->transport->handover->load_fetch)
		return handover_refuse(WHAT, err);
	io_buffer_take_now(&request->buffer, view_buffers(&queue->base.account, request->at),
			   request->length, request->length);
	request->data = request->buffer.data;
	if (!request->data)
		return error_set(err, -ENOMEM,
				 "%s: no room for the data of its NVMe commands; keep --threads as "
				 "it was, or try again under less load",
				 address_text(&queue->base.peer).text);
	request->state = NVME_REQUEST_FETCHING;
	queue->transport->handover->load_fetch(request, reader, status);
	return 0;
}

static void load_pairing(struct nvme_request *request, struct nvme_reader *reader)
{
	struct nvme_queue *queue = request->queue;
	struct nvme_request *first = container_of(request->link.prev, struct nvme_request, link);

	if (nvme_load_flag(reader, "awaits_second"))
		queue->first_of_pair = request;
	if (!nvme_load_flag(reader, "follows_first"))
		return;
	if (request->link.prev == &queue->active || first->partner) {
		reader->invalid = true;
		return;
	}
	first->partner = request;
	request->partner = first;
}

static int load_request(struct nvme_request *request, struct nvme_reader *reader, struct error *err)
{
	const char *name = json_string_value(json_object_get(reader->object, "awaits"));
	int wait = name ? text_choice(name, wait_names, WAIT_COUNT) : -1, code = 0;

	if (wait < 0 || nvme_load_bytes(reader, "sqe", &request->command,
					sizeof(request->command)) != sizeof(request->command))
		return handover_refuse(WHAT, err);
	request->aborted = nvme_load_flag(reader, "aborted");
	load_pairing(request, reader);
	if (wait == FOR_BUFFER) {
		request->state = NVME_REQUEST_CLAIMING;
		request->first_failure = check_again(request, reader);
		reader->invalid |= !request->length;
	} else if (wait == FOR_DATA) {
		code = load_fetching(request, reader, err);
	} else if (wait == FOR_EVENT) {
		request->state = NVME_REQUEST_HELD;
		reader->invalid |= request->queue->id || !request->queue->controller;
	} else {
		request->state = NVME_REQUEST_HELD;
		reader->invalid |= !nvme_request_is_fused(request);
		load_fused(request, reader);
	}
	return !code && reader->invalid ? handover_refuse(WHAT, err) : code;
}

int nvme_requests_load(struct nvme_queue *queue, const json_t *list, struct handover *handover,
		       struct error *err)
{
	int code = 0;

	for (size_t i = 0; !code && i < json_array_size(list); i++)
		code = load_request(nvme_request_take(queue),
				    &(struct nvme_reader){ .object = json_array_get(list, i),
							   .handover = handover },
				    err);
	return code;
}
