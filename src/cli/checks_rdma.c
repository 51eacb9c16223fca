#include <glob.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "cli/checks.h"

#define DEVICES "/sys/class/infiniband"
#define GIDS_MAX 256
#define COMFORTABLE_LOCKED_BYTES (64 * MIB)
#define ROCE_LARGEST_PACKET_BYTES 4200

struct fact {
	char text[128];
};

PRINTF_LIKE(1, 2) static struct fact fact(const char *format, ...)
{
	struct fact found = { "" };
	char path[PATH_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(path, sizeof(path), format, arguments);
	va_end(arguments);
	if (!file_read_line(path, found.text, sizeof(found.text)))
		*found.text = '\0';
	return found;
}

static void check_roce(json_t *checks, const char *port, const char *name)
{
	struct fact interface = fact("%s/gid_attrs/ndevs/0", port);
	long mtu = strtol(fact("/sys/class/net/%s/mtu", interface.text).text, NULL, 10);
	int routable = 0;

	for (int i = 0; i < GIDS_MAX; i++) {
		struct fact gid = fact("%s/gids/%d", port, i);

		routable += gid.text[strspn(gid.text, "0:")] && strncmp(gid.text, "fe80", 4) != 0;
	}
	check_add(checks, "gids", routable ? VERDICT_OK : VERDICT_WARNING,
		  "give its network interface an IP address", "%s has %d for IP addresses, on %s",
		  name, routable, interface.text);
	check_add(checks, "mtu", mtu >= ROCE_LARGEST_PACKET_BYTES ? VERDICT_OK : VERDICT_WARNING,
		  "RoCE is faster with 4200 or more, if every host and switch has the same",
		  "%s has %ld", interface.text, mtu);
}

static void check_port(json_t *checks, const char *port)
{
	const char *name = port + sizeof(DEVICES);
	struct fact state = fact("%s/state", port), layer = fact("%s/link_layer", port);
	bool is_infiniband = strcmp(layer.text, "InfiniBand") == 0;

	check_add(checks, "link", strstr(state.text, "ACTIVE") ? VERDICT_OK : VERDICT_FAILED,
		  is_infiniband ? "check the cable, and that a subnet manager runs"
				: "check the cable, and set its network interface up",
		  "%s is %s, on %s", name, state.text + strspn(state.text, "0123456789: "),
		  layer.text);
	if (strstr(fact("%s/../../node_type", port).text, "RNIC"))
		check_add(checks, "iwarp", VERDICT_OK, NULL,
			  "%s takes real TCP ports, so it needs --fabric verbs or a "
			  "--nvme-verbs-port",
			  name);
	else if (!is_infiniband)
		check_roce(checks, port, name);
}

/* With no `user`, this process's own. Only root can ask for another. */
static bool can_use(const struct passwd *user, const char *node)
{
	int status;

	if (!user)
		return access(node, R_OK | W_OK) == 0;

	pid_t child = fork();

	if (!child)
		_exit(initgroups(user->pw_name, user->pw_gid) || setgid(user->pw_gid) ||
		      setuid(user->pw_uid) || access(node, R_OK | W_OK));
	return child > 0 && waitpid(child, &status, 0) == child && !status;
}

static void check_nodes(json_t *checks, const struct passwd *user, const char *pattern,
			const char *remedy_if_missing)
{
	glob_t nodes = { 0 };

	if (glob(pattern, 0, NULL, &nodes))
		check_add(checks, "permissions", VERDICT_FAILED, remedy_if_missing,
			  "there is no %s", pattern);
	for (size_t i = 0; i < nodes.gl_pathc; i++) {
		bool usable = can_use(user, nodes.gl_pathv[i]);

		check_add(checks, "permissions", usable ? VERDICT_OK : VERDICT_FAILED,
			  "install rdma-core, whose udev rules open it to all", "%s%s %s use %s",
			  user ? "the user " : "this user", user ? user->pw_name : "",
			  usable ? "can" : "cannot", nodes.gl_pathv[i]);
	}
	globfree(&nodes);
}

void check_rdma(json_t *checks, const char *service_user)
{
	const struct passwd *user = *service_user && !getuid() ? getpwnam(service_user) : NULL;
	glob_t ports = { 0 };
	struct rlimit limit;

	if (glob(DEVICES "/*/ports/*", 0, NULL, &ports)) {
		check_add(checks, "devices", VERDICT_WARNING,
			  "RoCE and InfiniBand hosts need one: load its driver, or try 'rdma link "
			  "add rxe0 type rxe netdev eth0'",
			  "there is no RDMA device, so RDMA is the embedded iWARP");
		return;
	}
	check_add(checks, "devices", VERDICT_OK, NULL, "RDMA ports: %zu", ports.gl_pathc);
	for (size_t i = 0; i < ports.gl_pathc; i++)
		check_port(checks, ports.gl_pathv[i]);
	globfree(&ports);
	check_nodes(checks, user, "/dev/infiniband/rdma_cm",
		    "modprobe rdma_ucm; give a container /dev/infiniband");
	check_nodes(checks, user, "/dev/infiniband/uverbs*",
		    "modprobe ib_uverbs; give a container /dev/infiniband");
	getrlimit(RLIMIT_MEMLOCK, &limit);
	check_add(checks, "locked memory",
		  limit.rlim_max >= COMFORTABLE_LOCKED_BYTES ? VERDICT_OK : VERDICT_WARNING,
		  "queues shrink to fit it, so raise LimitMEMLOCK= (ulimit -l) to 64 MiB or more",
		  "the limit is %s",
		  limit.rlim_max == RLIM_INFINITY ? "none" : text_size(limit.rlim_max).text);
}
