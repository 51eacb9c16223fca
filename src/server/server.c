#include "server/server.h"

#include <sys/resource.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/ring.h"
#include "base/sys.h"
#include "base/text.h"
#include "server/announcer.h"
#include "server/api/api.h"
#include "server/closing.h"
#include "server/config_source.h"
#include "server/control.h"
#include "server/names.h"
#include "server/nbd_names.h"
#include "server/standby.h"
#include "server/upgrade.h"
#include "volume/snapshot.h"
#include "volume/watcher.h"

#define DRAIN_POLL_MS 2
#define DRAIN_PATIENCE_NS (5 * NS_PER_S)

static void raise_limit(int resource)
{
	struct rlimit limit;

	if (getrlimit(resource, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(resource, &limit);
	}
}

static void begin_main_call(struct task *task)
{
	struct main_call *call = container_of(task, struct main_call, task);

	call->begin(call);
}

void server_call_on_main_loop(struct server *server, struct main_call *call,
			      void (*begin)(struct main_call *call))
{
	*call = (struct main_call){ .task.run = begin_main_call, server, begin };
	sem_init(&call->done, 0, 0);
	loop_post(server->main_loop, &call->task);
	while (sem_wait(&call->done))
		continue;
	sem_destroy(&call->done);
}

void server_main_call_done(struct main_call *call)
{
	sem_post(&call->done);
}

/* It has to differ between servers, and to last, because registrations belong to its number. */
static void name_server(struct server *server)
{
	char machine[64] = "", host[HOST_NAME_MAX + 1] = "", state_dir[PATH_MAX] = "",
	     text[2 * PATH_MAX], digits[7];
	uuid_t hash;

	file_read_line("/etc/machine-id", machine, sizeof(machine));
	gethostname(host, sizeof(host) - 1);
	if (!realpath(server->fixed.state_dir, state_dir))
		*state_dir = '\0';
	snprintf(text, sizeof(text), "%s %s %d", machine, state_dir,
		 server->control ? 0 : getpid());
	identity_name_uuid(hash, text);
	text_hex(digits, hash, sizeof(digits) / 2);
	snprintf(text, sizeof(text), "%.*s-%s", (int)MIN(strcspn(host, "."), 40), host, digits);
	name_make_ascii(server->name, text, strlen(text));
	if (*server->fixed.gateway)
		text_copy(server->name, sizeof(server->name), server->fixed.gateway);
}

static void make_targets(struct server *server, const struct access_list *access)
{
	const struct fixed_config *fixed = &server->fixed;

	server->loops = loop_pool_create(server->main_loop,
					 fixed->threads ? fixed->threads : loop_pool_usable_cpus());
	server->fabric = fabric_create(server->main_loop, server->loops, &fixed->fabric);
	if (server->offer)
		fabric_stand_by(server->fabric);

	struct target_config config = { server->main_loop,	server->loops,
					server->fabric,		access,
					fixed->max_connections, fixed->rtrs_depth,
					fixed->advertised };

	server->nbd = nbd_target_create(&config, &server_nbd_names, server);
	server->discovery_port = PORT_NONE;
	if (fixed->metrics.any.sa_family)
		server->metrics_port = address_port(&fixed->metrics);
	if (fixed->api.any.sa_family)
		server->api_port = address_port(&fixed->api);
	for (int i = 0; i < SERVICE_COUNT; i++) {
		bool served = config_serves(fixed, i);

		server->targets[i] = target_create(services[i].ops, &config);
		server->catalogs[i] = &server->targets[i]->catalog;
		server->port_numbers[i] = served ? fixed->services[i].port : PORT_NONE;
		if (served && services[i].has_discovery_port)
			server->discovery_port = fixed->discovery_port;
	}
}

/* The flags and a named file say where the state is, and the server that has its lock owns it. */
static int open_state(struct server *server, struct error *err)
{
	server->control = control_open(server, &server->uncontrolled);
	if (state_open(&server->state, server->fixed.state_dir,
		       server->control ? STATE_OWNED : STATE_BORROWED, err))
		return err->code;
	/* Without what is stored, disks would get each other's numbers, and added ones vanish. */
	if (!server->control && server->uncontrolled.code != -EBUSY && !server->state.is_new)
		return error_set(err, -EIO,
				 "%s; the volumes' numbers are stored there, so make it writable",
				 server->uncontrolled.text);
	return 0;
}

static bool has_nothing_to_serve(const struct server *server, const struct server_config *config)
{
	char usual[PATH_MAX] = "";

	dictionary_for_each (item, &server->state.exports)
		if (((const struct saved_export *)item->value)->added)
			return false;
	config_default_state_dir(usual, sizeof(usual));
	return !config->volume_count && !config->path && !getenv("STATE_DIRECTORY") &&
	       strcmp(usual, server->fixed.state_dir) == 0;
}

static int configure(struct server *server, struct desired *desired, bool last_good,
		     struct error *err)
{
	const struct serve_options *command_line = server->command_line;

	if (last_good ? config_source_last_good(command_line, desired, err)
		      : config_source_at_start(command_line, desired, err))
		return err->code;
	server->fixed = desired->config->fixed;
	if (loop_create(&server->main_loop, err) || open_state(server, err))
		return err->code;
	if (last_good && !server->control)
		return error_set(err, -ENOENT, "the last good configuration is another server's");
	if (server->control && !last_good &&
	    config_source_recall(command_line, server->fixed.state_dir, desired, err))
		return err->code;
	server->fixed = desired->config->fixed;
	return has_nothing_to_serve(server, desired->config)
		       ? error_set(err, -EINVAL, "name something to serve, like disk.img or mem:1G")
		       : 0;
}

static void started(struct change *change)
{
	change->context = change;
}

static void init(struct server *server, const struct serve_options *command_line)
{
	*server = (struct server){ command_line, .metrics_port = PORT_NONE, .api_port = PORT_NONE,
				   .program = upgrade_own_program(),
				   .lock = PTHREAD_MUTEX_INITIALIZER };
	list_init(&server->volumes);
	list_init(&server->parked);
	list_init(&server->closings);
	work_queue_init(&server->changes, 1);
	work_queue_init(&server->reloads, 1);
	waiting_init(&server->waiting);
	pool_sweeper_init(&server->sweeper);
}

/* Opens the volumes and the listeners. */
static int make_first_change(struct server *server, struct change *change, struct error *err)
{
	server->watcher = volume_watcher_create(server->main_loop);
	change->done = started;
	change_submit(change);
	while (!change->context)
		loop_turn(server->main_loop, -1);
	*err = change->err;
	return err->code;
}

static int start(struct server *server, const struct serve_options *command_line, bool last_good,
		 bool *misused, struct error *err)
{
	init(server, command_line);

	struct change *change = change_create(server);
	int code = configure(server, &change->desired, last_good, err);

	*misused = code == -EINVAL;
	if (!code) {
		if (server->control)
			snapshots_sweep(server->fixed.state_dir);
		name_server(server);
		make_targets(server, change->desired.config->access);
		code = make_first_change(server, change, err);
		*misused = change->misused;
	}
	for (size_t i = 0; !code && i < json_array_size(change->warnings); i++)
		log_line("%s", json_string_value(json_array_get(change->warnings, i)));
	change_destroy(change);
	return code || api_open(server, err) || metrics_listen(server, err)
		       ? err->code
		       : metrics_start(server, err);
}

static int start_afresh(struct server *server, const struct serve_options *command_line,
			bool *misused, struct error *err)
{
	if (start(server, command_line, false, misused, err)) {
		server_stop(server);
		if (start(server, command_line, true, &(bool){ false }, &(struct error){ 0 }))
			return err->code;
		*misused = false;
		log_line("%s; serving the last good configuration until that is put right",
			 err->text);
		config_source_set_problem(server, err->text);
	}
	if (!server->control)
		log_line("%s; 'ferry ctl' reaches this server only with a --state-dir of its own",
			 server->uncontrolled.text);
	ring_probe();
	return 0;
}

static int start_on_standby(struct server *server, json_t *warnings, struct error *err)
{
	struct change *change = change_create(server);

	if (offer_configure(server, &change->desired, warnings, err))
		return err->code;
	server->fixed = change->desired.config->fixed;
	if (loop_create(&server->main_loop, err) ||
	    !(server->control = control_open(server, err)) ||
	    state_open(&server->state, server->fixed.state_dir, STATE_STANDBY, err))
		return err->code;
	make_targets(server, change->desired.config->access);
	if (offer_recall(server, err) || make_first_change(server, change, err))
		return err->code;
	json_array_extend(warnings, change->warnings);
	change_destroy(change);
	ring_probe();
	return api_open(server, err) ? err->code : metrics_listen(server, err);
}

static void take_over(struct server *server, const struct serve_options *command_line)
{
	struct standby standby;
	struct error err;

	standby_begin(&standby, command_line->upgrade_fd);
	init(server, command_line);
	server->offer = &standby.offer;
	if (start_on_standby(server, standby.warnings, &err))
		standby_fail(&standby, &err);
	standby_take_over(&standby, server);
	if (metrics_start(server, &err))
		log_line("%s", err.text);
}

int server_start(struct server *server, const struct serve_options *command_line, bool *misused,
		 struct error *err)
{
	raise_limit(RLIMIT_NOFILE);
	raise_limit(RLIMIT_MEMLOCK);
	if (command_line->upgrade_fd)
		take_over(server, command_line);
	else if (start_afresh(server, command_line, misused, err))
		return err->code;
	server->running = true;
	pool_sweeper_start(server);
	if (!command_line->upgrade_fd)
		pool_sweeper_await(server);
	announcer_update(server);
	control_release(server->control);
	api_release(server->api);
	waiting_schedule(server);
	if (server->reload_wanted)
		server_reload(server);
	return 0;
}

static bool idle(struct server *server)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		if (!target_idle(server->targets[i]))
			return false;
	return target_idle(server->nbd) && fabric_idle(server->fabric);
}

static void drain(struct server *server)
{
	uint64_t complain_ns = sys->now_ns() + DRAIN_PATIENCE_NS;

	for (int i = 0; i < SERVICE_COUNT; i++)
		target_stop(server->targets[i]);
	target_stop(server->nbd);
	listeners_close(server);
	while (!idle(server)) {
		loop_turn(server->main_loop, DRAIN_POLL_MS);
		if (server->main_loop->now_ns > complain_ns) {
			log_line("still waiting for storage to finish its I/O; a second signal "
				 "ends ferry without a flush");
			complain_ns = UINT64_MAX;
		}
	}
}

static void note_closed(void *code, const struct error *err)
{
	*(int *)code = err->code;
}

static int close_volumes(struct server *server)
{
	struct closings *closings = NULL;
	int code = 0;

	list_for_each (served, &server->volumes, struct served_volume, link) {
		closings_add(&closings, served_withdraw(server, served), NULL);
		served_destroy(server, served);
	}
	if (closings)
		closings_start(closings, server, true, note_closed, &code);
	while (!list_empty(&server->closings))
		loop_turn(server->main_loop, -1);
	return code;
}

int server_stop(struct server *server)
{
	int code = 0;

	server->is_stopping = true;
	metrics_stop(server);
	server->running = server->reload_wanted = false;
	waiting_schedule(server);
	api_hold(server->api);
	control_quiesce(server->control);
	api_close(server->api);
	while (server->change_count || server->reload_count)
		loop_turn(server->main_loop, -1);
	announcer_close(server->announcer);
	pool_sweeper_await(server);
	if (server->loops) {
		drain(server);
		code = close_volumes(server);
		while (server->move_count)
			loop_turn(server->main_loop, -1);
		volume_watcher_destroy(server->watcher);
		loop_pool_destroy(server->loops);
		for (int i = 0; i < SERVICE_COUNT; i++)
			target_destroy(server->targets[i]);
		target_destroy(server->nbd);
		fabric_destroy(server->fabric);
	}
	pool_sweeper_close(server);
	control_close(server->control);
	if (server->main_loop)
		loop_destroy(server->main_loop);
	config_free(server->config);
	state_close(&server->state);
	applied_file_free(&server->applied);
	free(server->config_problem);
	free(server->program);
	return code;
}
