/* All of it runs on the request's worker. Until it retires, every step can be taken back. */
#include "server/upgrade.h"

#include <sys/auxv.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/sys.h"
#include "server/api/api.h"
#include "server/config_source.h"
#include "server/control.h"
#include "server/offer.h"
#include "server/reports.h"
#include "server/successor.h"
#include "server/supervisor.h"
#include "target/handover.h"
#include "volume/handover.h"
#include "volume/nexus.h"
#include "volume/pause.h"

#define CHANGES_PATIENCE_NS (10 * NS_PER_S)
#define CLIENTS_PATIENCE_NS NS_PER_S
#define READY_PATIENCE_NS (60 * NS_PER_S)
/* Linux gives up on an NVMe controller whose Keep Alive has had no answer for 5 s. */
#define REST_PATIENCE_MS 2000
#define PAUSE_PATIENCE_NS (4 * NS_PER_S)
#define LOOK_US 200

struct upgrade {
	struct main_call call;
	struct server *server;
	struct error *err;
	json_t *reply;

	struct served_volume **served; /* Those that are open. */
	struct volume **volumes;
	size_t count;
	struct successor successor;
	struct loop_halt *halt; /* NULL while the loops turn. */
	uint64_t paused_ns;	/* When hosts began to wait; or 0. */
	bool has_held_api, has_frozen, is_quiet, has_offered, is_quiesced;
};

char *upgrade_own_program(void)
{
	// NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the kernel hands it over.
	return file_whole_path((const char *)getauxval(AT_EXECFN));
}

static void halt(struct upgrade *upgrade)
{
	upgrade->halt = loop_halt_begin(upgrade->server->main_loop, upgrade->server->loops);
}

static void go_on(struct upgrade *upgrade)
{
	loop_halt_end(upgrade->halt);
	upgrade->halt = NULL;
}

static void hold_api(struct main_call *call)
{
	struct upgrade *upgrade = container_of(call, struct upgrade, call);

	api_hold(call->server->api);
	upgrade->has_held_api = true;
	server_main_call_done(call);
}

static void release_api(struct main_call *call)
{
	if (!call->server->is_stopping)
		api_release(call->server->api);
	server_main_call_done(call);
}

/* Its connections are not carried. Calls under way are answered first, and later ones wait in the
 * backlog. */
static int drain_api(struct upgrade *upgrade)
{
	struct server *server = upgrade->server;
	uint64_t deadline_ns = sys->now_ns() + CHANGES_PATIENCE_NS;

	server_call_on_main_loop(server, &upgrade->call, hold_api);
	for (; !api_drain(server->api); usleep(10 * LOOK_US))
		if (sys->now_ns() > deadline_ns)
			return error_set(upgrade->err, -EBUSY,
					 "a call of the API has been under way for %d s; try again "
					 "when it is done",
					 (int)(CHANGES_PATIENCE_NS / NS_PER_S));
	return 0;
}

static void look_at_changes(struct main_call *call)
{
	struct upgrade *upgrade = container_of(call, struct upgrade, call);
	struct server *server = upgrade->server;

	if (!server->is_upgrading) {
		server->is_upgrading = upgrade->has_frozen = true;
		waiting_schedule(server);
	}
	if (!upgrade->has_frozen)
		error_format(upgrade->err, -EBUSY, "another upgrade is under way");
	else if (server->move_count)
		error_format(upgrade->err, -EBUSY,
			     "a volume is being moved; wait for that, or cancel it");
	else if (control_clients(server->control)->temporaries_count)
		error_format(upgrade->err, -EBUSY,
			     "a backup or a copy is reading a temporary snapshot; try again when "
			     "that is done");
	upgrade->is_quiet = !server->change_count && !server->reload_count &&
			    list_empty(&server->closings) && !server->sweeper.is_busy &&
			    control_clients(server->control)->changing_count == 1;
	server_main_call_done(call);
}

/* Later changes wait for the end of the upgrade, so the list of volumes needs no lock. */
static int freeze_changes(struct upgrade *upgrade)
{
	struct server *server = upgrade->server;
	uint64_t deadline_ns = sys->now_ns() + CHANGES_PATIENCE_NS;

	for (;; usleep(10 * LOOK_US)) {
		server_call_on_main_loop(server, &upgrade->call, look_at_changes);
		if (upgrade->err->code || upgrade->is_quiet)
			break;
		if (sys->now_ns() > deadline_ns)
			return error_set(
				upgrade->err, -EBUSY,
				"another change has been under way for %d s, as when a disk "
				"is stuck; try again when it is done",
				(int)(CHANGES_PATIENCE_NS / NS_PER_S));
	}
	return upgrade->err->code ? upgrade->err->code
				  : state_files_settle(&server->state.files, upgrade->err);
}

static int claim_volumes(struct upgrade *upgrade)
{
	struct server *server = upgrade->server;

	upgrade->served = NEW_ARRAY(struct served_volume *, server->volume_count);
	upgrade->volumes = NEW_ARRAY(struct volume *, server->volume_count);
	list_for_each (served, &server->volumes, struct served_volume, link) {
		if (!served->volume)
			continue;
		if (volume_claim(served->volume, "the server is being upgraded", upgrade->err))
			return error_prefix(upgrade->err, served->name);
		upgrade->served[upgrade->count] = served;
		upgrade->volumes[upgrade->count++] = served->volume;
	}
	return 0;
}

static int prepare_successor(struct upgrade *upgrade, const char *program, json_t *warnings)
{
	struct server *server = upgrade->server;
	struct handover *handover = handover_create();
	json_t *offer = NULL, *ready = NULL;

	upgrade->has_offered = true;
	if (!successor_start(&upgrade->successor, program, &server->is_stopping, upgrade->err) &&
	    (offer = offer_make(server, handover, upgrade->err)))
		ready = successor_ask(&upgrade->successor, offer, handover, "ready",
				      sys->now_ns() + READY_PATIENCE_NS, upgrade->err);
	handover_destroy(handover);
	if (!ready)
		return upgrade->err->code;
	json_array_extend(warnings, json_object_get(ready, "warnings"));
	json_object_set(upgrade->reply, "version", json_object_get(ready, "ferry"));
	json_decref(ready);
	return 0;
}

/* The loops are stopped. */
static bool has_io(const struct volume *volume)
{
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link)
		if (nexus->in_flight)
			return true;
	return false;
}

/* The loops are stopped. A host has one entry, however many connections it has. */
static void list_reconnecting(struct upgrade *upgrade)
{
	json_t *all = json_array(), *seen = json_object(), *hosts = json_array(), *entry;
	size_t i;

	for (int service = 0; service < SERVICE_COUNT; service++)
		target_list_obstacles(upgrade->server->targets[service], all);
	json_array_foreach (all, i, entry) {
		char *key = must(json_dumps(entry, 0));

		if (!json_object_get(seen, key))
			json_array_append(hosts, entry);
		json_object_set_new(seen, key, json_true());
		free(key);
	}
	json_object_set_new(upgrade->reply, "reconnecting", hosts);
	json_decref(seen);
	json_decref(all);
}

/* The loops are stopped. */
static int check_ends(struct upgrade *upgrade)
{
	for (int service = 0; service < SERVICE_COUNT; service++)
		if (target_check_ends(upgrade->server->targets[service], upgrade->err))
			return upgrade->err->code;
	return target_check_ends(upgrade->server->nbd, upgrade->err);
}

/* Quiesces each busy volume by itself, so that one which is stuck makes no other's hosts wait. */
static int rehearse(struct upgrade *upgrade, bool dry_run)
{
	struct loop *loop = upgrade->server->main_loop;
	struct volume **busy = NEW_ARRAY(struct volume *, upgrade->count);
	size_t busy_count = 0;

	halt(upgrade);
	list_reconnecting(upgrade);

	bool quiesces = check_ends(upgrade) == 0 && !dry_run;

	for (size_t i = 0; i < upgrade->count && quiesces; i++)
		if (has_io(upgrade->volumes[i]))
			busy[busy_count++] = upgrade->volumes[i];
	go_on(upgrade);
	for (size_t i = 0; i < busy_count; i++) {
		if (volumes_pause_within(&busy[i], 1, loop, REST_PATIENCE_MS, upgrade->err))
			break;
		volumes_resume(&busy[i], 1, loop);
	}
	free(busy);
	return upgrade->err->code;
}

static void hold_clients(struct main_call *call)
{
	struct upgrade *upgrade = container_of(call, struct upgrade, call);

	upgrade->is_quiet = control_hold(upgrade->server->control);
	server_main_call_done(call);
}

/* A client that is slow to read its reply loses it. */
static void await_clients(struct upgrade *upgrade)
{
	for (uint64_t deadline_ns = sys->now_ns() + CLIENTS_PATIENCE_NS;; usleep(LOOK_US)) {
		server_call_on_main_loop(upgrade->server, &upgrade->call, hold_clients);
		if (upgrade->is_quiet || sys->now_ns() > deadline_ns)
			return;
	}
}

/* The loops are stopped. Returns a connection that is not at rest, or NULL. */
static struct target_conn *pause_connections(struct server *server)
{
	struct target_conn *busy = NULL;

	listeners_hold(server, true);
	for (int i = 0; i < SERVICE_COUNT; i++) {
		struct target_conn *conn = target_pause(server->targets[i]);

		busy = conn ? conn : busy;
	}
	return busy;
}

/* The loops are stopped. Returns a volume whose workers are at work, or NULL. */
static struct volume *settle_volumes(struct upgrade *upgrade)
{
	struct volume *busy = NULL;

	for (size_t i = 0; i < upgrade->count; i++)
		if (!volume_settle(upgrade->volumes[i]))
			busy = upgrade->volumes[i];
	return busy;
}

static int blame(struct upgrade *upgrade, struct target_conn *conn, const struct volume *volume)
{
	const struct target_handover_ops *ops = conn ? conn->target->ops->handover : NULL;
	const char *command = ops && ops->long_command ? ops->long_command(conn) : NULL;

	for (size_t i = 0; i < upgrade->count && !volume && !command; i++)
		if (has_io(upgrade->volumes[i]))
			volume = upgrade->volumes[i];
	if (volume)
		return error_set(upgrade->err, -ETIMEDOUT,
				 "%s: its storage has not finished its I/O in %d s", volume->name,
				 REST_PATIENCE_MS / 1000);
	return error_set(upgrade->err, -ETIMEDOUT, "%s of %s has not finished in %d s",
			 command ? command : "a command", address_host_text(&conn->peer).text,
			 REST_PATIENCE_MS / 1000);
}

static void resume_volumes(struct upgrade *upgrade)
{
	if (upgrade->is_quiesced)
		volumes_resume(upgrade->volumes, upgrade->count, upgrade->server->main_loop);
	upgrade->is_quiesced = false;
}

/*
 * Connections come to rest first, since their commands need the volumes. One can stir again, when
 * it gets a buffer from a connection that is not carried. It returns with the loops stopped.
 */
static int come_to_rest(struct upgrade *upgrade)
{
	struct server *server = upgrade->server;

	upgrade->paused_ns = sys->now_ns();
	for (bool is_first = true;; is_first = false) {
		halt(upgrade);

		struct target_conn *conn = pause_connections(server);
		struct volume *volume =
			!conn && upgrade->is_quiesced ? settle_volumes(upgrade) : NULL;
		uint64_t waited_ms = (sys->now_ns() - upgrade->paused_ns) / NS_PER_MS;

		if (!conn && !volume && upgrade->is_quiesced)
			return check_ends(upgrade);
		if ((conn || volume) && waited_ms >= REST_PATIENCE_MS)
			return blame(upgrade, conn, volume);
		go_on(upgrade);
		/* No more commands are taken, and those behind a rate limit have to finish. */
		for (size_t i = 0; is_first && i < upgrade->count; i++)
			volume_set_limits(upgrade->volumes[i], 0, 0);
		if (conn)
			resume_volumes(upgrade);
		if (conn || volume)
			usleep(LOOK_US);
		else if (volumes_pause_within(upgrade->volumes, upgrade->count, server->main_loop,
					      REST_PATIENCE_MS, upgrade->err))
			return upgrade->err->code;
		else
			upgrade->is_quiesced = true;
	}
}

static json_t *save(struct upgrade *upgrade, struct handover *handover)
{
	struct server *server = upgrade->server;
	json_t *volumes = json_object(), *targets = json_object();

	for (size_t i = 0; i < upgrade->count; i++)
		json_object_set_new(volumes, upgrade->served[i]->name,
				    volume_save(upgrade->volumes[i], handover));
	for (int i = 0; i < SERVICE_COUNT; i++)
		json_object_set_new(targets, services[i].word,
				    target_save(server->targets[i], handover));
	list_reconnecting(upgrade);
	return must(
		json_pack("{s:s, s:o, s:I, s:O, s:b, s:b, s:o, s:o, s:o, s:o}", "step", "state",
			  "baton", handover_put_fd(handover, upgrade->successor.baton), "paused_ns",
			  (json_int_t)upgrade->paused_ns, "reply", upgrade->reply, "reload",
			  server->reload_wanted, "timed", usage_timed, "volumes", volumes,
			  "targets", targets, "silent", listeners_save(server, handover), "clients",
			  control_connections_save(control_clients(server->control), handover)));
}

static _Noreturn void retire(struct upgrade *upgrade)
{
	const struct successor *successor = &upgrade->successor;

	if (!successor->pid) {
		log_line("%s just after it had taken over, so this server has to stop",
			 upgrade->err->text);
		log_flush();
		_exit(EXIT_FAILURE);
	}
	fabric_let_go(upgrade->server->fabric);
	successor_block_signals();
	supervisor_retire(successor->pid, successor->program);
}

/* Returns only if the successor has not taken over. */
static void hand_over(struct upgrade *upgrade)
{
	if (upgrade->server->is_stopping) {
		error_format(upgrade->err, -ECANCELED, "the server is stopping");
		return;
	}

	struct handover *handover = handover_create();

	json_decref(successor_ask(&upgrade->successor, save(upgrade, handover), handover, "serving",
				  upgrade->paused_ns + PAUSE_PATIENCE_NS, upgrade->err));
	if (!successor_withdraw_baton(&upgrade->successor))
		retire(upgrade);
	if (!upgrade->err->code)
		error_format(upgrade->err, -EIO, "%s has not taken over",
			     upgrade->successor.program);
	handover_destroy(handover);
}

static void resume_hosts(struct upgrade *upgrade)
{
	struct server *server = upgrade->server;

	if (!upgrade->halt)
		halt(upgrade);
	for (int i = 0; i < SERVICE_COUNT; i++)
		target_resume(server->targets[i]);
	listeners_hold(server, false);
	go_on(upgrade);
	for (size_t i = 0; i < upgrade->count; i++)
		volume_set_limits(upgrade->volumes[i], upgrade->served[i]->spec->iops_limit,
				  upgrade->served[i]->spec->bandwidth_limit);
}

static void thaw_changes(struct main_call *call)
{
	struct server *server = call->server;

	server->is_upgrading = false;
	control_release(server->control);
	waiting_schedule(server);
	if (server->reload_wanted && !server->is_stopping)
		server_reload(server);
	server_main_call_done(call);
}

static void take_back(struct upgrade *upgrade)
{
	if (upgrade->paused_ns)
		resume_hosts(upgrade);
	for (size_t i = 0; upgrade->has_offered && i < upgrade->count; i++)
		volume_retain(upgrade->volumes[i]);
	resume_volumes(upgrade);
	if (upgrade->has_offered) {
		successor_end(&upgrade->successor);
		supervisor_cancel();
	}
	for (size_t i = 0; i < upgrade->count; i++)
		volume_unclaim(upgrade->volumes[i]);
	if (upgrade->has_frozen)
		server_call_on_main_loop(upgrade->server, &upgrade->call, thaw_changes);
	if (upgrade->has_held_api)
		server_call_on_main_loop(upgrade->server, &upgrade->call, release_api);
	free(upgrade->served);
	free(upgrade->volumes);
}

int request_upgrade(struct request *request)
{
	struct upgrade upgrade = { .server = request->server, &request->err, request->reply };
	const char *program = request->server->program;
	int dry_run = false;

	if (request_unpack(request, "{s?s, s?b}", "program", &program, "dry_run", &dry_run))
		return request->err.code;
	if (*program != '/')
		return error_set(&request->err, -EINVAL, "give the program's whole path, from /");
	request_put(request, "program", report_text(program));
	if ((dry_run || !drain_api(&upgrade)) && !freeze_changes(&upgrade) &&
	    !claim_volumes(&upgrade) && !prepare_successor(&upgrade, program, request->warnings) &&
	    !rehearse(&upgrade, dry_run) && !dry_run) {
		if (json_array_size(request->warnings))
			request_put(request, "warnings", json_incref(request->warnings));
		await_clients(&upgrade);
		if (come_to_rest(&upgrade) == 0)
			hand_over(&upgrade);
	}
	take_back(&upgrade);
	if (!request->err.code)
		return 0;
	error_prefix(&request->err, "not upgraded, and still serving");
	if (!dry_run)
		log_line("%s", request->err.text);
	return request->err.code = -EIO;
}
