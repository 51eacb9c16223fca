/* The NBD target on the shared skeleton, and the life of its connections. */
#include "nbd/connection.h"
#include "target/handover.h"

#define PAUSERS_MAX 32

static struct nbd_conn *conn_of(struct target_conn *base)
{
	return container_of(base, struct nbd_conn, base);
}

void nbd_close(struct nbd_conn *conn, const char *why)
{
	target_conn_close(&conn->base, why);
}

static void skip_more(struct stream *stream)
{
	struct nbd_conn *conn = nbd_conn_of(stream);
	uint32_t step = MIN(conn->skip_bytes, (uint32_t)sizeof(conn->sink));

	conn->skip_bytes -= step;
	if (step)
		stream_expect(stream, conn->sink, step, skip_more);
	else
		conn->skipped(stream);
}

void nbd_skip(struct nbd_conn *conn, uint32_t bytes, stream_filled_fn *then)
{
	conn->skip_bytes = bytes;
	conn->skipped = then;
	skip_more(&conn->stream);
}

static void broken(struct stream *stream, int code)
{
	nbd_close(nbd_conn_of(stream), stream_failure_text(code));
}

static void revoked(struct task *task)
{
	nbd_close(container_of(task, struct nbd_conn, revoked),
		  "its snapshot or volume is being removed or replaced");
}

static void start(struct target_conn *base, int fd, bool tls)
{
	static const struct stream_ops ops = { .broken = broken };
	struct nbd_conn *conn = conn_of(base);

	work_queue_init(&conn->work, 1);
	conn->revoked.run = revoked;
	nbd_replies_init(conn);
	if (target_conn_start_stream(base, &conn->stream, fd, &ops))
		nbd_handshake_start(conn);
}

static const char *overdue(struct target_conn *base)
{
	return "the client has not gone on with the handshake";
}

/*
 * A backup stops reading while its own disk is slow, and cannot reconnect as a host does. So a
 * limited number of clients may pause for any time, with their replies on the heap.
 */
static bool stalled(struct target_conn *base)
{
	struct nbd_conn *conn = conn_of(base);

	if (!conn->has_paused) {
		conn->has_paused = true;
		if (nbd_target_of(conn)->pauser_count++ >= PAUSERS_MAX)
			return false;
	}
	stream_copy_lent(&conn->stream);
	list_for_each (buffer, &base->account.on_peer, struct io_buffer, on_peer)
		io_buffer_end(buffer);
	return true;
}

static void closing(struct target_conn *base)
{
	stream_halt(&conn_of(base)->stream);
}

static void close_conn(struct target_conn *base)
{
	stream_close(&conn_of(base)->stream);
	nbd_replies_close(conn_of(base));
}

static void close_export(struct job *job)
{
	nbd_export_close(&container_of(job, struct nbd_conn, job)->export);
}

static void export_closed(struct job *job)
{
	target_conn_free(&container_of(job, struct nbd_conn, job)->base);
}

static void drained(struct target_conn *base)
{
	struct nbd_conn *conn = conn_of(base);

	if (conn->export.view.volume)
		job_submit(&conn->job, &conn->work, base->loop, close_export, export_closed);
	else
		target_conn_free(base);
}

static void release(struct target_conn *base)
{
	struct nbd_conn *conn = conn_of(base);

	loop_unpost(base->loop, &conn->revoked);
	nbd_target_of(conn)->pauser_count -= conn->has_paused;
	nbd_lookup_clear(&conn->lookup);
	free(conn->option_data);
	free(conn->export.contexts_for);
	free(conn->reply_failure);
}

static const char *obstacle(struct target_conn *base)
{
	return "it uses NBD";
}

/* A reader does not reconnect. A client that has opened nothing yet has no work to lose. */
static int check_end(struct target_conn *base, struct error *err)
{
	const struct nbd_conn *conn = conn_of(base);

	if (!conn->is_transmitting)
		return 0;
	return error_set(err, -EBUSY, "%s is being read over NBD; try again when that is done",
			 conn->export.name);
}

struct target *nbd_target_create(const struct target_config *config, const struct nbd_names *names,
				 void *owner)
{
	static const struct target_tcp_ops socket_ops = { .conn_bytes = sizeof(struct nbd_conn),
							  .start = start };
	static const struct target_conn_ops conn_ops = { .noun = "an NBD connection",
							 .setup_ms = NBD_SETUP_MS,
							 .overdue = overdue,
							 .stalled = stalled,
							 .closing = closing,
							 .close = close_conn,
							 .drained = drained,
							 .release = release };
	static const struct target_handover_ops handover_ops = { .obstacle = obstacle,
								 .check_end = check_end };
	static const struct target_ops ops = { .host_names = ACCESS_NAMELESS,
					       .target_bytes = sizeof(struct nbd_target),
					       .tcp = &socket_ops,
					       .conn = &conn_ops,
					       .handover = &handover_ops };
	struct nbd_target *nbd =
		container_of(target_create(&ops, config), struct nbd_target, target);

	nbd->names = names;
	nbd->owner = owner;
	return &nbd->target;
}
