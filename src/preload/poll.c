/* poll() and select(), over any mixture of the kernel's descriptors and ours. */
#include "preload/preload.h"

#include <limits.h>

#define ON_STACK 32

struct polling {
	struct wait wait;
	struct pollfd *fds;
	struct file **files;
	nfds_t count;
};

uint64_t timespec_ns(const struct timespec *timeout)
{
	if (!timeout || timeout->tv_sec > INT32_MAX)
		return WAIT_FOREVER;
	return (uint64_t)timeout->tv_sec * NS_PER_S + (uint64_t)timeout->tv_nsec;
}

uint64_t milliseconds_ns(int ms)
{
	return ms < 0 ? WAIT_FOREVER : (uint64_t)ms * NS_PER_MS;
}

static int look(struct wait *wait, bool arm)
{
	struct polling *polling = container_of(wait, struct polling, wait);
	int ready = wait->fd_count ? poll(wait->fds, wait->fd_count, 0) : 0;
	const struct pollfd *plain = wait->fds;
	uint64_t edges;

	if (ready < 0)
		return -errno;
	for (nfds_t i = 0; i < polling->count; i++) {
		struct pollfd *entry = &polling->fds[i];
		unsigned wanted = (unsigned short)entry->events | POLLERR | POLLHUP;

		if (!polling->files[i]) {
			entry->revents = plain++->revents;
			continue;
		}

		struct waitable *waitable = polling->files[i]->waitable;

		if (arm)
			wait_arm(waitable, wanted);
		entry->revents = (short)(waitable->ops->look(waitable, wanted, &edges) & wanted);
		ready += entry->revents != 0;
		wait->quick |= waitable->ops->is_quick(waitable);
	}
	return ready;
}

static int poll_mixed(struct pollfd *fds, nfds_t count, uint64_t *timeout_ns, const sigset_t *mask)
{
	struct pollfd few_fds[ON_STACK + 1];
	struct file *few_files[ON_STACK];
	bool few = count <= ON_STACK;
	struct polling polling = {
		{ .look = look,
		  .timeout_ns = *timeout_ns,
		  .mask = mask,
		  .fds = few ? few_fds : NEW_ARRAY(struct pollfd, count + 1) },
		fds,
		few ? few_files : NEW_ARRAY(struct file *, count),
		count,
	};

	for (nfds_t i = 0; i < count; i++)
		if (!(polling.files[i] = file_get(fds[i].fd, FILE_ANY)))
			polling.wait.fds[polling.wait.fd_count++] = fds[i];

	int ready = wait_run(&polling.wait);

	for (nfds_t i = 0; i < count; i++)
		file_put(polling.files[i]);
	if (!few) {
		free(polling.wait.fds);
		free(polling.files);
	}
	*timeout_ns = polling.wait.timeout_ns;
	return ready;
}

static bool any_known(const struct pollfd *fds, nfds_t count)
{
	for (nfds_t i = 0; fds && i < count; i++)
		if (file_known(fds[i].fd))
			return true;
	return false;
}

static bool is_valid(const struct timespec *timeout)
{
	return !timeout || (timeout->tv_sec >= 0 && (uint64_t)timeout->tv_nsec < NS_PER_S);
}

int hook_poll(struct pollfd *fds, nfds_t count, int ms)
{
	uint64_t timeout_ns = milliseconds_ns(ms);

	return any_known(fds, count) ? (int)returned(poll_mixed(fds, count, &timeout_ns, NULL))
				     : poll(fds, count, ms);
}

int hook_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
	       const sigset_t *mask)
{
	uint64_t timeout_ns = timespec_ns(timeout);

	return any_known(fds, count) && is_valid(timeout)
		       ? (int)returned(poll_mixed(fds, count, &timeout_ns, mask))
		       : ppoll(fds, count, timeout, mask);
}

/* Avoids FD_ISSET(), since a program may have made its sets larger than FD_SETSIZE. */
static fd_mask *word_of(fd_set *set, int fd)
{
	return (fd_mask *)set + fd / NFDBITS;
}

static fd_mask bit_of(int fd)
{
	return (fd_mask)(1UL << fd % NFDBITS);
}

static short asked_of(fd_set *const sets[3], int fd)
{
	static const short kinds[] = { POLLIN, POLLOUT, POLLPRI };
	int events = 0;

	for (int i = 0; i < 3; i++)
		events |= sets[i] && (*word_of(sets[i], fd) & bit_of(fd)) ? kinds[i] : 0;
	return (short)events;
}

static bool any_known_in(fd_set *const sets[3], int end)
{
	for (int fd = 0; fd < MIN(end, DESCRIPTORS_MAX); fd++)
		if (file_known(fd) && asked_of(sets, fd))
			return true;
	return false;
}

/* Whether `entry` is ready for select()'s read (0), write (1) or exception (2) set. */
static bool answers(const struct pollfd *entry, int set)
{
	static const short kinds[][2] = { { POLLIN, POLLIN | POLLHUP | POLLERR },
					  { POLLOUT, POLLOUT | POLLERR },
					  { POLLPRI, POLLPRI } };

	return (entry->events & kinds[set][0]) && (entry->revents & kinds[set][1]);
}

/* Counts as select() does. Stops watching entries whose events select() does not report. */
static int count_answers(struct pollfd *fds, nfds_t count)
{
	int ready = 0;

	for (nfds_t i = 0; i < count; i++) {
		int own = answers(&fds[i], 0) + answers(&fds[i], 1) + answers(&fds[i], 2);

		if (fds[i].revents & POLLNVAL)
			return -EBADF;
		if (fds[i].revents && !own)
			fds[i].fd = ~fds[i].fd;
		ready += own;
	}
	return ready;
}

static int select_mixed(fd_set *const sets[3], int end, uint64_t *timeout_ns, const sigset_t *mask)
{
	struct pollfd *fds = NEW_ARRAY(struct pollfd, end);
	nfds_t count = 0;
	int ready;

	for (int fd = 0; fd < end; fd++)
		if ((fds[count].events = asked_of(sets, fd)))
			fds[count++].fd = fd;
	while ((ready = poll_mixed(fds, count, timeout_ns, mask)) > 0 &&
	       !(ready = count_answers(fds, count)))
		continue;
	for (nfds_t i = 0; i < count && ready >= 0; i++) {
		int fd = fds[i].fd < 0 ? ~fds[i].fd : fds[i].fd;

		for (int set = 0; set < 3; set++)
			if (sets[set] && !answers(&fds[i], set))
				*word_of(sets[set], fd) &= ~bit_of(fd);
	}
	free(fds);
	return (int)returned(ready);
}

int hook_pselect(int count, fd_set *in, fd_set *out, fd_set *urgent, const struct timespec *timeout,
		 const sigset_t *mask)
{
	fd_set *const sets[] = { in, out, urgent };
	uint64_t timeout_ns = timespec_ns(timeout);

	return any_known_in(sets, count) && is_valid(timeout)
		       ? select_mixed(sets, count, &timeout_ns, mask)
		       : pselect(count, in, out, urgent, timeout, mask);
}

int hook_select(int count, fd_set *in, fd_set *out, fd_set *urgent, struct timeval *timeout)
{
	fd_set *const sets[] = { in, out, urgent };

	if (!any_known_in(sets, count) ||
	    (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0)))
		return select(count, in, out, urgent, timeout);

	uint64_t timeout_ns = timeout ? timespec_ns(&(struct timespec){ timeout->tv_sec,
									timeout->tv_usec * 1000 })
				      : WAIT_FOREVER;
	int ready = select_mixed(sets, count, &timeout_ns, NULL);

	if (timeout && timeout_ns != WAIT_FOREVER)
		*timeout = (struct timeval){ (time_t)(timeout_ns / NS_PER_S),
					     (suseconds_t)(timeout_ns % NS_PER_S / NS_PER_US) };
	return ready;
}
