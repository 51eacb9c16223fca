/*
 * The provider for two processes on one machine. It is the embedded iWARP with shared queues in
 * place of TCP, so keys, Reads and Writes are checked by the same code.
 */
#include "base/sys.h"
#include "fabric/iwarp/link.h"
#include "net/local.h"

#include <unistd.h>

#define SERVICE "fabric"

struct shm_link {
	/* Must come first, because iwarp_destroy() frees the link through it. */
	struct iwarp_link iwarp;
	struct local_link shared;
	struct watch doorbell;
	struct poller poller;
	bool peer_gone;
};

/* Owned by the main loop. */
struct listener {
	struct watch watch;
	struct fabric *fabric;
	struct fabric_listen_params params;
	uid_t user;
};

static struct shm_link *shm_of(struct stream *stream)
{
	return container_of(stream, struct shm_link, iwarp.stream);
}

static ssize_t shm_receive(struct stream *stream, struct iovec *iov, size_t count)
{
	struct shm_link *link = shm_of(stream);
	struct byte_queue *in = &link->shared.in;
	ssize_t filled = queue_filled(in);
	size_t done = 0;

	if (filled <= 0)
		return filled ? filled : link->peer_gone ? 0 : -EAGAIN;
	for (size_t i = 0; i < count; i++) {
		size_t step = MIN(iov[i].iov_len, (size_t)filled - done);

		queue_copy_out(in, in->at + done, iov[i].iov_base, step);
		done += step;
	}
	queue_consume(in, done);
	local_wake(&link->shared, LOCAL_ROOM);
	return (ssize_t)done;
}

static ssize_t shm_send(struct stream *stream, struct iovec *iov, size_t count)
{
	struct shm_link *link = shm_of(stream);
	struct byte_queue *out = &link->shared.out;
	ssize_t room = queue_room(out);
	size_t done = 0;

	/* Keep polling: either an answer is likely soon, or we are waiting for room. */
	if (link->doorbell.events)
		loop_poll(stream->loop, &link->poller);
	if (room <= 0)
		return room ? room : -EAGAIN;
	for (size_t i = 0; i < count; i++) {
		size_t step = MIN(iov[i].iov_len, (size_t)room - done);

		queue_copy_in(out, out->at + done, iov[i].iov_base, step);
		done += step;
	}
	queue_publish(out, done);
	local_wake(&link->shared, LOCAL_DATA);
	return (ssize_t)done;
}

static bool poll_queues(struct poller *poller)
{
	struct shm_link *link = container_of(poller, struct shm_link, poller);
	struct stream *stream = &link->iwarp.stream;
	uint32_t events =
		(stream->filled && (link->peer_gone || queue_filled(&link->shared.in)) ? EPOLLIN
										       : 0) |
		(stream->blocked && stream->state == STREAM_OPEN && queue_room(&link->shared.out)
			 ? EPOLLOUT
			 : 0);

	if (events)
		stream_ready(stream, events);
	return events;
}

static void rest(struct poller *poller)
{
	struct shm_link *link = container_of(poller, struct shm_link, poller);

	local_await(&link->shared, LOCAL_DATA | (link->iwarp.stream.blocked ? LOCAL_ROOM : 0));
	if (poll_queues(poller))
		loop_poll(link->iwarp.conn->loop, poller);
}

static void begin_stream(struct shm_link *link)
{
	static const struct stream_medium medium = { shm_receive, shm_send, NULL };
	struct fabric_conn *conn = link->iwarp.conn;

	conn->local = link->shared.local;
	conn->peer = link->shared.peer;
	stream_attach(&link->iwarp.stream, conn->loop, &medium, &iwarp_stream_ops);
	(conn->active ? mpa_send_request : mpa_await_request)(&link->iwarp);
}

static void doorbell_ready(struct watch *watch, uint32_t events)
{
	struct shm_link *link = container_of(watch, struct shm_link, doorbell);
	struct fabric_conn *conn = link->iwarp.conn;

	if (!link->shared.mapping) {
		int code = local_receive_setup(&link->shared);

		if (code && code != -EAGAIN)
			fabric_fail(conn, FABRIC_EV_CONNECT_ERROR,
				    "the peer's shared memory cannot be used: %s", strerror(-code));
		if (code)
			return;
		begin_stream(link);
	}
	local_drain(&link->shared);
	link->peer_gone |= (events & (EPOLLHUP | EPOLLRDHUP | EPOLLERR)) != 0;
	loop_poll(conn->loop, &link->poller);
}

static bool watch_doorbell(struct shm_link *link)
{
	struct fabric_conn *conn = link->iwarp.conn;

	link->doorbell = (struct watch){ .ready = doorbell_ready, .fd = link->shared.fd };
	link->poller = (struct poller){ .poll = poll_queues, .rest = rest };
	if (loop_watch(conn->loop, &link->doorbell, EPOLLIN | EPOLLRDHUP) == 0)
		return true;
	fabric_report(conn, FABRIC_EV_NO_RESOURCES);
	return false;
}

static void resolve_address(struct fabric_conn *conn)
{
	struct shm_link *link = NEW(struct shm_link);

	link->shared.fd = -1;
	iwarp_attach(&link->iwarp, conn);
	fabric_report(conn, FABRIC_EV_ADDRESS_RESOLVED);
}

static void shm_connect(struct fabric_conn *conn)
{
	struct shm_link *link = conn->link;

	link->shared.peer = conn->peer;
	link->shared.fd = local_dial(SERVICE, &conn->peer, &link->shared.local);

	int code = link->shared.fd < 0 ? link->shared.fd : local_send_setup(&link->shared);

	if (code == -ECONNREFUSED)
		fabric_report(conn, FABRIC_EV_REFUSED);
	else if (code)
		fabric_fail(conn, FABRIC_EV_UNREACHABLE, "not through shared memory: %s",
			    strerror(-code));
	else if (watch_doorbell(link))
		begin_stream(link);
}

static void arrive(struct fabric_conn *conn)
{
	struct shm_link *link = conn->link;

	iwarp_attach(&link->iwarp, conn);
	if (!watch_doorbell(link) || !link->shared.mapping)
		return;
	stream_join(&link->iwarp.stream, conn->loop);
	fabric_report(conn, FABRIC_EV_REQUEST);
}

static void leave(struct fabric_conn *conn)
{
	struct shm_link *link = conn->link;

	loop_watch(conn->loop, &link->doorbell, 0);
	list_remove(&link->poller.link);
}

static void stop(struct fabric_conn *conn)
{
	leave(conn);
	iwarp_stop(conn);
}

static void destroy(struct fabric_conn *conn)
{
	struct shm_link *link = conn->link;

	if (link->shared.fd >= 0)
		sys->close(link->shared.fd);
	local_unmap(&link->shared);
	iwarp_destroy(conn);
}

static void listener_ready(struct watch *watch, uint32_t events)
{
	struct listener *listener = container_of(watch, struct listener, watch);
	struct loop_pool *loops = listener->fabric->loops;
	int fd = local_accept(watch->fd, listener->user);

	if (fd < 0)
		return;

	struct shm_link *link = NEW(struct shm_link);

	link->shared.fd = fd;
	fabric_arrive(listener->fabric, &shm_provider, &listener->params,
		      loop_pool_next(loops, loop_pool_size(loops)), link);
}

static int shm_listen(struct fabric *fabric, const struct fabric_listen_params *params,
		      void **state, struct error *err)
{
	int fd = local_listen(SERVICE, &params->address, false, SOMAXCONN);

	if (fd < 0)
		return error_set(err, fd, "cannot listen on %s through shared memory: %s",
				 address_text(&params->address).text, strerror(-fd));

	struct listener *listener = NEW(struct listener);

	*listener = (struct listener){
		{ .ready = listener_ready, .fd = fd }, fabric, *params, geteuid()
	};
	*state = listener;
	return loop_watch(fabric->main_loop, &listener->watch, EPOLLIN)
		       ? error_set(err, -ENOMEM, "cannot watch a listener")
		       : 0;
}

static bool serves(void *state, const struct address *local)
{
	return address_covers(&((struct listener *)state)->params.address, local);
}

static void unlisten(void *state)
{
	struct listener *listener = state;

	loop_watch(listener->fabric->main_loop, &listener->watch, 0);
	sys->close(listener->watch.fd);
	free(listener);
}

const struct fabric_provider shm_provider = {
	.name = "shm",
	.listen = shm_listen,
	.serves = serves,
	.unlisten = unlisten,
	.resolve_address = resolve_address,
	.arrive = arrive,
	.leave = leave,
	.resolve_route = iwarp_resolve_route,
	.connect = shm_connect,
	.accept = mpa_accept,
	.reject = mpa_reject,
	.post = iwarp_post,
	.release = iwarp_release,
	.expose = iwarp_expose,
	.withdraw = iwarp_withdraw,
	.stop = stop,
	.destroy = destroy,
};
