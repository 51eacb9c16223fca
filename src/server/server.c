#include "server/server.h"

#include <malloc.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/ring.h"
#include "base/sys.h"
#include "base/text.h"
#include "server/control.h"
#include "volume/watcher.h"

#define DRAIN_POLL_MS 2
#define DRAIN_PATIENCE_NS (5 * NS_PER_S)
#define RETRY_MS 1000

static void raise_limit(int resource)
{
	struct rlimit limit;

	if (getrlimit(resource, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(resource, &limit);
	}
}

/* Loads the configuration from the file that was named, or else from the last one applied. */
static int load(struct server *server, struct server_config **config, struct error *err)
{
	struct config_text file = { .path = server->command_line->file };
	json_t *applied = NULL;
	char *text = NULL;
	int code = file.path
			   ? file_read_whole(file.path, CONFIG_BYTES_MAX, &text, &file.length, err)
			   : saved_exports_load_applied(&server->saved_exports, &applied, err);

	if (code)
		return code;
	file.text = text;
	file.stored = applied;
	if (applied)
		json_unpack(applied, "{s:s%, s:s}", "text", &file.text, &file.length, "path",
			    &file.path);

	code = config_load(config, server->command_line, file.path ? &file : NULL, err);
	if (!code && !applied && (code = config_check_slips(*config, err))) {
		config_free(*config);
		*config = NULL;
	}
	json_decref(applied);
	free(text);
	return code;
}

static void reload(struct server *server)
{
	struct application how = { .changes = json_array(), .warnings = json_array() };
	struct server_config *config = NULL;
	struct error err;

	sd_notify(0, "RELOADING=1");
	if (load(server, &config, &err) || server_apply(server, config, &how, &err))
		log_line("%s; nothing has changed", err.text);
	else
		log_news("reloaded the configuration, with %zu changes",
			 json_array_size(how.changes));
	for (size_t i = 0; i < json_array_size(how.warnings); i++)
		log_line("%s", json_string_value(json_array_get(how.warnings, i)));
	json_decref(how.changes);
	json_decref(how.warnings);
	malloc_trim(0);
	sd_notify(0, "READY=1");
}

static void reload_work(struct job *job)
{
	reload(container_of(job, struct server, maintenance));
}

static void retry_work(struct job *job)
{
	served_retry(container_of(job, struct server, maintenance));
}

static void maintenance_done(struct job *job)
{
	struct server *server = container_of(job, struct server, maintenance);

	server->maintenance_running = false;
	server_changed(server);
}

static void start_maintenance(struct server *server, void (*work)(struct job *job))
{
	server->maintenance_running = true;
	timer_stop(&server->retry);
	job_submit(&server->maintenance, &server->changes, server->main_loop, work,
		   maintenance_done);
}

static void retry_due(struct timer *timer)
{
	start_maintenance(container_of(timer, struct server, retry), retry_work);
}

void server_changed(struct server *server)
{
	if (server->maintenance_running)
		return;
	if (server->reload_wanted)
		start_maintenance(server, reload_work);
	else if (server->unsettled && !timer_running(&server->retry))
		timer_start(server->main_loop, &server->retry, RETRY_MS);
	server->reload_wanted = false;
}

void server_reload(struct server *server)
{
	server->reload_wanted = true;
	server_changed(server);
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
	if (server->running)
		loop_post(server->main_loop, &call->task);
	else
		begin(call);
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
	spec_make_name(server->name, text, strlen(text));
	if (*server->fixed.gateway)
		text_copy(server->name, sizeof(server->name), server->fixed.gateway);
}

static void make_targets(struct server *server, const struct access_list *access)
{
	const struct fixed_config *fixed = &server->fixed;

	server->loops = loop_pool_create(server->main_loop,
					 fixed->threads ? fixed->threads : loop_pool_usable_cpus());
	server->fabric = fabric_create(server->main_loop, server->loops, &fixed->fabric);

	struct target_config config = { server->main_loop,	server->loops,
					server->fabric,		access,
					fixed->max_connections, fixed->rtrs_depth };

	server->discovery_port = PORT_NONE;
	for (int i = 0; i < SERVICE_COUNT; i++) {
		bool served = config_serves(fixed, i);

		server->targets[i] = target_create(services[i].ops, &config);
		server->catalogs[i] = &server->targets[i]->catalog;
		server->port_numbers[i] = served ? fixed->services[i].port : PORT_NONE;
		if (served && services[i].has_discovery_port)
			server->discovery_port = fixed->discovery_port;
	}
}

/* The flags and a named file say where the state is, which may hold an applied file. */
static int configure(struct server *server, struct server_config **config, struct error *err)
{
	char usual[PATH_MAX] = "";
	int code = load(server, config, err);

	if (code)
		return code;
	server->fixed = (*config)->fixed;
	if (loop_create(&server->main_loop, err))
		return err->code;
	server->control = control_open(server, &server->uncontrolled);
	/* Without what is stored, disks would get each other's numbers, and added ones vanish. */
	if (!server->control && server->uncontrolled.code != -EBUSY &&
	    saved_exports_exist(server->fixed.state_dir))
		return error_set(err, -EIO,
				 "%s; the volumes' numbers are stored there, so make it writable",
				 server->uncontrolled.text);
	if (server->control)
		saved_exports_load(&server->saved_exports, server->fixed.state_dir);
	if (server->control && !server->command_line->file) {
		config_free(*config);
		*config = NULL;
		if ((code = load(server, config, err)))
			return code;
		server->fixed = (*config)->fixed;
	}
	config_default_state_dir(usual, sizeof(usual));
	if (!(*config)->volume_count && !(*config)->path &&
	    !json_object_size(server->saved_exports.by_name) && !getenv("STATE_DIRECTORY") &&
	    strcmp(usual, server->fixed.state_dir) == 0)
		return error_set(err, -EINVAL, "name something to serve, like disk.img or mem:1G");
	return 0;
}

int server_start(struct server *server, const struct serve_options *command_line, bool *misused,
		 struct error *err)
{
	struct application how = { 0 };
	struct server_config *config = NULL;

	*server = (struct server){ command_line, .metrics_port = PORT_NONE,
				   .lock = PTHREAD_MUTEX_INITIALIZER, .retry.expired = retry_due };
	list_init(&server->volumes);
	list_init(&server->removed);
	work_queue_init(&server->changes, 1);
	raise_limit(RLIMIT_NOFILE);
	raise_limit(RLIMIT_MEMLOCK);
	if (configure(server, &config, err)) {
		*misused = err->code == -EINVAL;
		config_free(config);
		return err->code;
	}
	name_server(server);
	make_targets(server, config->access);
	server->watcher = volume_watcher_create(server->main_loop);
	how.misused = misused;
	if (server_apply(server, config, &how, err) || metrics_start(server, err))
		return err->code;
	if (!server->control)
		log_line("%s; 'ferry ctl' reaches this server only with a --state-dir of its own",
			 server->uncontrolled.text);
	ring_available(); /* So that a refusal is logged now, and not in the middle of I/O. */
	server->running = true;
	server_changed(server);
	return 0;
}

static bool idle(struct server *server)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		if (!target_idle(server->targets[i]))
			return false;
	return fabric_idle(server->fabric);
}

static void drain(struct server *server)
{
	uint64_t complain_ns = sys->now_ns() + DRAIN_PATIENCE_NS;

	for (int i = 0; i < SERVICE_COUNT; i++)
		target_stop(server->targets[i]);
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

int server_stop(struct server *server)
{
	struct error err;
	int code = 0;

	metrics_stop(server);
	server->reload_wanted = false;
	control_quiesce(server->control);
	while (server->maintenance_running)
		loop_turn(server->main_loop, -1);
	timer_stop(&server->retry);
	if (server->loops) {
		drain(server);
		list_for_each (served, &server->volumes, struct served_volume, link)
			served_remove(server, served);
		code = served_close_removed(server, 0, &err);
		volume_watcher_destroy(server->watcher);
		loop_pool_destroy(server->loops);
		for (int i = 0; i < SERVICE_COUNT; i++)
			target_destroy(server->targets[i]);
		fabric_destroy(server->fabric);
	}
	control_close(server->control);
	if (server->main_loop)
		loop_destroy(server->main_loop);
	config_free(server->config);
	json_decref(server->claims);
	json_decref(server->saved_exports.by_name);
	json_decref(server->saved_exports.retired);
	return code;
}
