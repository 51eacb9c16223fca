#include "server/keeper.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"

struct keeper {
	int socket;
	pid_t server;
	bool stopping;
	int second_signal; /* Or 0. */
};

/* Returns -1 for anything but a number. */
static int parse_number(const char *text)
{
	char *end;
	long number = strtol(text, &end, 10);

	return end == text || *end || number < 0 || number > INT_MAX ? -1 : (int)number;
}

static void close_others(int one, int other)
{
	int last = MAX(MAX(one, other), STDERR_FILENO);

	for (int fd = STDERR_FILENO + 1; fd < last; fd++)
		if (fd != one && fd != other)
			close(fd);
	closefrom(last + 1);
}

static _Noreturn void end_by_signal(int number)
{
	sigset_t set;

	prctl(PR_SET_DUMPABLE, 0); /* A core of the keeper could overwrite the server's. */
	signal(number, SIG_DFL);
	sigemptyset(&set);
	sigaddset(&set, number);
	sigprocmask(SIG_UNBLOCK, &set, NULL);
	raise(number);
	_exit(128 + number); /* A container's first process cannot signal itself. */
}

static _Noreturn void end_like(const struct keeper *keeper, int status)
{
	if (WIFEXITED(status))
		_exit(WEXITSTATUS(status));
	end_by_signal(keeper->second_signal ?: WTERMSIG(status));
}

static void read_messages(struct keeper *keeper)
{
	char text[KEEPER_MESSAGE_BYTES];
	size_t prefix = strlen(KEEPER_FOLLOW);
	ssize_t length;

	while ((length = recv(keeper->socket, text, sizeof(text) - 1, MSG_DONTWAIT)) > 0) {
		text[length] = '\0';
		if (strncmp(text, KEEPER_FOLLOW, prefix) == 0 && parse_number(text + prefix) > 0)
			keeper->server = parse_number(text + prefix);
	}
}

/* A server names its successor before it exits, so messages are read after each wait. */
static void reap(struct keeper *keeper)
{
	int status = W_EXITCODE(EXIT_FAILURE, 0);

	for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG));) {
		read_messages(keeper);
		if (ended < 0 || ended == keeper->server)
			end_like(keeper, status);
	}
}

/* A server that is being replaced leaves the message in the socket, for its successor. */
static void tell(const struct keeper *keeper, const char *message)
{
	send(keeper->socket, message, strlen(message), MSG_DONTWAIT | MSG_NOSIGNAL);
}

void keeper_run(int socket, int lifeline, pid_t server)
{
	struct keeper keeper = { .socket = socket, .server = server };
	sigset_t set;

	close_others(socket, lifeline);
	prctl(PR_SET_NAME, "ferry"); /* After an exec of /proc/self/exe it is "exe". */
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	sigemptyset(&set);
	sigaddset(&set, SIGINT);
	sigaddset(&set, SIGTERM);
	sigaddset(&set, SIGHUP);
	sigaddset(&set, SIGCHLD);
	sigprocmask(SIG_BLOCK, &set, NULL);
	for (;;) {
		reap(&keeper);
		if (keeper.second_signal)
			kill(keeper.server, SIGKILL);

		int number = sigwaitinfo(&set, NULL);

		if (number == SIGHUP) {
			tell(&keeper, KEEPER_RELOAD);
		} else if (number == SIGINT || number == SIGTERM) {
			if (keeper.stopping)
				keeper.second_signal = number;
			else
				tell(&keeper, KEEPER_STOP);
			keeper.stopping = true;
		}
	}
}

void keeper_main(int argc, char **argv)
{
	if (argc < 3)
		return;

	int socket = parse_number(argv[0]), lifeline = parse_number(argv[1]);
	pid_t server = parse_number(argv[2]);

	if (fcntl(socket, F_GETFD) >= 0 && fcntl(lifeline, F_GETFD) >= 0 && server > 0)
		keeper_run(socket, lifeline, server);
}
