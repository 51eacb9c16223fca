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
#define CM_SETTINGS "/sys/kernel/config/rdma_cm"
#define GIDS_MAX 256
#define MANY_QUEUES 1000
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

/* The connection manager prefers version 2, unless it has been told otherwise. */
static void check_roce_version(json_t *checks, const char *name, const bool offered[2])
{
	struct fact chosen = fact(CM_SETTINGS "/%s/default_roce_mode", name);
	bool v2 = *chosen.text ? strstr(chosen.text, "v2") != NULL : offered[1];

	check_add(checks, "roce", v2 ? VERDICT_OK : VERDICT_WARNING,
		  "version 1 crosses no router and has no DSCP, and every host has to use it too",
		  "%s uses version %d%s", name, 1 + v2,
		  offered[!v2] ? v2 ? ", and has version 1 too" : ", and has version 2 too" : "");
}

static void check_roce(json_t *checks, const char *port, const char *name, unsigned rdma_mtu)
{
	struct fact interface = fact("%s/gid_attrs/ndevs/0", port);
	long mtu = strtol(fact("/sys/class/net/%s/mtu", interface.text).text, NULL, 10);
	bool offered[2] = { false, false };
	int routable = 0;

	for (int i = 0; i < GIDS_MAX; i++) {
		struct fact gid = fact("%s/gids/%d", port, i);

		if (!gid.text[strspn(gid.text, "0:")])
			continue;
		routable += strncmp(gid.text, "fe80", 4) != 0;
		offered[strstr(fact("%s/gid_attrs/types/%d", port, i).text, "v2") != NULL] = true;
	}
	if (offered[0] || offered[1])
		check_roce_version(checks, name, offered);
	check_add(checks, "gids", routable ? VERDICT_OK : VERDICT_WARNING,
		  "give its network interface an IP address", "%s has %d for IP addresses, on %s",
		  name, routable, interface.text);
	check_add(checks, "mtu", mtu >= ROCE_LARGEST_PACKET_BYTES ? VERDICT_OK : VERDICT_WARNING,
		  "RoCE is faster with 4200 or more, if every host and switch has the same",
		  "%s has %ld, and RDMA on %s has %u", interface.text, mtu, name, rdma_mtu);
}

bool rdma_device_is_iwarp(const char *device)
{
	return strstr(fact(DEVICES "/%s/node_type", device).text, "RNIC");
}

static void check_port(json_t *checks, const char *port)
{
	const char *name = port + sizeof(DEVICES);
	struct fact state = fact("%s/state", port), layer = fact("%s/link_layer", port);
	bool is_infiniband = strcmp(layer.text, "InfiniBand") == 0;
	struct fabric_port place = { .number =
					     (unsigned)strtoul(strrchr(port, '/') + 1, NULL, 10) };

	snprintf(place.device, sizeof(place.device), "%.*s", (int)strcspn(name, "/"), name);

	check_add(checks, "link", strstr(state.text, "ACTIVE") ? VERDICT_OK : VERDICT_FAILED,
		  is_infiniband ? "check the cable, and that a subnet manager runs"
				: "check the cable, and set its network interface up",
		  "%s is %s, on %s at %s", name, state.text + strspn(state.text, "0123456789: "),
		  layer.text, fact("%s/rate", port).text);
	if (rdma_device_is_iwarp(place.device))
		check_add(checks, "iwarp", VERDICT_OK, NULL,
			  "%s takes real TCP ports, so it needs --fabric verbs or a "
			  "--nvme-verbs-port",
			  name);
	if (is_infiniband || rdma_device_is_iwarp(place.device))
		check_add(checks, "mtu", VERDICT_OK, NULL, "RDMA on %s has %u", name,
			  fabric_port_mtu(&place));
	else
		check_roce(checks, port, name, fabric_port_mtu(&place));
}

static void check_profile(json_t *checks, const struct device_profile *device)
{
	struct fact firmware = fact(DEVICES "/%s/fw_ver", device->name);

	if (device->error) {
		check_add(checks, "profile", VERDICT_FAILED,
			  "see the permissions and the locked memory below", "cannot open %s: %s",
			  device->name, strerror(-device->error));
		return;
	}
	check_add(checks, "profile", VERDICT_OK, NULL, "%s: firmware %s, %s; %s", device->name,
		  *firmware.text ? firmware.text : "unknown", device->text,
		  device->posted ? "the probe moved data"
				 : "the probe only asked, as it does on iWARP or with no port up");
	check_add(checks, "locked memory", VERDICT_OK, NULL,
		  "on %s an NVMe queue of 128 entries pins %s, so %d need a limit of %s, half of "
		  "which goes to transfer pools",
		  device->name, text_size(device->queue_bytes).text, MANY_QUEUES,
		  text_size(MANY_QUEUES * device->queue_limit_bytes).text);
}

static void check_profiles(json_t *checks, const struct fabric_port *only)
{
	struct device_profile *devices;
	size_t count = device_profiles(&devices);

	if (!count)
		check_add(checks, "profile", VERDICT_FAILED,
			  "install rdma-core's providers (ibverbs-providers), and see the "
			  "permissions below",
			  "rdma-core can use none of the devices");
	for (size_t i = 0; i < count; i++)
		if (!only || strcmp(devices[i].name, only->device) == 0)
			check_profile(checks, &devices[i]);
	free(devices);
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

void check_rdma(json_t *checks, const char *service_user, const struct fabric_port *only)
{
	const struct passwd *user = *service_user && !getuid() ? getpwnam(service_user) : NULL;
	char pattern[PATH_MAX] = DEVICES "/*/ports/*";
	glob_t ports = { 0 };
	struct rlimit limit;

	if (only)
		snprintf(pattern, sizeof(pattern), DEVICES "/%s/ports/%u", only->device,
			 only->number);
	if (glob(pattern, 0, NULL, &ports)) {
		check_add(checks, "devices", VERDICT_WARNING,
			  "RoCE and InfiniBand hosts need one: load its driver, or try 'rdma link "
			  "add rxe0 type rxe netdev eth0'",
			  "there is no RDMA device, so RDMA is the embedded iWARP");
		return;
	}
	if (!only)
		check_add(checks, "devices", VERDICT_OK, NULL, "RDMA ports: %zu", ports.gl_pathc);
	for (size_t i = 0; i < ports.gl_pathc; i++)
		check_port(checks, ports.gl_pathv[i]);
	globfree(&ports);
	check_profiles(checks, only);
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
