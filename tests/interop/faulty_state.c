/*
 * The linker sends faulty_ferry's calls that alter a folder here. $FAULT_STATE names the state
 * directory. A link $FAULT_STATE.fault with the text "HOW N" concerns the Nth write there from now:
 *
 *   once  That call fails with EIO.
 *   full  From that call on, those that need room fail with ENOSPC.
 *   dead  From that call on, all fail with EIO.
 *   kill  The process is killed instead of that call.
 *
 * The link is removed when it is read, and "off 0" ends a fault. Each call that meets a fault adds
 * a line to $FAULT_STATE.struck.
 */
#include "faulty_state.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define PATH_BYTES (8 * KIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char how[32];
static long calls_left;

/* Without `name`, it is the path of `fd` itself. */
static bool is_within(const char *state_dir, int fd, const char *name, char path[PATH_BYTES])
{
	char link[32] = "/proc/self/cwd", folder[PATH_MAX] = "";
	size_t length = strlen(state_dir);

	if (fd != AT_FDCWD)
		snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	if (*name != '/' && readlink(link, folder, sizeof(folder) - 1) < 0)
		return false;
	snprintf(path, PATH_BYTES, "%s%s%s", folder, *folder && *name ? "/" : "", name);
	return strncmp(path, state_dir, length) == 0 && (!path[length] || path[length] == '/');
}

static void read_orders(const char *state_dir)
{
	char link[PATH_MAX], text[sizeof(how)] = "";

	snprintf(link, sizeof(link), "%s.fault", state_dir);
	if (readlink(link, text, sizeof(text) - 1) < 0)
		return;
	remove(link);

	char *number = must(strchr(text, ' '));

	*number++ = '\0';
	memcpy(how, text, sizeof(how));
	calls_left = strtol(number, NULL, 10);
}

static void note_struck(const char *state_dir, const char *call, const char *path)
{
	char name[PATH_MAX];

	snprintf(name, sizeof(name), "%s.struck", state_dir);

	FILE *file = must(fopen(name, "ae"));

	fprintf(file, "%s %s\n", call, path);
	fclose(file);
}

static int code_for(bool needs_room)
{
	if (--calls_left > 0 || strcmp(how, "off") == 0)
		return 0;
	if (strcmp(how, "full") == 0)
		return needs_room ? -ENOSPC : 0;
	return strcmp(how, "dead") == 0 || calls_left == 0 ? -EIO : 0;
}

int state_fault(const char *call, int fd, const char *name, bool needs_room)
{
	const char *state_dir = getenv("FAULT_STATE");
	char path[PATH_BYTES];

	if (!state_dir || !is_within(state_dir, fd, name, path))
		return 0;
	pthread_mutex_lock(&lock);
	read_orders(state_dir);

	int code = code_for(needs_room);

	if (code)
		note_struck(state_dir, call, path);
	if (code && strcmp(how, "kill") == 0)
		raise(SIGKILL);
	pthread_mutex_unlock(&lock);
	return code;
}

static bool fails(const char *call, int fd, const char *name, bool needs_room)
{
	int code = state_fault(call, fd, name, needs_room);

	if (code)
		errno = -code;
	return code;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,bugprone-macro-parentheses) */
#define WRAP(call, parameters, arguments, fd, name, needs_room)                           \
	int __real_##call parameters;                                                     \
	int __wrap_##call parameters;                                                     \
	int __wrap_##call parameters                                                      \
	{                                                                                 \
		return fails(#call, fd, name, needs_room) ? -1 : __real_##call arguments; \
	}

WRAP(fsync, (int fd), (fd), fd, "", false)
WRAP(link, (const char *from, const char *to), (from, to), AT_FDCWD, to, true)
WRAP(mkdir, (const char *name, mode_t mode), (name, mode), AT_FDCWD, name, access(name, F_OK))
WRAP(mkdirat, (int fd, const char *name, mode_t mode), (fd, name, mode), fd, name,
     faccessat(fd, name, F_OK, 0))
WRAP(mkostemp64, (char *name, int flags), (name, flags), AT_FDCWD, name, true)
WRAP(rename, (const char *from, const char *to), (from, to), AT_FDCWD, to, false)
WRAP(renameat, (int from_fd, const char *from, int fd, const char *to), (from_fd, from, fd, to), fd,
     to, false)
WRAP(rmdir, (const char *name), (name), AT_FDCWD, name, false)
WRAP(symlink, (const char *text, const char *name), (text, name), AT_FDCWD, name, true)
WRAP(unlink, (const char *name), (name), AT_FDCWD, name, false)
WRAP(unlinkat, (int fd, const char *name, int flags), (fd, name, flags), fd, name, false)

int __real_openat64(int fd, const char *name, int flags, ...);
int __wrap_openat64(int fd, const char *name, int flags, ...);

int __wrap_openat64(int fd, const char *name, int flags, ...)
{
	va_list more;

	if (!(flags & O_CREAT))
		return __real_openat64(fd, name, flags);
	va_start(more, flags);

	// NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): va_start() is just above.
	mode_t mode = va_arg(more, mode_t);

	va_end(more);
	return fails("openat", fd, name, true) ? -1 : __real_openat64(fd, name, flags, mode);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,bugprone-macro-parentheses) */
