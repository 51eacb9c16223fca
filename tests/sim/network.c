#include "network.h"

#include <sys/epoll.h>

#define BUFFER_MAX (4 * MIB)

struct descriptor network_fds[NETWORK_FDS];
int network_fd_count;
uint64_t network_clock_ns;
struct address network_here;
void (*network_tap)(int fd, const uint8_t *bytes, size_t length);
size_t network_piece_bytes;

static struct descriptor *const fds = network_fds;

static uint64_t now_ns(void)
{
	return network_clock_ns;
}

static int open_as(int kind)
{
	assert(network_fd_count < NETWORK_FDS);
	fds[network_fd_count] = (struct descriptor){ .kind = kind, .poll_fd = -1 };
	return network_fd_count++;
}

static int poll_open(void)
{
	return open_as(FD_POLL);
}

static int poll_control(int poll_fd, int op, int fd, uint32_t events, void *tag)
{
	fds[fd].poll_fd = poll_fd;
	fds[fd].events = events;
	fds[fd].tag = tag;
	return 0;
}

static int first_unaccepted(int listener)
{
	for (int fd = listener; fds[listener].rung && fd < network_fd_count; fd++)
		if (fds[fd].listener == listener)
			return fd;
	fds[listener].rung = false;
	return -EAGAIN;
}

static bool frozen(const struct descriptor *fd)
{
	return fd->frozen_until_ns > network_clock_ns;
}

static uint32_t readiness(int number)
{
	const struct descriptor *fd = &fds[number];

	if (fd->kind != FD_SOCKET)
		return (fd->kind == FD_LISTENER ? first_unaccepted(number) >= 0 : fd->rung)
			       ? EPOLLIN
			       : 0;

	bool input = !frozen(fd) && (fd->head < fd->tail || fds[fd->peer].kind == FD_CLOSED);

	return EPOLLOUT | (input || fd->failure ? EPOLLIN : 0);
}

static int poll_wait(int poll_fd, struct epoll_event *events, int room, int timeout_ms)
{
	int count = 0;

	for (int fd = 0; fd < network_fd_count && count < room; fd++) {
		uint32_t ready = fds[fd].poll_fd == poll_fd ? readiness(fd) & fds[fd].events : 0;

		if (ready)
			events[count++] = (struct epoll_event){ ready, { .ptr = fds[fd].tag } };
	}
	return count;
}

static int doorbell_open(void)
{
	return open_as(FD_DOORBELL);
}

static void doorbell_ring(int fd)
{
	fds[fd].rung = true;
}

static void doorbell_clear(int fd)
{
	fds[fd].rung = false;
}

static void release(int fd)
{
	assert(fds[fd].kind != FD_CLOSED);
	free(fds[fd].input);
	fds[fd] = (struct descriptor){ .kind = FD_CLOSED, .poll_fd = -1 };
}

static void close_fd(int fd)
{
	for (int waiting; fds[fd].kind == FD_LISTENER && (waiting = first_unaccepted(fd)) >= 0;)
		release(waiting);
	release(fd);
}

static uint16_t port_of(const struct sockaddr *socket_address)
{
	struct address address;

	return socket_address && address_from(&address, socket_address) ? address_port(&address)
									: 0;
}

static uint8_t host_of(const struct sockaddr *address)
{
	return address && address->sa_family == AF_INET
		       ? (uint8_t)ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr)
		       : 0;
}

static int listen_on(const struct sockaddr *address, socklen_t length, struct tcp_options options)
{
	int fd = open_as(FD_LISTENER);

	fds[fd].port = port_of(address);
	return fd;
}

static int accept_from(int listener)
{
	int fd = first_unaccepted(listener);

	if (fd >= 0)
		fds[fd].listener = 0;
	return fd;
}

static int connect_to(const struct sockaddr *address, socklen_t length, struct tcp_options options)
{
	for (int listener = 0; listener < network_fd_count; listener++) {
		if (fds[listener].kind != FD_LISTENER || fds[listener].failure ||
		    (fds[listener].port && fds[listener].port != port_of(address)))
			continue;

		int near = open_as(FD_SOCKET), far = open_as(FD_SOCKET);

		fds[near].host = fds[far].host = host_of(address);
		fds[near].peer = far;
		fds[far].peer = near;
		fds[far].listener = listener;
		fds[listener].rung = true;
		return near;
	}
	return -ECONNREFUSED;
}

static int socket_error(int fd)
{
	return fds[fd].failure;
}

/* Both ends have the address that was dialled, so that the paths of a session differ. */
static int names(int fd, struct sockaddr *local, struct sockaddr *peer, socklen_t room)
{
	struct address address = network_here;

	if (fds[fd].host)
		address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK - 1 + fds[fd].host);
	memcpy(local, &address, room);
	memcpy(peer, &address, room);
	return 0;
}

static int segment_size(int fd)
{
	return 1460;
}

static int window_room(int fd, int least)
{
	return INT32_MAX;
}

static ssize_t receive(int fd, struct iovec *iov, size_t count, int flags)
{
	struct descriptor *from = &fds[fd];
	size_t done = 0, left = MIN(from->tail - from->head, network_piece_bytes);

	if (from->failure || frozen(from))
		return from->failure ? from->failure : -EAGAIN;
	if (!left)
		return fds[from->peer].kind == FD_CLOSED ? 0 : -EAGAIN;
	for (size_t i = 0; i < count && done < left; i++) {
		size_t step = MIN(iov[i].iov_len, left - done);

		memcpy(iov[i].iov_base, from->input + from->head + done, step);
		done += step;
	}
	from->head += flags & MSG_PEEK ? 0 : done;
	if (from->head == from->tail)
		from->head = from->tail = 0;
	return (ssize_t)done;
}

void network_deliver(int fd, const uint8_t *bytes, size_t length)
{
	struct descriptor *to = &fds[fds[fd].peer];

	if (to->kind != FD_SOCKET || !length || to->tail > BUFFER_MAX)
		return;
	to->input = must(realloc(to->input, to->tail + length));
	memcpy(to->input + to->tail, bytes, length);
	to->tail += length;
}

static ssize_t send_all(int fd, struct iovec *iov, size_t count, int flags)
{
	size_t total = 0;

	if (fds[fd].failure)
		return fds[fd].failure;
	for (size_t i = 0; i < count; i++) {
		network_tap(fd, iov[i].iov_base, iov[i].iov_len);
		total += iov[i].iov_len;
	}
	return (ssize_t)total;
}

const struct sys_ops network_sys = {
	.now_ns = now_ns,
	.poll_open = poll_open,
	.poll_control = poll_control,
	.poll_wait = poll_wait,
	.doorbell_open = doorbell_open,
	.doorbell_ring = doorbell_ring,
	.doorbell_clear = doorbell_clear,
	.close = close_fd,
	.listen = listen_on,
	.accept = accept_from,
	.connect = connect_to,
	.socket_error = socket_error,
	.socket_names = names,
	.segment_size = segment_size,
	.window_room = window_room,
	.receive = receive,
	.send = send_all,
};

void network_reset(void)
{
	network_fd_count = 0;
	network_clock_ns = NS_PER_S;
	network_tap = network_deliver;
	network_piece_bytes = SIZE_MAX;
	assert(address_parse(&network_here, "127.0.0.1"));
	address_set_port(&network_here, 4420);
}

bool network_all_closed(void)
{
	for (int fd = 0; fd < network_fd_count; fd++)
		if (fds[fd].kind != FD_CLOSED)
			return false;
	return true;
}
