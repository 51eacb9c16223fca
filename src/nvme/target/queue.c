/* A queue's life: deadlines, and a teardown that waits for the last request. */
#include "base/log.h"
#include "nvme/target/core.h"

#define CONNECT_MS 10000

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

static void evicted(struct task *task)
{
	nvme_queue_close(container_of(task, struct nvme_queue, member.eviction), NULL);
}

static void teardown(struct task *task)
{
	struct nvme_queue *queue = container_of(task, struct nvme_queue, teardown);

	if (!queue->closed) {
		queue->closed = true;
		if (queue->view.export && queue->id)
			view_revoke(&queue->view);
		timer_stop(&queue->connect_deadline);

		queue->transport->close(queue);
		list_for_each (request, &queue->active, struct nvme_request, link) {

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
	struct nvme_request *request;

	while ((request = list_pop(&queue->spare, struct nvme_request, link)))
		free(request);
	free(queue->exchange);
	free(queue->secured_for);
	buffer_account_stop(&queue->account);
	roster_leave(&queue->member);
}

static void connect_overdue(struct timer *timer)
{
	struct nvme_queue *queue = container_of(timer, struct nvme_queue, connect_deadline);

	nvme_queue_close(queue, queue->must_authenticate
					? "it has not authenticated"
					: "it did not connect to a subsystem in time");
}

static void stalled(struct buffer_account *account)
{
	nvme_queue_close(container_of(account, struct nvme_queue, account),
			 "the host has stopped sending or taking its data");
}

bool nvme_queue_init(struct nvme_queue *queue, const struct nvme_transport *transport,
		     struct nvme_portal *portal, struct loop *loop, struct task *first)
{
	queue->transport = transport;
	queue->portal = portal;
	queue->loop = loop;
	queue->flow_control = true;
	queue->teardown.run = teardown;
	queue->connect_deadline.expired = connect_overdue;
	list_init(&queue->active);
	list_init(&queue->spare);

	return roster_join(&portal->target->roster, &queue->member, loop, evicted, first);
}

void nvme_queue_start(struct nvme_queue *queue, struct pool *pool)
{
	buffer_account_start(&queue->account, queue->loop, pool, stalled);
	if (!queue->closing)
		timer_start(queue->loop, &queue->connect_deadline, CONNECT_MS);
}
