/*
 * On the socket, a message is a header, the document and the bytes, followed by one zero byte for
 * each batch of descriptors.
 */
#include "base/handover.h"

#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/sys.h"

#define MAGIC "ferry-up"
#define BATCH_FDS 253 /* Linux's SCM_MAX_FD. */
#define DOCUMENT_BYTES_MAX (1024 * MIB)
#define FDS_MAX (1U << 24)

struct header {
	char magic[8];
	le32 document_bytes, fd_count;
	le64 data_bytes;
};
static_assert(sizeof(struct header) == 24, "a message's header is 24 bytes");

struct handover {
	pthread_mutex_t lock;
	bool owns_fds; /* They have been received. One that has been taken is -1. */
	int *fds;
	size_t fd_count, fd_room;
	uint8_t *data;
	size_t data_bytes, data_room;
};

/* One message on its way. */
struct transfer {
	int socket;
	uint64_t deadline_ns;
};

union batch {
	struct cmsghdr header;
	char room[CMSG_SPACE(BATCH_FDS * sizeof(int))];
};

struct handover *handover_create(void)
{
	struct handover *handover = NEW(struct handover);

	pthread_mutex_init(&handover->lock, NULL);
	handover->data = must(malloc(1));
	return handover;
}

void handover_destroy(struct handover *handover)
{
	if (!handover)
		return;
	for (size_t i = 0; handover->owns_fds && i < handover->fd_count; i++)
		if (handover->fds[i] >= 0)
			close(handover->fds[i]);
	free(handover->fds);
	free(handover->data);
	free(handover);
}

json_t *handover_put_fd(struct handover *handover, int fd)
{
	assert(fd >= 0 && !handover->owns_fds);
	pthread_mutex_lock(&handover->lock);

	size_t index = handover->fd_count++;

	if (index == handover->fd_room) {
		handover->fd_room = 2 * index + 16;
		handover->fds = must(reallocarray(handover->fds, handover->fd_room, sizeof(int)));
	}
	handover->fds[index] = fd;
	pthread_mutex_unlock(&handover->lock);
	return json_integer((json_int_t)index);
}

json_t *handover_put_bytes(struct handover *handover, const struct iovec *iov, size_t count)
{
	pthread_mutex_lock(&handover->lock);

	size_t offset = handover->data_bytes, end = offset;

	for (size_t i = 0; i < count; end += iov[i++].iov_len) {
		if (end + iov[i].iov_len > handover->data_room) {
			handover->data_room = 2 * (end + iov[i].iov_len);
			handover->data = must(realloc(handover->data, handover->data_room));
		}
		if (iov[i].iov_len)
			memcpy(handover->data + end, iov[i].iov_base, iov[i].iov_len);
	}
	handover->data_bytes = end;
	pthread_mutex_unlock(&handover->lock);
	return must(json_pack("[II]", (json_int_t)offset, (json_int_t)(end - offset)));
}

int handover_take_fd(struct handover *handover, const json_t *reference)
{
	uint64_t index = (uint64_t)json_integer_value(reference);

	if (!json_is_integer(reference) || index >= handover->fd_count)
		return -EBADF;

	int fd = __atomic_exchange_n(&handover->fds[index], -1, __ATOMIC_RELAXED);

	return fd < 0 ? -EBADF : fd;
}

const void *handover_bytes(const struct handover *handover, const json_t *reference, size_t *length)
{
	const json_t *offset = json_array_get(reference, 0), *count = json_array_get(reference, 1);

	*length = 0;
	if (!json_is_integer(offset) || !json_is_integer(count) ||
	    !range_within((uint64_t)json_integer_value(offset), (uint64_t)json_integer_value(count),
			  handover->data_bytes))
		return NULL;
	*length = (size_t)json_integer_value(count);
	return handover->data + json_integer_value(offset);
}

bool handover_copy(const struct handover *handover, const json_t *reference, void *data,
		   size_t length)
{
	size_t found;
	const void *bytes = handover_bytes(handover, reference, &found);

	if (bytes && found == length && length)
		memcpy(data, bytes, length);
	return bytes && found == length;
}

int handover_unpack(const json_t *part, const char *what, struct error *err, const char *format,
		    ...)
{
	json_error_t problem;
	va_list targets;

	va_start(targets, format);

	int failed = json_vunpack_ex((json_t *)part, &problem, 0, format, targets);

	va_end(targets);
	return failed ? error_set(err, -EBADMSG, "cannot read what was handed over of %s: %s", what,
				  problem.text)
		      : 0;
}

int handover_refuse(const char *what, struct error *err)
{
	return error_set(err, -EBADMSG, "what was handed over of %s does not make sense", what);
}

/* Sends or receives at least one byte, and returns how many. */
static ssize_t move_some(const struct transfer *transfer, struct msghdr *message, bool sends)
{
	for (;;) {
		ssize_t count =
			sends ? sendmsg(transfer->socket, message, MSG_DONTWAIT | MSG_NOSIGNAL)
			      : recvmsg(transfer->socket, message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

		if (count > 0)
			return count;
		if (!count || errno == ECONNRESET)
			return -EPIPE;
		if (errno != EAGAIN && errno != EINTR)
			return -errno;

		uint64_t now_ns = sys->now_ns();

		if (now_ns >= transfer->deadline_ns)
			return -ETIMEDOUT;
		poll(&(struct pollfd){ transfer->socket, sends ? POLLOUT : POLLIN, 0 }, 1,
		     (int)((transfer->deadline_ns - now_ns) / NS_PER_MS) + 1);
	}
}

static int move_all(const struct transfer *transfer, void *data, size_t length, bool sends)
{
	for (size_t done = 0; done < length;) {
		struct iovec iov = { (char *)data + done, length - done };
		ssize_t count = move_some(
			transfer, &(struct msghdr){ .msg_iov = &iov, .msg_iovlen = 1 }, sends);

		if (count < 0)
			return (int)count;
		done += (size_t)count;
	}
	return 0;
}

static int move_batch(const struct transfer *transfer, int *fds, size_t count, bool sends)
{
	size_t bytes = count * sizeof(int);
	union batch batch = { .header = { CMSG_LEN(bytes), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &batch,
				  .msg_controllen = CMSG_SPACE(bytes) };

	memcpy(CMSG_DATA(&batch.header), fds, bytes);

	ssize_t moved = move_some(transfer, &message, sends);

	if (moved < 0)
		return (int)moved;
	if (message.msg_flags & MSG_CTRUNC)
		return -EMFILE;
	if (!message.msg_controllen || batch.header.cmsg_len != CMSG_LEN(bytes))
		return -EBADMSG;
	memcpy(fds, CMSG_DATA(&batch.header), bytes);
	return 0;
}

/* All that follows the header. */
static int move_body(const struct transfer *transfer, char *text, size_t text_bytes,
		     const struct handover *handover, bool sends)
{
	int code = move_all(transfer, text, text_bytes, sends);

	if (!code)
		code = move_all(transfer, handover->data, handover->data_bytes, sends);
	for (size_t at = 0; !code && at < handover->fd_count; at += BATCH_FDS)
		code = move_batch(transfer, handover->fds + at,
				  MIN(handover->fd_count - at, BATCH_FDS), sends);
	return code;
}

int handover_send(int socket, json_t *document, struct handover *handover, unsigned patience_ms)
{
	static const struct handover nothing;
	const struct handover *sent = handover ? handover : &nothing;
	struct transfer transfer = { socket, sys->now_ns() + patience_ms * NS_PER_MS };
	char *text = must(json_dumps(document, JSON_COMPACT));
	struct header header = { MAGIC, to_le32((uint32_t)strlen(text)),
				 to_le32((uint32_t)sent->fd_count), to_le64(sent->data_bytes) };
	int code = move_all(&transfer, &header, sizeof(header), true);

	if (!code)
		code = move_body(&transfer, text, strlen(text), sent, true);
	free(text);
	json_decref(document);
	return code;
}

int handover_receive(int socket, json_t **document, struct handover **out, unsigned patience_ms)
{
	struct transfer transfer = { socket, sys->now_ns() + patience_ms * NS_PER_MS };
	struct header header;
	int code = move_all(&transfer, &header, sizeof(header), false);

	*document = NULL;
	if (code)
		return code;

	size_t text_bytes = from_le32(header.document_bytes);

	if (memcmp(header.magic, MAGIC, sizeof(header.magic)) != 0 ||
	    text_bytes > DOCUMENT_BYTES_MAX || from_le32(header.fd_count) > FDS_MAX ||
	    from_le64(header.data_bytes) > INT64_MAX)
		return -EBADMSG;

	struct handover *handover = handover_create();
	char *text = malloc(text_bytes + 1);

	handover->owns_fds = true;
	handover->fd_count = from_le32(header.fd_count);
	handover->fds = NEW_ARRAY(int, handover->fd_count);
	memset(handover->fds, -1, handover->fd_count * sizeof(int));
	handover->data_bytes = from_le64(header.data_bytes);
	free(handover->data);
	handover->data = malloc(handover->data_bytes + 1);
	code = text && handover->data ? move_body(&transfer, text, text_bytes, handover, false)
				      : -ENOMEM;
	if (!code && !(*document = json_loadb(text, text_bytes, 0, NULL)))
		code = -EBADMSG;
	free(text);
	if (code || !out)
		handover_destroy(handover);
	else
		*out = handover;
	return code;
}
