#include "server/standby.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "server/control.h"
#include "server/reports.h"
#include "target/handover.h"
#include "volume/handover.h"

#define WHAT "the server"
/* The old server kills a successor that it has given up on. These are for one that hangs. */
#define OFFER_PATIENCE_MS 120000
#define STATE_PATIENCE_MS 3600000
#define ANSWER_PATIENCE_MS 1000
#define EXIT_PATIENCE_MS 10000

void standby_fail(const struct standby *standby, const struct error *err)
{
	json_t *message =
		json_pack("{s:s, s:o}", "step", "failed", "error", report_text(err->text));

	if (handover_send(standby->socket, message, NULL, ANSWER_PATIENCE_MS))
		log_line("cannot take over: %s", err->text);
	log_flush();
	_exit(EXIT_FAILURE);
}

static json_t *receive(const struct standby *standby, struct handover **handover,
		       unsigned patience_ms)
{
	json_t *message;
	struct error err;
	int code = handover_receive(standby->socket, &message, handover, patience_ms);

	if (!code)
		return message;
	error_format(&err, code, "cannot hear from the old server: %s%s",
		     code == -EPIPE ? "it has ended" : strerror(-code),
		     code == -EMFILE ? "; raise LimitNOFILE= (ulimit -n)" : "");
	standby_fail(standby, &err);
}

void standby_begin(struct standby *standby, int socket)
{
	struct error err;

	*standby = (struct standby){ socket, .warnings = json_array() };
	fcntl(socket, F_SETFD, FD_CLOEXEC);
	standby->offer.document = receive(standby, &standby->offer.handover, OFFER_PATIENCE_MS);
	if (offer_read(&standby->offer, &err))
		standby_fail(standby, &err);
}

/* Hosts of a protocol that the new settings turn off are left behind. */
static int load(struct server *server, const json_t *state, struct handover *handover,
		struct loop_halt *halt, struct error *err)
{
	json_t *volumes, *targets, *silent, *clients;
	int reload, timed;

	if (handover_unpack(state, WHAT, err, "{s:{}, s:b, s:b, s:o, s:o, s:o, s:o}", "reply",
			    "reload", &reload, "timed", &timed, "volumes", &volumes, "targets",
			    &targets, "silent", &silent, "clients", &clients))
		return err->code;
	server->reload_wanted = reload;
	usage_timed |= timed;
	list_for_each (served, &server->volumes, struct served_volume, link)
		if (served->volume &&
		    volume_load(served->volume, json_object_get(volumes, served->name), handover,
				err))
			return error_prefix(err, served->name);
	for (int i = 0; i < SERVICE_COUNT; i++)
		if (config_serves(&server->fixed, i) &&
		    target_load(server->targets[i], json_object_get(targets, services[i].word),
				handover, halt, err))
			return err->code;
	listeners_load(server, silent, handover);
	return control_connections_load(control_clients(server->control), clients, handover, err);
}

static int take_baton(const json_t *state, struct handover *handover, struct error *err)
{
	int baton = handover_take_fd(handover, json_object_get(state, "baton"));

	if (eventfd_read(baton, &(eventfd_t){ 0 }))
		return error_set(err, -ECANCELED, "the old server has gone on by itself");
	close(baton);
	return 0;
}

/* Returns how long hosts have waited. */
static uint64_t begin_serving(struct standby *standby, const json_t *state,
			      struct handover *handover)
{
	struct server *server = standby->server;
	struct loop_halt *halt = loop_halt_begin(server->main_loop, server->loops);
	struct error err;

	if (load(server, state, handover, halt, &err) || take_baton(state, handover, &err))
		standby_fail(standby, &err);
	list_for_each (served, &server->volumes, struct served_volume, link)
		if (served->volume)
			volume_take_over(served->volume);
	for (int i = 0; i < SERVICE_COUNT; i++)
		target_resume(server->targets[i]);
	fabric_take_over(server->fabric);
	loop_halt_end(halt);
	return sys->now_ns() - (uint64_t)json_integer_value(json_object_get(state, "paused_ns"));
}

static void open_doors(struct main_call *call)
{
	call->server->offer = NULL;
	listeners_take_over(call->server);
	server_main_call_done(call);
}

static void take_over(struct job *job)
{
	struct standby *standby = container_of(job, struct standby, job);
	struct server *server = standby->server;
	struct handover *handover;
	struct error err;

	handover_send(standby->socket,
		      json_pack("{s:s, s:s, s:o}", "step", "ready", "ferry", FERRY_VERSION,
				"warnings", standby->warnings),
		      NULL, ANSWER_PATIENCE_MS);

	json_t *state = receive(standby, &handover, STATE_PATIENCE_MS), *none;
	uint64_t pause_ns = begin_serving(standby, state, handover);

	handover_send(standby->socket, json_pack("{s:s}", "step", "serving"), NULL,
		      ANSWER_PATIENCE_MS);
	/* A number that is new has to be stored before a host can learn it. */
	if (state_take_over(&server->state, &err))
		log_line("%s", err.text);
	server_call_on_main_loop(server, &(struct main_call){ 0 }, open_doors);
	list_for_each (served, &server->volumes, struct served_volume, link)
		endpoints_announce(server, served);

	json_t *reply = json_object_get(state, "reply");

	json_object_set_new(reply, "pid", json_integer(getpid()));
	json_object_set_new(reply, "pause_ms", json_real((double)pause_ns / NS_PER_MS));
	control_clients(server->control)->answer = json_incref(reply);
	log_news("upgraded to ferry " FERRY_VERSION "; hosts waited %.1f ms",
		 (double)pause_ns / NS_PER_MS);
	handover_destroy(handover);
	offer_close(&standby->offer);
	json_decref(state);
	/* Whoever follows the main process has been told of this one when the old one has gone. */
	handover_receive(standby->socket, &none, NULL, EXIT_PATIENCE_MS);
	json_decref(none);
	close(standby->socket);
}

static void taken_over(struct job *job)
{
	container_of(job, struct standby, job)->is_done = true;
}

void standby_take_over(struct standby *standby, struct server *server)
{
	struct error err;

	if (offer_check_served(server, &err))
		standby_fail(standby, &err);
	standby->server = server;
	job_submit(&standby->job, &server->changes, server->main_loop, take_over, taken_over);
	while (!standby->is_done)
		loop_turn(server->main_loop, -1);
}
