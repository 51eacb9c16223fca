/* ferry serve */
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/command.h"
#include "server/banner.h"

#define THREADS_MAX 1024

enum {
	LISTEN,
	ALLOW,
	NQN,
	SUBSYSTEM,
	IQN,
	TARGET,
	CHAP_USER,
	CHAP_SECRET_FILE,
	MUTUAL_CHAP_USER,
	MUTUAL_CHAP_SECRET_FILE,
	SIZE,
	READ_ONLY,
	BLOCK_SIZE,
	PROTECTION,
	ADOPT_IDENTITY,
	PROTOCOLS,
	FABRIC,
	CRC,
	SRQ,
	NVME_PORT_OPTION,
	DISCOVERY_PORT,
	NVME_VERBS_PORT,
	ISCSI_PORT_OPTION,
	ISCSI_VERBS_PORT,
	RTRS_PORT_OPTION,
	RTRS_VERBS_PORT,
	RTRS_DEPTH_OPTION,
	THREADS,
	STATE_DIR,
};

static const struct option_spec options[] = {
	[LISTEN] = { "listen", "ADDR", "IPv4, IPv6 or '*'; repeatable (default: loopback)" },
	[ALLOW] = { "allow", "WHO", "any, an address, a network, an NQN or an IQN; repeatable" },
	[NQN] = { "nqn", "NQN", "name the one volume's subsystem" },
	[SUBSYSTEM] = { "subsystem", "NQN",
			"make all volumes namespaces 1, 2, ... of one subsystem" },
	[IQN] = { "iqn", "IQN", "name the one volume's target" },
	[TARGET] = { "target", "IQN", "make all volumes LUNs 0, 1, ... of one target" },
	[CHAP_USER] = CHAP_OPTION_SPECS,
	[SIZE] = { "size", "SIZE", "create a missing file, sparse" },
	[READ_ONLY] = { "read-only", NULL, "refuse every change" },
	[BLOCK_SIZE] = { "block-size", "512|4096", "(default: 512)" },
	[PROTECTION] = { "protection", "1|2|3", "keep T10 tags of this type, and check each read" },
	[ADOPT_IDENTITY] = { "adopt-identity", "UUID",
			     "make a restored copy the disk that hosts know" },
	[PROTOCOLS] = { "protocols", "LIST",
			"of nvme-rdma,nvme-tcp,iser,iscsi,rnbd (default: all)" },
	[FABRIC] = { "fabric", "auto|verbs|iwarp", "RDMA by device, embedded, or both (default)" },
	[CRC] = { "crc", NULL, "require CRC32C on the embedded iWARP" },
	[SRQ] = { "srq", "ENTRIES", "share receive queues on InfiniBand and RoCE" },
	[NVME_PORT_OPTION] = { "nvme-port", "PORT", "(default: 4420; 0 picks a free one)" },
	[DISCOVERY_PORT] = { "discovery-port", "PORT", "(default: 8009; none turns it off)" },
	[NVME_VERBS_PORT] = { "nvme-verbs-port", "PORT", "a port of their own for RDMA devices" },
	[ISCSI_PORT_OPTION] = { "iscsi-port", "PORT",
				"for iSER too (default: 3260; 0 picks a free one)" },
	[ISCSI_VERBS_PORT] = { "iscsi-verbs-port", "PORT", "likewise for iSER on RDMA devices" },
	[RTRS_PORT_OPTION] = { "rtrs-port", "PORT",
			       "for RNBD (default: 1234; 0 picks a free one)" },
	[RTRS_VERBS_PORT] = { "rtrs-verbs-port", "PORT", "likewise for RNBD on RDMA devices" },
	[RTRS_DEPTH_OPTION] = { "rtrs-depth", "N",
				"requests at once in an RNBD session (default: 32)" },
	[THREADS] = { "threads", "N", "at most N I/O loops (default: the usable CPUs)" },
	[STATE_DIR] = { "state-dir", "DIR", "where identities are kept" },
	{ 0 },
};

static int take_number(int *out, const char *text, uint64_t low, uint64_t high, struct error *err)
{
	uint64_t value = 0;
	int code = text_parse_number(text, low, high, &value, err);

	*out = (int)value;
	return code;
}

static int take_volume_option(struct volume_config *each, int index, const char *value,
			      struct error *err)
{
	char uuid[UUID_STR_LEN];
	uint64_t bytes;

	if (index == READ_ONLY) {
		each->read_only = true;
	} else if (index == PROTECTION) {
		if (text_parse_number(value, 1, 3, &bytes, err))
			return err->code;
		each->protection = (uint8_t)bytes;
	} else if (index == ADOPT_IDENTITY) {
		if (!text_trim(uuid, sizeof(uuid), value) || uuid_parse(uuid, each->adopt) ||
		    uuid_is_null(each->adopt))
			return error_set(err, -EINVAL,
					 "'%s' is not a UUID as 'ferry info' shows one", value);
	} else if (text_parse_size(value, &bytes, err)) {
		return err->code;
	} else if (index == SIZE) {
		each->create_bytes = bytes;
		return bytes ? 0 : error_set(err, -EINVAL, "a disk needs at least one block");
	} else {
		each->block_size = (uint32_t)bytes;
		if (bytes != 512 && bytes != 4096)
			return error_set(err, -EINVAL, "'%s' is not 512 or 4096", value);
	}
	return 0;
}

static int take_option(void *context, int index, const char *value, struct error *err)
{
	static const char *const none[] = { "none", "off" };
	struct server_config *config = context;

	switch (index) {
	case LISTEN:
		return config_add_address(config, value, err);
	case ALLOW:
		return access_add(&config->access, value, err);
	case NQN:
	case SUBSYSTEM:
		return config_set_name(config, SERVICE_NVME, value, index == SUBSYSTEM, err);
	case IQN:
	case TARGET:
		return config_set_name(config, SERVICE_ISCSI, value, index == TARGET, err);
	case CHAP_USER:
	case MUTUAL_CHAP_USER:
		return chap_set_user(index == CHAP_USER ? &config->credentials.chap.initiator
							: &config->credentials.chap.target,
				     value, err);
	case CHAP_SECRET_FILE:
	case MUTUAL_CHAP_SECRET_FILE:
		return chap_read_secret(index == CHAP_SECRET_FILE
						? &config->credentials.chap.initiator
						: &config->credentials.chap.target,
					value, err);
	case PROTOCOLS:
		return config_set_protocols(config, value, err);
	case FABRIC:
		return fabric_parse_mode(value, &config->fabric.mode, err);
	case CRC:
		config->fabric.crc = true;
		return 0;
	case SRQ:
		return take_number((int *)&config->fabric.shared_receives, value,
				   NVME_ADMIN_ENTRIES, UINT16_MAX, err);
	case NVME_PORT_OPTION:
		return take_number(&config->services[SERVICE_NVME].port, value, 0, UINT16_MAX, err);
	case ISCSI_PORT_OPTION:
		return take_number(&config->services[SERVICE_ISCSI].port, value, 0, UINT16_MAX,
				   err);
	case DISCOVERY_PORT:
		config->discovery_port = PORT_NONE;
		return text_choice(value, none, ARRAY_SIZE(none)) >= 0
			       ? 0
			       : take_number(&config->discovery_port, value, 0, UINT16_MAX, err);
	case NVME_VERBS_PORT:
		return take_number(&config->services[SERVICE_NVME].verbs_port, value, 1, UINT16_MAX,
				   err);
	case ISCSI_VERBS_PORT:
		return take_number(&config->services[SERVICE_ISCSI].verbs_port, value, 1,
				   UINT16_MAX, err);
	case RTRS_PORT_OPTION:
		return take_number(&config->services[SERVICE_RNBD].port, value, 0, UINT16_MAX, err);
	case RTRS_VERBS_PORT:
		return take_number(&config->services[SERVICE_RNBD].verbs_port, value, 1, UINT16_MAX,
				   err);
	case RTRS_DEPTH_OPTION:
		return take_number((int *)&config->rtrs_depth, value, 2, RTRS_DEPTH_MAX, err);
	case THREADS:
		return take_number((int *)&config->threads, value, 1, THREADS_MAX, err);
	case STATE_DIR:
		if (!file_clean_path(config->state_dir, sizeof(config->state_dir), value))
			return error_set(err, -EINVAL, "'%s' is not a folder's path", value);
		return 0;
	default:
		return take_volume_option(&config->each, index, value, err);
	}
}

struct stop_request {
	struct watch watch;
	bool heard;
};

static void signalled(struct watch *watch, uint32_t events)
{
	struct signalfd_siginfo info;

	container_of(watch, struct stop_request, watch)->heard =
		read(watch->fd, &info, sizeof(info)) > 0;
}

static int serve_until_signalled(struct server *server, const sigset_t *signals, bool as_json,
				 struct error *err)
{
	struct stop_request stop = {
		.watch = { .ready = signalled, .fd = signalfd(-1, signals, SFD_CLOEXEC) },
	};

	if (stop.watch.fd < 0 || loop_watch(server->home, &stop.watch, EPOLLIN))
		return error_set(err, -EMFILE, "cannot wait for signals; check ulimit -n");

	json_t *banner = banner_json(server);
	if (as_json)
		print_json(json_incref(banner));
	else
		banner_print(banner);
	json_decref(banner);
	fflush(stdout);
	clearerr(stdout); /* Whoever started us need not read it. */

	while (!stop.heard)
		loop_turn(server->home, -1);
	loop_watch(server->home, &stop.watch, 0);
	close(stop.watch.fd);
	sigprocmask(SIG_UNBLOCK, signals, NULL); /* A second signal does not wait. */
	return 0;
}

static int serve(const struct server_config *config, bool as_json)
{
	struct server server;
	struct error err;
	sigset_t signals;

	signal(SIGPIPE, SIG_IGN);
	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	sigprocmask(SIG_BLOCK, &signals, NULL);

	int code = server_start(&server, config, &err);
	if (!code)
		code = serve_until_signalled(&server, &signals, as_json, &err);
	if (code)
		log_line("%s", err.text);
	return server_stop(&server) || code ? EXIT_FAILED : EXIT_DONE;
}

static int run(const struct command *command, int argc, char **argv)
{
	struct server_config config;
	struct arguments arguments;
	struct error err;
	int code = 0, status = EXIT_MISUSED;

	config_init(&config);
	arguments_parse(&arguments, command, argc, argv, take_option, &config);
	for (int i = 0; i < arguments.operand_count && !code; i++)
		code = config_add_volume(&config, arguments.operands[i], &err);
	if (code || config_finish(&config, &err))
		log_line("%s", err.text);
	else
		status = serve(&config, arguments.json);
	config_free(&config);
	return status;
}

const struct command serve_command = {
	.name = "serve",
	.synopsis = "[OPTION]... [NAME=]SOURCE...",
	.summary = "Serve disks over NVMe/RDMA, NVMe/TCP, iSER, iSCSI and RNBD.\n"
		   "SOURCE is a file, a block device, mem:SIZE or null:SIZE.",
	.examples = "  ferry serve --size 10G disk.img\n"
		    "  ferry serve --listen 192.0.2.1 --allow 192.0.2.0/24 vm=/dev/zvol/tank/vm\n"
		    "  ferry serve --read-only --block-size 4096 golden.img scratch=mem:1G\n",
	.options = options,
	.operands = -1,
	.run = run,
};
