#include "server/successor.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/pidfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files.h"
#include "base/sys.h"
#include "base/text.h"
#include "server/supervisor.h"

#define UPGRADE_ARGUMENT "--" UPGRADE_OPTION "=3"
#define UPGRADE_FD 3
#define COMMAND_LINE_BYTES_MAX (64 * MIB)
#define LOOK_MS 50
#define STACK_BYTES (64 * KIB)
/* From the end of its socket to its exit status. Hosts may be waiting. */
#define EXIT_PATIENCE_MS 200
#define KILL_PATIENCE_MS 5000

/* The words point into `text`, which is "ferry serve ARGUMENT..." with a NUL behind each word. */
static char **make_arguments(char *program, char *text, size_t length)
{
	char **words = NEW_ARRAY(char *, length + 3);
	size_t count = 0;

	for (char *word = text; word < text + length; word += strlen(word) + 1) {
		if (strcmp(word, UPGRADE_ARGUMENT) != 0)
			words[count++] = word;
		if (count == 2)
			words[count++] = UPGRADE_ARGUMENT;
	}
	words[0] = program;
	return words;
}

static sigset_t server_signals(void)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, SIGINT);
	sigaddset(&set, SIGTERM);
	sigaddset(&set, SIGHUP);
	return set;
}

void successor_block_signals(void)
{
	sigset_t blocked = server_signals();

	pthread_sigmask(SIG_SETMASK, &blocked, NULL);
}

/* Until its exec, the new process shares this with the thread that waits for it. */
struct launch {
	char **words;
	int socket, code;
};

/* It starts with the signals blocked that it is going to wait for, so that none is lost. */
static int run_program(void *argument)
{
	struct launch *launch = argument;
	sigset_t blocked = server_signals();

	dup2(launch->socket, UPGRADE_FD);
	fcntl(UPGRADE_FD, F_SETFD, 0);
	closefrom(UPGRADE_FD + 1);
	sigprocmask(SIG_SETMASK, &blocked, NULL);
	execv(launch->words[0], launch->words);
	launch->code = -errno;
	return EXIT_FAILURE;
}

/*
 * systemd (252) does not wait for a main process that was not its own child when it was named: at
 * a stop, SIGKILL follows SIGTERM at once. posix_spawn() cannot make a sibling.
 */
static int spawn(struct successor *successor, char **words, int socket)
{
	struct launch launch = { words, socket, 0 };
	char *stack = must(malloc(STACK_BYTES));
	int flags = CLONE_VM | CLONE_VFORK | CLONE_PIDFD | SIGCHLD;

	signal(SIGCHLD, SIG_DFL); /* If it is ignored, no exit status is kept. */
	successor->pid = clone(run_program, stack + STACK_BYTES,
			       supervisor_follows_main_pid() ? flags | CLONE_PARENT : flags,
			       &launch, &successor->pidfd);
	if (successor->pid < 0)
		launch.code = -errno;
	free(stack);
	return launch.code;
}

int successor_start(struct successor *successor, const char *program, const atomic_bool *gives_up,
		    struct error *err)
{
	int ends[2] = { -1, -1 }, code = 0;
	char *text;
	size_t length;

	*successor = (struct successor){ .socket = -1,
					 .pidfd = -1,
					 .baton = eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK),
					 .gives_up = gives_up };
	text_copy(successor->program, sizeof(successor->program), program);
	if (file_read_whole("/proc/self/cmdline", COMMAND_LINE_BYTES_MAX, &text, &length, err))
		return err->code;
	if (successor->baton < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		code = -errno;

	char **words = make_arguments(successor->program, text, length);

	successor->socket = ends[0];
	if (!code) {
		code = spawn(successor, words, ends[1]);
		close(ends[1]);
	}
	free(words);
	free(text);
	return code ? error_set(err, -EIO, "cannot run %s: %s%s", program, strerror(-code),
				code == -ENOENT || code == -EACCES
					? "; give a --program that the server's user can run"
					: "")
		    : 0;
}

/* Returns whether it has ended. `how` stays zeroed for a sibling, which systemd reaps. */
static bool reap(struct successor *successor, int patience_ms, siginfo_t *how)
{
	if (poll(&(struct pollfd){ successor->pidfd, POLLIN, 0 }, 1, patience_ms) <= 0)
		return false;
	waitid(P_PIDFD, (id_t)successor->pidfd, how, WEXITED);
	successor->pid = 0;
	return true;
}

static void explain_end(struct successor *successor, struct error *err)
{
	siginfo_t how = { 0 };

	if (!reap(successor, EXIT_PATIENCE_MS, &how))
		error_format(err, -EIO, "%s has hung up", successor->program);
	else if (!how.si_pid)
		error_format(err, -EIO, "%s has ended; see the server's log", successor->program);
	else if (how.si_code != CLD_EXITED)
		error_format(err, -EIO, "%s has ended by a signal (%s)", successor->program,
			     strsignal(how.si_status));
	else
		error_format(err, -EIO,
			     "%s has exited with status %d, as it does if it is no ferry or too "
			     "old to take over; see the server's log",
			     successor->program, how.si_status);
}

static unsigned ms_until(uint64_t deadline_ns)
{
	uint64_t now_ns = sys->now_ns();

	return (unsigned)((MAX(deadline_ns, now_ns) - now_ns) / NS_PER_MS);
}

static int receive(struct successor *successor, json_t **answer, uint64_t deadline_ns)
{
	while (ms_until(deadline_ns) && poll(&(struct pollfd){ successor->socket, POLLIN, 0 }, 1,
					     (int)MIN(ms_until(deadline_ns), LOOK_MS)) <= 0)
		if (*successor->gives_up)
			return -ECANCELED;
	return handover_receive(successor->socket, answer, NULL, ms_until(deadline_ns));
}

json_t *successor_ask(struct successor *successor, json_t *message, struct handover *handover,
		      const char *step, uint64_t deadline_ns, struct error *err)
{
	unsigned patience_ms = ms_until(deadline_ns);
	int code = handover_send(successor->socket, message, handover, patience_ms);
	json_t *answer = NULL;

	/* One that has ended may have said why. */
	if (!code || code == -EPIPE)
		code = receive(successor, &answer, deadline_ns);

	const char *said = json_string_value(json_object_get(answer, "step"));
	const char *why = json_string_value(json_object_get(answer, "error"));

	if (said && strcmp(said, step) == 0)
		return answer;
	if (why)
		error_format(err, -EIO, "%s: %s", successor->program, why);
	else if (code == -EPIPE)
		explain_end(successor, err);
	else if (code == -ECANCELED)
		error_format(err, code, "the server is stopping");
	else if (code == -ETIMEDOUT)
		error_format(err, code, "%s has not answered within %.1f s", successor->program,
			     patience_ms / 1000.0);
	else
		error_format(err, -EIO, "cannot talk to %s: %s", successor->program,
			     strerror(code ? -code : EBADMSG));
	json_decref(answer);
	return NULL;
}

bool successor_withdraw_baton(struct successor *successor)
{
	return eventfd_read(successor->baton, &(eventfd_t){ 0 }) == 0;
}

void successor_end(struct successor *successor)
{
	if (successor->socket >= 0)
		close(successor->socket);
	if (successor->baton >= 0)
		close(successor->baton);
	if (successor->pidfd < 0)
		return;
	pidfd_send_signal(successor->pidfd, SIGKILL, NULL, 0);
	reap(successor, KILL_PATIENCE_MS, &(siginfo_t){ 0 });
	close(successor->pidfd);
}
