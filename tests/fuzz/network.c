#include "network.h"

#include "base/sys.h"

#define FDS_MAX 512
#define BUFFER_MAX (4 * MIB)

static struct descriptor {
	enum {
		UNUSED,
		POLL,
		BELL,
		LISTENER,
		SOCKET,
		CLOSED
	} kind;
	int poll_fd, peer;
	uint32_t events;
	void *tag;
	bool rung, unaccepted;
	uint8_t *input;
	size_t head, tail;
} fds[FDS_MAX];

static uint64_t clock_ns;
static struct address here;
static struct {
	struct loop *loop;
	struct crew *crew;
	struct fabric *fabric;
	struct port *port;
	struct fabric_listener *listener;
	struct volume *volume;
	struct nvme_target *nvme;
	struct iscsi_target *iscsi;
	struct rnbd_server *rnbd;
	struct access_list access;
	bool worked;
} target;

void (*network_tap)(int fd, const uint8_t *bytes, size_t length);
size_t network_piece_bytes;

static uint64_t now_ns(void)
{
	return clock_ns += NS_PER_US;
}

static void not_random(void *data, size_t length)
{
	memset(data, 0, length);
	if (length >= 20) /* The two challenges of mutual CHAP have to differ. */
		memcpy(data, &clock_ns, sizeof(clock_ns));
}

static int open_as(int kind)
{
	for (int fd = 0; fd < FDS_MAX; fd++) {
		if (fds[fd].kind == UNUSED) {
			fds[fd].kind = kind;
			return fd;
		}
	}
	return -EMFILE;
}

static int poll_open(void)
{
	return open_as(POLL);
}

static int poll_control(int poll_fd, int op, int fd, uint32_t events, void *tag)
{
	fds[fd].poll_fd = poll_fd;
	fds[fd].events = events;
	fds[fd].tag = tag;
	return 0;
}

static int first_unaccepted(void)
{
	for (int fd = 0; fd < FDS_MAX && fds[fd].kind != UNUSED; fd++)
		if (fds[fd].unaccepted)
			return fd;
	return -EAGAIN;
}

static uint32_t readiness(const struct descriptor *fd)
{
	if (fd->kind == SOCKET)
		return EPOLLOUT |
		       (fd->head < fd->tail || fds[fd->peer].kind == CLOSED ? EPOLLIN : 0);
	return fd->rung || (fd->kind == LISTENER && first_unaccepted() >= 0) ? EPOLLIN : 0;
}

static int poll_wait(int poll_fd, struct epoll_event *events, int room, int timeout_ms)
{
	bool is_target = poll_fd == target.loop->poll_fd;
	int count = 0;

	if (!is_target)
		network_run_target();
	for (int fd = 0; fd < FDS_MAX && fds[fd].kind != UNUSED && count < room; fd++) {
		uint32_t ready =
			fds[fd].poll_fd == poll_fd ? readiness(&fds[fd]) & fds[fd].events : 0;

		if (ready)
			events[count++] = (struct epoll_event){ ready, { .ptr = fds[fd].tag } };
	}
	target.worked |= is_target && count;
	if (!count && timeout_ms) {
		assert(timeout_ms > 0); /* Else it would wait for ever. */
		clock_ns += (uint64_t)timeout_ms * NS_PER_MS;
	}
	return count;
}

void network_run_target(void)
{
	do {
		target.worked = false;
		loop_turn(target.loop, 0);
	} while (target.worked);
}

static int bell_open(void)
{
	return open_as(BELL);
}

static void bell_ring(int fd)
{
	fds[fd].rung = true;
}

static void bell_clear(int fd)
{
	fds[fd].rung = false;
}

static void close_fd(int fd)
{
	assert(fds[fd].kind != CLOSED);
	free(fds[fd].input);
	fds[fd] = (struct descriptor){ .kind = CLOSED };
}

static int listen_on(const struct sockaddr *address, socklen_t length)
{
	return open_as(LISTENER);
}

static int accept_from(int listener)
{
	int fd = first_unaccepted();

	if (fd >= 0)
		fds[fd].unaccepted = false;
	return fd;
}

static int connect_to(const struct sockaddr *address, socklen_t length)
{
	int near = open_as(SOCKET), far = open_as(SOCKET);

	assert(near >= 0 && far >= 0);
	fds[near].peer = far;
	fds[far].peer = near;
	fds[far].unaccepted = true;
	return near;
}

static int no_error(int fd)
{
	return 0;
}

static int names(int fd, struct sockaddr *local, struct sockaddr *peer, socklen_t room)
{
	memcpy(local, &here, room);
	memcpy(peer, &here, room);
	return 0;
}

static int segment_size(int fd)
{
	return 1460;
}

static ssize_t receive(int fd, struct iovec *iov, size_t count, int flags)
{
	struct descriptor *from = &fds[fd];
	size_t done = 0, left = MIN(from->tail - from->head, network_piece_bytes);

	if (!left)
		return fds[from->peer].kind == CLOSED ? 0 : -EAGAIN;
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

	if (to->kind != SOCKET || !length || to->tail > BUFFER_MAX)
		return;
	to->input = must(realloc(to->input, to->tail + length));
	memcpy(to->input + to->tail, bytes, length);
	to->tail += length;
}

static ssize_t send_all(int fd, struct iovec *iov, size_t count, int flags)
{
	size_t total = 0;

	for (size_t i = 0; i < count; i++) {
		network_tap(fd, iov[i].iov_base, iov[i].iov_len);
		total += iov[i].iov_len;
	}
	return (ssize_t)total;
}

static const struct sys_ops in_memory = {
	.now_ns = now_ns,
	.random = not_random,
	.poll_open = poll_open,
	.poll_control = poll_control,
	.poll_wait = poll_wait,
	.bell_open = bell_open,
	.bell_ring = bell_ring,
	.bell_clear = bell_clear,
	.close = close_fd,
	.listen = listen_on,
	.accept = accept_from,
	.connect = connect_to,
	.socket_error = no_error,
	.socket_names = names,
	.segment_size = segment_size,
	.receive = receive,
	.send = send_all,
	.offload = job_execute,
};

static void listen_with(enum fuzz_target kind, bool rdma)
{
	struct fabric_listen_params where = { .address = here, .port = target.port };
	struct nvme_listen_config nvme = { rdma ? NVME_TRANSPORT_RDMA : NVME_TRANSPORT_TCP, false,
					   where };
	struct error err;

	if (kind == FUZZ_FABRIC)
		return;
	if (kind == FUZZ_RNBD)
		assert(!rdma || !rtrs_server_listen(&target.rnbd->rtrs, &where, &err));
	else
		assert(kind == FUZZ_NVME
			       ? !nvme_target_listen(target.nvme, &nvme, &err)
			       : !iscsi_target_listen(
					 target.iscsi,
					 &(struct iscsi_listen_config){ rdma, 1, where }, &err));
}

void network_begin(enum fuzz_target kind)
{
	static const struct volume_config volume = { .name = "disk",
						     .source = "mem:2M",
						     .block_size = 512 };
	static const struct chap_config no_chap,
		chap = { { "user", "secret" }, { "target", "other" } };
	struct error err;

	sys = &in_memory;
	memset(fds, 0, sizeof(fds));
	clock_ns = NS_PER_S;
	network_tap = network_deliver;
	network_piece_bytes = SIZE_MAX;
	assert(address_parse(&here, "127.0.0.1"));
	address_set_port(&here, NVME_PORT);
	assert(!loop_create(&target.loop, &err) && !volume_open(&target.volume, &volume, &err) &&
	       !port_open(&target.port, target.loop, &here, &err));
	target.crew = crew_create_solo(target.loop);
	target.fabric = fabric_create(target.loop, target.crew,
				      &(struct fabric_config){ .mode = FABRIC_IWARP });
	target.nvme = nvme_target_create(target.crew, target.fabric, &target.access);
	nvme_target_add_subsystem(target.nvme, FUZZ_NQN, &target.volume, 1);
	target.iscsi = iscsi_target_create(target.crew, target.fabric, &target.access,
					   kind == FUZZ_ISCSI_WITH_CHAP ? &chap : &no_chap);
	iscsi_target_add_node(target.iscsi, FUZZ_IQN, &target.volume, 1);
	target.rnbd = rnbd_server_create(target.fabric, &target.access, 4);
	rnbd_server_add(target.rnbd, target.volume);
	listen_with(kind, true);
	listen_with(kind, false);
}

struct fabric_conn *network_connect(void (*request)(struct fabric_conn *conn),
				    const struct fabric_params *params)
{
	struct fabric_listen_params where = { .address = here,
					      .port = target.port,
					      .request = request };
	struct error err;

	assert(!fabric_listen(target.fabric, &where, &target.listener, &err));
	return fabric_connect(target.fabric, target.loop, &here, params);
}

/* Whatever a peer has done, the target ends with nothing left open. */
void network_end(void)
{
	network_run_target();
	nvme_target_stop(target.nvme);
	iscsi_target_stop(target.iscsi);
	rtrs_server_stop(&target.rnbd->rtrs);
	if (target.listener)
		fabric_listener_close(target.listener);
	target.listener = NULL;
	port_close(target.port);
	for (int turns = 0; !nvme_target_idle(target.nvme) || !iscsi_target_idle(target.iscsi) ||
			    !fabric_idle(target.fabric);
	     turns++) {
		assert(turns < 100);
		loop_turn(target.loop, 1000);
	}
	nvme_target_destroy(target.nvme);
	iscsi_target_destroy(target.iscsi);
	assert(roster_empty(&target.rnbd->rtrs.roster));
	rnbd_server_destroy(target.rnbd);
	fabric_destroy(target.fabric);
	crew_destroy(target.crew);
	volume_close(target.volume);
	loop_destroy(target.loop);
	for (int fd = 0; fd < FDS_MAX; fd++)
		assert(fds[fd].kind == UNUSED || fds[fd].kind == CLOSED);
}
