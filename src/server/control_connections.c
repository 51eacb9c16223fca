#include "server/control_connections.h"

#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "server/control.h"
#include "server/requests.h"

#define READ_BYTES (64 * KIB)
#define EVICTABLE_MAX 512
#define EVICTABLE_BYTES_MAX (4 * CONTROL_LINE_MAX)
#define CHANGING_MAX 1024
#define CHANGING_BYTES_MAX (4 * CONTROL_LINE_MAX)

/* What the kernel accepts of a reply that nobody reads has been made for nothing. */
#define SEND_BUFFER_BYTES (32 * KIB)

/* It has one request at a time, and its socket is watched only while it waits for the client. */
struct connection {
	struct control_connections *all;
	struct watch watch;
	char *input;
	size_t input_bytes, input_room, searched_bytes, sent_bytes;
	struct request *request;
	json_t *temporaries; /* The snapshots that go when it ends; or NULL. */

	struct list evictable_link, changing_link, postponed_link;
	bool awaits_answer;   /* It has asked the old server for the upgrade. */
	size_t charged_bytes; /* Its part of `evictable_bytes`. */

	struct job job;
	struct work_queue storage; /* For REQUEST_WORKING. */
	bool with_worker;
	atomic_bool evicted; /* It is freed when its job returns. */
};

static void leave_evictable(struct connection *connection)
{
	if (!list_linked(&connection->evictable_link))
		return;
	list_remove(&connection->evictable_link);
	connection->all->evictable_count--;
	connection->all->evictable_bytes -= connection->charged_bytes;
}

static struct connection *connection_create(struct control_connections *all, int fd);
static void take_request(struct connection *connection);

/* The request comes from a connection that has no client. After a stop, opening does the same. */
static void remove_temporaries(struct control_connections *all, json_t *snapshots)
{
	struct connection *proxy = connection_create(all, -1);

	proxy->input = control_line(json_pack("{s:s, s:o, s:b}", "command", "remove-snapshot",
					      "snapshots", snapshots, "if_temporary", true),
				    &proxy->input_bytes);
	take_request(proxy);
}

static void hang_up(struct connection *connection)
{
	leave_evictable(connection);
	list_remove(&connection->postponed_link);
	if (!atomic_exchange(&connection->evicted, true)) {
		loop_watch(connection->all->server->main_loop, &connection->watch, 0);
		close(connection->watch.fd);
	}
	if (connection->with_worker)
		return;
	if (connection->temporaries) {
		connection->all->temporaries_count--;
		remove_temporaries(connection->all, connection->temporaries);
	}
	connection->all->count--;
	if (connection->request)
		request_destroy(connection->request);
	free(connection->input);
	free(connection);
}

/* Makes this the last connection to be evicted, and evicts others while a limit is exceeded. */
static void mark_active(struct connection *connection)
{
	struct control_connections *all = connection->all;
	const struct request *request = connection->request;

	leave_evictable(connection);
	connection->charged_bytes =
		connection->input_bytes +
		(request ? request->output_bytes + request->listing.volumes.names_bytes : 0);
	all->evictable_count++;
	all->evictable_bytes += connection->charged_bytes;
	list_for_each (other, &all->evictable, struct connection, evictable_link) {
		bool too_many = all->evictable_count > EVICTABLE_MAX;

		if (!too_many && all->evictable_bytes <= EVICTABLE_BYTES_MAX)
			break;
		if (too_many || other->charged_bytes > EVICTABLE_BYTES_MAX / EVICTABLE_MAX) {
			log_limited("closed the control connection that had been silent longest, "
				    "to make room for another");
			hang_up(other);
		}
	}
	list_append(&all->evictable, &connection->evictable_link);
}

static void await_client(struct connection *connection, uint32_t events)
{
	if (connection->all->closing ||
	    loop_watch(connection->all->server->main_loop, &connection->watch, events))
		hang_up(connection);
	else
		mark_active(connection);
}

static void run_step(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);

	if (!connection->evicted)
		request_run(connection->request);
}

static void step_done(struct job *job);

static void submit_step(struct connection *connection)
{
	struct control_connections *all = connection->all;
	struct work_queue *const queues[] = {
		[REQUEST_READING] = &all->reading,
		[REQUEST_LISTING] = &all->listing,
		[REQUEST_WORKING] = &connection->storage,
	};

	if (connection->request->stage == REQUEST_LISTING)
		mark_active(connection);
	else
		leave_evictable(connection);
	connection->with_worker = true;
	loop_watch(all->server->main_loop, &connection->watch, 0);
	job_submit(&connection->job, queues[connection->request->stage], all->server->main_loop,
		   run_step, step_done);
}

static void change_done(struct change *change)
{
	struct connection *connection = change->context;

	connection->request->stage = REQUEST_WORKING;
	submit_step(connection);
}

static void submit_change(struct connection *connection)
{
	struct change *change = connection->request->change;

	connection->with_worker = true;
	change->done = change_done;
	change->context = connection;
	change_submit(change);
}

/* Changes that name one volume run in the order of arrival. Returns the one whose turn it is. */
static struct connection *first_change_of(struct control_connections *all, const char *name)
{
	list_for_each (connection, &all->changing, struct connection, changing_link)
		if (*name && strcmp(connection->request->name, name) == 0)
			return connection;
	return NULL;
}

static void postpone(struct connection *connection)
{
	list_append(&connection->all->postponed, &connection->postponed_link);
	await_client(connection, 0);
}

/* Puts the request's line back before the rest of the input. */
static void unread_request(struct connection *connection)
{
	struct request *request = connection->request;
	size_t total = request->line_bytes + connection->input_bytes;
	char *input = must(realloc(request->line, total));

	if (connection->input_bytes)
		memcpy(input + request->line_bytes, connection->input, connection->input_bytes);
	free(connection->input);
	connection->input = input;
	connection->input_bytes = connection->input_room = total;
	request->line = NULL;
	request_destroy(request);
	connection->request = NULL;
}

static void begin_change(struct connection *connection)
{
	struct control_connections *all = connection->all;
	struct request *request = connection->request;

	/* A connection that has no client removes temporary snapshots, which an upgrade waits for.
	 */
	if (all->server->is_upgrading && connection->watch.fd >= 0) {
		unread_request(connection);
		postpone(connection);
		return;
	}
	if (all->changing_count == CHANGING_MAX ||
	    all->changing_bytes + request->line_bytes > CHANGING_BYTES_MAX) {
		request_refuse(request);
		submit_step(connection);
		return;
	}
	if (!first_change_of(all, request->name))
		submit_step(connection);
	list_append(&all->changing, &connection->changing_link);
	all->changing_count++;
	all->changing_bytes += request->line_bytes;
}

static void end_change(struct connection *connection)
{
	struct control_connections *all = connection->all;

	list_remove(&connection->changing_link);
	all->changing_count--;
	all->changing_bytes -= connection->request->line_bytes;

	struct connection *next = first_change_of(all, connection->request->name);

	if (next)
		submit_step(next);
}

static void take_request(struct connection *connection)
{
	size_t unsearched = connection->input_bytes - connection->searched_bytes;
	char *line = connection->input;
	const char *end = unsearched && !connection->all->closing
				  ? memchr(line + connection->searched_bytes, '\n', unsearched)
				  : NULL;

	connection->searched_bytes = end ? 0 : connection->input_bytes;
	if (!end) {
		await_client(connection, EPOLLIN);
		return;
	}
	if (connection->all->is_held) {
		postpone(connection);
		return;
	}

	size_t line_bytes = (size_t)(end + 1 - line), rest = connection->input_bytes - line_bytes;

	connection->input = rest ? memcpy(must(malloc(rest)), end + 1, rest) : NULL;
	connection->input_bytes = connection->input_room = rest;
	connection->request = request_create(connection->all->server, line, line_bytes);
	submit_step(connection);
}

static void send_output(struct connection *connection)
{
	struct request *request = connection->request;
	struct iovec rest = { request->output + connection->sent_bytes,
			      request->output_bytes - connection->sent_bytes };
	ssize_t count = sys->send(connection->watch.fd, &rest, 1, 0);

	if (count < 0 && count != -EAGAIN) {
		hang_up(connection);
		return;
	}
	connection->sent_bytes += (size_t)MAX(count, 0);
	if (connection->sent_bytes < request->output_bytes) {
		await_client(connection, EPOLLOUT);
		return;
	}
	free(request->output);
	request->output = NULL;
	request->output_bytes = connection->sent_bytes = 0;
	if (request->stage != REQUEST_DONE) {
		submit_step(connection);
		return;
	}
	request_destroy(request);
	connection->request = NULL;
	take_request(connection);
}

static void step_done(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);
	const struct request *request = connection->request;
	bool changing = list_linked(&connection->changing_link);

	connection->with_worker = false;
	if (request->temporaries && !connection->temporaries) {
		connection->temporaries = json_array();
		connection->all->temporaries_count++;
	}
	json_array_extend(connection->temporaries, request->temporaries);
	if (changing && request->stage == REQUEST_DONE)
		end_change(connection);
	if (connection->evicted)
		hang_up(connection);
	else if (request->output)
		send_output(connection);
	else if (request->changes && !changing)
		begin_change(connection);
	else if (request->stage == REQUEST_CHANGING)
		submit_change(connection);
	else
		submit_step(connection);
}

static void receive_input(struct connection *connection)
{
	char received[READ_BYTES];
	ssize_t count = -EMSGSIZE;

	if (connection->input_bytes < CONTROL_LINE_MAX)
		count = sys->receive(connection->watch.fd,
				     &(struct iovec){ received, sizeof(received) }, 1, 0);
	else
		log_limited("dropped a control request of more than %zu MiB",
			    CONTROL_LINE_MAX / MIB);
	if (count == -EAGAIN)
		return;
	if (count <= 0) {
		hang_up(connection);
		return;
	}
	if (connection->input_bytes + (size_t)count > connection->input_room) {
		connection->input_room = 2 * connection->input_bytes + (size_t)count;
		connection->input = must(realloc(connection->input, connection->input_room));
	}
	memcpy(connection->input + connection->input_bytes, received, (size_t)count);
	connection->input_bytes += (size_t)count;
	take_request(connection);
}

static void socket_ready(struct watch *watch, uint32_t events)
{
	struct connection *connection = container_of(watch, struct connection, watch);

	if (connection->request)
		send_output(connection);
	else
		receive_input(connection);
}

void control_connections_init(struct control_connections *all, struct server *server)
{
	*all = (struct control_connections){ .server = server };
	list_init(&all->evictable);
	list_init(&all->changing);
	list_init(&all->postponed);
	work_queue_init(&all->reading, 2); /* One long line does not hold up a short one. */
	work_queue_init(&all->listing, 1); /* Long replies take turns, and use at most one CPU. */
}

static struct connection *connection_create(struct control_connections *all, int fd)
{
	struct connection *connection = NEW(struct connection);

	connection->all = all;
	connection->watch = (struct watch){ .ready = socket_ready, .fd = fd };
	work_queue_init(&connection->storage, 1);
	all->count++;
	return connection;
}

void control_connections_add(struct control_connections *all, int fd)
{
	setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){ SEND_BUFFER_BYTES }, sizeof(int));
	await_client(connection_create(all, fd), EPOLLIN);
}

void control_connections_evict_oldest(struct control_connections *all)
{
	if (!list_empty(&all->evictable))
		hang_up(list_first(&all->evictable, struct connection, evictable_link));
}

void control_connections_close(struct control_connections *all)
{
	all->closing = true;
	list_for_each (connection, &all->evictable, struct connection, evictable_link)
		if (!connection->with_worker)
			hang_up(connection);
	while (all->count)
		loop_turn(all->server->main_loop, -1);
}

bool control_connections_hold(struct control_connections *all)
{
	size_t idle_count = 0;

	all->is_held = true;
	list_for_each (connection, &all->evictable, struct connection, evictable_link)
		idle_count += !connection->request;
	return all->count == idle_count + 1;
}

static void send_answer(struct connection *connection)
{
	struct request *request = request_create(connection->all->server, NULL, 0);

	connection->awaits_answer = false;
	connection->request = request;
	request->stage = REQUEST_DONE;
	request->output =
		control_line(json_incref(connection->all->answer), &request->output_bytes);
	send_output(connection);
}

void control_connections_release(struct control_connections *all)
{
	struct connection *connection;

	all->is_held = false;
	while ((connection = list_pop(&all->postponed, struct connection, postponed_link)))
		(connection->awaits_answer && all->answer ? send_answer : take_request)(connection);
	json_decref(all->answer);
	all->answer = NULL;
}

static json_t *save_connection(const struct connection *connection, struct handover *handover)
{
	return must(json_pack(
		"{s:o, s:o, s:b}", "socket", handover_put_fd(handover, connection->watch.fd),
		"input", handover_put_data(handover, connection->input, connection->input_bytes),
		"asked", connection->request != NULL));
}

json_t *control_connections_save(struct control_connections *all, struct handover *handover)
{
	json_t *saved = json_array();

	list_for_each (connection, &all->changing, struct connection, changing_link)
		json_array_append_new(saved, save_connection(connection, handover));
	list_for_each (connection, &all->evictable, struct connection, evictable_link)
		if (!connection->request)
			json_array_append_new(saved, save_connection(connection, handover));
	return saved;
}

int control_connections_load(struct control_connections *all, const json_t *saved,
			     struct handover *handover, struct error *err)
{
	const json_t *each;
	size_t i, length;

	json_array_foreach (saved, i, each) {
		int fd = handover_take_fd(handover, json_object_get(each, "socket"));
		const void *input =
			handover_bytes(handover, json_object_get(each, "input"), &length);

		if (fd < 0 || !input)
			return handover_refuse("a control connection", err);

		struct connection *connection = connection_create(all, fd);

		connection->input = memcpy(must(malloc(length + 1)), input, length);
		connection->input_bytes = connection->input_room = length;
		connection->awaits_answer = json_is_true(json_object_get(each, "asked"));
		list_append(&all->postponed, &connection->postponed_link);
	}
	return 0;
}
