#include "net/local.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define HEAD_BYTES (64 * KIB) /* A whole number of any machine's pages. */
#define MAPPING_BYTES (HEAD_BYTES + 2 * LOCAL_QUEUE_BYTES)
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)
#define RINGS_UNREAD_MAX 16

/* The start of the shared mapping. Index 0 of each array is the active side's. */
struct head {
	struct queue_words queues[2];
	struct local_side sides[2];
};

struct setup {
	struct address from, to;
};

union rights {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

/*
 * Binds or connects an abstract socket. The 1 in its name versions the setup message and the layout
 * of the mapping.
 */
static int named_socket(const char *service, const char *host, uint16_t port, int type, bool binds)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int length = snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1,
			      "ferry/1/%u/%.10s/%.46s/%u", geteuid(), service, host, port);
	socklen_t name_bytes =
		(socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
	int fd = socket(AF_UNIX, type | SOCKET_FLAGS, 0);

	if (fd < 0)
		return -errno;
	if ((binds ? bind(fd, (struct sockaddr *)&name, name_bytes)
		   : connect(fd, (struct sockaddr *)&name, name_bytes)) == 0)
		return fd;

	int code = -errno;

	close(fd);
	return code;
}

int local_listen(const char *service, const struct address *address, bool both_families,
		 int backlog)
{
	int fd = named_socket(service, both_families ? "*" : address_host_text(address).text,
			      address_port(address), SOCK_STREAM, true);

	if (fd >= 0)
		listen(fd, backlog);
	return fd;
}

int local_withhold(const char *service, uint16_t port)
{
	return named_socket(service, "withheld", port, SOCK_DGRAM, true);
}

static int only_from(int fd, uid_t user)
{
	struct ucred peer;
	socklen_t length = sizeof(peer);

	if (fd < 0 ||
	    (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == user))
		return fd;
	close(fd);
	return -EPERM;
}

/* Connecting a datagram socket sends nothing, and picks the source. */
static bool is_local(const struct address *peer, struct address *source)
{
	int fd = socket(peer->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	socklen_t length = sizeof(*source);
	bool routed = fd >= 0 && connect(fd, &peer->any, address_length(peer)) == 0 &&
		      getsockname(fd, &source->any, &length) == 0;

	if (fd >= 0)
		close(fd);
	address_set_port(source, 0);
	return routed && (address_is_loopback(peer) || address_same_host(source, peer));
}

int local_dial(const char *service, const struct address *peer, struct address *source)
{
	struct address_text exact = address_host_text(peer);
	const char *hosts[] = { exact.text,
				peer->any.sa_family == AF_INET ? "0.0.0.0" : "::", "*" };
	uint16_t port = address_port(peer);

	memset(source, 0, sizeof(*source));
	if (!is_local(peer, source))
		return -EHOSTUNREACH;

	int fd = named_socket(service, "withheld", port, SOCK_DGRAM, false);

	if (fd >= 0) {
		close(fd);
		return -EBUSY;
	}
	for (size_t i = 0; i < ARRAY_SIZE(hosts) && fd == -ECONNREFUSED; i++)
		fd = named_socket(service, hosts[i], port, SOCK_STREAM, false);
	return only_from(fd, geteuid());
}

int local_accept(int listener, uid_t user)
{
	int fd = accept4(listener, NULL, NULL, SOCKET_FLAGS);

	return only_from(fd < 0 ? -errno : fd, user);
}

static int map(struct local_link *link, int memory, int side)
{
	uint8_t *mapping = mmap(NULL, MAPPING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
	struct head *head = (struct head *)mapping;

	if (mapping == MAP_FAILED)
		return -errno;
	link->mapping = mapping;
	link->mine = &head->sides[side];
	link->theirs = &head->sides[!side];
	link->out = (struct byte_queue){ &head->queues[side],
					 mapping + HEAD_BYTES + (side ? LOCAL_QUEUE_BYTES : 0),
					 LOCAL_QUEUE_BYTES, 0 };
	link->in = (struct byte_queue){ &head->queues[!side],
					mapping + HEAD_BYTES + (side ? 0 : LOCAL_QUEUE_BYTES),
					LOCAL_QUEUE_BYTES, 0 };
	atomic_store(&link->mine->present, true);
	return 0;
}

int local_send_setup(struct local_link *link)
{
	struct setup setup = { link->local, link->peer };
	struct iovec iov = { &setup, sizeof(setup) };
	union rights rights = { .header = { .cmsg_len = CMSG_LEN(sizeof(int)),
					    .cmsg_level = SOL_SOCKET,
					    .cmsg_type = SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &iov,
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = sizeof(rights) };
	int memory = memfd_create("ferry-sdp", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (memory < 0)
		return -errno;
	memcpy(CMSG_DATA(&rights.header), &memory, sizeof(memory));

	int code = ftruncate(memory, MAPPING_BYTES) || fcntl(memory, F_ADD_SEALS, SEALS)
			   ? -errno
			   : map(link, memory, 0);

	if (!code && sendmsg(link->fd, &message, MSG_NOSIGNAL) < 0)
		code = -errno;
	close(memory);
	return code;
}

/* Memory that could shrink would turn a copy into SIGBUS. */
static bool is_sealed(int memory)
{
	struct stat about;
	int seals = fcntl(memory, F_GET_SEALS);

	return seals >= 0 && (seals & SEALS) == SEALS && fstat(memory, &about) == 0 &&
	       about.st_size == MAPPING_BYTES;
}

int local_receive_setup(struct local_link *link)
{
	struct setup setup;
	struct iovec iov = { &setup, sizeof(setup) };
	union rights rights = { 0 };
	struct msghdr message = { .msg_iov = &iov,
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = CMSG_LEN(sizeof(int)) };
	ssize_t count = recvmsg(link->fd, &message, MSG_CMSG_CLOEXEC);
	int memory;

	if (count < 0)
		return -errno;
	if (rights.header.cmsg_type != SCM_RIGHTS ||
	    rights.header.cmsg_len != CMSG_LEN(sizeof(int)))
		return message.msg_flags & MSG_CTRUNC ? -EMFILE : -EPROTO;
	memcpy(&memory, CMSG_DATA(&rights.header), sizeof(memory));

	bool sound = count == sizeof(setup) && address_from(&link->peer, &setup.from.any) &&
		     address_from(&link->local, &setup.to.any) && is_sealed(memory);
	int code = sound ? map(link, memory, 1) : -EPROTO;

	close(memory);
	return code;
}

void local_wake(struct local_link *link, unsigned what)
{
	if (!(atomic_load(&link->theirs->wants) & what) ||
	    !(atomic_fetch_and(&link->theirs->wants, ~what) & what))
		return;
	atomic_fetch_add(&link->theirs->rings, 1);
	send(link->fd, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void local_drain(struct local_link *link)
{
	char bytes[4 * RINGS_UNREAD_MAX];

	atomic_store(&link->mine->rings, 0);
	recv(link->fd, bytes, sizeof(bytes), MSG_DONTWAIT);
}

/* Drains wake-up bytes only now and then, because reading them wakes the peer's sleepers too. */
void local_await(struct local_link *link, unsigned what)
{
	if (atomic_load(&link->mine->rings) >= RINGS_UNREAD_MAX)
		local_drain(link);
	atomic_fetch_or(&link->mine->wants, what);
}

bool local_peer_gone(const struct local_link *link)
{
	struct pollfd look = { .fd = link->fd, .events = POLLRDHUP };

	return poll(&look, 1, 0) == 1;
}

void local_unmap(struct local_link *link)
{
	if (!link->mapping)
		return;
	atomic_fetch_add(&link->mine->closes, 1);
	munmap(link->mapping, MAPPING_BYTES);
}
