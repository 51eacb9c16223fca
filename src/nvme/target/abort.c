/*
 * Abort (NVMe 1.4 section 5.1). It travels to the loop of its victim's queue, cancels the victim,
 * and comes back once that has been answered. Its controller lasts meanwhile, because the admin
 * queue waits for its requests.
 */
#include "nvme/target/core.h"

#define NOT_ABORTED 1
/* A command that is stuck in storage must not keep the host's Abort waiting with it. */
#define PATIENCE_MS 2000

static void answer(struct task *task)
{
	struct nvme_request *request = container_of(task, struct nvme_work, abort.journey)->request;

	request->queue->controller->aborts--;
	nvme_request_complete(request, NVME_SUCCESS);
}

static void go_back(struct nvme_work *work, bool aborted)
{
	timer_stop(&work->abort.patience);
	if (work->abort.victim)
		work->abort.victim->abort = NULL;
	work->request->completion.result = to_le64(aborted ? 0 : NOT_ABORTED);
	work->abort.journey.run = answer;
	loop_post(work->request->queue->base.loop, &work->abort.journey);
}

static void give_up(struct timer *timer)
{
	go_back(container_of(timer, struct nvme_work, abort.patience), false);
}

void nvme_abort_victim_ended(struct nvme_request *victim)
{
	victim->aborted = false;
	if (victim->abort)
		go_back(victim->abort,
			victim->state == NVME_REQUEST_RESPONDING &&
				from_le16(victim->completion.status) >> 1 == NVME_ABORT_REQUESTED);
}

void nvme_abort_hurry(struct nvme_request *victim)
{
	if (victim->abort && victim->state != NVME_REQUEST_EXECUTING)
		timer_start(victim->abort->abort.loop, &victim->abort->abort.patience, 0);
}

/* The caller holds the target's lock. NULL if the controller has no such queue. */
static struct nvme_queue *find_queue(const struct nvme_request *request)
{
	uint16_t id = from_le16(request->command.abort.sqid);

	if (!id)
		return request->queue;
	list_for_each (queue, &request->queue->controller->io_queues, struct nvme_queue,
		       controller_link)
		if (queue->id == id)
			return queue;
	return NULL;
}

static bool can_abort(const struct nvme_request *request)
{
	if (request->aborted || request->state == NVME_REQUEST_RESPONDING)
		return false;
	return request->state != NVME_REQUEST_EXECUTING || request->handler->cancel;
}

static struct nvme_request *find_victim(const struct nvme_work *work)
{
	const struct nvme_request *request = work->request;
	pthread_mutex_t *lock = &request->queue->base.target->lock;

	/* The queue may have been replaced by one on another loop. One on this loop stays. */
	pthread_mutex_lock(lock);
	struct nvme_queue *queue = find_queue(request);
	bool here = queue && queue->base.loop == work->abort.loop;
	pthread_mutex_unlock(lock);

	if (!here || queue->base.closing)
		return NULL;
	list_for_each (other, &queue->active, struct nvme_request, link)
		if (from_le16(other->command.cid) == from_le16(request->command.abort.cid) &&
		    can_abort(other))
			return other;
	return NULL;
}

/* A command that is being fetched ends in nvme_request_fetched(), once its data has come. */
static void cancel(struct nvme_request *victim)
{
	if (victim->state == NVME_REQUEST_CLAIMING) {
		io_buffer_end(&victim->buffer);
		nvme_request_fetched(victim, NVME_ABORT_REQUESTED);
	} else if (victim->state == NVME_REQUEST_FETCHING) {
		return;
	} else if (nvme_request_is_fused(victim)) {
		nvme_fused_cancel(victim);
	} else if (victim->state == NVME_REQUEST_HELD) {
		nvme_request_complete(victim, NVME_ABORT_REQUESTED);
	} else {
		victim->handler->cancel(victim);
	}
}

static void arrive(struct task *task)
{
	struct nvme_work *work = container_of(task, struct nvme_work, abort.journey);
	struct nvme_request *victim = work->abort.victim = find_victim(work);

	if (!victim) {
		go_back(work, false);
		return;
	}
	victim->aborted = true;
	victim->abort = work;
	timer_start(work->abort.loop, &work->abort.patience, PATIENCE_MS);
	cancel(victim);
	if (victim->queue->base
		    .paused) /* The data that the victim may be waiting for cannot come. */
		nvme_abort_hurry(victim);
}

static void execute(struct nvme_request *request)
{
	struct nvme_queue *admin = request->queue;

	if (admin->controller->aborts == NVME_ABORTS_MAX) {
		nvme_request_complete(request, NVME_ABORT_LIMIT_EXCEEDED);
		return;
	}

	struct nvme_work *work = nvme_request_work(request, 0);

	memset(&work->abort, 0, sizeof(work->abort));
	work->abort.journey.run = arrive;
	work->abort.patience.expired = give_up;
	admin->controller->aborts++;
	pthread_mutex_lock(&admin->base.target->lock);
	const struct nvme_queue *queue = find_queue(request);
	work->abort.loop = (queue ? queue : admin)->base.loop;
	pthread_mutex_unlock(&admin->base.target->lock);
	loop_post(work->abort.loop, &work->abort.journey);
}

const struct nvme_handler nvme_abort_handler = { .execute = execute };
