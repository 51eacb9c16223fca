/* A queue's life: deadlines, and a teardown that waits for the last request. */
#include "base/log.h"
#include "nvme/target/core.h"

#define CONNECT_MS 10000
#define STALL_CHECK_MS 1000
/* How long a host may sit on a buffer: as long as it waits itself, or less if others need one. */
#define STALL_NS (30 * NS_PER_S)
#define STALL_WHILE_STARVING_NS (5 * NS_PER_S)

void nvme_queue_close(struct nvme_queue *queue, const char *why)
{
	if (queue->closing)
		return;
	if (why)
		log_limited("%s: closing an NVMe connection: %s", address_text(&queue->peer).text,
			    why);
	queue->closing = true;
	loop_defer(queue->loop, &queue->teardown);
}

void nvme_queue_evict(struct nvme_queue *queue)
{
	loop_post(queue->loop, &queue->eviction);
}

static void evicted(struct task *task)
{
	nvme_queue_close(container_of(task, struct nvme_queue, eviction), NULL);
}

static void teardown(struct task *task)
{
	struct nvme_queue *queue = container_of(task, struct nvme_queue, teardown);

	if (!queue->closed) {
		queue->closed = true;
		timer_stop(&queue->connect_deadline);
		timer_stop(&queue->stall_watch);
		queue->transport->close(queue);
		list_for_each (request, &queue->active, struct nvme_request, link) {
			if (request->state == NVME_REQUEST_CLAIMING)
				pool_cancel(&queue->account, &request->claim);
			if (request->state == NVME_REQUEST_CLAIMING ||
			    request->state == NVME_REQUEST_HELD)
				nvme_request_end(request);
		}
		if (queue->controller && queue->id == 0)
			nvme_controller_closing(queue->controller);
	}
	if (queue->outstanding)
		return;
	task_cancel(task);
	if (queue->controller)
		nvme_controller_leave(queue);
	queue->transport->drained(queue);
}

void nvme_queue_finish(struct nvme_queue *queue)
{
	struct nvme_target *target = queue->portal->target;
	struct nvme_request *request;

	while ((request = list_pop(&queue->spare, struct nvme_request, link)))
		free(request);
	pthread_mutex_lock(&target->lock);
	list_remove(&queue->link);
	loop_unpost(queue->loop, &queue->eviction);
	pthread_mutex_unlock(&target->lock);
}

static void connect_overdue(struct timer *timer)
{
	nvme_queue_close(container_of(timer, struct nvme_queue, connect_deadline),
			 "it did not connect to a subsystem in time");
}

static void check_for_stall(struct timer *timer)
{
	struct nvme_queue *queue = container_of(timer, struct nvme_queue, stall_watch);
	uint64_t patience_ns =
		pool_starving(queue->account.pool) ? STALL_WHILE_STARVING_NS : STALL_NS;

	list_for_each (request, &queue->active, struct nvme_request, link) {
		bool on_host = request->state == NVME_REQUEST_FETCHING ||
			       request->state == NVME_REQUEST_RESPONDING;

		if (on_host && request->waiting_since_ns + patience_ns < queue->loop->now_ns)
			nvme_queue_close(queue, "the host has stopped sending or taking its data");
	}
	if (queue->account.held_bytes)
		nvme_queue_watch_for_stall(queue);
}

void nvme_queue_watch_for_stall(struct nvme_queue *queue)
{
	if (!timer_running(&queue->stall_watch) && !queue->closing)
		timer_start(queue->loop, &queue->stall_watch, STALL_CHECK_MS);
}

bool nvme_queue_init(struct nvme_queue *queue, const struct nvme_transport *transport,
		     struct nvme_portal *portal, struct loop *loop, struct task *first)
{
	struct nvme_target *target = portal->target;

	queue->transport = transport;
	queue->portal = portal;
	queue->loop = loop;
	queue->flow_control = true;
	queue->teardown.run = teardown;
	queue->eviction.run = evicted;
	queue->connect_deadline.expired = connect_overdue;
	queue->stall_watch.expired = check_for_stall;
	list_init(&queue->active);
	list_init(&queue->spare);

	pthread_mutex_lock(&target->lock);
	bool welcome = !target->stopping;
	if (welcome)
		list_append(&target->queues, &queue->link);
	if (welcome && first)
		loop_post(loop, first);
	pthread_mutex_unlock(&target->lock);
	return welcome;
}

void nvme_queue_start(struct nvme_queue *queue, struct pool *pool)
{
	pool_account_init(&queue->account, pool);
	if (!queue->closing)
		timer_start(queue->loop, &queue->connect_deadline, CONNECT_MS);
}
