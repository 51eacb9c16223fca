/* The verbs provider: librdmacm's events become the lifecycle's, and slow verbs go to a worker. */
#include "base/log.h"
#include "fabric/pinned.h"
#include "fabric/verbs/gids.h"
#include "fabric/verbs/link.h"

#define RESOLVE_MS 2000
#define RETRIES 7 /* For "receiver not ready", 7 means without limit. */
#define RNR_TIMER_640_US 12
#define LAST_RECEIVE_MS 1000 /* qedr never says that it has taken its last. */
#define TRIES_MAX 16
#define IB_REJECT_NO_LISTENER 8
#define IB_REJECT_BY_CONSUMER 28

static struct verbs_link *link_of(struct job *job)
{
	return container_of(job, struct verbs_link, job);
}

static void start_job(struct verbs_link *link, void (*work)(struct job *),
		      void (*done)(struct job *))
{
	/* This fails once the device is gone. The events then left are read and ignored. */
	if (link->hears_events)
		rdma_migrate_id(link->cm.id, link->cm.channel);
	link->hears_events = false;
	link->busy = true;
	job_submit(&link->job, &verbs_work_queue, link->conn->loop, work, done);
}

static void job_failed(struct verbs_link *link, enum fabric_event outcome, int code)
{
	link->outcome = outcome;
	error_format(&link->error, code, "%s", strerror(-code));
}

static void destroy_queues(struct job *job)
{
	verbs_queues_destroy(link_of(job));
}

static void queues_destroyed(struct job *job)
{
	verbs_channel_put(link_of(job)->completions);
	fabric_stopped(link_of(job)->conn);
}

static void settled(struct timer *timer)
{
	struct verbs_link *link = container_of(timer, struct verbs_link, settle);

	timer_stop(timer);
	verbs_alarm_stop(&link->alarm);
	start_job(link, destroy_queues, queues_destroyed);
}

static void break_queues(struct job *job)
{
	verbs_queues_break(link_of(job));
}

/* Until the device says otherwise, it may still complete receives of a shared queue. */
static void queues_broken(struct job *job)
{
	struct verbs_link *link = link_of(job);

	if (link->receives && link->receives->srq && link->cm.id->qp && !link->took_last_receive)
		timer_start(link->conn->loop, &link->settle, LAST_RECEIVE_MS);
	else
		settled(&link->settle);
}

static void stop(struct fabric_conn *conn)
{
	struct verbs_link *link = conn->link;

	link->stop_wanted = true;
	if (link->busy)
		return;
	verbs_data_stop(link);
	start_job(link, break_queues, queues_broken);
}

static void destroy_rest(struct job *job)
{
	struct verbs_link *link = link_of(job);

	verbs_buffers_destroy(link);
	verbs_id_close(&link->cm);
}

static void rest_destroyed(struct job *job)
{
	struct fabric_conn *conn = link_of(job)->conn;

	verbs_channel_put(link_of(job)->events);
	free(link_of(job));
	fabric_destroyed(conn);
}

static void destroy(struct fabric_conn *conn)
{
	start_job(conn->link, destroy_rest, rest_destroyed);
}

static enum fabric_event rejection(const struct verbs_link *link, int status)
{
	/* siw gives ECONNRESET for a rejection, and fails rdma_connect() if nobody listens. */
	if (status == IB_REJECT_BY_CONSUMER || status == -ECONNRESET ||
	    (status == -ECONNREFUSED && link->conn->greeting.length))
		return FABRIC_EV_REJECTED;
	if (status == IB_REJECT_NO_LISTENER || status == -ECONNREFUSED)
		return FABRIC_EV_REFUSED;
	return FABRIC_EV_CONNECT_ERROR;
}

/*
 * The connection manager leaves the timer at 0, which tells a peer that finds no receive to wait
 * for 655 ms. With a shared receive queue that is an everyday event.
 */
static void shorten_rnr_timer(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attributes = { .min_rnr_timer = RNR_TIMER_640_US };

	if (!verbs_is_iwarp(id->verbs))
		ibv_modify_qp(id->qp, &attributes, IBV_QP_MIN_RNR_TIMER);
}

static void nudge_left(struct fabric_op *op, int status)
{
	op->done = NULL;
}

static void send_empty_write(struct fabric_conn *conn)
{
	struct verbs_link *link = conn->link;

	if (link->nudge.done)
		return;
	link->nudge = (struct fabric_op){ .key = EMPTY_STAG, .done = nudge_left };
	fabric_write(conn, &link->nudge);
}

static void established(struct verbs_link *link, const struct rdma_cm_event *event)
{
	struct fabric_conn *conn = link->conn;

	/*
	 * Not on iWARP: siw reports the two depths swapped, and an iWARP device enforces the agreed
	 * depth itself.
	 */
	if (conn->state == FABRIC_CONNECTING && !verbs_is_iwarp(link->cm.id->verbs))
		conn->read_depth = MIN(conn->read_depth, event->param.conn.initiator_depth);
	if (conn->state == FABRIC_CONNECTING)
		shorten_rnr_timer(link->cm.id);
	if (conn->state == FABRIC_CONNECTING && verbs_is_iwarp(link->cm.id->verbs))
		fabric_nudger_start(&link->nudger, conn, send_empty_write);
	verbs_address_from(&conn->local, rdma_get_local_addr(link->cm.id));
	fabric_report(conn, FABRIC_EV_ESTABLISHED);
}

static void handle(struct verbs_link *link, const struct rdma_cm_event *event)
{
	static const enum fabric_event plain[] = {
		[RDMA_CM_EVENT_ADDR_RESOLVED] = FABRIC_EV_ADDRESS_RESOLVED,
		[RDMA_CM_EVENT_ADDR_ERROR] = FABRIC_EV_ADDRESS_ERROR,
		[RDMA_CM_EVENT_ROUTE_RESOLVED] = FABRIC_EV_ROUTE_RESOLVED,
		[RDMA_CM_EVENT_ROUTE_ERROR] = FABRIC_EV_ROUTE_ERROR,
		[RDMA_CM_EVENT_CONNECT_ERROR] = FABRIC_EV_CONNECT_ERROR,
		[RDMA_CM_EVENT_UNREACHABLE] = FABRIC_EV_UNREACHABLE,
		[RDMA_CM_EVENT_DISCONNECTED] = FABRIC_EV_DISCONNECTED,
		[RDMA_CM_EVENT_DEVICE_REMOVAL] = FABRIC_EV_DEVICE_REMOVAL,
		[RDMA_CM_EVENT_ADDR_CHANGE] = FABRIC_EV_ADDRESS_CHANGE,
		[RDMA_CM_EVENT_TIMEWAIT_EXIT] = FABRIC_EV_TIMEWAIT_EXIT,
	};
	struct fabric_conn *conn = link->conn;

	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL && link->cm.device)
		atomic_store(&link->cm.device->removed, true);
	/* The peer's last messages may say why it disconnected. */
	if (event->event == RDMA_CM_EVENT_DISCONNECTED)
		verbs_poll_now(link);

	if (event->event == RDMA_CM_EVENT_ESTABLISHED)
		established(link, event);
	else if (event->event == RDMA_CM_EVENT_REJECTED)
		fabric_report(conn, rejection(link, event->status));
	else if (event->event < ARRAY_SIZE(plain) && plain[event->event])
		fabric_report(conn, plain[event->event]);
	else /* CONNECT_RESPONSE comes only to an id with no queue pair. */
		fabric_fail(conn, FABRIC_EV_FAULT, "unexpected %s", rdma_event_str(event->event));
}

/* Destroying an id waits for the acknowledgement, and its link outlives it. */
static void cm_ready(struct watch *watch, uint32_t events)
{
	struct verbs_channel *channel = container_of(watch, struct verbs_channel, watch);
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(channel->events, &event)) {
		if (errno != EAGAIN && errno != EINTR)
			log_limited("cannot read the RDMA connection manager's events: %s",
				    strerror(errno));
		return;
	}

	struct verbs_link *link = event->id->context;
	struct rdma_cm_event copy = *event;
	bool answer =
		copy.event == RDMA_CM_EVENT_ESTABLISHED || copy.event == RDMA_CM_EVENT_REJECTED;

	if (answer && link->hears_events && link->conn->state == FABRIC_CONNECTING)
		fabric_private_set(&link->conn->greeting, copy.param.conn.private_data,
				   copy.param.conn.private_data_len);
	rdma_ack_cm_event(event); /* First, because parking the id waits for it too. */
	if (link->hears_events)
		handle(link, &copy);
}

static void alarm_raised(struct verbs_alarm *alarm, unsigned events)
{
	struct verbs_link *link = container_of(alarm, struct verbs_link, alarm);

	link->took_last_receive |= (events & ALARM_LAST_RECEIVE) != 0;
	if (link->stop_wanted) {
		if (link->took_last_receive && timer_running(&link->settle))
			settled(&link->settle);
	} else if (events & ALARM_DEVICE_FAILED) {
		fabric_report(link->conn, FABRIC_EV_DEVICE_REMOVAL);
	} else if (events & ALARM_QUEUE_FAILED) {
		verbs_poll_now(link); /* A failed completion gives a more exact cause. */
		fabric_fail(link->conn, FABRIC_EV_FAULT, "the device gave up on its queue pair");
	} else if (events & ALARM_FIRST_PACKET) {
		rdma_notify(link->cm.id, IBV_EVENT_COMM_EST);
	}
}

/* Takes the link back from a worker. Returns whether the connection goes on. */
static bool resume(struct verbs_link *link)
{
	struct fabric_conn *conn = link->conn;

	link->busy = false;
	if (link->stop_wanted) {
		stop(conn);
		return false;
	}
	if (link->error.code) {
		/* On iWARP, the connection manager may have picked a source port that TCP has. */
		conn->try_again =
			link->outcome == FABRIC_EV_CONNECT_ERROR && conn->tries < TRIES_MAX &&
			(link->error.code == -EADDRINUSE || link->error.code == -EADDRNOTAVAIL);
		if (link->outcome == FABRIC_EV_REFUSED)
			fabric_report(conn, link->outcome);
		else
			fabric_fail(conn, link->outcome, "%s", link->error.text);
		return false;
	}
	return true;
}

/* Takes the id's events on the loop, until the next job. Returns whether the connection goes on. */
static bool hear_events(struct verbs_link *link)
{
	struct fabric_conn *conn = link->conn;
	int code = link->events ? 0 : verbs_channel_get(&link->events, conn->loop, NULL, cm_ready);

	link->cm.id->context = link;
	if (!code)
		code = verbs_channel_take_id(link->events, link->cm.id);
	if (code)
		fabric_fail(conn,
			    code == -ENXIO ? FABRIC_EV_DEVICE_REMOVAL : FABRIC_EV_NO_RESOURCES,
			    "%s", strerror(-code));
	link->hears_events = !code;
	return !code;
}

static void step_done(struct job *job)
{
	if (resume(link_of(job)))
		hear_events(link_of(job));
}

static void attach_device(struct job *job)
{
	struct verbs_link *link = link_of(job);
	int code = link->cm.device ? 0 : verbs_id_attach(&link->cm);

	if (code)
		job_failed(link, FABRIC_EV_NO_RESOURCES, code);
	else
		verbs_device_probe(link->cm.device);
}

static bool device_attached(struct verbs_link *link)
{
	struct fabric_conn *conn = link->conn;

	if (!resume(link))
		return false;
	const struct verbs_device *device = link->cm.device;
	const struct ibv_device_attr *limits = &device->limits;
	conn->depth_limit = device->found.depth;
	conn->queue_costs = verbs_queue_costs(limits);
	conn->read_depth =
		MIN(conn->active ? conn->params.reads_out : link->request_param.initiator_depth,
		    MIN((unsigned)limits->max_qp_init_rd_atom, FABRIC_READ_DEPTH_MAX));
	conn->can_invalidate = device->found.invalidates && !device->refuses_invalidation;
	conn->pins_memory = true;
	conn->carries_immediates = !verbs_is_iwarp(link->cm.id->verbs);
	conn->writes_unacknowledged = verbs_is_iwarp(link->cm.id->verbs);
	conn->any_memory = conn->keys_invalidable = false;
	if (verbs_alarm_start(&link->alarm, conn->loop, link->cm.id->verbs) == 0)
		return true;
	fabric_fail(conn, FABRIC_EV_NO_RESOURCES, "too many open files; raise ulimit -n");
	return false;
}

static struct rdma_conn_param conn_param(const struct verbs_link *link)
{
	const struct fabric_conn *conn = link->conn;

	return (struct rdma_conn_param){
		.private_data = conn->params.greeting.length ? conn->params.greeting.data : NULL,
		.private_data_len = (uint8_t)conn->params.greeting.length,
		.responder_resources = (uint8_t)MIN(
			conn->params.reads_in, (unsigned)link->cm.device->limits.max_qp_rd_atom),
		.initiator_depth = (uint8_t)conn->read_depth,
		.flow_control = 1,
		.retry_count = RETRIES,
		.rnr_retry_count = RETRIES,
	};
}

static void reject(struct fabric_conn *conn, const struct fabric_private *reason)
{
	struct verbs_link *link = conn->link;

	rdma_reject(link->cm.id, reason->length ? reason->data : NULL, (uint8_t)reason->length);
}

static void handshake(struct job *job)
{
	struct verbs_link *link = link_of(job);
	struct fabric_conn *conn = link->conn;
	struct rdma_conn_param ours = conn_param(link);

	if (verbs_queues_create(link, &link->error)) {
		link->outcome = FABRIC_EV_NO_RESOURCES;
		if (!conn->active)
			reject(conn, &conn->params.refusal);
		return;
	}
	/* Failing to get a shared receive queue leaves an error that is not fatal. */
	link->error.code = 0;
	if (conn->active ? rdma_connect(link->cm.id, &ours) : rdma_accept(link->cm.id, &ours))
		job_failed(link,
			   errno == ECONNREFUSED ? FABRIC_EV_REFUSED : FABRIC_EV_CONNECT_ERROR,
			   verbs_errno());
	else if (!conn->active)
		shorten_rnr_timer(link->cm.id);
}

static void handshake_done(struct job *job)
{
	struct verbs_link *link = link_of(job);

	if (!resume(link) || !hear_events(link))
		return;
	verbs_data_start(link);
	link->conn->pool = link->arena->pool;
	link->conn->send_slots = (int)link->send_depth;
	if (link->conn->params.region) {
		link->conn->params.region->address = (uintptr_t)link->arena->mr->addr;
		link->conn->params.region->key = link->arena->mr->rkey;
	}
}

static void connect_or_accept(struct fabric_conn *conn)
{
	struct verbs_link *link = conn->link;
	int code = verbs_channel_get(&link->completions, conn->loop, link->cm.id->verbs,
				     verbs_completions_ready);

	if (code && !conn->active)
		reject(conn, &conn->params.refusal);
	if (code)
		fabric_fail(conn, FABRIC_EV_NO_RESOURCES, "%s", strerror(-code));
	else
		start_job(link, handshake, handshake_done);
}

static struct verbs_link *link_create(void)
{
	struct verbs_link *link = NEW(struct verbs_link);

	link->alarm.raised = alarm_raised;
	link->settle.expired = settled;
	list_init(&link->released);
	list_init(&link->keys);
	list_init(&link->spare_keys);
	return link;
}

static void find_device(struct job *job)
{
	struct verbs_link *link = link_of(job);
	const struct fabric_config *config = &link->conn->fabric->config;
	struct address peer = link->conn->peer, source = config->socket.source;
	int code = verbs_id_open(&link->cm, config->ib_ports ? RDMA_PS_IB : RDMA_PS_TCP, false,
				 config->socket.tos);

	if (!code && rdma_resolve_addr(link->cm.id, source.any.sa_family ? &source.any : NULL,
				       &peer.any, RESOLVE_MS))
		code = verbs_errno();
	if (code)
		job_failed(link, FABRIC_EV_ADDRESS_ERROR, code);
}

static void resolve_address(struct fabric_conn *conn)
{
	struct verbs_link *link = link_create();

	link->conn = conn;
	conn->link = link;
	/* The connection manager would take a loopback address to mean any device's own port. */
	if (address_is_loopback(&conn->peer))
		fabric_report(conn, FABRIC_EV_ADDRESS_ERROR);
	else
		start_job(link, find_device, step_done);
}

static void ready_to_route(struct job *job)
{
	struct verbs_link *link = link_of(job);

	if (!device_attached(link) || !hear_events(link))
		return;
	/* An iWARP device would send its request into whatever listens on that TCP port. */
	if (link->conn->fabric->config.ib_ports && verbs_is_iwarp(link->cm.id->verbs))
		fabric_report(link->conn, FABRIC_EV_ADDRESS_ERROR);
	else if (rdma_resolve_route(link->cm.id, RESOLVE_MS))
		fabric_fail(link->conn, FABRIC_EV_ROUTE_ERROR, "%s", strerror(errno));
}

static void resolve_route(struct fabric_conn *conn)
{
	start_job(conn->link, attach_device, ready_to_route);
}

/* The id stays parked until the request is accepted, so that it can move to another loop. */
static void ready_to_decide(struct job *job)
{
	if (device_attached(link_of(job)))
		fabric_report(link_of(job)->conn, FABRIC_EV_REQUEST);
}

static void arrive(struct fabric_conn *conn)
{
	struct verbs_link *link = conn->link;

	link->conn = conn;
	conn->greeting = link->request;
	verbs_address_from(&conn->local, rdma_get_local_addr(link->cm.id));
	verbs_address_from(&conn->peer, rdma_get_peer_addr(link->cm.id));
	start_job(link, attach_device, ready_to_decide);
}

static void leave(struct fabric_conn *conn)
{
	struct verbs_link *link = conn->link;

	verbs_alarm_stop(&link->alarm);
}

void verbs_take_request(struct fabric *fabric, const struct fabric_listen_params *params,
			int numa_node, struct rdma_cm_event *event)
{
	struct verbs_link *link = link_create();
	struct rdma_cm_id *id = event->id;

	link->request_param = event->param.conn;
	fabric_private_set(&link->request, link->request_param.private_data,
			   link->request_param.private_data_len);
	rdma_ack_cm_event(event);
	int code = verbs_id_adopt(&link->cm, id);
	if (code) {
		log_limited("%s: cannot take an RDMA connection: %s; check ulimit -n",
			    address_text(&params->address).text, strerror(-code));
		verbs_id_close(&link->cm);
		free(link);
		return;
	}
	fabric_arrive(fabric, &verbs_provider, params,
		      loop_pool_next_near(fabric->loops,
					  pinned_loops(loop_pool_size(fabric->loops)), numa_node),
		      link);
}

const struct fabric_provider verbs_provider = {
	.name = "verbs",
	.listen = verbs_listen,
	.serves = verbs_serves,
	.unlisten = verbs_unlisten,
	.take_over = verbs_take_over,
	.let_go = verbs_let_go,
	.resolve_address = resolve_address,
	.arrive = arrive,
	.leave = leave,
	.resolve_route = resolve_route,
	.connect = connect_or_accept,
	.accept = connect_or_accept,
	.reject = reject,
	.post = verbs_post,
	.release = verbs_release,
	.expose = verbs_expose,
	.withdraw = verbs_withdraw,
	.stop = stop,
	.destroy = destroy,
};
