/* ferry serve */
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "cli/serving.h"
#include "server/config_source.h"
#include "server/listing.h"
#include "server/reports.h"
#include "server/successor.h"
#include "server/supervisor.h"

#define BANNER_VOLUMES_MAX 16

static const struct option_spec own_options[] = {
	{ "config", "FILE", "a YAML file of settings and volumes; SIGHUP reads it again" },
	{ UPGRADE_OPTION, "FD", "given by 'ferry ctl upgrade' to the program that takes over" },
	{ 0 },
};

static struct setting_options options;

static int take_option(void *context, int index, const char *value, struct error *err)
{
	static char path[PATH_MAX];
	struct serve_options *command_line = context;

	if (options.settings[index] >= 0) {
		command_line->flags[command_line->flag_count++] =
			(struct flag){ options.settings[index], value };
		return 0;
	}
	if (strcmp(own_options[index].name, UPGRADE_OPTION) == 0) {
		command_line->upgrade_fd = (int)strtol(value, NULL, 10);
		return command_line->upgrade_fd > STDERR_FILENO
			       ? 0
			       : error_set(err, -EINVAL, "only 'ferry ctl upgrade' gives it");
	}
	command_line->file = path;
	return file_clean_path(path, sizeof(path), value)
		       ? 0
		       : error_set(err, -EINVAL, "'%s' is not a file's path", value);
}

struct signal_watch {
	struct watch watch;
	struct watch keeper; /* For the signals that it passes on. */
	struct server *server;
	bool stopped_directly;
};

static void obey(struct signal_watch *signals, int number, bool passed_on)
{
	if (number == SIGHUP) {
		server_reload(signals->server);
	} else if (number) {
		/* An upgrade could halt the loop before this turn is over, and must not go on. */
		signals->server->is_stopping = true;
		signals->stopped_directly |= !passed_on;
	}
}

static void signalled(struct watch *watch, uint32_t events)
{
	struct signal_watch *signals = container_of(watch, struct signal_watch, watch);
	struct signalfd_siginfo info;

	if (read(watch->fd, &info, sizeof(info)) > 0)
		obey(signals, (int)info.ssi_signo, info.ssi_code == SI_QUEUE);
}

static void keeper_spoke(struct watch *watch, uint32_t events)
{
	obey(container_of(watch, struct signal_watch, keeper), supervisor_read_signal(), true);
}

static json_t *make_banner(struct server *server)
{
	struct listing volumes = { .kind = LISTING_VOLUMES };
	json_t *banner = report_server(server);

	json_object_set_new(banner, "volumes", listing_collect(&volumes, server));
	return banner;
}

static void print_api(const struct server *server)
{
	struct address address = server->fixed.api;

	address_set_port(&address, (uint16_t)server->api_port);
	printf("The API is at %s://%s/v1/\n", server->fixed.api_has_tls ? "https" : "http",
	       address_text(&address).text);
}

static void print_banner(struct server *server, bool as_json)
{
	size_t count = server->volume_count;
	bool brief = !as_json && (!count || (count > BANNER_VOLUMES_MAX &&
					     (size_t)server->command_line->operand_count < count));
	json_t *banner = brief ? NULL : make_banner(server);

	if (brief)
		printf("Serving %zu volumes; 'ferry ctl list' shows them\n", count);
	for (size_t i = 0; !as_json && !brief && i < count; i++)
		print_volume(json_array_get(json_object_get(banner, "volumes"), i));
	if (as_json)
		print_json(json_incref(banner));
	else if (server->api)
		print_api(server);
	json_decref(banner);
	fflush(stdout);
	clearerr(stdout); /* Whoever started us need not read it. */
}

static int serve_until_signalled(struct server *server, sigset_t *set, bool as_json,
				 struct error *err)
{
	struct signal_watch signals = {
		.watch = { .ready = signalled, .fd = signalfd(-1, set, SFD_CLOEXEC) },
		.keeper = { .ready = keeper_spoke, .fd = supervisor_socket() },
		.server = server,
	};

	if (signals.watch.fd < 0 || loop_watch(server->main_loop, &signals.watch, EPOLLIN) ||
	    (signals.keeper.fd >= 0 && loop_watch(server->main_loop, &signals.keeper, EPOLLIN)))
		return error_set(err, -EMFILE, "cannot wait for signals; check ulimit -n");
	log_flush(); /* What start-up has logged comes before the banner. */
	if (!server->command_line->upgrade_fd)
		print_banner(server, as_json);
	malloc_trim(0);
	supervisor_report_ready();
	while (!server->is_stopping)
		loop_turn(server->main_loop, -1);
	loop_watch(server->main_loop, &signals.watch, 0);
	close(signals.watch.fd);
	if (signals.keeper.fd >= 0)
		loop_watch(server->main_loop, &signals.keeper, 0);
	supervisor_report_stopping(signals.stopped_directly);
	return 0;
}

static int serve(const struct serve_options *command_line, bool as_json)
{
	struct server server;
	bool misused = false;
	struct error err;
	sigset_t signals;

	signal(SIGPIPE, SIG_IGN);
	log_never_wait();
	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	sigaddset(&signals, SIGHUP);
	sigprocmask(SIG_BLOCK, &signals, NULL);

	int code = server_start(&server, command_line, &misused, &err);

	if (!code)
		code = serve_until_signalled(&server, &signals, as_json, &err);
	if (code)
		log_line("%s", err.text);
	return server_stop(&server) || code ? misused ? EXIT_MISUSED : EXIT_FAILED : EXIT_DONE;
}

static int run(const struct command *command, int argc, char **argv)
{
	struct serve_options command_line = { .flags = NEW_ARRAY(struct flag, argc) };
	struct arguments arguments;

	setting_options_make(&options, own_options, AS_FLAG);
	arguments_parse(&arguments, command, argc, argv, take_option, &command_line);
	command_line.operands = arguments.operands;
	command_line.operand_count = arguments.operand_count;

	int status = serve(&command_line, arguments.json);

	free(command_line.flags);
	return status;
}

const struct command serve_command = {
	.name = "serve",
	.synopsis = "[OPTION]... [NAME=]SOURCE...",
	.summary = "Serve disks over NVMe/RDMA, NVMe/TCP, iSER, iSCSI and RNBD.\n"
		   "SOURCE is a file, a block device, rbd:POOL/IMAGE, mem:SIZE or null:SIZE.",
	.examples = "  ferry serve --size 10G disk.img\n"
		    "  ferry serve --listen 192.0.2.1 --allow 192.0.2.0/24 vm=/dev/zvol/tank/vm\n"
		    "  ferry serve --read-only --block-size 4096 golden.img scratch=mem:1G\n"
		    "  ferry serve --config /etc/ferry/ferry.yaml\n",
	.options = options.specs,
	.operands = -1,
	.run = run,
};
