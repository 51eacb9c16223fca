/* What nvmetcli saves of Linux's NVMe target. */
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "base/files.h"
#include "import/import.h"

/* nvmet saves no block size. It uses a device's own, or a file system's up to 4096 bytes. */
static json_int_t block_size_of(struct import *import, const char *source)
{
	struct stat about;
	char path[96], size[16];

	if (stat(source, &about) == 0 && !S_ISBLK(about.st_mode))
		return MIN(about.st_blksize, 4096);
	for (int parent = 0; parent < 2 && stat(source, &about) == 0; parent++) {
		snprintf(path, sizeof(path), "/sys/dev/block/%u:%u/%squeue/logical_block_size",
			 major(about.st_rdev), minor(about.st_rdev), parent ? "../" : "");
		if (file_read_line(path, size, sizeof(size)))
			return strtol(size, NULL, 10);
	}

	int guess = strncmp(source, "/dev/", 5) == 0 ? 512 : 4096;

	import_lose(
		import,
		"the block size of %s, which is not on this machine: %d is a guess, so check it",
		source, guess);
	return guess;
}

static void take_namespace(struct import *import, const char *nqn, const json_t *namespace)
{
	const json_t *device = json_object_get(namespace, "device");
	const char *source = import_text(device, "path"), *nguid = import_text(device, "nguid");

	if (!import_number(namespace, "enable")) {
		import_lose(import, "the disabled namespace %s of %s", source, nqn);
		return;
	}

	json_t *volume = import_volume(import, "", source, block_size_of(import, source));

	if (!volume)
		return;
	import_set(volume, "subsystem", nqn);
	json_object_set_new(volume, "nsid", json_integer(import_number(namespace, "nsid")));
	import_set(volume, "uuid", import_text(device, "uuid"));
	import_set(volume, "nguid", nguid[strspn(nguid, "0-")] ? nguid : "none");
	if (!*import_text(device, "uuid"))
		import_lose(
			import,
			"the UUID of %s, which the file does not have: hosts will see a new disk",
			source);
}

static json_t *host_entry(struct import *import, const json_t *saved, const char *nqn)
{
	const json_t *host;
	size_t i;

	json_array_foreach (json_object_get(saved, "hosts"), i, host) {
		if (strcmp(import_text(host, "nqn"), nqn) != 0 || !*import_text(host, "dhchap_key"))
			continue;

		json_t *entry = must(json_pack("{s:s}", "host", nqn));

		import_secret(import, entry, "dhchap-key-file", import_text(host, "dhchap_key"));
		import_secret(import, entry, "mutual-dhchap-key-file",
			      import_text(host, "dhchap_ctrl_key"));
		return entry;
	}
	return json_string(nqn);
}

static void take_subsystem(struct import *import, const json_t *saved, const json_t *subsystem)
{
	const char *nqn = import_text(subsystem, "nqn");
	const json_t *attributes = json_object_get(subsystem, "attr"), *item;
	json_t *group = import_group(import, "subsystems", "nqn", nqn);
	size_t i;

	import_set(group, "serial", import_text(attributes, "serial"));
	import_set(group, "model",
		   *import_text(attributes, "model") ? import_text(attributes, "model") : "Linux");
	if (import_number(attributes, "allow_any_host"))
		import_append(group, "allow", json_string("any"));
	json_array_foreach (json_object_get(subsystem, "allowed_hosts"), i, item)
		if (json_is_string(item))
			import_append(group, "allow",
				      host_entry(import, saved, json_string_value(item)));
	if (import_number(attributes, "pi_enable"))
		import_lose(import, "the protection information of %s", nqn);
	if (json_array_size(json_object_get(subsystem, "passthru")))
		import_lose(import, "the passthrough settings of %s", nqn);
	json_array_foreach (json_object_get(subsystem, "namespaces"), i, item)
		take_namespace(import, nqn, item);
}

/* Counts, for each subsystem, the ports that have it. */
static bool take_port(struct import *import, const json_t *port, json_t *counts)
{
	const json_t *address = json_object_get(port, "addr"), *item;
	const char *type = import_text(address, "trtype"), *host = import_text(address, "traddr");
	size_t i;

	if (strcmp(type, "tcp") != 0 && strcmp(type, "rdma") != 0) {
		import_lose(import, "a port of the type '%s'", type);
		return false;
	}
	if (strcmp(import_text(address, "treq"), "required") == 0) {
		import_lose(import,
			    "the port on %s, which requires TLS: add it with a tls-key-file", host);
		return false;
	}
	import_listener(import, host, "nvme-port", import_number(address, "trsvcid"),
			*type == 't' ? "nvme-tcp" : "nvme-rdma");
	if (json_array_size(json_object_get(port, "referrals")))
		import_lose(import, "the referrals of the port on %s", host);
	json_array_foreach (json_object_get(port, "ana_groups"), i, item)
		if (strcmp(import_text(json_object_get(item, "ana"), "state"), "optimized") != 0)
			import_lose(import, "an ANA state on %s: set it with 'ferry ctl path'",
				    host);
	json_array_foreach (json_object_get(port, "subsystems"), i, item)
		if (json_is_string(item))
			json_object_set_new(
				counts, json_string_value(item),
				json_integer(import_number(counts, json_string_value(item)) + 1));
	return true;
}

void import_nvmet(struct import *import, const json_t *saved)
{
	json_t *counts = json_object();
	json_int_t port_count = 0;
	const json_t *item;
	size_t i;

	json_array_foreach (json_object_get(saved, "ports"), i, item)
		port_count += take_port(import, item, counts);
	json_array_foreach (json_object_get(saved, "subsystems"), i, item) {
		const char *nqn = import_text(item, "nqn");
		json_int_t count = import_number(counts, nqn);

		if (!count || strncmp(nqn, "nqn.", 4) != 0) {
			import_lose(import, "the subsystem '%s', %s", nqn,
				    count ? "whose name is no NQN" : "which is on no port");
			continue;
		}
		if (count < port_count)
			import_lose(import, "that %s is on only some ports: ferry offers it on all",
				    nqn);
		take_subsystem(import, saved, item);
	}
	if (json_array_size(json_object_get(saved, "hosts")) && !json_object_size(import->secrets))
		import_lose(import, "any DH-HMAC-CHAP keys, since the file has none: add a "
				    "dhchap-key-file for each host that had one");
	json_decref(counts);
}
