#include "net/stream.h"

#include "base/sys.h"

/* From this size on, a receive of its own costs less than a copy. */
#define BULK_BYTES (16 * KIB)
/* After a bulk payload, read little beyond the next header, so the next payload lands in place. */
#define BULK_TAIL_BYTES 512
/* Up to this size, a copy costs less than an iovec. */
#define COPY_BYTES 256
/* Sending this much early lets the peer work on it while we produce the rest. */
#define EAGER_BYTES (64 * KIB)
/* Fewer pieces than this wait for EAGER_BULK_BYTES, since each send ends in a short segment. */
#define EAGER_PIECES 16
#define EAGER_BULK_BYTES (512 * KIB)
#define RECEIVES_PER_TURN 8
/* After this much, the loop's other connections have their turn. */
#define BYTES_PER_TURN (128 * KIB)
#define IOV_BATCH 256
/*
 * Larger aligned segments get a record each. They gain little from sharing a send, and their size
 * can still grow, because TCP keeps it below half of the largest window that it has seen.
 */
#define SHARED_SEGMENT_BYTES_MAX (16 * KIB)

struct piece {
	const uint8_t *data; /* NULL: the next bytes of `copies`. */
	uint32_t length;
	bool ends_record;
	uint8_t *spare; /* See stream_set_spare(); or NULL. */
};

static void *fifo_push(struct stream_fifo *fifo, size_t length)
{
	if (fifo->tail + length > fifo->room) {
		size_t used = fifo->tail - fifo->head;

		if (fifo->head)
			memmove(fifo->data, fifo->data + fifo->head, used);
		fifo->head = 0;
		fifo->tail = used;
		if (2 * (used + length) > fifo->room) {
			fifo->room = 2 * (used + length);
			fifo->data = must(realloc(fifo->data, fifo->room));
		}
	}
	fifo->tail += length;
	return fifo->data + fifo->tail - length;
}

static void fifo_drop(struct stream_fifo *fifo, size_t length)
{
	fifo->head += length;
	if (fifo->head == fifo->tail)
		fifo->head = fifo->tail = 0;
}

static size_t piece_count(const struct stream *stream)
{
	return (stream->pieces.tail - stream->pieces.head) / sizeof(struct piece);
}

static struct piece *piece_at(const struct stream *stream, size_t index)
{
	return (struct piece *)(stream->pieces.data + stream->pieces.head) + index;
}

static bool is_deaf(const struct stream *stream)
{
	return stream->input_paused || stream->held;
}

static int watch_for(struct stream *stream, uint32_t events)
{
	stream->blocked = events & EPOLLOUT;
	if (is_deaf(stream))
		events &= ~(uint32_t)EPOLLIN;
	return stream->watch.fd < 0 ? 0 : loop_watch(stream->loop, &stream->watch, events);
}

static ssize_t receive(struct stream *stream, struct iovec *iov, size_t count)
{
	return stream->medium ? stream->medium->receive(stream, iov, count)
			      : sys->receive(stream->watch.fd, iov, count, 0);
}

static void stream_break(struct stream *stream, int code)
{
	loop_watch(stream->loop, &stream->watch, 0);
	stream->state = STREAM_BROKEN;
	stream->filled = NULL;
	stream->ops->broken(stream, code);
}

static void advance_output(struct stream *stream, size_t count)
{
	while (count) {
		struct piece *piece = piece_at(stream, 0);
		size_t step = MIN(count, piece->length);

		if (piece->data)
			piece->data += step;
		else
			fifo_drop(&stream->copies, step);
		piece->length -= (uint32_t)step;
		count -= step;
		stream->sent_bytes += step;
		if (!piece->length && piece->ends_record)
			stream->sending_record_at = stream->sent_bytes;
		if (!piece->length)
			fifo_drop(&stream->pieces, sizeof(*piece));
	}
}

/*
 * How many of the next `total` bytes an aligned stream may send. TCP would cut a segment short
 * where a send stops inside a record, and at the edge of the peer's window. It never cuts a lone
 * segment, so one may wait beyond that edge, and the socket becomes writable when it has left.
 */
static size_t aligned_length(struct stream *stream, size_t total, bool ends_record)
{
	size_t segment = stream->segment_bytes;
	size_t first = segment - (stream->sent_bytes - stream->sending_record_at) % segment;

	if (total <= first)
		return total;
	if (stream->sent_bytes + total > stream->window_edge)
		stream->window_edge =
			stream->sent_bytes + (size_t)sys->window_room(stream->watch.fd, (int)first);

	size_t reach = MIN(total, stream->window_edge - stream->sent_bytes);

	if (ends_record && reach == total)
		return total;
	return reach <= first ? first : reach - (reach - first) % segment;
}

/* Returns how many of the vectors hold the first `length` bytes, and shortens the last of those. */
static size_t trim_iov(struct iovec *iov, size_t count, size_t length)
{
	for (size_t i = 0; i < count; length -= iov[i++].iov_len) {
		if (length <= iov[i].iov_len) {
			iov[i].iov_len = length;
			return i + 1;
		}
	}
	return count;
}

/* Returns 0 once everything has left, else -EAGAIN or the socket's error. */
static int send_queued(struct stream *stream)
{
	if (stream->segment_bytes)
		stream_end_record(stream);
	while (piece_count(stream)) {
		struct iovec iov[IOV_BATCH];
		size_t count = 0, total = 0, copies_at = stream->copies.head;
		size_t limit = MIN(piece_count(stream), IOV_BATCH);
		int flags = 0;

		for (; count < limit && !flags; count++) {
			const struct piece *piece = piece_at(stream, count);

			iov[count].iov_len = piece->length;
			iov[count].iov_base =
				piece->data ? (void *)piece->data : stream->copies.data + copies_at;
			copies_at += piece->data ? 0 : piece->length;
			total += piece->length;
			flags = piece->ends_record ? MSG_EOR : 0;
		}
		if (stream->segment_bytes) {
			total = aligned_length(stream, total, flags);
			count = trim_iov(iov, count, total);
			flags = MSG_EOR;
		}

		ssize_t sent = stream->medium ? stream->medium->send(stream, iov, count)
					      : sys->send(stream->watch.fd, iov, count, flags);
		if (sent < 0)
			return (int)sent;
		advance_output(stream, (size_t)sent);
		if ((size_t)sent < total)
			return -EAGAIN;
	}
	return 0;
}

static void move_to_spare(struct piece *piece)
{
	if (piece->spare)
		piece->data = memcpy(piece->spare, piece->data, piece->length);
	piece->spare = NULL;
}

static void flush(struct task *task)
{
	struct stream *stream = container_of(task, struct stream, flush);
	struct stream_note *note;

	if (stream->state != STREAM_OPEN)
		return;
	int code = send_queued(stream);
	for (size_t i = 0; code && !stream->blocked && i < piece_count(stream); i++)
		move_to_spare(piece_at(stream, i));
	if (!code || code == -EAGAIN)
		code = watch_for(stream, code ? EPOLLIN | EPOLLOUT : EPOLLIN);
	while ((note = list_first(&stream->notes, struct stream_note, link)) &&
	       (note->position <= stream->sent_bytes || stream->held)) {
		list_remove(&note->link);
		note->done(note, true);
	}
	if (code)
		stream_break(stream, code);
}

static void schedule_flush(struct stream *stream)
{
	if ((stream->blocked && !stream->held) || stream->state == STREAM_CONNECTING)
		return;
	if (stream->queued_bytes - stream->sent_bytes >=
	    (piece_count(stream) >= EAGER_PIECES ? EAGER_BYTES : EAGER_BULK_BYTES))
		loop_defer_next(stream->loop, &stream->flush);
	else
		loop_defer_late(stream->loop, &stream->flush);
}

static struct piece *last_piece(const struct stream *stream)
{
	return piece_count(stream) ? piece_at(stream, piece_count(stream) - 1) : NULL;
}

static void push_piece(struct stream *stream, const void *data, size_t length)
{
	struct piece *last = last_piece(stream);

	if (!data && last && !last->data && !last->ends_record)
		last->length += (uint32_t)length;
	else
		*(struct piece *)fifo_push(&stream->pieces, sizeof(struct piece)) =
			(struct piece){ data, (uint32_t)length, false, NULL };
	stream->queued_bytes += length;
	schedule_flush(stream);
}

void *stream_reserve(struct stream *stream, size_t length)
{
	assert(stream->state != STREAM_CLOSED && length);
	push_piece(stream, NULL, length);
	return fifo_push(&stream->copies, length);
}

void stream_lend(struct stream *stream, const void *data, size_t length)
{
	if (length <= COPY_BYTES || stream->held)
		stream_copy(stream, data, length);
	else
		push_piece(stream, data, length);
}

void stream_set_spare(struct stream *stream, void *spare)
{
	struct piece *piece = last_piece(stream);

	if (stream->held) /* It has been copied already. */
		return;
	assert(piece->data);
	piece->spare = spare;
	if (stream->blocked)
		move_to_spare(piece);
}

void stream_copy_lent(struct stream *stream)
{
	size_t length = stream->queued_bytes - stream->sent_bytes;
	struct stream_fifo old = stream->copies;

	if (!length)
		return;
	stream->copies = (struct stream_fifo){ must(malloc(length)), .room = length };
	for (size_t i = 0; i < piece_count(stream); i++) {
		struct piece *piece = piece_at(stream, i);

		memcpy(fifo_push(&stream->copies, piece->length),
		       piece->data ? piece->data : old.data + old.head, piece->length);
		old.head += piece->data ? 0 : piece->length;
		piece->data = piece->spare = NULL;
	}
	free(old.data);
}

void stream_end_record(struct stream *stream)
{
	struct piece *last = last_piece(stream);

	if (last)
		last->ends_record = true;
	stream->queuing_record_at = stream->queued_bytes;
}

void stream_align_segments(struct stream *stream)
{
	if (!stream->medium)
		stream->segment_bytes = stream_segment_bytes(stream);
}

size_t stream_segment_room(struct stream *stream, size_t least)
{
	size_t used = stream->queued_bytes - stream->queuing_record_at;

	if (!stream->segment_bytes)
		return SIZE_MAX;
	if (stream->segment_bytes <= SHARED_SEGMENT_BYTES_MAX)
		used %= stream->segment_bytes;
	if (used + least <= stream->segment_bytes)
		return stream->segment_bytes - used;
	stream_end_record(stream);
	return stream->segment_bytes;
}

size_t stream_next_record(const struct stream *stream, size_t *cursor)
{
	for (size_t length = 0; *cursor < piece_count(stream);) {
		const struct piece *piece = piece_at(stream, (*cursor)++);

		length += piece->length;
		if (piece->ends_record)
			return length;
	}
	return 0;
}

void stream_notify(struct stream *stream, struct stream_note *note)
{
	assert(stream->state != STREAM_CLOSED);
	note->position = stream->queued_bytes;
	list_append(&stream->notes, &note->link);
	schedule_flush(stream);
}

static void advance_input(struct stream *stream, size_t count)
{
	stream->input += count;
	stream->input_left -= count;
	if (stream->input_left)
		return;
	stream_filled_fn *filled = stream->filled;
	filled(stream);
	assert(!stream->filled || stream->input_left);
}

static inline void deliver(struct stream *stream, const uint8_t *data, size_t length)
{
	for (size_t at = 0; at < length && stream->filled;) {
		size_t step = MIN(length - at, stream->input_left);

		memcpy(stream->input, data + at, step);
		at += step;
		advance_input(stream, step);
	}
}

/* Returns whether the socket may hold more. */
static bool receive_once(struct stream *stream, size_t *total)
{
	bool bulk = stream->input_left >= BULK_BYTES;
	size_t in_place = bulk ? stream->input_left : 0;
	struct iovec iov[] = {
		{ stream->input, in_place },
		{ stream->loop->scratch,
		  bulk || stream->bulk_input ? BULK_TAIL_BYTES : LOOP_SCRATCH_BYTES },
	};
	ssize_t result = receive(stream, bulk ? iov : iov + 1, bulk ? 2 : 1);

	if (result <= 0) {
		if (result != -EAGAIN)
			stream_break(stream, result ? (int)result : -EPIPE);
		return false;
	}
	size_t count = (size_t)result;
	stream->bulk_input = bulk;
	*total += count;
	if (bulk)
		advance_input(stream, MIN(count, in_place));
	deliver(stream, stream->loop->scratch, MAX(count, in_place) - in_place);
	return count == in_place + iov[1].iov_len;
}

static void discard_input(struct stream *stream)
{
	struct iovec iov = { stream->loop->scratch, LOOP_SCRATCH_BYTES };

	receive(stream, &iov, 1);
}

static int stream_open(struct stream *stream)
{
	int code = sys->socket_names(stream->watch.fd, &stream->local.any, &stream->peer.any,
				     sizeof(struct address));

	if (!code)
		code = watch_for(stream, EPOLLIN);
	if (!code)
		stream->state = STREAM_OPEN;
	return code;
}

static void ready(struct watch *watch, uint32_t events)
{
	struct stream *stream = container_of(watch, struct stream, watch);

	if (stream->state == STREAM_CONNECTING) {
		int code = sys->socket_error(watch->fd);

		if (!code)
			code = stream_open(stream);
		if (code)
			stream_break(stream, code);
		else if (stream->medium)
			stream_ready(stream, EPOLLIN);
		else
			stream->ops->connected(stream);
		return;
	}
	stream_ready(stream, events);
}

void stream_ready(struct stream *stream, uint32_t events)
{
	size_t total = 0;

	/* With input paused, it is the send that has to find a hang-up. */
	if ((events & EPOLLOUT) || is_deaf(stream))
		flush(&stream->flush);
	for (int i = 0; (events & ~EPOLLOUT) && i < RECEIVES_PER_TURN && stream->filled; i++)
		if (is_deaf(stream) || !receive_once(stream, &total) ||
		    (total >= BYTES_PER_TURN && !stream->medium))
			break;
	stream->watch.bulky = total >= BYTES_PER_TURN / 2;
}

static void stream_init(struct stream *stream, struct loop *loop, int fd,
			const struct stream_ops *ops)
{
	*stream = (struct stream){
		.loop = loop,
		.ops = ops,
		.watch = { .ready = ready, .fd = fd },
		.state = STREAM_CONNECTING,
		.flush.run = flush,
	};
	list_init(&stream->notes);
}

int stream_adopt(struct stream *stream, struct loop *loop, int fd, const struct stream_ops *ops)
{
	stream_init(stream, loop, fd, ops);
	return stream_open(stream);
}

static int dial(struct stream *stream)
{
	stream->watch.fd = socket_connect(&stream->peer, stream->options);
	return stream->watch.fd < 0 ? stream->watch.fd
				    : loop_watch(stream->loop, &stream->watch, EPOLLOUT);
}

int stream_connect(struct stream *stream, struct loop *loop, const struct address *peer,
		   const struct socket_options *options, const struct stream_ops *ops)
{
	stream_init(stream, loop, -1, ops);
	stream->peer = *peer;
	stream->options = options;
	return dial(stream);
}

int stream_reconnect(struct stream *stream)
{
	assert(stream->medium && !stream->queued_bytes);
	loop_watch(stream->loop, &stream->watch, 0);
	sys->close(stream->watch.fd);
	stream->state = STREAM_CONNECTING;
	return dial(stream);
}

void stream_attach(struct stream *stream, struct loop *loop, const struct stream_medium *medium,
		   const struct stream_ops *ops)
{
	stream_init(stream, loop, -1, ops);
	stream->medium = medium;
	stream->state = STREAM_OPEN;
}

void stream_leave(struct stream *stream)
{
	assert(!piece_count(stream));
	loop_watch(stream->loop, &stream->watch, 0);
}

int stream_join(struct stream *stream, struct loop *loop)
{
	stream->loop = loop;
	return watch_for(stream, EPOLLIN);
}

void stream_halt(struct stream *stream)
{
	stream->filled = NULL;
}

int stream_pause_input(struct stream *stream, bool paused)
{
	assert(!stream->medium);
	stream->input_paused = paused;
	return stream->state == STREAM_OPEN
		       ? watch_for(stream, stream->blocked ? EPOLLIN | EPOLLOUT : EPOLLIN)
		       : 0;
}

void stream_hold(struct stream *stream)
{
	assert(!stream->medium);
	stream->held = true;
	stream_copy_lent(stream);
	loop_defer(stream->loop, &stream->flush); /* That also ends the watch for input. */
}

void stream_release(struct stream *stream)
{
	struct iovec unread = stream->unread;

	stream->held = false;
	stream->unread = (struct iovec){ 0 };
	loop_defer(stream->loop, &stream->flush);
	deliver(stream, unread.iov_base, unread.iov_len);
}

void stream_close(struct stream *stream)
{
	struct stream_note *note;

	if (stream->state == STREAM_CLOSED)
		return;
	if (stream->state == STREAM_OPEN) {
		send_queued(stream);
		stream->filled = NULL;
		/* Closing with unread input sends a reset, which can overtake our last output. */
		discard_input(stream);
	}
	if (stream->medium && stream->medium->close)
		stream->medium->close(stream);
	stream->state = STREAM_CLOSED;
	stream->filled = NULL;
	task_cancel(&stream->flush);
	loop_watch(stream->loop, &stream->watch, 0);
	if (stream->watch.fd >= 0)
		sys->close(stream->watch.fd);
	free(stream->pieces.data);
	free(stream->copies.data);
	stream->pieces = stream->copies = (struct stream_fifo){ 0 };
	while ((note = list_pop(&stream->notes, struct stream_note, link)))
		note->done(note, false);
}

size_t stream_segment_bytes(const struct stream *stream)
{
	int bytes = stream->watch.fd < 0 ? INT32_MAX : sys->segment_size(stream->watch.fd);

	return (size_t)MAX(bytes, SEGMENT_BYTES_MIN);
}

const char *stream_failure_text(int code)
{
	if (code == -EKEYREJECTED)
		return "the TLS handshake failed";
	return code == -EPIPE || code == -ECONNRESET || code == -ENOTCONN ? NULL : strerror(-code);
}
