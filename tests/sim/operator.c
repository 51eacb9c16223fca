/*
 * Runs the server as `ferry serve --config` does, and changes it as an operator would: by editing
 * the file and reloading it, or with control requests. One change is under way at a time.
 */
#include <inttypes.h>
#include <stdio.h>

#include "server/config_source.h"
#include "server/control.h"
#include "server/requests.h"
#include "sim.h"

#define CONFIG_NAME "ferry.yaml"

static struct {
	unsigned threads, protection;
	uint64_t iops_limit, bandwidth_limit;
	bool has_volume;
	const char *source;
} wanted;

static struct server server;
static char config_path[PATH_MAX], config_text[1024];
static unsigned edition;
static struct volume *open_volume;
static bool changing;
static struct request *request; /* The control request that is under way, or NULL. */
static struct job request_job;
static struct work_queue request_queue;
static bool opening_control;
static const void *control_watches[2];

static void write_config(void)
{
	FILE *text = must(fmemopen(config_text, sizeof(config_text), "w"));
	FILE *file = must(fopen(CONFIG_NAME, "w"));

	fprintf(text, "listen: 127.0.0.1\nfabric: iwarp\nstate-dir: state\nrtrs-depth: 4\n");
	fprintf(text, "threads: %u\n", wanted.threads);
	/* A removal by request would outlast a restart with the very same file. */
	fprintf(text, "# edition %u\n", ++edition);
	if (wanted.has_volume) {
		fprintf(text, "volumes:\n- name: disk\n  source: %s\n  nqn: %s\n  iqn: %s\n",
			wanted.source, SIM_NQN, SIM_IQN);
		if (wanted.protection)
			fprintf(text, "  protection: %u\n", wanted.protection);
		if (wanted.iops_limit)
			fprintf(text, "  iops-limit: %" PRIu64 "\n", wanted.iops_limit);
		if (wanted.bandwidth_limit)
			fprintf(text, "  bandwidth-limit: %" PRIu64 "\n", wanted.bandwidth_limit);
	}
	assert(!fclose(text) && fputs(config_text, file) >= 0 && !fclose(file));
	assert(realpath(CONFIG_NAME, config_path));
}

static void draw_limits(void)
{
	wanted.iops_limit = one_in(2) ? 0 : 40 + draw(400);
	wanted.bandwidth_limit = one_in(2) ? 0 : (256 + draw(2048)) * KIB;
	trace("the limits are to be %" PRIu64 " requests and %" PRIu64 " bytes a second",
	      wanted.iops_limit, wanted.bandwidth_limit);
}

void operator_reset(void)
{
	wanted.threads = 1 + draw(IO_LOOPS_MAX);
	wanted.source = DISK_PATH;
	wanted.has_volume = false;
	wanted.protection = one_in(3) ? 1 + draw(3) : 0;
	wanted.iops_limit = wanted.bandwidth_limit = 0;
	trace("%u I/O loops, protection %u", wanted.threads, wanted.protection);
	if (one_in(3))
		draw_limits();
	edition = 0;
	work_queue_init(&request_queue, 1);
}

bool operator_protects(void)
{
	return wanted.protection;
}

struct volume *operator_volume(void)
{
	const struct served_volume *served = served_find(&server, "disk");

	return served ? served->volume : NULL;
}

bool operator_start_server(void)
{
	static const struct serve_options command_line = { .file = config_path };
	struct error err;
	bool misused;

	if (!wanted.has_volume || one_in(4))
		wanted.source = moves_present_source();
	wanted.has_volume = true;
	write_config();
	if (server_start(&server, &command_line, &misused, &err)) {
		if (!disk_is_halted())
			violation("the server did not start: %s", err.text);
		server_stop(&server);
		return false;
	}
	if (!operator_volume() && !disk_is_halted())
		violation("the server started without its volume");
	limits_expect(wanted.iops_limit, wanted.bandwidth_limit);
	return true;
}

int operator_stop_server(void)
{
	assert(!operator_changing());
	changing = false;

	int code = server_stop(&server);

	if (open_volume)
		violation("the server stopped without closing its volume");
	return code;
}

static void run_request_step(struct job *job)
{
	request_run(request);
}

static void advance_request(struct job *job);

static void change_done(struct change *change)
{
	request->stage = REQUEST_WORKING;
	advance_request(&request_job);
}

/* Takes the request from stage to stage, as a connection to the control socket does. */
static void advance_request(struct job *job)
{
	if (request->stage == REQUEST_CHANGING) {
		request->change->done = change_done;
		change_submit(request->change);
		return;
	}
	if (request->stage != REQUEST_DONE) {
		job_submit(job, &request_queue, server.main_loop, run_request_step,
			   advance_request);
		return;
	}
	if (!strstr(request->output, "\"ok\":true") && !model_excuses_errors &&
	    !strstr(request->output, "being backed up"))
		violation("a control request failed for no reason: %s", request->err.text);
	request_destroy(request);
	request = NULL;
}

void operator_ask(json_t *arguments)
{
	char *line = must(json_dumps(arguments, JSON_COMPACT));

	json_decref(arguments);
	request = request_create(&server, line, strlen(line));
	changing = true;
	advance_request(&request_job);
}

static void apply_config(void)
{
	write_config();
	changing = true;
	if (one_in(2))
		server_reload(&server);
	else
		operator_ask(json_pack("{s:s, s:s, s:s}", "command", "apply", "path", config_path,
				       "text", config_text));
}

void operator_change_limits(void)
{
	if (changing || !wanted.has_volume)
		return;
	limits_expect(0, 0); /* Either set of limits may hold until the change is done. */
	draw_limits();
	apply_config();
}

void operator_remove_volume(void)
{
	if (changing || !wanted.has_volume)
		return;
	trace("the volume is removed");
	limits_expect(0, 0);
	wanted.has_volume = false;
	if (one_in(2))
		apply_config();
	else
		operator_ask(json_pack("{s:s, s:s}", "command", "remove", "name", "disk"));
}

bool operator_changing(void)
{
	return request || server.reload_count;
}

bool operator_is_idle(void)
{
	return !changing && wanted.has_volume;
}

void operator_step(void)
{
	if (disk_is_halted())
		return;
	if (changing && !operator_changing()) {
		changing = false;
		trace("the change is done");
		if (wanted.has_volume != !!operator_volume())
			violation("the volume is %s",
				  wanted.has_volume ? "missing" : "still served");
		limits_expect(wanted.iops_limit, wanted.bandwidth_limit);
	}
	if (!changing && !wanted.has_volume && !open_volume && one_in(8)) {
		trace("the volume returns");
		wanted.has_volume = true;
		wanted.source = moves_present_source();
		apply_config();
	}
}

WRAP(int, volume_open, struct volume **volume, const struct volume_config *config,
     struct error *err)
{
	if (REAL(volume_open)(volume, config, err)) {
		if (!disk_is_halted())
			violation("the volume did not open: %s", err->text);
		return err->code;
	}
	open_volume = *volume;
	disk_opened(*volume);
	fence_check_restored(*volume);
	snapshots_volume_opened();
	moves_check_files();
	return 0;
}

WRAP(int, volume_close, struct volume *volume)
{
	if (volume != open_volume)
		return REAL(volume_close)(volume);
	if (probe_in_flight())
		violation("the volume was closed with requests in flight");

	int code = REAL(volume_close)(volume);

	open_volume = NULL;
	disk_closed();
	return code;
}

/* By now the server has its main loop, and it has yet to give a worker a job. */
WRAP(struct control *, control_open, struct server *owner, struct error *err)
{
	scheduler_set_main_loop(owner->main_loop);
	return REAL(control_open)(owner, err);
}

/* The state directory's two sockets are real, so they have to stay out of the simulated poll. */
WRAP(void, control_release, struct control *control)
{
	opening_control = true;
	REAL(control_release)(control);
	opening_control = false;
}

WRAP(void, control_close, struct control *control)
{
	control_watches[0] = control_watches[1] = NULL;
	REAL(control_close)(control);
	scheduler_set_main_loop(NULL);
}

static int poll_control(int poll_fd, int op, int fd, uint32_t events, void *tag)
{
	if (opening_control)
		control_watches[control_watches[0] != NULL] = tag;
	return tag == control_watches[0] || tag == control_watches[1]
		       ? 0
		       : network_sys.poll_control(poll_fd, op, fd, events, tag);
}

void operator_install(struct sys_ops *calls)
{
	calls->poll_control = poll_control;
	unsetenv("NOTIFY_SOCKET"); /* A reload would report to the caller's service manager. */
}
