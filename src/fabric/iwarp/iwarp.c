/* The embedded iWARP as a provider: its listeners, and the life of its TCP connections. */
#include "fabric/iwarp/link.h"

#define DEPTH_LIMIT 4096

/* Owned by the main loop. */
struct listener {
	struct port_service service;
	struct fabric *fabric;
	struct fabric_listen_params params;
};

static void connected(struct stream *stream)
{
	struct iwarp_link *link = link_of(stream);

	link->conn->local = stream->local;
	mpa_send_request(link);
}

static void broken(struct stream *stream, int code)
{
	struct fabric_conn *conn = link_of(stream)->conn;

	if (code == -ECONNREFUSED)
		fabric_report(conn, FABRIC_EV_REFUSED);
	else if (code != -EPIPE && code != -ECONNRESET)
		fabric_fail(conn, FABRIC_EV_UNREACHABLE, "%s", strerror(-code));
	else if (conn->state == FABRIC_CONNECTING)
		fabric_fail(conn, FABRIC_EV_CONNECT_ERROR,
			    "the peer hung up on our iWARP request; it may serve only TCP there");
	else
		fabric_report(conn, FABRIC_EV_DISCONNECTED);
}

const struct stream_ops iwarp_stream_ops = { connected, broken };

void iwarp_attach(struct iwarp_link *link, struct fabric_conn *conn)
{
	link->conn = conn;
	link->crc |= conn->fabric->config.crc;
	list_init(&link->rx.spare_messages);
	list_init(&link->tx.reads);
	list_init(&link->tx.held_reads);
	list_init(&link->tx.spare_responses);
	conn->link = link;
	conn->depth_limit = DEPTH_LIMIT;
	conn->pool = conn->loop->pool;
	conn->pins_memory = conn->carries_immediates = false;
	conn->any_memory = conn->can_invalidate = conn->keys_invalidable = true;
}

/* There is nothing to resolve: TCP finds the address and the route as it connects. */
static void resolve_address(struct fabric_conn *conn)
{
	iwarp_attach(NEW(struct iwarp_link), conn);
	fabric_report(conn, FABRIC_EV_ADDRESS_RESOLVED);
}

void iwarp_resolve_route(struct fabric_conn *conn)
{
	fabric_report(conn, FABRIC_EV_ROUTE_RESOLVED);
}

static void iwarp_connect(struct fabric_conn *conn)
{
	struct iwarp_link *link = conn->link;
	int code = stream_connect(&link->stream, conn->loop, &conn->peer,
				  &conn->fabric->config.socket, &iwarp_stream_ops);

	if (code)
		broken(&link->stream, code);
}

static void arrive(struct fabric_conn *conn)
{
	struct iwarp_link *link = conn->link;
	bool moved = link->conn;

	iwarp_attach(link, conn);
	int code = moved ? stream_join(&link->stream, conn->loop)
			 : stream_adopt(&link->stream, conn->loop, link->fd, &iwarp_stream_ops);

	conn->local = link->stream.local;
	conn->peer = link->stream.peer;
	if (code)
		broken(&link->stream, code);
	else if (moved)
		fabric_report(conn, FABRIC_EV_REQUEST);
	else
		mpa_await_request(link);
}

static void leave(struct fabric_conn *conn)
{
	stream_leave(&((struct iwarp_link *)conn->link)->stream);
}

void iwarp_stop(struct fabric_conn *conn)
{
	struct iwarp_link *link = conn->link;

	timer_stop(&link->tx.nudger.timer);
	stream_close(&link->stream);
	fabric_stopped(conn);
}

void iwarp_destroy(struct fabric_conn *conn)
{
	struct iwarp_link *link = conn->link;

	iwarp_receive_free(link);
	iwarp_transmit_free(link);
	free(link->stags.slots);
	free(link);
	fabric_destroyed(conn);
}

static void socket_accepted(struct port_service *service, int fd)
{
	struct listener *listener = container_of(service, struct listener, service);
	struct loop_pool *loops = listener->fabric->loops;
	struct iwarp_link *link = NEW(struct iwarp_link);

	link->fd = fd;
	fabric_arrive(listener->fabric, &iwarp_provider, &listener->params,
		      loop_pool_next(loops, loop_pool_size(loops)), link);
}

static int iwarp_listen(struct fabric *fabric, const struct fabric_listen_params *params,
			void **state, struct error *err)
{
	if (!params->port)
		return 0;

	struct listener *listener = NEW(struct listener);
	listener->service.first_byte = MPA_KEY_REQUEST[0];
	listener->service.accept = socket_accepted;
	listener->fabric = fabric;
	listener->params = *params;
	port_add_service(params->port, &listener->service);
	*state = listener;
	return 0;
}

static bool serves(void *state, const struct address *local)
{
	return address_covers(&((struct listener *)state)->params.address, local);
}

static void unlisten(void *state)
{
	struct listener *listener = state;

	list_remove(&listener->service.link);
	free(listener);
}

const struct fabric_provider iwarp_provider = {
	.name = "iwarp",
	.listen = iwarp_listen,
	.serves = serves,
	.unlisten = unlisten,
	.resolve_address = resolve_address,
	.arrive = arrive,
	.leave = leave,
	.resolve_route = iwarp_resolve_route,
	.connect = iwarp_connect,
	.accept = mpa_accept,
	.reject = mpa_reject,
	.post = iwarp_post,
	.release = iwarp_release,
	.expose = iwarp_expose,
	.withdraw = iwarp_withdraw,
	.stop = iwarp_stop,
	.destroy = iwarp_destroy,
};
