#include "server/control.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/sys.h"
#include "server/offer.h"
#include "server/refusals.h"
#include "server/state_socket.h"

/* With Linux's default, no whole reply to a bulk read fits the socket. */
#define NBD_SEND_BYTES (512 * KIB)

/* It belongs to the main loop. */
struct control {
	struct server *server;
	int folder; /* The state directory. Whoever holds its flock() owns the sockets. */
	int spare;  /* Closed to admit a request when hosts have taken every other descriptor. */
	struct state_socket requests, nbd;
	struct control_connections connections;
};

static int accept_client(struct acceptor *requests)
{
	struct control *control = container_of(requests, struct control, requests.acceptor);

	if (control->spare < 0)
		control->spare = fcntl(control->folder, F_DUPFD_CLOEXEC, 0);

	int fd = sys->accept(requests->listener.fd);

	if (fd == -EMFILE && control->spare >= 0) {
		close(control->spare);
		control->spare = -1;
		fd = sys->accept(requests->listener.fd);
	}
	if (fd == -EMFILE || fd == -ENFILE)
		control_connections_evict_oldest(&control->connections);
	return fd;
}

static void client_accepted(struct acceptor *requests, int fd)
{
	control_connections_add(
		&container_of(requests, struct control, requests.acceptor)->connections, fd);
}

static void nbd_accepted(struct acceptor *nbd, int fd)
{
	int room = NBD_SEND_BYTES;

	setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &room, sizeof(room));
	target_accept_local(container_of(nbd, struct control, nbd.acceptor)->server->nbd, fd);
}

static int listen_in(struct control *control, const char *state_dir, struct error *err)
{
	struct error nbd_err;

	if (file_make_folders(state_dir, err))
		return err->code;
	control->folder = open(state_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (control->folder < 0 || flock(control->folder, LOCK_EX | LOCK_NB))
		return error_set(err, errno == EWOULDBLOCK ? -EBUSY : -EIO, "%s: %s", state_dir,
				 errno == EWOULDBLOCK ? "another ferry has its control socket"
						      : strerror(errno));
	if (state_socket_open(&control->requests, control->folder, state_dir, err))
		return err->code;
	control->spare = fcntl(control->folder, F_DUPFD_CLOEXEC, 0);
	if (state_socket_open(&control->nbd, control->folder, state_dir, &nbd_err))
		log_line("%s; snapshots cannot be read or backed up until a restart", nbd_err.text);
	return 0;
}

static int adopt(struct control *control, const struct offer *offer, struct error *err)
{
	const json_t *own = json_object_get(offer->document, "control");
	struct state_socket *const sockets[] = { &control->requests, &control->nbd };

	control->folder = handover_take_fd(offer->handover, json_object_get(own, "folder"));
	if (control->folder < 0 || !json_object_get(own, CONTROL_SOCKET))
		return handover_refuse("the state directory", err);
	for (size_t i = 0; i < ARRAY_SIZE(sockets); i++)
		state_socket_adopt(
			sockets[i], control->folder,
			handover_take_fd(offer->handover, json_object_get(own, sockets[i]->name)));
	control->spare = fcntl(control->folder, F_DUPFD_CLOEXEC, 0);
	return 0;
}

json_t *control_offer(const struct control *control, struct handover *handover)
{
	const struct state_socket *nbd = &control->nbd;

	return must(json_pack(
		"{s:o, s:o, s:o*}", "folder", handover_put_fd(handover, control->folder),
		CONTROL_SOCKET, handover_put_fd(handover, control->requests.acceptor.listener.fd),
		NBD_SOCKET,
		nbd->is_open ? handover_put_fd(handover, nbd->acceptor.listener.fd) : NULL));
}

struct control_connections *control_clients(struct control *control)
{
	return &control->connections;
}

bool control_hold(struct control *control)
{
	state_socket_stop(&control->requests);
	state_socket_stop(&control->nbd);
	return control_connections_hold(&control->connections);
}

void control_release(struct control *control)
{
	if (!control || control->connections.closing)
		return;
	state_socket_start(&control->requests);
	state_socket_start(&control->nbd);
	control_connections_release(&control->connections);
}

void control_close(struct control *control)
{
	if (!control)
		return;
	state_socket_close(&control->nbd);
	state_socket_close(&control->requests);
	if (control->spare >= 0)
		close(control->spare);
	if (control->folder >= 0)
		close(control->folder);
	free(control);
}

struct control *control_open(struct server *server, struct error *err)
{
	struct control *control = NEW(struct control);

	*control = (struct control){
		server,
		.folder = -1,
		.spare = -1,
		.requests = { CONTROL_SOCKET, .acceptor = { server->main_loop, client_accepted,
							    .accept = accept_client } },
		.nbd = { NBD_SOCKET, .acceptor = { server->main_loop, .accepted = nbd_accepted } },
	};
	control_connections_init(&control->connections, server);
	error_format(err, -ENOENT, "there is no home folder");
	if (server->offer ? adopt(control, server->offer, err) == 0
			  : *server->fixed.state_dir &&
				    listen_in(control, server->fixed.state_dir, err) == 0)
		return control;
	control_close(control);
	return NULL;
}

void control_quiesce(struct control *control)
{
	if (!control)
		return;
	state_socket_stop(&control->requests);
	state_socket_stop(&control->nbd);
	control_connections_close(&control->connections);
}

char *control_line(json_t *document, size_t *length)
{
	char *text = must(json_dumps(document, JSON_COMPACT));

	json_decref(document);
	*length = strlen(text) + 1;
	text[*length - 1] = '\n';
	return text;
}

int control_connect(const char *state_dir, const char *socket_name, struct error *err)
{
	int folder = open(state_dir, O_PATH | O_DIRECTORY | O_CLOEXEC);
	int fd = folder < 0 ? -1 : socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct sockaddr_un address = state_socket_address(folder, socket_name);

	if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address))) {
		error_format(
			err, -ECONNREFUSED,
			errno == EACCES
				? "%s is another user's; run this as that user"
				: "no server is running on %s; start one, or give its --state-dir",
			state_dir);
		if (fd >= 0)
			close(fd);
		fd = err->code;
	}
	if (folder >= 0)
		close(folder);
	return fd;
}

/* The server sends nothing unasked, so the stream's buffer takes no more than the reply. */
static json_t *exchange(int fd, const json_t *request, struct error *err)
{
	size_t length, room = 0;
	char *text = control_line(json_incref((json_t *)request), &length), *line = NULL;
	FILE *input = fdopen(fcntl(fd, F_DUPFD_CLOEXEC, 0), "r");
	json_t *reply = NULL;

	if (length > CONTROL_LINE_MAX)
		error_format(err, -EINVAL, "a request has at most %zu MiB", CONTROL_LINE_MAX / MIB);
	else if (!input || sys->send(fd, &(struct iovec){ text, length }, 1, 0) < 0 ||
		 getline(&line, &room, input) < 0 || !(reply = json_loads(line, 0, NULL)))
		error_format(err, -EPIPE, "the server ended without an answer; see its log");
	if (input)
		fclose(input);
	free(text);
	free(line);
	return reply;
}

json_t *control_exchange(int fd, const json_t *request, struct error *err)
{
	json_t *reply = exchange(fd, request, err);

	if (!reply || json_is_true(json_object_get(reply, "ok")))
		return reply;

	const char *why = json_string_value(json_object_get(reply, "error"));
	int code = refusal_of_word(json_string_value(json_object_get(reply, "code")))->code;

	error_format(err, json_is_true(json_object_get(reply, "invalid")) ? -EINVAL : code, "%s",
		     why ? why : "refused");
	json_decref(reply);
	return NULL;
}
