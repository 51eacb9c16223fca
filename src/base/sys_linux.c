/* The seam's real side. */
#include "base/sys.h"

#include <fcntl.h>
#include <liburing.h>
#include <linux/fs.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/threads.h"

#define RESULT(call)                                     \
	({                                               \
		long outcome = TEMP_FAILURE_RETRY(call); \
		outcome < 0 ? -errno : outcome;          \
	})

static uint64_t linux_now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static uint64_t linux_wall_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static void linux_random(void *data, size_t length)
{
	arc4random_buf(data, length);
}

static int linux_poll_open(void)
{
	return (int)RESULT(epoll_create1(EPOLL_CLOEXEC));
}

static int linux_poll_control(int poll_fd, int op, int fd, uint32_t events, void *tag)
{
	struct epoll_event event = { .events = events, .data.ptr = tag };

	return (int)RESULT(epoll_ctl(poll_fd, op, fd, &event));
}

static int linux_poll_wait(int poll_fd, struct epoll_event *events, int count, int timeout_ms)
{
	int ready = epoll_wait(poll_fd, events, count, timeout_ms);

	/* After a stop and a continue, whatever arrived meanwhile must be seen before any timer. */
	if (ready < 0 && errno == EINTR)
		return (int)RESULT(epoll_wait(poll_fd, events, count, 0));
	return ready < 0 ? -errno : ready;
}

static int linux_doorbell_open(void)
{
	return (int)RESULT(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

static void linux_doorbell_ring(int fd)
{
	eventfd_write(fd, 1);
}

static void linux_doorbell_clear(int fd)
{
	eventfd_t count;

	eventfd_read(fd, &count);
}

static void linux_close(int fd)
{
	close(fd);
}

static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

/* A quiet peer that has lost power is noticed after 90 s, in place of the kernel's two hours. */
#define PROBE_AFTER_S 30
#define PROBE_EVERY_S 10
#define PROBES 6

static void linux_set_tos(int fd, int family, uint8_t tos)
{
	if (family == AF_INET6)
		set_option(fd, IPPROTO_IPV6, IPV6_TCLASS, tos);
	else
		set_option(fd, IPPROTO_IP, IP_TOS, tos);
}

/* Accepted sockets inherit these options from their listener. */
static int tcp_socket(int family, struct tcp_options options)
{
	int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_S);
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_EVERY_S);
	set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, PROBES);
	if (options.user_timeout_ms)
		set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)options.user_timeout_ms);
	if (options.tos)
		linux_set_tos(fd, family, options.tos);
	return fd;
}

static int close_failed(int fd)
{
	int code = -errno;

	close(fd);
	return code;
}

static int linux_listen(const struct sockaddr *address, socklen_t length,
			struct tcp_options options)
{
	int fd = tcp_socket(address->sa_family, options);

	if (fd < 0)
		return fd;
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (address->sa_family == AF_INET6)
		set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1);
	if (options.address_may_follow)
		set_option(fd, IPPROTO_IP, IP_FREEBIND, 1);
	if (bind(fd, address, length) || listen(fd, SOMAXCONN))
		return close_failed(fd);
	return fd;
}

static int linux_accept(int fd)
{
	return (int)RESULT(accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

static int linux_connect(const struct sockaddr *address, socklen_t length,
			 struct tcp_options options)
{
	int fd = tcp_socket(address->sa_family, options);

	if (fd >= 0 && ((options.source && bind(fd, options.source, length)) ||
			(connect(fd, address, length) && errno != EINPROGRESS)))
		return close_failed(fd);
	return fd;
}

static int get_option(int fd, int level, int name)
{
	int value = 0;
	socklen_t length = sizeof(value);

	return getsockopt(fd, level, name, &value, &length) ? -errno : value;
}

static int linux_socket_error(int fd)
{
	return -abs(get_option(fd, SOL_SOCKET, SO_ERROR));
}

static int linux_socket_names(int fd, struct sockaddr *local, struct sockaddr *peer, socklen_t room)
{
	socklen_t peer_room = room;

	return getsockname(fd, local, &room) || getpeername(fd, peer, &peer_room) ? -errno : 0;
}

static int linux_segment_size(int fd)
{
	return get_option(fd, IPPROTO_TCP, TCP_MAXSEG);
}

/* In this order, an acknowledgement that comes between the two questions only lowers the answer. */
static int linux_window_room(int fd, int least)
{
	struct tcp_info info;
	socklen_t length = sizeof(info);
	int unacknowledged;

	if (ioctl(fd, SIOCOUTQ, &unacknowledged) ||
	    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length) ||
	    length < offsetof(struct tcp_info, tcpi_snd_wnd) + sizeof(info.tcpi_snd_wnd))
		return INT32_MAX;

	int room = MAX((int)info.tcpi_snd_wnd - unacknowledged, 0);

	set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, room < least); /* 0 is the default. */
	return room;
}

static ssize_t linux_receive(int fd, struct iovec *iov, size_t count, int flags)
{
	struct msghdr message = { .msg_iov = iov, .msg_iovlen = count };

	if (count == 1)
		return RESULT(recv(fd, iov->iov_base, iov->iov_len, flags));
	return RESULT(recvmsg(fd, &message, flags));
}

static ssize_t linux_send(int fd, struct iovec *iov, size_t count, int flags)
{
	struct msghdr message = { .msg_iov = iov, .msg_iovlen = count };

	if (count == 1)
		return RESULT(send(fd, iov->iov_base, iov->iov_len, flags | MSG_NOSIGNAL));
	return RESULT(sendmsg(fd, &message, flags | MSG_NOSIGNAL));
}

static ssize_t linux_file_read(int fd, void *data, size_t length, uint64_t offset, int rwf_flags)
{
	struct iovec iov = { data, length };

	if (!rwf_flags)
		return RESULT(pread(fd, data, length, (off_t)offset));
	return RESULT(preadv2(fd, &iov, 1, (off_t)offset, rwf_flags));
}

static ssize_t linux_file_write(int fd, const void *data, size_t length, uint64_t offset)
{
	return RESULT(pwrite(fd, data, length, (off_t)offset));
}

static int linux_file_sync(int fd)
{
	return (int)RESULT(fdatasync(fd));
}

static int linux_file_allocate(int fd, int mode, uint64_t offset, uint64_t length)
{
	return (int)RESULT(fallocate(fd, mode, (off_t)offset, (off_t)length));
}

static int64_t linux_file_seek(int fd, uint64_t offset, int whence)
{
	return RESULT(lseek(fd, (off_t)offset, whence));
}

static int linux_device_discard(int fd, uint64_t offset, uint64_t length)
{
	uint64_t range[] = { offset, length };

	return (int)RESULT(ioctl(fd, BLKDISCARD, range));
}

static int linux_ring_open(struct io_uring *ring, unsigned entries)
{
	/* A completion then does not interrupt a busy loop. Linux has had the flag since 5.19. */
	int code = io_uring_queue_init(entries, ring, IORING_SETUP_COOP_TASKRUN);

	return code == -EINVAL ? io_uring_queue_init(entries, ring, 0) : code;
}

static int linux_aio_open(unsigned long *context, unsigned entries)
{
	return (int)RESULT(syscall(SYS_io_setup, entries, context));
}

static int linux_inotify_open(void)
{
	return (int)RESULT(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
}

static int linux_inotify_add(int fd, int file_fd, uint32_t events)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file_fd);
	return (int)RESULT(inotify_add_watch(fd, path, events));
}

static void linux_inotify_remove(int fd, int watch)
{
	inotify_rm_watch(fd, watch);
}

static ssize_t linux_inotify_read(int fd, void *events, size_t room)
{
	return RESULT(read(fd, events, room));
}

const struct sys_ops sys_linux = {
	.now_ns = linux_now_ns,
	.wall_ns = linux_wall_ns,
	.random = linux_random,
	.poll_open = linux_poll_open,
	.poll_control = linux_poll_control,
	.poll_wait = linux_poll_wait,
	.doorbell_open = linux_doorbell_open,
	.doorbell_ring = linux_doorbell_ring,
	.doorbell_clear = linux_doorbell_clear,
	.close = linux_close,
	.listen = linux_listen,
	.accept = linux_accept,
	.connect = linux_connect,
	.set_tos = linux_set_tos,
	.socket_error = linux_socket_error,
	.socket_names = linux_socket_names,
	.segment_size = linux_segment_size,
	.window_room = linux_window_room,
	.receive = linux_receive,
	.send = linux_send,
	.file_read = linux_file_read,
	.file_write = linux_file_write,
	.file_sync = linux_file_sync,
	.file_allocate = linux_file_allocate,
	.file_seek = linux_file_seek,
	.device_discard = linux_device_discard,
	.ring_open = linux_ring_open,
	.aio_open = linux_aio_open,
	.inotify_open = linux_inotify_open,
	.inotify_add = linux_inotify_add,
	.inotify_remove = linux_inotify_remove,
	.inotify_read = linux_inotify_read,
	.offload = threads_offload,
};

const struct sys_ops *sys = &sys_linux;
