/*
 * Carries queues through an upgrade. An admin queue brings its controller along, and is saved
 * before that controller's I/O queues; see nvme_controller_join().
 */
#include "nvme/target/handover.h"

#include "auth/dhchap_handover.h"
#include "base/sys.h"
#include "export/handover.h"

#define WHAT "an NVMe queue"

static struct nvme_queue *queue_of(struct target_conn *conn)
{
	return container_of(conn, struct nvme_queue, base);
}

static const struct nvme_transport_handover *transport_of(const struct portal *portal)
{
	return portal->config.carrier == OVER_TCP ? &nvme_tcp_handover : &nvme_rdma_handover;
}

static const char *own_obstacle(struct nvme_queue *queue)
{
	return transport_of(queue->base.portal)->obstacle(queue);
}

/* A host that loses one queue resets the whole controller, so none is carried without the rest. */
static const char *obstacle(struct target_conn *conn)
{
	const struct nvme_controller *controller = queue_of(conn)->controller;
	const char *why = own_obstacle(queue_of(conn));

	if (why || !controller || !controller->admin)
		return why;
	why = own_obstacle(controller->admin);
	list_for_each (queue, &controller->io_queues, struct nvme_queue, controller_link)
		why = why ? why : own_obstacle(queue);
	return why;
}

/* It is 0 only for a timer that is not running. */
static uint64_t left_ms(const struct timer *timer)
{
	if (!timer_running(timer))
		return 0;
	return (timer->deadline_ns - MIN(timer->deadline_ns, sys->now_ns())) / NS_PER_MS + 1;
}

static uint64_t suspend_timer(struct timer *timer)
{
	uint64_t ms = left_ms(timer);

	timer_stop(timer);
	return ms;
}

static bool is_admin(const struct nvme_queue *queue)
{
	return queue->controller && !queue->id;
}

/* The host cannot be heard during the pause, so that does not count against its time-outs. */
static void pause_queue(struct target_conn *conn)
{
	struct nvme_queue *queue = queue_of(conn);

	queue->deadline_left_ms = suspend_timer(&conn->deadline);
	if (is_admin(queue))
		queue->controller->keep_alive_left_ms =
			suspend_timer(&queue->controller->keep_alive);
	transport_of(conn->portal)->pause(queue);
	nvme_requests_pause(queue);
}

static bool is_at_rest(struct target_conn *conn)
{
	const struct nvme_transport_handover *transport = transport_of(conn->portal);
	struct nvme_queue *queue = queue_of(conn);

	/* Its view has a change to take in, or it is about to follow its admin queue out. */
	if (queue->view.outdated ||
	    (queue->id && (!queue->controller->admin || queue->controller->admin->base.closing)))
		return false;
	return nvme_requests_at_rest(queue) &&
	       (!transport->is_at_rest || transport->is_at_rest(queue));
}

static void save_connected(struct nvme_queue *queue, json_t *saved, struct handover *handover)
{
	const struct nvme_controller *controller = queue->controller;

	handover_set_number(saved, "cntlid", controller->id);
	handover_set_number(saved, "qid", queue->id);
	if (controller->subsystem)
		json_object_set_new(saved, "subnqn", json_string(controller->subsystem->name));
	if (!queue->id)
		json_object_set_new(saved, "controller",
				    nvme_controller_save(controller, handover));
	nvme_save_list(saved, "view", view_save(&queue->view));
	handover_set_flag(saved, "must_authenticate", queue->must_authenticate);
	if (queue->exchange)
		json_object_set_new(saved, "dhchap", dhchap_target_save(queue->exchange, handover));
}

static json_t *save(struct target_conn *conn, struct handover *handover)
{
	struct nvme_queue *queue = queue_of(conn);
	json_t *saved = must(json_object());

	transport_of(conn->portal)->save(queue, saved, handover);
	handover_set_number(saved, "entries", queue->entries);
	handover_set_number(saved, "sqhd", queue->head);
	handover_set_flag(saved, "no_flow_control", !queue->flow_control);
	/* On RDMA the deadline can start during the pause. */
	handover_set_number(saved, "deadline_ms",
			    queue->deadline_left_ms + left_ms(&conn->deadline));
	if (queue->controller)
		save_connected(queue, saved, handover);
	nvme_save_list(saved, "commands", nvme_requests_save(queue, handover));
	return saved;
}

/* Which queue of which controller a saved connection is. */
struct place {
	struct export *subsystem;	    /* A reference; NULL for discovery. */
	struct nvme_controller *controller; /* For an I/O queue. */
	uint16_t cntlid, qid;		    /* Both are 0 before Connect. */
};

/* Returns false if the subsystem is served no longer, or the admin queue has been left out. */
static bool find_place(struct target *target, struct nvme_reader *reader, struct place *place)
{
	const json_t *subnqn = json_object_get(reader->object, "subnqn");

	*place = (struct place){
		.cntlid = (uint16_t)nvme_load_number(reader, "cntlid", NVME_CONTROLLER_ID_MAX),
		.qid = (uint16_t)nvme_load_number(reader, "qid", NVME_IO_QUEUES_MAX),
	};
	reader->invalid |= subnqn ? !json_is_string(subnqn) || !place->cntlid : place->qid != 0;
	if (reader->invalid || !subnqn)
		return true;
	pthread_mutex_lock(&target->lock);
	pthread_mutex_lock(&target->catalog.lock);

	struct export *subsystem = catalog_find(&target->catalog, json_string_value(subnqn));

	if (subsystem && place->qid)
		place->controller = nvme_registry_find(
			container_of(target, struct nvme_target, base), subsystem, place->cntlid);
	if (subsystem && (!place->qid || place->controller))
		export_hold(place->subsystem = subsystem);
	pthread_mutex_unlock(&target->catalog.lock);
	pthread_mutex_unlock(&target->lock);
	return place->subsystem;
}

static int load_io_queue(struct nvme_queue *queue, const struct place *place, struct error *err)
{
	pthread_mutex_lock(&queue->base.target->lock);

	bool joined = nvme_controller_join(place->controller, queue, place->qid);

	pthread_mutex_unlock(&queue->base.target->lock);
	return joined ? 0 : handover_refuse(WHAT, err);
}

static int load_connected(struct nvme_queue *queue, const struct place *place,
			  struct nvme_reader *reader, struct error *err)
{
	const json_t *controller = json_object_get(reader->object, "controller");
	const json_t *exchange = json_object_get(reader->object, "dhchap");
	const json_t *view = json_object_get(reader->object, "view");
	json_t *no_disks = must(json_array());
	int code = place->qid ? load_io_queue(queue, place, err)
			      : nvme_controller_load(queue, place->subsystem, place->cntlid,
						     controller, reader->handover, err);

	if (!code && place->subsystem)
		code = view_load(&queue->view, view ? view : no_disks, err);
	json_decref(no_disks);
	queue->must_authenticate = nvme_load_flag(reader, "must_authenticate");
	if (code || !exchange)
		return code;
	nvme_authentication_begin(queue);
	return dhchap_target_load(queue->exchange, exchange, reader->handover, err);
}

static int load_queue(struct nvme_queue *queue, const struct place *place,
		      struct nvme_reader *reader, struct error *err)
{
	const json_t *commands = nvme_load_list(reader, "commands", NVME_ENTRIES_MAX);
	int code = place->cntlid ? load_connected(queue, place, reader, err) : 0;

	/* Commands from before Connect can outnumber the entries that it has asked for. */
	queue->entries = NVME_ENTRIES_MAX;
	if (!code)
		code = nvme_requests_load(queue, commands, reader->handover, err);
	queue->entries = (unsigned)nvme_load_number(reader, "entries", NVME_ENTRIES_MAX);
	queue->head = (uint16_t)nvme_load_number(reader, "sqhd", NVME_ENTRIES_MAX);
	queue->flow_control = !nvme_load_flag(reader, "no_flow_control");
	queue->deadline_left_ms = nvme_load_number(reader, "deadline_ms", UINT32_MAX);
	timer_stop(&queue->base.deadline);
	if (!code && (reader->invalid || queue->head >= queue->entries))
		return handover_refuse(WHAT, err);
	return code;
}

static int load(struct portal *portal, struct loop *loop, const json_t *saved,
		struct handover *handover, struct error *err)
{
	struct nvme_reader reader = { .object = saved, .handover = handover };
	struct place place;

	if (!find_place(portal->target, &reader, &place))
		return 0;
	if (reader.invalid)
		return handover_refuse(WHAT, err);

	struct nvme_queue *queue = transport_of(portal)->load(portal, loop, &reader, err);
	int code = queue ? load_queue(queue, &place, &reader, err) : err->code;

	export_drop(place.subsystem);
	return code;
}

static void resume(struct target_conn *conn)
{
	struct nvme_queue *queue = queue_of(conn);
	struct nvme_controller *controller = queue->controller;

	if (queue->deadline_left_ms)
		timer_start(conn->loop, &conn->deadline, queue->deadline_left_ms);
	if (is_admin(queue) && controller->keep_alive_left_ms)
		timer_start(conn->loop, &controller->keep_alive, controller->keep_alive_left_ms);
	if (is_admin(queue))
		nvme_events_deliver(controller);
	nvme_requests_resume(queue);
	transport_of(conn->portal)->resume(queue);
}

const struct target_handover_ops nvme_handover_ops = {
	.obstacle = obstacle,
	.pause = pause_queue,
	.is_at_rest = is_at_rest,
	.save = save,
	.load = load,
	.resume = resume,
	.save_target = nvme_discovery_save,
	.load_target = nvme_discovery_load,
};
