#include "cli/child.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"

#define END_S 20
#define KILL_S 5
#define LOOK_MS 20

static const int signals[] = { SIGINT, SIGTERM, SIGHUP };
static volatile sig_atomic_t interrupted;

static void note_signal(int number)
{
	interrupted = true;
}

static void handle_signals(void (*handler)(int number))
{
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		signal(signals[i], handler);
}

void children_catch_signals(void)
{
	handle_signals(note_signal);
	signal(SIGCHLD, SIG_DFL); /* If it is ignored, no exit status is kept. */
}

bool children_interrupted(void)
{
	return interrupted;
}

int child_start(struct child *child, int (*run)(const void *argument), const void *argument,
		struct error *err)
{
	pid_t parent = getpid();
	int ends[2] = { -1, -1 };

	fflush(stdout);
	child->log = memfd_create("log", MFD_CLOEXEC);
	child->pid = child->log < 0 || pipe2(ends, O_CLOEXEC) ? -1 : fork();
	child->output = ends[0];
	if (!child->pid) {
		handle_signals(SIG_DFL);
		if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent ||
		    dup2(ends[1], STDOUT_FILENO) < 0 || dup2(child->log, STDERR_FILENO) < 0)
			_exit(EXIT_FAILURE);

		int status = run(argument);

		fflush(stdout);
		log_flush();
		_exit(status);
	}

	int code = child->pid < 0 ? -errno : 0;

	if (ends[1] >= 0)
		close(ends[1]);
	if (code && child->output >= 0)
		close(child->output);
	if (code && child->log >= 0)
		close(child->log);
	return code ? error_set(err, code, "cannot start a process: %s", strerror(-code)) : 0;
}

struct reading {
	int fd;
	uint64_t deadline_ns;
};

static size_t read_in_time(void *buffer, size_t room, void *context)
{
	const struct reading *reading = context;
	struct pollfd output = { reading->fd, POLLIN, 0 };

	while (!interrupted && sys->now_ns() < reading->deadline_ns)
		if (poll(&output, 1, LOOK_MS) > 0)
			return (size_t)read(reading->fd, buffer, room);
	return 0;
}

json_t *child_answer(struct child *child, unsigned seconds, struct error *err)
{
	struct reading reading = { child->output, sys->now_ns() + seconds * NS_PER_S };
	json_t *answer = json_load_callback(read_in_time, &reading, JSON_DISABLE_EOF_CHECK, NULL);

	if (answer)
		return answer;
	if (interrupted)
		error_format(err, -EINTR, "it was interrupted");
	else if (sys->now_ns() >= reading.deadline_ns)
		error_format(err, -ETIMEDOUT, "it did not answer within %u s", seconds);
	else
		error_format(err, -ECHILD, "it ended early");
	return NULL;
}

/* A process that is stuck in a driver outlasts even SIGKILL, so no wait is without a limit. */
static bool reap(pid_t pid, unsigned seconds, int *status)
{
	uint64_t deadline_ns = sys->now_ns() + seconds * NS_PER_S;

	while (waitpid(pid, status, WNOHANG) != pid) {
		if (sys->now_ns() >= deadline_ns)
			return false;
		poll(NULL, 0, LOOK_MS);
	}
	return true;
}

static void read_log_end(int log, char *said, size_t size)
{
	off_t length = lseek(log, 0, SEEK_END);

	lseek(log, MAX(length - (off_t)size + 1, 0), SEEK_SET);

	ssize_t got = read(log, said, size - 1);

	got -= got > 0 && said[got - 1] == '\n';
	said[MAX(got, 0)] = '\0';
	for (char *end = said; (end = strchr(end, '\n'));)
		*end = ' ';
}

bool child_end(struct child *child, int signal, char *said, size_t size)
{
	int status = -1;

	if (signal)
		kill(child->pid, signal);

	bool ended = reap(child->pid, END_S, &status);

	if (!ended) {
		kill(child->pid, SIGKILL);
		reap(child->pid, KILL_S, &status);
		dprintf(child->log, "it did not end within %d s\n", END_S);
	} else if (WIFSIGNALED(status) && WTERMSIG(status) != signal) {
		dprintf(child->log, "%s\n", strsignal(WTERMSIG(status)));
	}
	read_log_end(child->log, said, size);
	close(child->output);
	close(child->log);
	return ended && !status;
}
