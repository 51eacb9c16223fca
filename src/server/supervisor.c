#include "server/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/log.h"
#include "base/rights.h"
#include "server/keeper.h"

#define WHAT "the supervisor"
#define BARRIER_PATIENCE_US (30 * NS_PER_S / NS_PER_US)

/* One side of the link between the keeper and the servers. Both are -1 if there is none. */
struct ends {
	int socket;
	int lifeline; /* A pipe that nothing is written to. The keeper has the write end. */
};

static struct ends server_ends = { -1, -1 };
static struct ends keeper_ends = { -1, -1 }; /* The first server has them during an upgrade. */
static bool is_successor;
static atomic_bool has_been_signalled;

static void close_ends(struct ends *ends)
{
	close(ends->socket);
	close(ends->lifeline);
	*ends = (struct ends){ -1, -1 };
}

static bool make_ends(void)
{
	int sockets[2], lifeline[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets))
		return false;
	if (pipe2(lifeline, O_CLOEXEC)) {
		close(sockets[0]);
		close(sockets[1]);
		return false;
	}
	server_ends = (struct ends){ sockets[0], lifeline[0] };
	keeper_ends = (struct ends){ sockets[1], lifeline[1] };
	return true;
}

/*
 * Has the kernel kill this process when the keeper ends, even if it is stopped or stuck by then.
 * The servers share the open file, so this holds for the one that has asked last.
 */
static int hold_lifeline(void)
{
	struct pollfd lifeline = { .fd = server_ends.lifeline };

	if (fcntl(lifeline.fd, F_SETSIG, SIGKILL) || fcntl(lifeline.fd, F_SETOWN, getpid()) ||
	    fcntl(lifeline.fd, F_SETFL, O_ASYNC))
		return -errno;
	if (poll(&lifeline, 1, 0) > 0)
		raise(SIGKILL);
	return 0;
}

bool supervisor_follows_main_pid(void)
{
	return server_ends.socket < 0 && rights_is_service() && getenv("NOTIFY_SOCKET");
}

json_t *supervisor_offer(struct handover *handover)
{
	if (supervisor_follows_main_pid())
		return json_pack("{sb}", "service", true);
	if (server_ends.socket < 0 && !make_ends())
		return NULL;
	return json_pack("{sb s{so so}}", "service", rights_is_service(), "keeper", "socket",
			 handover_put_fd(handover, server_ends.socket), "lifeline",
			 handover_put_fd(handover, server_ends.lifeline));
}

int supervisor_adopt(const json_t *offer, struct handover *handover, struct error *err)
{
	json_t *keeper = NULL;
	int is_service;
	char pid[16];

	if (handover_unpack(offer, WHAT, err, "{sb s?o}", "service", &is_service, "keeper",
			    &keeper))
		return err->code;
	is_successor = true;
	snprintf(pid, sizeof(pid), "%d", getpid());
	if (is_service)
		setenv("SYSTEMD_EXEC_PID", pid, true);
	if (!keeper && !getenv("NOTIFY_SOCKET"))
		return error_set(err, -EINVAL,
				 "NOTIFY_SOCKET has been taken out of the new program's "
				 "environment, so systemd could not follow it");
	if (!keeper)
		return 0;
	server_ends.socket = handover_take_fd(handover, json_object_get(keeper, "socket"));
	server_ends.lifeline = handover_take_fd(handover, json_object_get(keeper, "lifeline"));
	return server_ends.socket < 0 || hold_lifeline() ? handover_refuse(WHAT, err) : 0;
}

void supervisor_cancel(void)
{
	if (keeper_ends.socket >= 0) {
		close_ends(&server_ends);
		close_ends(&keeper_ends);
	} else if (server_ends.socket >= 0) {
		hold_lifeline();
	}
}

/* False for a wrapper, which must not run again. */
static bool runs_program(pid_t pid, const char *program)
{
	struct stat running, named;
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d/exe", pid);
	return stat(path, &running) == 0 && stat(program, &named) == 0 &&
	       running.st_dev == named.st_dev && running.st_ino == named.st_ino;
}

/* The exec ends the other threads and frees the memory. Signals that are pending stay so. */
static _Noreturn void become_keeper(pid_t successor, const char *program)
{
	char socket[16], lifeline[16], pid[16];
	char *words[] = { program_invocation_name, KEEPER_COMMAND, socket, lifeline, pid, NULL };

	snprintf(socket, sizeof(socket), "%d", keeper_ends.socket);
	snprintf(lifeline, sizeof(lifeline), "%d", keeper_ends.lifeline);
	snprintf(pid, sizeof(pid), "%d", successor);
	fcntl(keeper_ends.socket, F_SETFD, 0);
	fcntl(keeper_ends.lifeline, F_SETFD, 0);
	signal(SIGCHLD, SIG_DFL); /* If it is ignored, no exit status is kept. */
	if (runs_program(successor, program))
		execv(program, words);
	execv("/proc/self/exe", words);
	log_line("cannot run /proc/self/exe: %s; process %d keeps the old server's memory",
		 strerror(errno), getpid());
	log_flush();
	keeper_run(keeper_ends.socket, keeper_ends.lifeline, successor);
}

/* sigqueue() marks them as passed on, since the successor may have been sent them too. */
static void pass_on_signals(pid_t successor)
{
	sigset_t pending;

	sigpending(&pending);
	if (sigismember(&pending, SIGHUP))
		sigqueue(successor, SIGHUP, (union sigval){ 0 });
	if (sigismember(&pending, SIGINT) || sigismember(&pending, SIGTERM))
		sigqueue(successor, SIGTERM, (union sigval){ 0 });
}

void supervisor_retire(pid_t successor, const char *program)
{
	log_flush();
	if (keeper_ends.socket >= 0)
		become_keeper(successor, program);
	if (server_ends.socket >= 0) {
		char message[KEEPER_MESSAGE_BYTES];
		int length = snprintf(message, sizeof(message), KEEPER_FOLLOW "%d", successor);

		send(server_ends.socket, message, (size_t)length, MSG_NOSIGNAL);
	} else {
		/* If systemd saw the exit first, it would stop the service. */
		sd_notifyf(0, "MAINPID=%d\nSTATUS=", successor);
		sd_notify_barrier(0, BARRIER_PATIENCE_US);
	}
	pass_on_signals(successor);
	_exit(EXIT_SUCCESS);
}

void supervisor_report_ready(void)
{
	if (!is_successor)
		sd_notify(0, "READY=1");
}

int supervisor_socket(void)
{
	return server_ends.socket;
}

int supervisor_read_signal(void)
{
	char text[KEEPER_MESSAGE_BYTES];
	ssize_t length = recv(server_ends.socket, text, sizeof(text) - 1, MSG_DONTWAIT);

	if (!length) /* The keeper has ended while a successor held the lifeline. */
		raise(SIGKILL);
	text[MAX(length, 0)] = '\0';
	if (strcmp(text, KEEPER_STOP) == 0)
		return SIGTERM;
	return strcmp(text, KEEPER_RELOAD) == 0 ? SIGHUP : 0;
}

static void count_signal(int number, siginfo_t *info, void *context)
{
	if (info->si_code == SI_QUEUE || !atomic_exchange(&has_been_signalled, true))
		return;
	signal(number, SIG_DFL);
	raise(number);
}

void supervisor_report_stopping(bool signalled)
{
	struct sigaction action = { .sa_sigaction = count_signal,
				    .sa_flags = SA_SIGINFO | SA_RESTART };
	sigset_t set;

	sd_notify(0, "STOPPING=1");
	has_been_signalled = signalled;
	if (is_successor) {
		sigaction(SIGINT, &action, NULL);
		sigaction(SIGTERM, &action, NULL);
	}
	sigemptyset(&set);
	sigaddset(&set, SIGINT);
	sigaddset(&set, SIGTERM);
	sigprocmask(SIG_UNBLOCK, &set, NULL);
}
