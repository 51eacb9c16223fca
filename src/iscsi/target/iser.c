/* The target over iSER (RFC 7145), on any provider: data moves by RDMA Write and RDMA Read. */
#include "base/log.h"
#include "fabric/handover.h"
#include "iscsi/iser_pdu.h"
#include "iscsi/target/handover.h"

#define SEND_DEPTH 128
#define WINDOW_MIN 4
/* A connection may take a quarter of the locked memory that is left. */
#define SHARE_OF_ONE_HOST 4
/* After the login, ib_iser and libiscsi have receives of this much data, whatever they declared. */
#define PEER_RECEIVE_BYTES 128
/* The most that libiscsi moves at once. QEMU sends it as much as the disk says that it takes. */
#define LIBISCSI_TRANSFER_BYTES (256 * KIB)
#define LINGER_MS 1000

struct iser_task {
	struct iscsi_task core;
	struct iser_header keys;
	struct fabric_op transfer;
	struct iser_send reply;
};

/* Owned by its loop, and freed when the connection has closed. */
struct iser_conn {
	struct iscsi_conn core;
	struct fabric_conn *fabric;
	struct iser_header keys; /* Of the PDU that is arriving. */
	bool invalidates;
};

static struct iser_conn *conn_of(struct iscsi_conn *core)
{
	return container_of(core, struct iser_conn, core);
}

static struct iser_task *task_of(struct iscsi_task *core)
{
	return container_of(core, struct iser_task, core);
}

static void command(struct iscsi_task *core)
{
	struct iser_header *keys = &task_of(core)->keys;
	uint32_t solicited = core->scsi.expected_out -
			     MIN(core->scsi.expected_out, core->conn->inbox.data_bytes);

	*keys = conn_of(core->conn)->keys;
	if ((core->scsi.expected_in && !(keys->flags & ISER_READ_KEY)) ||
	    (solicited && !(keys->flags & ISER_WRITE_KEY)))
		core->burst.outcome = SCSI_BAD_COMMAND_UNIT;
}

static void moved(struct fabric_op *op, int status)
{
	iscsi_task_moved(&container_of(op, struct iser_task, transfer)->core, !status);
}

/* `skipped` is how much of the command's data lies before the buffer. */
static struct fabric_op *transfer_of(struct iscsi_task *core, const struct iser_buffer *buffer,
				     uint32_t skipped,
				     void (*done)(struct fabric_op *op, int status))
{
	struct fabric_op *op = &task_of(core)->transfer;

	op->data = core->scsi.piece.data;
	op->length = core->scsi.piece.length;
	op->remote_address = from_be64(buffer->address) + core->scsi.piece.offset - skipped;
	op->key = from_be32(buffer->key);
	op->done = done;
	return op;
}

static void fetch(struct iscsi_task *core)
{
	fabric_read(conn_of(core->conn)->fabric,
		    transfer_of(core, &task_of(core)->keys.write, core->early_bytes, moved));
}

static void send_piece(struct iscsi_task *core)
{
	fabric_write(conn_of(core->conn)->fabric,
		     transfer_of(core, &task_of(core)->keys.read, 0, moved));
}

static void replied(struct fabric_op *op, int status)
{
	iscsi_task_delivered(&container_of(op, struct iser_task, reply.op)->core);
}

static void respond(struct iscsi_task *core, struct iscsi_header *header, const void *data,
		    uint32_t length)
{
	struct iser_conn *conn = conn_of(core->conn);
	struct iser_task *task = task_of(core);
	const struct iser_header *keys = &task->keys;

	if (core->scsi.piece.length)
		fabric_write(conn->fabric, transfer_of(core, &keys->read, 0, NULL));
	task->reply.op.invalidate = conn->invalidates && header->opcode == ISCSI_RESPONSE &&
				    (keys->flags & (ISER_READ_KEY | ISER_WRITE_KEY));
	task->reply.op.key =
		from_be32(keys->flags & ISER_READ_KEY ? keys->read.key : keys->write.key);
	task->reply.op.done = replied;
	iser_send(conn->fabric, &task->reply, header, data, length);
}

static void logged_in(struct iscsi_conn *core)
{
	core->peer_segment_limit =
		core->node ? PEER_RECEIVE_BYTES : core->terms.agreed[ISCSI_INITIATOR_SEGMENT];
	/* Our own initiator has libiscsi's flags, but offers longer bursts. */
	if (core->small_receives && core->terms.agreed[ISCSI_MAX_BURST] <= LIBISCSI_TRANSFER_BYTES)
		core->nexus.transfer_hint = LIBISCSI_TRANSFER_BYTES;
}

static void iser_close(struct iscsi_conn *core)
{
	fabric_close(conn_of(core)->fabric);
}

static void drained(struct iscsi_conn *core)
{
	fabric_drop(conn_of(core)->fabric);
}

static const struct iscsi_transport transport = {
	.task_bytes = sizeof(struct iser_task),
	.command = command,
	.fetch = fetch,
	.send = send_piece,
	.respond = respond,
	.logged_in = logged_in,
	.close = iser_close,
	.drained = drained,
	.handover = &iscsi_iser_handover,
};

static void received(struct fabric_conn *fabric, struct fabric_message *message)
{
	struct iser_conn *conn = fabric->owner;

	iser_deliver(fabric, message, &conn->core.inbox, &conn->keys);
}

/* Every receive has to hold a login request, so the window is what locked memory can pay for. */
static void size_window(struct iser_conn *conn, struct fabric_params *params)
{
	const struct fabric_conn *fabric = conn->fabric;
	unsigned *window = &conn->core.window;

	/* A host that is not allowed gets just enough to be told why at its login. */
	if (!target_admits_address(conn->core.base.target, &fabric->peer))
		*window = 1;
	for (;; *window /= 2) {
		params->receive_depth = *window + ISCSI_IMMEDIATE_ROOM;
		if (*window <= WINDOW_MIN ||
		    (params->receive_depth <= fabric->depth_limit &&
		     (!fabric->pins_memory ||
		      fabric_pinned_room(fabric, params) >= SHARE_OF_ONE_HOST)))
			return;
	}
}

static const struct fabric_conn_ops fabric_ops = { target_rdma_established, received,
						   target_rdma_closing, target_rdma_closed, NULL };

/* The connection holds `fabric` until it is drained. */
static struct iser_conn *init(struct target_conn *base, struct fabric_conn *fabric)
{
	struct iser_conn *conn = container_of(base, struct iser_conn, core.base);
	struct iscsi_conn *core = &conn->core;
	uint8_t flags = fabric->greeting.length ? fabric->greeting.data[0] : ISER_NO_INVALIDATE;

	conn->fabric = fabric;
	iscsi_conn_init(core, &transport);
	core->base.local = fabric->local;
	core->base.peer = fabric->peer;
	core->linger_ms = LINGER_MS;
	core->terms.ours[ISCSI_RDMA_EXTENSIONS] = true;
	core->terms.ours[ISCSI_SEGMENT] = ISCSI_LOGIN_SEGMENT_BYTES;
	/*
	 * libiscsi 1.19 offers immediate data that it cannot send, and shrinks its receives after
	 * one login response. Its flags tell it from ib_iser.
	 */
	core->small_receives = flags & ISER_NO_INVALIDATE;
	core->terms.ours[ISCSI_IMMEDIATE_DATA] = !core->small_receives;
	conn->invalidates = !(flags & ISER_NO_INVALIDATE) && fabric->can_invalidate;
	fabric_hold(fabric);
	return conn;
}

static void accept_request(struct iser_conn *conn)
{
	struct fabric_params params = { .ops = &fabric_ops,
					.owner = conn,
					.receive_bytes = ISER_RECEIVE_BYTES,
					.send_depth = SEND_DEPTH,
					.reads_out = FABRIC_READ_DEPTH_MAX };
	struct iser_greeting greeting = { .flags = ISER_NO_ZERO_BASED |
						   (conn->invalidates ? 0 : ISER_NO_INVALIDATE) };

	size_window(conn, &params);
	fabric_private_set(&params.greeting, &greeting, sizeof(greeting));
	fabric_accept(conn->fabric, &params);
}

void iscsi_iser_requested(struct fabric_conn *fabric)
{
	struct target_conn *base =
		fabric->read_depth
			? target_conn_admit(fabric->owner, fabric->loop, sizeof(struct iser_conn))
			: NULL;

	if (base) {
		accept_request(init(base, fabric));
		return;
	}
	log_limited("%s: rejected an iSER connection: %s", address_text(&fabric->peer).text,
		    fabric->read_depth ? "the target is stopping, or full"
				       : "the initiator allows no RDMA Reads");
	fabric_reject(fabric, NULL, 0);
}

static const char *obstacle(struct iscsi_conn *core)
{
	return fabric_obstacle(conn_of(core)->fabric);
}

static void iser_pause(struct iscsi_conn *core)
{
	fabric_pause(conn_of(core)->fabric);
}

static bool is_at_rest(struct iscsi_conn *core)
{
	return fabric_is_at_rest(conn_of(core)->fabric);
}

static json_t *save(struct iscsi_conn *core, struct handover *handover)
{
	return fabric_save(conn_of(core)->fabric, NULL, 0, handover);
}

static int load(struct portal *portal, struct loop *loop, struct iscsi_loading *loading)
{
	struct target_conn *base = must(target_conn_admit(portal, loop, sizeof(struct iser_conn)));
	struct fabric_params params = { .ops = &fabric_ops, .owner = base };
	struct fabric_conn *fabric;
	int code = fabric_load(portal->target->config.fabric, loop, &params, loading->transport,
			       loading->handover, &fabric, loading->err);

	if (code)
		return code;

	struct iser_conn *conn = init(base, fabric);

	target_rdma_established(fabric);
	return iscsi_conn_load(&conn->core, loading);
}

static void iser_resume(struct iscsi_conn *core)
{
	fabric_resume(conn_of(core)->fabric);
}

static void *command_header(struct iscsi_task *core)
{
	return &task_of(core)->keys;
}

const struct iscsi_transport_handover iscsi_iser_handover = {
	.obstacle = obstacle,
	.pause = iser_pause,
	.is_at_rest = is_at_rest,
	.save = save,
	.load = load,
	.resume = iser_resume,
	.command_header = command_header,
	.command_header_bytes = sizeof(struct iser_header),
};
