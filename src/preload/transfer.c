/* Reading and writing, in all their forms. */
#include "preload/preload.h"

#include <sys/sendfile.h>
#include <unistd.h>

#define SENDFILE_PIECE_BYTES (128 * KIB)

/* receive() and transmit() drop the caller's reference to `file`. */
static ssize_t receive(struct file *file, int fd, const struct iovec *iov, size_t count, int flags)
{
	ssize_t result =
		flags & MSG_ERRQUEUE ? -EAGAIN : sock_receive(file->sock, iov, count, flags, fd);

	file_put(file);
	return returned(result);
}

static ssize_t transmit(struct file *file, int fd, const struct iovec *iov, size_t count, int flags)
{
	ssize_t result = sock_send(file->sock, iov, count, flags, fd);

	file_put(file);
	if (result == -EPIPE && !(flags & MSG_NOSIGNAL))
		raise(SIGPIPE);
	return returned(result);
}

ssize_t hook_read(int fd, void *data, size_t length)
{
	struct file *file = file_get(fd, FILE_STREAM);

	return file ? receive(file, fd, &(struct iovec){ data, length }, 1, 0)
		    : read(fd, data, length);
}

ssize_t hook_readv(int fd, const struct iovec *iov, int count)
{
	struct file *file = file_get(fd, FILE_STREAM);

	return file ? receive(file, fd, iov, (size_t)count, 0) : readv(fd, iov, count);
}

ssize_t hook_recvfrom(int fd, void *data, size_t length, int flags, struct sockaddr *from,
		      socklen_t *from_length)
{
	struct file *file = file_get(fd, FILE_STREAM);

	if (!file)
		return recvfrom(fd, data, length, flags, from, from_length);
	if (from && from_length)
		*from_length = 0;
	return receive(file, fd, &(struct iovec){ data, length }, 1, flags);
}

ssize_t hook_recv(int fd, void *data, size_t length, int flags)
{
	return hook_recvfrom(fd, data, length, flags, NULL, NULL);
}

ssize_t hook_recvmsg(int fd, struct msghdr *message, int flags)
{
	struct file *file = file_get(fd, FILE_STREAM);

	if (!file)
		return recvmsg(fd, message, flags);
	message->msg_namelen = 0;
	message->msg_controllen = 0;
	message->msg_flags = flags & MSG_OOB;
	return receive(file, fd, message->msg_iov, message->msg_iovlen, flags);
}

ssize_t hook_write(int fd, const void *data, size_t length)
{
	struct file *file = file_get(fd, FILE_STREAM);

	return file ? transmit(file, fd, &(struct iovec){ (void *)data, length }, 1, 0)
		    : write(fd, data, length);
}

ssize_t hook_writev(int fd, const struct iovec *iov, int count)
{
	struct file *file = file_get(fd, FILE_STREAM);

	return file ? transmit(file, fd, iov, (size_t)count, 0) : writev(fd, iov, count);
}

ssize_t hook_sendto(int fd, const void *data, size_t length, int flags, const struct sockaddr *to,
		    socklen_t to_length)
{
	struct file *file = file_get(fd, FILE_STREAM);

	return file ? transmit(file, fd, &(struct iovec){ (void *)data, length }, 1, flags)
		    : sendto(fd, data, length, flags, to, to_length);
}

ssize_t hook_send(int fd, const void *data, size_t length, int flags)
{
	return hook_sendto(fd, data, length, flags, NULL, 0);
}

/* Whoever receives a listener can accept on it only over TCP. */
static void withhold_passed(const struct msghdr *message)
{
	for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part;
	     part = CMSG_NXTHDR((struct msghdr *)message, part)) {
		for (size_t i = 0;
		     part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS &&
		     CMSG_LEN((i + 1) * sizeof(int)) <= part->cmsg_len;
		     i++) {
			struct file *file =
				file_get(((const int *)CMSG_DATA(part))[i], FILE_LISTENER);

			if (file)
				sock_listener_withhold(file->listener);
			file_put(file);
		}
	}
}

ssize_t hook_sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct file *file = file_get(fd, FILE_STREAM);

	if (file)
		return transmit(file, fd, message->msg_iov, message->msg_iovlen, flags);

	ssize_t result = sendmsg(fd, message, flags);

	if (result >= 0)
		withhold_passed(message);
	return result;
}

/* Advances `*position` only by what the stream has taken. */
static ssize_t send_from(int fd, int source, off64_t *position, size_t length)
{
	uint8_t *buffer = must(malloc(SENDFILE_PIECE_BYTES));
	ssize_t count = 0, sent = 0;
	size_t done = 0;

	while (done < length && sent == count &&
	       (sent = count = pread(source, buffer, MIN(length - done, SENDFILE_PIECE_BYTES),
				     *position)) > 0 &&
	       (sent = hook_send(fd, buffer, (size_t)count, done ? MSG_NOSIGNAL : 0)) > 0) {
		*position += sent;
		done += (size_t)sent;
	}
	free(buffer);
	return done ? (ssize_t)done : sent;
}

ssize_t hook_sendfile64(int fd, int source, off64_t *offset, size_t length)
{
	struct file *file = file_get(fd, FILE_STREAM);

	if (!file)
		return sendfile64(fd, source, offset, length);
	file_put(file);
	if (offset)
		return send_from(fd, source, offset, length);

	off64_t position = lseek(source, 0, SEEK_CUR);

	if (position < 0)
		return returned(errno == ESPIPE ? -EINVAL : -errno);

	ssize_t result = send_from(fd, source, &position, length);

	if (result > 0)
		lseek(source, position, SEEK_SET);
	return result;
}

ssize_t hook_sendfile(int fd, int source, long *offset, size_t length)
{
	off64_t position = offset ? *offset : 0;
	ssize_t result = hook_sendfile64(fd, source, offset ? &position : NULL, length);

	if (offset)
		*offset = (long)position;
	return result;
}
