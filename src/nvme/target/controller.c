/* A controller's life: creation, enabling, reset, shutdown, keep-alive, and its queues' leaving. */
#include "base/text.h"
#include "nvme/target/core.h"

/* A host that sends on time can still be heard late. */
#define KEEP_ALIVE_GRACE_MS 2000
/* Fabrics 1.1, section 5: a discovery controller with no keep-alive has a fixed time-out. */
#define DISCOVERY_IDLE_MS 120000
/* A host is probed unless its keep-alive would end it within two minutes of its death. */
#define UNPROBED_KEEP_ALIVE_MS 90000
#define PROBE_MS 30000

static pthread_mutex_t *lock_of(const struct nvme_queue *queue)
{
	return &queue->base.target->lock;
}

static void keep_alive_expired(struct timer *timer)
{
	struct nvme_controller *controller =
		container_of(timer, struct nvme_controller, keep_alive);

	nvme_queue_close(controller->admin,
			 controller->keep_alive_ms ? "the host's keep-alive has stopped" : NULL);
}

static void probe(struct timer *timer)
{
	struct nvme_queue *admin = container_of(timer, struct nvme_controller, probe)->admin;

	admin->transport->probe(admin);
	timer_start(admin->base.loop, timer, PROBE_MS);
}

void nvme_controller_keep_alive(struct nvme_controller *controller)
{
	struct loop *loop = controller->admin->base.loop;

	if (controller->admin->transport->probe &&
	    (!controller->keep_alive_ms || controller->keep_alive_ms > UNPROBED_KEEP_ALIVE_MS))
		timer_start(loop, &controller->probe, PROBE_MS);
	else
		timer_stop(&controller->probe);
	if (controller->keep_alive_ms)
		timer_start(loop, &controller->keep_alive,
			    nvme_keep_alive_ms(controller) + KEEP_ALIVE_GRACE_MS);
	else if (!controller->subsystem)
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
	/* The Reservation Notification log counts from the last reset. */
	controller->notification_count = controller->notifications_unread = 0;
	controller->events_pending &= ~(1U << NVME_EVENT_RESERVATION);
	controller->csts = 0;
	nvme_request_complete(request, NVME_SUCCESS);
}

static void woken(struct task *task)
{
	struct nvme_controller *controller = container_of(task, struct nvme_controller, wakeup);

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
		target_conn_evict(&queue->base);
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
		loop_post(admin->base.loop, &controller->wakeup);
	}
	pthread_mutex_unlock(lock_of(admin));
	if (!stops)
		nvme_request_complete(request, NVME_SUCCESS);
}

/* What its host sent it may still be on the way, and must not land on what the host writes next. */
static void end_predecessor(struct nvme_controller *old)
{
	if (!old)
		return;
	list_for_each (queue, &old->io_queues, struct nvme_queue, controller_link)
		view_revoke(&queue->view);
	evict_io_queues(old);
	if (old->admin)
		target_conn_evict(&old->admin->base);
}

static void view_evicted(struct view *view)
{
	nvme_queue_close(container_of(view, struct nvme_queue, view), NULL);
}

/* Opens the view of a queue that has joined its controller. */
static void attach(struct nvme_queue *queue)
{
	struct nvme_controller *controller = queue->controller;

	queue->view = (struct view){
		queue->base.loop,
		portal_protocol(queue->base.portal),
		queue->base.portal->config.listener,
		.host.protocol = HOST_NVME,
		.host_name = controller->hostnqn,
		.peer = queue->base.peer,
		.evicted = view_evicted,
		.on_event = queue->id ? NULL : nvme_events_collect,
		.changed = queue->id ? NULL : nvme_events_namespace_changed,
	};
	/* Hosts that give no identifier are not all one host. */
	if (uuid_is_null(controller->hostid))
		text_copy(queue->view.host.name, sizeof(queue->view.host.name),
			  controller->hostnqn);
	else
		uuid_unparse_lower(controller->hostid, queue->view.host.name);
	target_conn_identify(&queue->base, controller->hostnqn, queue->view.host.name);
	if (controller->subsystem)
		view_open(&queue->view, controller->subsystem);
}

bool nvme_controller_join(struct nvme_controller *controller, struct nvme_queue *queue, uint16_t id)
{
	list_for_each (other, &controller->io_queues, struct nvme_queue, controller_link)
		if (other->id == id)
			return false;
	queue->controller = controller;
	queue->id = id;
	list_append(&controller->io_queues, &queue->controller_link);
	/* An upgrade has to load it after its admin queue, even if its socket is the older one. */
	list_remove(&queue->base.link);
	list_append(&queue->base.target->connections, &queue->base.link);
	attach(queue);
	return true;
}

/* A subsystem that is still empty reports a cache, because most volumes have one. */
static enum nvme_cache cache_of_namespaces(const struct view *view)
{
	for (size_t i = 0; i < view->link_count; i++)
		if (!view->links[i]->mapping->volume->write_through)
			return NVME_CACHE_PRESENT;
	return view->link_count ? NVME_CACHE_ABSENT : NVME_CACHE_PRESENT;
}

/*
 * A host reads VWC once, and sends no flushes to a controller without a cache. So that controller
 * writes through even to a namespace that is added later and has one. All of a host's paths report
 * the same, because it may write on one and flush on another.
 */
static void decide_cache(struct nvme_controller *controller)
{
	struct nvme_queue *admin = controller->admin;

	pthread_mutex_lock(lock_of(admin));
	controller->cache = nvme_registry_cache_of_host(nvme_target_of(admin),
							controller->subsystem, controller->hostid);
	if (controller->cache == NVME_CACHE_UNDECIDED)
		controller->cache = cache_of_namespaces(&admin->view);
	pthread_mutex_unlock(lock_of(admin));
	atomic_store(&controller->write_through, controller->cache == NVME_CACHE_ABSENT);
}

static void other_servers_changed(struct task *task)
{
	struct nvme_controller *controller =
		container_of(task, struct nvme_controller, other_servers.changed);

	controller->events_pending |= 1U << NVME_EVENT_DISCOVERY;
	nvme_events_deliver(controller);
}

uint16_t nvme_controller_create(struct nvme_queue *queue, struct export *subsystem,
				const struct nvme_connect_data *host, uint32_t keep_alive_ms)
{
	struct nvme_target *target = nvme_target_of(queue);
	struct nvme_controller *controller = NEW(struct nvme_controller);

	controller->subsystem = subsystem;
	controller->admin = queue;
	if (from_le16(host->cntlid) != NVME_ANY_CONTROLLER)
		controller->id = from_le16(host->cntlid);
	memcpy(controller->hostid, host->hostid, sizeof(controller->hostid));
	memcpy(controller->session_id, host->session_id, sizeof(controller->session_id));
	text_copy(controller->hostnqn, sizeof(controller->hostnqn), host->hostnqn);
	controller->keep_alive_ms = keep_alive_ms;
	controller->keep_alive.expired = keep_alive_expired;
	controller->probe.expired = probe;
	controller->wakeup.run = woken;
	list_init(&controller->io_queues);
	nvme_features_reset(controller);

	pthread_mutex_lock(lock_of(queue));
	end_predecessor(nvme_registry_take_session(target, controller));
	bool added = nvme_registry_add(target, controller);
	if (!added)
		nvme_registry_remove(target, controller);
	pthread_mutex_unlock(lock_of(queue));
	if (!added) {
		free(controller);
		return NVME_CONNECT_BUSY;
	}
	if (subsystem)
		export_hold(subsystem);
	else
		portal_watch_start(&controller->other_servers, queue->base.loop,
				   other_servers_changed);
	queue->controller = controller;
	attach(queue);
	decide_cache(controller);
	nvme_controller_keep_alive(controller);
	return NVME_SUCCESS;
}

void nvme_controller_closing(struct nvme_controller *controller)
{
	struct nvme_queue *admin = controller->admin;

	timer_stop(&controller->keep_alive);
	timer_stop(&controller->probe);
	if (!controller->subsystem)
		portal_watch_stop(&controller->other_servers);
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

	if (!queue->id)
		nvme_discovery_log_free(controller->discovery_log);
	pthread_mutex_lock(lock_of(queue));
	list_remove(&queue->controller_link);
	view_close(&queue->view);
	if (queue == controller->admin) {
		loop_unpost(queue->base.loop, &controller->wakeup);
		controller->admin = NULL;
	} else if (controller->admin) {
		loop_post(controller->admin->base.loop, &controller->wakeup);
	}
	if (!controller->admin && list_empty(&controller->io_queues)) {
		nvme_registry_remove(nvme_target_of(queue), controller);
		export_drop(controller->subsystem);
		free(controller);
	}
	pthread_mutex_unlock(lock_of(queue));
	queue->controller = NULL;
}

void nvme_controller_log_error(const struct nvme_request *request)
{
	const struct nvme_queue *queue = request->queue;
	union nvme_error_entry *entry = &queue->controller->last_error;
	unsigned status = from_le16(request->completion.status) >> 1 & NVME_STATUS_MASK;

	pthread_mutex_lock(lock_of(queue));
	if (status >= NVME_WRITE_FAULT && status <= NVME_REFERENCE_TAG_ERROR)
		queue->controller->media_errors++;
	entry->count = to_le64(from_le64(entry->count) + 1);
	entry->sqid = request->completion.sqid;
	entry->cid = request->completion.cid;
	entry->status = request->completion.status;
	entry->location = to_le16(UINT16_MAX);
	entry->lba = request->error_lba != UINT64_MAX ? to_le64(request->error_lba)
		     : queue->id		      ? request->command.rw.slba
						      : to_le64(0);
	entry->nsid = request->command.opcode == NVME_FABRICS ? to_le32(0) : request->command.nsid;
	pthread_mutex_unlock(lock_of(queue));
}
