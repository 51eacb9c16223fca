/* Drives a connection through its lifecycle, and tears it down in order. */
#include <stdarg.h>
#include <stdio.h>

#include "base/log.h"
#include "fabric/provider.h"

static void conn_free(struct fabric_conn *conn)
{
	struct fabric *fabric = conn->fabric;

	if (conn->params.ops)
		conn->params.ops->closed(conn);
	task_cancel(&conn->advance);
	free(conn);
	atomic_fetch_sub(&fabric->users, 1);
}

static void enter(struct fabric_conn *conn)
{
	if (conn->state < FABRIC_LIVE)
		timer_start(conn->loop, &conn->deadline, FABRIC_SETUP_MS);
	else
		timer_stop(&conn->deadline);

	switch (conn->state) {
	case FABRIC_RESOLVING_ADDRESS:
		conn->provider->resolve_address(conn);
		break;
	case FABRIC_RESOLVING_ROUTE:
		conn->provider->resolve_route(conn);
		break;
	case FABRIC_CONNECTING:
		conn->provider->connect(conn);
		break;
	case FABRIC_ARRIVING:
		conn->provider->arrive(conn);
		break;
	case FABRIC_REQUESTED:
		conn->request(conn);
		assert(conn->state != FABRIC_REQUESTED);
		break;
	case FABRIC_ACCEPTING:
		conn->provider->accept(conn);
		break;
	case FABRIC_CLOSED:
		break;
	/* The protocol hears of the other states from a task, so never inside its own call. */
	default:
		loop_defer(conn->loop, &conn->advance);
	}
}

static void apply(struct fabric_conn *conn, enum fabric_event event, const char *details)
{
	enum fabric_state next = fabric_next_state(conn->state, event);

	assert(next != FABRIC_INVALID);
	if (next == conn->state)
		return;
	if (next == FABRIC_DRAINING) {
		conn->cause = event;
		error_format(&conn->error, fabric_event_code(event), "%s%s%s",
			     fabric_event_text(event), *details ? ": " : "", details);
	}
	conn->state = next;
	enter(conn);
}

void fabric_report(struct fabric_conn *conn, enum fabric_event event)
{
	apply(conn, event, "");
}

void fabric_fail(struct fabric_conn *conn, enum fabric_event event, const char *format, ...)
{
	char details[512];
	va_list args;

	va_start(args, format);
	vsnprintf(details, sizeof(details), format, args);
	va_end(args);
	apply(conn, event, details);
}

/* The provider to try after this one has failed to find a listener, or NULL. */
static const struct fabric_provider *fallback(const struct fabric_conn *conn)
{
	const struct fabric_provider *const *provider = conn->fabric->providers;

	if (!conn->active || conn->announced || conn->cause == FABRIC_EV_CLOSE ||
	    conn->cause == FABRIC_EV_REJECTED || conn->cause == FABRIC_EV_NO_RESOURCES)
		return NULL;
	if (conn->try_again)
		return conn->provider;
	while (*provider != conn->provider)
		provider++;
	return provider[1];
}

static void announce(struct fabric_conn *conn)
{
	struct fabric_message *message;

	if (!conn->announced) {
		conn->announced = true;
		conn->read_slots = conn->read_depth;
		conn->params.ops->established(conn);
	}
	while (conn->state == FABRIC_LIVE && !conn->paused &&
	       (message = list_pop(&conn->early, struct fabric_message, link)))
		conn->params.ops->received(conn, message);
	fabric_queue_pump(conn);
	fabric_queue_cancel(conn);
}

static void drain(struct fabric_conn *conn)
{
	struct fabric_message *message;

	if (conn->drain == DRAIN_BEGIN) {
		conn->drain = DRAIN_STOPPING;
		if (!conn->params.ops && conn->cause == FABRIC_EV_CONNECT_ERROR)
			log_limited("%s: %s", address_text(&conn->peer).text, conn->error.text);
		if (conn->params.ops && !fallback(conn))
			conn->params.ops->closing(conn);
		conn->provider->stop(conn);
	}
	if (conn->drain != DRAIN_STOPPED && conn->drain != DRAIN_WAITING)
		return;
	while ((message = list_pop(&conn->early, struct fabric_message, link)))
		fabric_release(conn, message);
	if (!fallback(conn)) {
		fabric_queue_cancel(conn);
		if (conn->drain == DRAIN_STOPPED && conn->params.ops && conn->params.ops->stopped)
			conn->params.ops->stopped(conn);
		conn->drain = DRAIN_WAITING;
		if (conn->holds || conn->messages_held)
			return;
	}
	conn->drain = DRAIN_DESTROYING;
	conn->provider->destroy(conn);
}

static void move(struct fabric_conn *conn)
{
	timer_stop(&conn->deadline);
	conn->provider->leave(conn);
	conn->loop = conn->destination;
	loop_post(conn->loop, &conn->arrive);
}

static void advance(struct task *task)
{
	struct fabric_conn *conn = container_of(task, struct fabric_conn, advance);

	if (conn->state == FABRIC_LIVE)
		announce(conn);
	else if (conn->state == FABRIC_DRAINING)
		drain(conn);
	else if (conn->state == FABRIC_MOVING)
		move(conn);
}

void fabric_stopped(struct fabric_conn *conn)
{
	conn->drain = DRAIN_STOPPED;
	loop_defer(conn->loop, &conn->advance);
}

void fabric_destroyed(struct fabric_conn *conn)
{
	const struct fabric_provider *next = fallback(conn);

	conn->link = NULL;
	if (!next) {
		fabric_queue_cancel(conn);
		fabric_report(conn, FABRIC_EV_DRAINED);
		conn_free(conn);
		return;
	}
	conn->provider = next;
	conn->try_again = false;
	conn->tries++;
	conn->drain = DRAIN_BEGIN;
	fabric_report(conn, FABRIC_EV_RETRY);
	if (conn->abandoned)
		fabric_close(conn);
}

static void expired(struct timer *timer)
{
	fabric_report(container_of(timer, struct fabric_conn, deadline), FABRIC_EV_TIMEOUT);
}

static void arrive(struct task *task)
{
	fabric_report(container_of(task, struct fabric_conn, arrive), FABRIC_EV_ARRIVAL);
}

struct fabric_conn *fabric_conn_create(struct fabric *fabric,
				       const struct fabric_provider *provider, struct loop *loop)
{
	struct fabric_conn *conn = NEW(struct fabric_conn);

	conn->fabric = fabric;
	conn->provider = provider;
	conn->loop = loop;
	conn->state = FABRIC_NEW;
	conn->arrive.run = arrive;
	conn->advance.run = advance;
	conn->deadline.expired = expired;
	list_init(&conn->early);
	list_init(&conn->waiting);
	list_init(&conn->waiting_reads);
	list_init(&conn->posted);
	atomic_fetch_add(&fabric->users, 1);
	return conn;
}

void fabric_arrive(struct fabric *fabric, const struct fabric_provider *provider,
		   const struct fabric_listen_params *params, struct loop *loop, void *link)
{
	struct fabric_conn *conn = fabric_conn_create(fabric, provider, loop);

	conn->link = link;
	conn->owner = params->owner;
	conn->request = params->request;
	loop_post(loop, &conn->arrive);
}

static void take_params(struct fabric_conn *conn, const struct fabric_params *params)
{
	assert(params->ops && params->receive_depth && params->receive_bytes && params->send_depth);
	conn->params = *params;
	conn->params.reads_in = MIN(params->reads_in, FABRIC_READ_DEPTH_MAX);
	conn->params.reads_out = MIN(params->reads_out, FABRIC_READ_DEPTH_MAX);
	conn->owner = params->owner;
}

struct fabric_conn *fabric_connect(struct fabric *fabric, struct loop *loop,
				   const struct address *peer, const struct fabric_params *params)
{
	struct fabric_conn *conn = fabric_conn_create(fabric, fabric->providers[0], loop);

	conn->active = true;
	conn->peer = *peer;
	take_params(conn, params);
	fabric_report(conn, FABRIC_EV_CONNECT);
	return conn;
}

void fabric_accept(struct fabric_conn *conn, const struct fabric_params *params)
{
	take_params(conn, params);
	conn->read_depth = MIN(conn->read_depth, conn->params.reads_out);
	fabric_report(conn, FABRIC_EV_ACCEPT);
}

void fabric_reject(struct fabric_conn *conn, const void *data, size_t length)
{
	struct fabric_private reason;

	assert(conn->state == FABRIC_REQUESTED);
	fabric_private_set(&reason, data, length);
	conn->provider->reject(conn, &reason);
	fabric_close(conn);
}

void fabric_move(struct fabric_conn *conn, struct loop *loop)
{
	conn->destination = loop;
	fabric_report(conn, FABRIC_EV_MOVE);
}

const char *fabric_provider_name(const struct fabric_conn *conn)
{
	return conn->provider->name;
}

const char *fabric_failure_text(const struct fabric_conn *conn)
{
	bool ordinary = conn->cause == FABRIC_EV_CLOSE || conn->cause == FABRIC_EV_DISCONNECTED ||
			conn->cause == FABRIC_EV_TIMEWAIT_EXIT;

	return ordinary ? NULL : conn->error.text;
}

void fabric_close(struct fabric_conn *conn)
{
	conn->abandoned = true;
	if (conn->state != FABRIC_CLOSED)
		fabric_report(conn, FABRIC_EV_CLOSE);
}

void fabric_hold(struct fabric_conn *conn)
{
	conn->holds++;
}

void fabric_drop(struct fabric_conn *conn)
{
	assert(conn->holds);
	if (--conn->holds == 0)
		loop_defer(conn->loop, &conn->advance);
}
