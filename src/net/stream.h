/*
 * A TCP connection as framed protocols want it.
 *
 * Input: the owner says where the next so many bytes belong and is called when they are there. It
 * must always be expecting something, so the socket is never left unread. Small pieces are taken
 * from one large receive; large ones are received in place.
 *
 * Output: pieces are queued, and leave together once the loop has nothing more to add. The queue
 * has no limit of its own, so the owner bounds it by waiting on stream_notify().
 */
#pragma once

#include "base/handover.h"
#include "base/loop.h"
#include "net/socket_options.h"

#include <sys/uio.h>

#define SEGMENT_BYTES_MIN 536 /* RFC 9293 section 3.7.1: TCP's default segment size. */

struct stream;

typedef void stream_filled_fn(struct stream *stream);

struct stream_ops {
	void (*connected)(struct stream *stream); /* Runs only after stream_connect(). */
	/* Runs at most once; -EPIPE means that the peer closed. The owner must stream_close(). */
	void (*broken)(struct stream *stream, int code);
};

/* Carries the bytes in place of a bare socket. Returns what sys->receive and sys->send would. */
struct stream_medium {
	ssize_t (*receive)(struct stream *stream, struct iovec *iov, size_t count);
	ssize_t (*send)(struct stream *stream, struct iovec *iov, size_t count);
	void (*close)(struct stream *stream); /* May be NULL. */
};

/* A send completion: `done` runs when everything queued before it has left, or never will. */
struct stream_note {
	struct list link;
	uint64_t position;
	void (*done)(struct stream_note *note, bool sent);
};

/* An array that is consumed from the front. Counts are in bytes. */
struct stream_fifo {
	uint8_t *data;
	size_t head, tail, room;
};

/* Embedded by its owner, on one loop. */
struct stream {
	struct loop *loop;
	const struct stream_ops *ops;
	const struct stream_medium *medium;
	void *layer;  /* The medium's private state. */
	bool blocked; /* Output waits for room. */
	struct address local, peer;
	const struct socket_options *options; /* As given to stream_connect(). */
	struct watch watch;
	enum {
		STREAM_CLOSED,
		STREAM_CONNECTING,
		STREAM_OPEN,
		STREAM_BROKEN
	} state;

	uint8_t *input;
	size_t input_left;
	stream_filled_fn *filled;
	bool bulk_input, input_paused;
	bool held;	     /* See stream_hold(). */
	struct iovec unread; /* From stream_load() until stream_release(). */

	struct stream_fifo pieces, copies;
	struct list notes;
	uint64_t queued_bytes, sent_bytes;
	size_t segment_bytes; /* 0 unless segments are aligned. */
	/* Where the last and the first record in the queue begin, counted as `queued_bytes` is. */
	uint64_t queuing_record_at, sending_record_at;
	uint64_t window_edge; /* The peer's window reaches at least this far, in that count. */
	struct task flush;
};

/*
 * Takes over an accepted socket. If this, stream_connect() or stream_join() fails, only
 * stream_close() may follow.
 */
int stream_adopt(struct stream *stream, struct loop *loop, int fd, const struct stream_ops *ops);

int stream_connect(struct stream *stream, struct loop *loop, const struct address *peer,
		   const struct socket_options *options, const struct stream_ops *ops);

/*
 * For a medium whose handshake has failed: replaces the socket of stream_connect(), whose options
 * must still be valid. Once the new one has connected, the medium is asked for input.
 */
int stream_reconnect(struct stream *stream);

/* A stream with no socket. Its owner calls stream_ready() when there is input, or room. */
void stream_attach(struct stream *stream, struct loop *loop, const struct stream_medium *medium,
		   const struct stream_ops *ops);
void stream_ready(struct stream *stream, uint32_t events);

/* To move a stream with nothing queued: stream_leave() on the old loop, then stream_join(). */
void stream_leave(struct stream *stream);
int stream_join(struct stream *stream, struct loop *loop);

/*
 * Sends what the socket takes at once, closes it, and completes the remaining stream_notify()
 * calls. Idempotent. Call it from a task of its own and never from one of this stream's callbacks;
 * stream_halt() is for those.
 */
void stream_close(struct stream *stream);

/* Ends input at once: no buffer is written and no `filled` is called again. */
void stream_halt(struct stream *stream);

/*
 * For a protocol that has no limit on its requests: leaves the socket unread, or reads it again.
 * What has been received already still reaches `filled`. Only a send notices meanwhile that the
 * peer has gone. The stream has no medium.
 */
int stream_pause_input(struct stream *stream, bool paused);

/*
 * For an upgrade, on a stream without a medium. A held stream reads nothing. What its socket does
 * not take at once is copied and counts as sent, so no stream_notify() waits for the peer.
 */
void stream_hold(struct stream *stream);

/* Reads again, beginning with the `unread` bytes that it was loaded with. */
void stream_release(struct stream *stream);

/*
 * Describes a held stream: its socket, and its unsent output. `unread` is input that the owner has
 * taken already, such as the start of a PDU, and wants its successor to be given again.
 */
json_t *stream_save(const struct stream *stream, const struct iovec *unread, size_t unread_count,
		    struct handover *handover);

/* As stream_adopt(), but the stream is held. One whose peer has gone breaks once it is released. */
int stream_load(struct stream *stream, struct loop *loop, const struct stream_ops *ops,
		const json_t *saved, struct handover *handover, struct error *err);

/* Calls `filled` once the next `length` bytes, at least 1, are in `data`. */
static inline void stream_expect(struct stream *stream, void *data, size_t length,
				 stream_filled_fn *filled)
{
	stream->input = data;
	stream->input_left = length;
	stream->filled = filled;
}

/* Queues `length` bytes that the caller fills in before its next call on this stream. */
void *stream_reserve(struct stream *stream, size_t length);

static inline void stream_copy(struct stream *stream, const void *data, size_t length)
{
	if (length)
		memcpy(stream_reserve(stream, length), data, length);
}

/* Queues bytes by reference. They must stay valid until a later stream_notify() completes. */
void stream_lend(struct stream *stream, const void *data, size_t length);

/*
 * The block or blocks that were just lent will change. If the socket does not take them in this
 * turn of the loop, the rest is copied to `spare` and sent from there, so the peer sees them as of
 * one time.
 */
void stream_set_spare(struct stream *stream, void *spare);

/* Copies all that has been lent and not yet sent, so that its owners may use their memory again. */
void stream_copy_lent(struct stream *stream);

/* What follows starts a new TCP segment. */
void stream_end_record(struct stream *stream);

/*
 * From now on, TCP segments begin where stream_segment_room() says, though many share a send. Only
 * a change of the segment size, as for SACK options, makes TCP cut elsewhere. Call it before any
 * output or just after stream_end_record(). It does nothing on a stream with a medium.
 */
void stream_align_segments(struct stream *stream);

/*
 * How many more bytes fit the segment that is being filled. If fewer than `least` do, it starts a
 * new one. SIZE_MAX unless segments are aligned.
 */
size_t stream_segment_room(struct stream *stream, size_t least);

/*
 * Walks the unsent output, with a `cursor` that starts at 0. Returns how many bytes of it the next
 * record has, or 0 after the last record that has been ended.
 */
size_t stream_next_record(const struct stream *stream, size_t *cursor);

/*
 * Runs `note->done` once all that is queued now has left, and never inside this call. The stream
 * must not be closed.
 */
void stream_notify(struct stream *stream, struct stream_note *note);

/* The most bytes that one TCP segment carries. */
size_t stream_segment_bytes(const struct stream *stream);

/* Why a stream broke, for a server's log. NULL if the peer merely disconnected. */
const char *stream_failure_text(int code);
