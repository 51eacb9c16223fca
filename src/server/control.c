#include "server/control.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/sys.h"

#define SOCKET_NAME "control"
#define READ_BYTES (64 * KIB)
#define ACCEPT_PAUSE_MS 100

/* On the main loop. */
struct control {
	struct server *server;
	int folder; /* Its lock says that the socket is ours. */
	struct watch listener;
	struct timer pause;
	struct list callers;
	struct work_queue questions;
};

/* A worker has it from job_submit() on; meanwhile its socket is not watched. */
struct caller {
	struct list link;
	struct control *control;
	struct watch watch;
	struct job job;
	bool busy;
	char *input, *output;
	size_t input_bytes, searched_bytes, output_bytes, sent_bytes;
	json_t *request;
};

/* Through the folder's descriptor, since a socket's path is much shorter than a folder's. */
static struct sockaddr_un address_in(int folder)
{
	struct sockaddr_un address = { AF_UNIX, "" };

	snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/" SOCKET_NAME,
		 folder);
	return address;
}

static char *line_of(const json_t *document, size_t *length)
{
	char *text = must(json_dumps(document, JSON_COMPACT));

	*length = strlen(text) + 1;
	text[*length - 1] = '\n';
	return text;
}

static void hang_up(struct caller *caller)
{
	loop_watch(caller->control->server->main_loop, &caller->watch, 0);
	close(caller->watch.fd);
	list_remove(&caller->link);
	free(caller->input);
	free(caller->output);
	free(caller);
}

static void await(struct caller *caller, uint32_t events)
{
	if (loop_watch(caller->control->server->main_loop, &caller->watch, events))
		hang_up(caller);
}

static void answer(struct job *job)
{
	struct caller *caller = container_of(job, struct caller, job);
	json_t *reply = server_answer(caller->control->server, caller->request);

	caller->output = line_of(reply, &caller->output_bytes);
	caller->sent_bytes = 0;
	json_decref(reply);
	json_decref(caller->request);
}

static void answered(struct job *job)
{
	struct caller *caller = container_of(job, struct caller, job);

	caller->busy = false;
	server_changed(caller->control->server);
	await(caller, EPOLLOUT);
}

static void take_request(struct caller *caller)
{
	struct control *control = caller->control;
	const char *end = memchr(caller->input + caller->searched_bytes, '\n',
				 caller->input_bytes - caller->searched_bytes);

	caller->searched_bytes = end ? 0 : caller->input_bytes;
	if (!end) {
		await(caller, EPOLLIN);
		return;
	}

	size_t length = (size_t)(end + 1 - caller->input);

	caller->request = json_loadb(caller->input, length, JSON_REJECT_DUPLICATES, NULL);
	memmove(caller->input, end + 1, caller->input_bytes -= length);
	caller->busy = true;
	loop_watch(control->server->main_loop, &caller->watch, 0);
	job_submit(&caller->job,
		   server_request_changes(caller->request) ? &control->server->changes
							   : &control->questions,
		   control->server->main_loop, answer, answered);
}

static ssize_t send_reply(struct caller *caller)
{
	struct iovec piece = { caller->output + caller->sent_bytes,
			       caller->output_bytes - caller->sent_bytes };
	ssize_t count = sys->send(caller->watch.fd, &piece, 1, 0);

	if (count > 0 && (caller->sent_bytes += (size_t)count) == caller->output_bytes) {
		free(caller->output);
		caller->output = NULL;
	}
	return count;
}

static ssize_t receive_request(struct caller *caller)
{
	if (caller->input_bytes >= CONTROL_LINE_MAX) {
		log_limited("dropped a control request of more than %zu MiB",
			    CONTROL_LINE_MAX / MIB);
		return -EMSGSIZE;
	}
	caller->input = must(realloc(caller->input, caller->input_bytes + READ_BYTES));

	ssize_t count = sys->receive(
		caller->watch.fd,
		&(struct iovec){ caller->input + caller->input_bytes, READ_BYTES }, 1, 0);

	caller->input_bytes += (size_t)MAX(count, 0);
	return count;
}

static void caller_ready(struct watch *watch, uint32_t events)
{
	struct caller *caller = container_of(watch, struct caller, watch);
	ssize_t count = caller->output ? send_reply(caller) : receive_request(caller);

	if (count <= 0 && count != -EAGAIN)
		hang_up(caller);
	else if (!caller->output)
		take_request(caller);
}

static void resume(struct timer *timer)
{
	struct control *control = container_of(timer, struct control, pause);

	loop_watch(control->server->main_loop, &control->listener, EPOLLIN);
}

static void called(struct watch *watch, uint32_t events)
{
	struct control *control = container_of(watch, struct control, listener);
	int fd = sys->accept(watch->fd);

	if (fd < 0) { /* Out of descriptors, most likely. */
		loop_watch(control->server->main_loop, watch, 0);
		timer_start(control->server->main_loop, &control->pause, ACCEPT_PAUSE_MS);
		return;
	}

	struct caller *caller = NEW(struct caller);

	caller->control = control;
	caller->watch = (struct watch){ .ready = caller_ready, .fd = fd };
	list_append(&control->callers, &caller->link);
	await(caller, EPOLLIN);
}

static int listen_in(struct control *control, const char *state_dir, struct error *err)
{
	if (file_make_folders(state_dir, err))
		return err->code;
	control->folder = open(state_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (control->folder < 0 || flock(control->folder, LOCK_EX | LOCK_NB))
		return error_set(err, -EBUSY, "%s: %s", state_dir,
				 errno == EWOULDBLOCK ? "another ferry has its control socket"
						      : strerror(errno));

	struct sockaddr_un address = address_in(control->folder);
	int fd = control->listener.fd =
		socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	unlinkat(control->folder, SOCKET_NAME, 0);
	/* Nobody can connect before it listens, and by then it is the owner's alone. */
	if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) ||
	    fchmodat(control->folder, SOCKET_NAME, 0600, 0) || listen(fd, SOMAXCONN) ||
	    loop_watch(control->server->main_loop, &control->listener, EPOLLIN))
		return error_set(err, -EIO, "cannot listen on %s/" SOCKET_NAME ": %s", state_dir,
				 strerror(errno));
	return 0;
}

void control_close(struct control *control)
{
	if (!control)
		return;
	if (control->listener.fd >= 0) {
		unlinkat(control->folder, SOCKET_NAME, 0);
		close(control->listener.fd);
	}
	if (control->folder >= 0)
		close(control->folder);
	free(control);
}

struct control *control_open(struct server *server, struct error *err)
{
	struct control *control = NEW(struct control);

	*control = (struct control){
		server, -1, { .ready = called, .fd = -1 }, .pause.expired = resume
	};
	list_init(&control->callers);
	error_format(err, -ENOENT, "there is no home folder");
	work_queue_init(&control->questions, 1);
	if (*server->fixed.state_dir && listen_in(control, server->fixed.state_dir, err) == 0)
		return control;
	control_close(control);
	return NULL;
}

void control_quiesce(struct control *control)
{
	if (!control)
		return;
	timer_stop(&control->pause);
	loop_watch(control->server->main_loop, &control->listener, 0);
	while (!list_empty(&control->callers)) {
		// NOLINTNEXTLINE(clang-analyzer-unix.Malloc): hang_up unlinks what it frees.
		list_for_each (caller, &control->callers, struct caller, link) {
			if (!caller->busy && caller->output)
				send_reply(caller);
			if (!caller->busy)
				hang_up(caller);
		}
		loop_turn(control->server->main_loop, list_empty(&control->callers) ? 0 : -1);
	}
}

static json_t *exchange(int fd, const json_t *request, struct error *err)
{
	size_t length, room = 0;
	char *text = line_of(request, &length), *line = NULL;
	FILE *input = must(fdopen(fd, "r"));
	json_t *reply = NULL;

	if (length > CONTROL_LINE_MAX)
		error_format(err, -EINVAL, "a request has at most %zu MiB", CONTROL_LINE_MAX / MIB);
	else if (sys->send(fd, &(struct iovec){ text, length }, 1, 0) < 0 ||
		 getline(&line, &room, input) < 0 || !(reply = json_loads(line, 0, NULL)))
		error_format(err, -EPIPE, "the server ended without an answer; see its log");
	fclose(input);
	free(text);
	free(line);
	return reply;
}

json_t *control_ask(const char *state_dir, const json_t *request, struct error *err)
{
	int folder = open(state_dir, O_PATH | O_DIRECTORY | O_CLOEXEC);
	int fd = folder < 0 ? -1 : socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct sockaddr_un address = address_in(folder);
	json_t *reply = NULL;

	if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0) {
		reply = exchange(fd, request, err);
	} else {
		error_format(
			err, -ECONNREFUSED,
			errno == EACCES
				? "%s is another user's; run this as that user"
				: "no server is running on %s; start one, or give its --state-dir",
			state_dir);
		if (fd >= 0)
			close(fd);
	}
	if (folder >= 0)
		close(folder);
	if (!reply || json_is_true(json_object_get(reply, "ok")))
		return reply;

	const char *why = json_string_value(json_object_get(reply, "error"));

	error_format(err, json_is_true(json_object_get(reply, "invalid")) ? -EINVAL : -EIO, "%s",
		     why ? why : "refused");
	json_decref(reply);
	return NULL;
}
