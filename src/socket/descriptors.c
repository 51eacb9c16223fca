#include "socket/descriptors.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

#define FLOOR_MAX 16384 /* Linux's descriptor table grows to the highest number in use. */

static atomic_bool hidden[DESCRIPTORS_MAX];
static atomic_int highest;

static int record(int fd)
{
	int known = atomic_load(&highest);

	if (fd >= DESCRIPTORS_MAX)
		return fd;
	atomic_store(&hidden[fd], true);
	while (known < fd && !atomic_compare_exchange_weak(&highest, &known, fd))
		continue;
	return fd;
}

static int copy_high(int fd)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);
	return fcntl(fd, F_DUPFD_CLOEXEC, (int)MIN(limit.rlim_cur / 2, FLOOR_MAX));
}

int descriptor_hide(int fd)
{
	if (fd < 0)
		return fd;

	int copy = copy_high(fd);

	if (copy >= 0)
		close(fd);
	return record(copy < 0 ? fd : copy);
}

int descriptor_copy(int fd)
{
	int copy = copy_high(fd);

	if (copy < 0)
		copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	return copy < 0 ? -errno : record(copy);
}

bool descriptor_hidden(int fd)
{
	return (unsigned)fd < DESCRIPTORS_MAX &&
	       atomic_load_explicit(&hidden[fd], memory_order_relaxed);
}

int descriptor_reveal(int fd)
{
	if ((unsigned)fd < DESCRIPTORS_MAX)
		atomic_store(&hidden[fd], false);
	return fd;
}

void descriptor_close(int fd)
{
	if (fd >= 0)
		close(descriptor_reveal(fd));
}

int descriptor_highest(void)
{
	return atomic_load(&highest);
}
