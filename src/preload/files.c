/* The table of descriptors, and the calls that copy and close them. */
#include "preload/preload.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct file *_Atomic table[DESCRIPTORS_MAX];
static atomic_int table_end;
static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;
static struct file *spares;
static pid_t owner;

static void lock_spares(void)
{
	pthread_mutex_lock(&spares_lock);
}

static void unlock_spares(void)
{
	pthread_mutex_unlock(&spares_lock);
}

/* Drops the references of calls that other threads were in: they never end in the child. */
static void in_child(void)
{
	owner = getpid();
	for (int fd = 0; fd < table_end; fd++) {
		struct file *file = table[fd];

		if (file)
			file->users = file->descriptors;
	}
	unlock_spares();
}

static void set_up(void)
{
	owner = getpid();
	pthread_atfork(lock_spares, unlock_spares, in_child);
}

struct file *file_create(enum file_kind kind, struct waitable *waitable)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, set_up);
	lock_spares();

	struct file *file = spares ? spares : NEW(struct file);

	spares = file->next_spare;
	unlock_spares();
	file->kind = kind;
	file->waitable = waitable;
	file->address = (struct address){ 0 };
	file->connecting = false;
	file->users = 1;
	return file;
}

void file_put(struct file *file)
{
	if (!file || atomic_fetch_sub(&file->users, 1) > 1)
		return;

	int saved = errno;

	file->serial++;
	if (file->kind == FILE_STREAM)
		sock_close(file->sock);
	else if (file->kind == FILE_LISTENER)
		sock_listener_close(file->listener);
	else
		epoll_set_destroy(file->set);
	lock_spares();
	file->next_spare = spares;
	spares = file;
	unlock_spares();
	errno = saved;
}

static bool hold(struct file *file)
{
	unsigned users = file->users;

	while (users && !atomic_compare_exchange_weak(&file->users, &users, users + 1))
		continue;
	return users;
}

bool file_known(int fd)
{
	return (unsigned)fd < DESCRIPTORS_MAX && table[fd];
}

struct file *file_get(int fd, unsigned kinds)
{
	struct file *file = (unsigned)fd < DESCRIPTORS_MAX ? table[fd] : NULL;

	if (!file || !hold(file))
		return NULL;
	if (table[fd] == file && (file->kind & kinds))
		return file;
	file_put(file);
	return NULL;
}

struct file *file_revive(struct file *file, uint64_t serial)
{
	if (!hold(file))
		return NULL;
	if (file->serial == serial)
		return file;
	file_put(file);
	return NULL;
}

void file_install(int fd, struct file *file)
{
	/* After vfork() the table is still the parent's. */
	if ((unsigned)fd >= DESCRIPTORS_MAX || (!file && !table[fd]) || getpid() != owner)
		return;
	if (file) {
		file->users++;
		file->descriptors++;
	}
	for (int end = table_end;
	     end <= fd && !atomic_compare_exchange_weak(&table_end, &end, fd + 1);)
		continue;

	struct file *old = atomic_exchange(&table[fd], file);

	if (old)
		old->descriptors--;
	file_put(old);
	if (file && file->kind == FILE_STREAM)
		stdio_adopt(fd);
}

int hook_close(int fd)
{
	if (descriptor_hidden(fd))
		return (int)returned(-EBADF);
	file_install(fd, NULL);
	return close(fd);
}

int hook_close_range(unsigned first, unsigned last, int flags)
{
	if (((unsigned)flags & CLOSE_RANGE_CLOEXEC) || first > last)
		return close_range(first, last, flags);
	for (unsigned fd = first; fd <= last && fd < (unsigned)table_end; fd++)
		file_install((int)fd, NULL);
	for (unsigned fd = first; fd <= last && fd <= (unsigned)descriptor_highest(); fd++) {
		if (!descriptor_hidden((int)fd))
			continue;
		if (first < fd && close_range(first, fd - 1, flags))
			return -1;
		first = fd + 1;
	}
	return first <= last ? close_range(first, last, flags) : 0;
}

int hook_closefrom(int first)
{
	return hook_close_range((unsigned)MAX(first, 0), UINT_MAX, 0);
}

/* libuv and others call close() and accept4() through syscall(). */
long hook_syscall(long number, long a, long b, long c, long d, long e, long f)
{
	if (number == SYS_close)
		return hook_close((int)a);
	if (number == SYS_close_range)
		return hook_close_range((unsigned)a, (unsigned)b, (int)c);
	if (number == SYS_accept4)
		return hook_accept4((int)a, (struct sockaddr *)b, (socklen_t *)c, (int)d);
	return syscall(number, a, b, c, d, e, f);
}

static int copied(int fd, int copy)
{
	struct file *file = copy < 0 || copy == fd ? NULL : file_get(fd, FILE_ANY);

	if (copy != fd)
		file_install(copy, file);
	file_put(file);
	return copy;
}

int hook_dup(int fd)
{
	return copied(fd, dup(fd));
}

int hook_dup2(int fd, int copy)
{
	return descriptor_hidden(copy) ? (int)returned(-EBUSY) : copied(fd, dup2(fd, copy));
}

int hook_dup3(int fd, int copy, int flags)
{
	return descriptor_hidden(copy) ? (int)returned(-EBUSY) : copied(fd, dup3(fd, copy, flags));
}

int hook_fcntl64(int fd, int command, void *argument)
{
	int result = fcntl64(fd, command, argument);

	return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? copied(fd, result) : result;
}

int hook_fcntl(int fd, int command, void *argument)
{
	return hook_fcntl64(fd, command, argument);
}
