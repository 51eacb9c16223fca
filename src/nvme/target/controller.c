/* A controller's life: creation, enabling, reset, shutdown, keep-alive, and its queues' leaving. */
#include "base/text.h"
#include "nvme/target/core.h"

/* A host that sends on time can still be heard late. */
#define KEEP_ALIVE_GRACE_MS 2000
/* Fabrics 1.1, section 5: a discovery controller with no keep-alive has a fixed time-out. */
#define DISCOVERY_IDLE_MS 120000

static pthread_mutex_t *lock_of(const struct nvme_queue *queue)
{
	return &queue->portal->target->roster.lock;
}

static void keep_alive_expired(struct timer *timer)
{
	struct nvme_controller *controller =
		container_of(timer, struct nvme_controller, keep_alive);

	nvme_queue_close(controller->admin,
			 controller->keep_alive_ms ? "the host's keep-alive has stopped" : NULL);
}

void nvme_controller_keep_alive(struct nvme_controller *controller)
{
	struct loop *loop = controller->admin->loop;

	if (controller->keep_alive_ms)
		timer_start(loop, &controller->keep_alive,
			    (uint64_t)controller->keep_alive_ms + KEEP_ALIVE_GRACE_MS);
	else if (controller->subsystem->is_discovery)
		timer_start(loop, &controller->keep_alive, DISCOVERY_IDLE_MS);
	else
		timer_stop(&controller->keep_alive);
}

static void shut_down(struct nvme_request *request, uint16_t status)
{
	struct nvme_controller *controller = request->queue->controller;

	controller->csts &= ~NVME_CSTS_SHUTTING_DOWN;
	controller->csts |= status ? NVME_CSTS_FATAL : NVME_CSTS_SHUT_DOWN;
	nvme_request_complete(request, NVME_SUCCESS);
}

static void finish_transition(struct nvme_controller *controller)
{
	struct nvme_request *request = controller->transition;

	controller->transition = NULL;
	if (controller->csts & NVME_CSTS_SHUTTING_DOWN) {
		nvme_flush_all(request, shut_down);
		return;
	}
	/* A reset forgets its Asynchronous Event Requests without completing them. */
	list_for_each (held, &controller->admin->active, struct nvme_request, link)
		if (held->state == NVME_REQUEST_HELD)
			nvme_request_end(held);
	nvme_features_reset(controller);
	controller->csts = 0;
	nvme_request_complete(request, NVME_SUCCESS);
}

static void poked(struct task *task)
{
	struct nvme_controller *controller = container_of(task, struct nvme_controller, poke);

	pthread_mutex_lock(lock_of(controller->admin));
	bool quiet = list_empty(&controller->io_queues);
	pthread_mutex_unlock(lock_of(controller->admin));
	if (controller->transition && quiet)
		finish_transition(controller);
	nvme_events_deliver(controller);
}

static void evict_io_queues(struct nvme_controller *controller)
{
	controller->takes_io_queues = false;
	list_for_each (queue, &controller->io_queues, struct nvme_queue, controller_link)
		roster_evict(&queue->member);
}

/* A reset or shutdown completes only once no write of its I/O queues can still land. */
void nvme_controller_configure(struct nvme_request *request, uint32_t cc)
{
	struct nvme_queue *admin = request->queue;
	struct nvme_controller *controller = admin->controller;
	uint32_t raised = cc & ~controller->cc, cleared = controller->cc & ~cc;

	if (controller->transition || (controller->csts & NVME_CSTS_SHUTTING_DOWN)) {
		nvme_request_complete(request, NVME_SEQUENCE_ERROR);
		return;
	}
	controller->cc = cc;
	bool stops = (raised & NVME_CC_SHUTDOWN) || (cleared & NVME_CC_ENABLE);
	if (raised & NVME_CC_SHUTDOWN)
		controller->csts =
			(controller->csts & ~NVME_CSTS_SHUT_DOWN) | NVME_CSTS_SHUTTING_DOWN;
	else if (raised & NVME_CC_ENABLE)
		controller->csts = cc & NVME_CC_MODES ? NVME_CSTS_FATAL : NVME_CSTS_READY;

	pthread_mutex_lock(lock_of(admin));
	controller->takes_io_queues = controller->csts == NVME_CSTS_READY;
	if (stops) {
		evict_io_queues(controller);
		controller->transition = request;
		loop_post(admin->loop, &controller->poke);
	}
	pthread_mutex_unlock(lock_of(admin));
	if (!stops)
		nvme_request_complete(request, NVME_SUCCESS);
}

static bool id_in_use(const struct nvme_subsystem *subsystem, uint16_t id)
{
	list_for_each (controller, &subsystem->controllers, struct nvme_controller, link)
		if (controller->id == id)
			return true;
	return false;
}

/* 0 if there is none. IDs are not reused soon, so a late I/O queue cannot join a stranger. */
static uint16_t free_id(struct nvme_subsystem *subsystem)
{
	for (unsigned tries = 0; tries < NVME_CONTROLLER_ID_MAX; tries++) {
		uint16_t id = subsystem->last_controller_id % NVME_CONTROLLER_ID_MAX + 1;

		subsystem->last_controller_id = id;
		if (!id_in_use(subsystem, id))
			return id;
	}
	return 0;
}

uint16_t nvme_controller_create(struct nvme_queue *queue, struct nvme_subsystem *subsystem,
				const struct nvme_connect_data *host, uint32_t keep_alive_ms)
{
	struct nvme_controller *controller = NEW(struct nvme_controller);

	controller->subsystem = subsystem;
	controller->admin = queue;
	memcpy(controller->hostid, host->hostid, sizeof(controller->hostid));
	text_copy(controller->hostnqn, sizeof(controller->hostnqn), host->hostnqn);
	controller->keep_alive_ms = keep_alive_ms;
	controller->keep_alive.expired = keep_alive_expired;
	controller->poke.run = poked;
	list_init(&controller->io_queues);
	nvme_features_reset(controller);

	pthread_mutex_lock(lock_of(queue));
	controller->id = free_id(subsystem);
	if (controller->id)
		list_append(&subsystem->controllers, &controller->link);
	pthread_mutex_unlock(lock_of(queue));
	if (!controller->id) {
		free(controller);
		return NVME_CONNECT_BUSY;
	}
	queue->controller = controller;
	nvme_controller_keep_alive(controller);
	return NVME_SUCCESS;
}

void nvme_controller_closing(struct nvme_controller *controller)
{
	struct nvme_queue *admin = controller->admin;

	timer_stop(&controller->keep_alive);
	if (controller->transition)
		nvme_request_end(controller->transition);
	controller->transition = NULL;
	pthread_mutex_lock(lock_of(admin));
	evict_io_queues(controller);
	pthread_mutex_unlock(lock_of(admin));
}

void nvme_controller_leave(struct nvme_queue *queue)
{
	struct nvme_controller *controller = queue->controller;

	pthread_mutex_lock(lock_of(queue));
	for (int i = 0; i < NVME_COUNTERS; i++)
		controller->subsystem->totals[i] += queue->counters[i];
	list_remove(&queue->controller_link);
	if (queue == controller->admin) {
		loop_unpost(queue->loop, &controller->poke);
		controller->admin = NULL;
	} else if (controller->admin) {
		loop_post(controller->admin->loop, &controller->poke);
	}
	if (!controller->admin && list_empty(&controller->io_queues)) {
		list_remove(&controller->link);
		free(controller);
	}
	pthread_mutex_unlock(lock_of(queue));
	queue->controller = NULL;
}

void nvme_controller_note_error(const struct nvme_request *request)
{
	const struct nvme_queue *queue = request->queue;
	union nvme_error_entry *entry = &queue->controller->last_error;

	pthread_mutex_lock(lock_of(queue));
	entry->count = to_le64(from_le64(entry->count) + 1);
	entry->sqid = request->completion.sqid;
	entry->cid = request->completion.cid;
	entry->status = request->completion.status;
	entry->location = to_le16(UINT16_MAX);
	entry->lba = queue->id ? request->command.rw.slba : to_le64(0);
	entry->nsid = request->command.nsid;
	pthread_mutex_unlock(lock_of(queue));
}
