/* Tasks, their place in the command window, and their responses. */
#include "iscsi/target/core.h"

struct iscsi_task *iscsi_task_take(struct iscsi_conn *conn)
{
	/* A response opens the window when it is queued, but its task ends when it has left. */
	if (conn->base.outstanding >= 2 * (conn->window + ISCSI_IMMEDIATE_ROOM)) {
		iscsi_conn_close(conn, "it sends requests and does not take the responses");
		return NULL;
	}

	struct iscsi_task *task = list_pop(&conn->spare, struct iscsi_task, link);
	if (!task)
		task = must(calloc(1, conn->transport->task_bytes));
	task->conn = conn;
	task->request = conn->inbox.in;
	task->state = ISCSI_TASK_IDLE;
	task->left = NULL;
	task->scsi.piece.length = task->burst.outcome = task->data_sn = 0;
	list_append(&conn->tasks, &task->link);
	conn->base.outstanding++;
	return task;
}

static void leave_window(struct iscsi_task *task)
{
	task->conn->window_used -= task->in_window;
	task->in_window = false;
}

void iscsi_task_end(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;

	leave_window(task);
	io_buffer_end(&task->scsi.buffer);
	if (task->owned)
		free(task->owned);
	task->owned = NULL;
	list_remove(&task->queued);
	list_remove(&task->link);
	list_prepend(&conn->spare, &task->link);
	if (target_conn_request_ended(&conn->base) && task->left)
		task->left(conn);
	if (!list_empty(&conn->managing))
		loop_defer(conn->base.loop, &conn->review);
}

/* A host on a slow link finds a ping only behind its data, so taking that shows it alive too. */
void iscsi_task_moved(struct iscsi_task *task, bool moved)
{
	task->conn->heard = true;
	scsi_task_moved(&task->scsi, moved ? SCSI_GOOD : SCSI_DATA_PHASE_ERROR);
}

void iscsi_task_delivered(struct iscsi_task *task)
{
	if (task->scsi.piece.length)
		task->conn->heard = true;
	iscsi_task_end(task);
}

void iscsi_stamp(const struct iscsi_conn *conn, struct iscsi_header *header)
{
	header->stat_sn = to_be32(conn->stat_sn);
	header->exp_cmd_sn = to_be32(conn->exp_cmd_sn);
	header->max_cmd_sn = to_be32(conn->exp_cmd_sn + conn->window - conn->window_used - 1);
}

void iscsi_task_respond(struct iscsi_task *task, struct iscsi_header *header, const void *data,
			uint32_t length)
{
	struct iscsi_conn *conn = task->conn;

	if (conn->base.closing) {
		iscsi_task_end(task);
		return;
	}
	leave_window(task);
	task->state = ISCSI_TASK_RESPONDING;
	header->task_tag =
		header->opcode == ISCSI_REJECT ? to_be32(ISCSI_NO_TAG) : task->request.task_tag;
	iscsi_stamp(conn, header);
	conn->stat_sn++;
	conn->transport->respond(task, header, data, length);
}

/* Sends the reply with its data copied to `room`. */
static void send_reply(struct iscsi_task *task, void *room)
{
	struct iscsi_conn *conn = task->conn;
	const struct iscsi_header *reply = &task->reply;
	bool ends_login =
		reply->opcode == ISCSI_LOGIN_RESPONSE && !conn->login && !conn->base.closing;

	if (conn->text_reply == task)
		conn->text_reply = NULL;
	if (task->reply_bytes)
		memmove(room, task->reply_data, task->reply_bytes);
	io_buffer_await_peer(&task->scsi.buffer);
	iscsi_task_respond(task, &task->reply, room, task->reply_bytes);
	if (ends_login)
		conn->transport->logged_in(conn);
	if (ends_login && conn->node)
		iscsi_keepalive_start(conn, ISCSI_KEEPALIVE_PERIOD_MS);
}

static void have_reply_buffer(struct io_buffer *buffer)
{
	send_reply(container_of(buffer, struct iscsi_task, scsi.buffer), buffer->data);
}

/* Other hosts may be sitting on the whole pool. What can be paused can send from anywhere. */
static void send_reply_from_heap(struct iscsi_task *task)
{
	void *copy = memcpy(must(malloc(task->reply_bytes)), task->reply_data, task->reply_bytes);

	free(task->owned);
	task->reply_data = task->owned = copy;
	send_reply(task, copy);
}

void iscsi_task_hasten_reply(struct iscsi_task *task)
{
	if (task->state != ISCSI_TASK_IDLE || !list_linked(&task->scsi.buffer.claim.link))
		return;
	io_buffer_end(&task->scsi.buffer);
	send_reply_from_heap(task);
}

void iscsi_task_reply(struct iscsi_task *task, struct iscsi_header header, const void *data,
		      uint32_t length)
{
	task->reply = header;
	task->reply_data = data;
	task->reply_bytes = length;
	if (length && task->conn->base.paused)
		send_reply_from_heap(task);
	else if (!length || io_buffer_take(&task->scsi.buffer, task->conn->base.account.general,
					   length, have_reply_buffer))
		have_reply_buffer(&task->scsi.buffer);
}

void iscsi_task_reject(struct iscsi_task *task, enum iscsi_reject_reason reason)
{
	iscsi_task_reply(task,
			 (struct iscsi_header){
				 .opcode = ISCSI_REJECT, .flags = ISCSI_FINAL, .response = reason },
			 &task->request, sizeof(task->request));
}

uint32_t iscsi_next_transfer_tag(struct iscsi_conn *conn)
{
	return conn->last_transfer_tag = (conn->last_transfer_tag + 1) & INT32_MAX;
}

uint32_t iscsi_peer_segment(const struct iscsi_conn *conn)
{
	uint32_t bytes = MIN(conn->terms.agreed[ISCSI_SEGMENT], POOL_SLAB);

	return conn->peer_segment_limit ? MIN(bytes, conn->peer_segment_limit) : bytes;
}
