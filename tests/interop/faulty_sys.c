/*
 * Linked with the commands, this makes a ferry whose storage and clock a test controls, through the
 * seam. Files in $FAULTS switch it:
 *
 *   stall-io, stall-sync   the call waits until the file is gone, and leaves a file "stalled";
 *   fail-sync              syncs fail with EIO;
 *   durable                each sync that succeeds copies the synced file here, as a power cut
 * would leave it.
 *
 * $FAULT_RING is the errno with which io_uring is refused; $FAULT_CLOCK is how much faster time
 * runs.
 */
#include <fcntl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "base/sys.h"

static struct sys_ops faulty;
static int folder, ring_errno, speed;

static bool switched_on(const char *name)
{
	return faccessat(folder, name, F_OK, 0) == 0;
}

static void stall_while(const char *name)
{
	if (switched_on(name))
		close(openat(folder, "stalled", O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
	while (switched_on(name))
		usleep(1000);
}

static ssize_t stalling_read(int fd, void *data, size_t length, uint64_t offset, int rwf_flags)
{
	if (rwf_flags && switched_on("stall-io"))
		return -EAGAIN;
	stall_while("stall-io");
	return sys_linux.file_read(fd, data, length, offset, rwf_flags);
}

static ssize_t stalling_write(int fd, const void *data, size_t length, uint64_t offset)
{
	stall_while("stall-io");
	return sys_linux.file_write(fd, data, length, offset);
}

/* The copy comes before the stall, since a sync promises nothing for what is written during it. */
static int forgetful_sync(int fd)
{
	int durable = openat(folder, "durable", O_WRONLY | O_CLOEXEC);
	bool fails = switched_on("fail-sync");
	off_t offset = 0;

	while (durable >= 0 && !fails && sendfile(durable, fd, &offset, MIB) > 0)
		continue;
	if (durable >= 0)
		close(durable);
	stall_while("stall-sync");
	return fails ? -EIO : 0;
}

static int refused_ring(struct io_uring *ring, unsigned entries)
{
	return -ring_errno;
}

static uint64_t fast_now_ns(void)
{
	return sys_linux.now_ns() * (uint64_t)speed;
}

static int fast_wait(int poll_fd, struct epoll_event *events, int count, int timeout_ms)
{
	return sys_linux.poll_wait(poll_fd, events, count,
				   timeout_ms > 0 ? timeout_ms / speed + 1 : timeout_ms);
}

static int number_in(const char *name, int otherwise)
{
	const char *text = getenv(name);

	return text ? (int)strtol(text, NULL, 10) : otherwise;
}

__attribute__((constructor)) static void install(void)
{
	const char *path = getenv("FAULTS");

	assert(path);
	folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	ring_errno = number_in("FAULT_RING", EPERM);
	speed = number_in("FAULT_CLOCK", 1);
	faulty = sys_linux;
	faulty.file_read = stalling_read;
	faulty.file_write = stalling_write;
	faulty.file_sync = forgetful_sync;
	faulty.ring_open = refused_ring;
	faulty.now_ns = fast_now_ns;
	faulty.poll_wait = fast_wait;
	sys = &faulty;
}
