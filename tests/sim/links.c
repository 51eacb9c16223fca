/* Makes the network in memory late, disorderly and unreliable. */
#include "sim.h"

/* Some events come late, and all in any order. While a caller blocks, the server goes on. */
static int disorderly_wait(int poll_fd, struct epoll_event *events, int room, int timeout_ms)
{
	if (timeout_ms)
		scheduler_step_while_polling(poll_fd);

	int count = network_sys.poll_wait(poll_fd, events, room, 0), kept = 0;

	for (int i = 0; i < count; i++) {
		struct epoll_event event = events[i];
		uint32_t place = draw((uint32_t)kept + 1);

		if (one_in(4))
			continue;
		events[kept++] = events[place];
		events[place] = event;
	}
	network_clock_ns += 20 * NS_PER_US;
	network_piece_bytes = one_in(8) ? 1 + draw(2000) : SIZE_MAX;
	if (timeout_ms && !count)
		network_clock_ns += NS_PER_MS;
	return kept;
}

static ssize_t halting_send(int fd, struct iovec *iov, size_t count, int flags)
{
	struct iovec part = { iov->iov_base, 1 + draw((uint32_t)iov->iov_len) };

	if (one_in(20))
		return -EAGAIN;
	return iov->iov_len && one_in(10) ? network_sys.send(fd, &part, 1, flags)
					  : network_sys.send(fd, iov, count, flags);
}

void links_install(struct sys_ops *calls)
{
	calls->poll_wait = disorderly_wait;
	calls->send = halting_send;
}

void links_fail_all(int code)
{
	for (int fd = 0; fd < network_fd_count; fd++)
		if (network_fds[fd].kind == FD_SOCKET)
			network_fds[fd].failure = code;
}

/* One end hears at once that the link is gone. The other still gets what was sent, much later. */
void links_cut_one(void)
{
	int live[NETWORK_FDS], count = 0;

	for (int fd = 0; fd < network_fd_count; fd++)
		if (network_fds[fd].kind == FD_SOCKET && (network_fds[fd].tail || one_in(8)))
			live[count++] = fd;
	if (!count)
		return;

	struct descriptor *end = &network_fds[live[draw((uint32_t)count)]];

	end->frozen_until_ns = network_clock_ns + draw(400) * NS_PER_MS;
	if (!one_in(4))
		network_fds[end->peer].failure = -ECONNRESET;
	trace("a link stalls or breaks");
}

/* Every host gives its connections up, and the server learns of that only much later. */
void links_partition(void)
{
	uint64_t until_ns = network_clock_ns + draw(1000) * NS_PER_MS;

	trace("the network is partitioned");
	for (int fd = 0; fd < network_fd_count; fd++) {
		if (network_fds[fd].kind == FD_SOCKET && fd < network_fds[fd].peer)
			network_fds[fd].failure = -ETIMEDOUT;
		network_fds[fd].frozen_until_ns = until_ns;
	}
}
