/* What nvmetcli saves of Linux's NVMe target. */
#include <sys/stat.h>
#include <sys/statfs.h>

#include "import/import.h"

#define ZFS_MAGIC 0x2fc12fc1

/*
 * nvmet saves no block size. It uses a device's own, or that of a file's inode up to 4096 bytes.
 * An inode has its file system's, except on ZFS, which reports its record size and uses 512.
 */
static json_int_t block_size_of(struct import *import, const char *source)
{
	json_int_t of_device = import_device_block_size(source);
	struct statfs system;
	struct stat about;

	if (of_device)
		return of_device;
	if (stat(source, &about) == 0 && !S_ISBLK(about.st_mode) && statfs(source, &system) == 0)
		return system.f_type == ZFS_MAGIC ? 512 : MIN(system.f_bsize, 4096);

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

/* nvmetcli saves the attribute dhchap_key as "key" in "dhchap". Other tools keep its name. */
static const char *key_of(const json_t *host, const char *attribute)
{
	const char *key =
		import_text(json_object_get(host, "dhchap"), attribute + strlen("dhchap_"));

	return *key ? key : import_text(host, attribute);
}

static json_t *host_entry(struct import *import, const json_t *saved, const char *nqn)
{
	const json_t *host;
	size_t i;

	import_check_host(import, nqn, true);
	json_array_foreach (json_object_get(saved, "hosts"), i, host) {
		if (strcmp(import_text(host, "nqn"), nqn) != 0 || !*key_of(host, "dhchap_key"))
			continue;

		json_t *entry = must(json_pack("{s:s}", "host", nqn));

		import_secret(import, entry, "dhchap-key-file", key_of(host, "dhchap_key"));
		import_secret(import, entry, "mutual-dhchap-key-file",
			      key_of(host, "dhchap_ctrl_key"));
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

static void take_port(struct import *import, const json_t *port)
{
	const json_t *address = json_object_get(port, "addr"), *item;
	const char *type = import_text(address, "trtype"), *host = import_text(address, "traddr");
	size_t i;

	if (strcmp(type, "tcp") != 0 && strcmp(type, "rdma") != 0) {
		import_lose(import, "a port of the type '%s'", type);
		return;
	}
	if (strcmp(import_text(address, "treq"), "required") == 0) {
		import_lose(import,
			    "the port on %s, which requires TLS: add it with a tls-key-file", host);
		return;
	}
	if (json_array_size(json_object_get(port, "referrals")))
		import_lose(import, "the referrals of the port on %s", host);
	json_array_foreach (json_object_get(port, "ana_groups"), i, item)
		if (strcmp(import_text(json_object_get(item, "ana"), "state"), "optimized") != 0)
			import_lose(import, "an ANA state on %s: set it with 'ferry ctl path'",
				    host);
	json_array_foreach (json_object_get(port, "subsystems"), i, item)
		if (json_is_string(item))
			(*type == 't' ? import_tcp_listener : import_listener)(
				import, json_string_value(item), host, "nvme-port",
				import_number(address, "trsvcid"),
				*type == 't' ? "nvme-tcp" : "nvme-rdma");
}

void import_nvmet(struct import *import, const json_t *saved)
{
	const json_t *item;
	size_t i;

	json_array_foreach (json_object_get(saved, "ports"), i, item)
		take_port(import, item);
	json_array_foreach (json_object_get(saved, "subsystems"), i, item) {
		const char *nqn = import_text(item, "nqn");

		if (!json_object_get(import->portals, nqn))
			import_lose(import, "the subsystem '%s', which is on no port", nqn);
		else
			take_subsystem(import, saved, item);
	}
	if (json_array_size(json_object_get(saved, "hosts")) && !json_object_size(import->secrets))
		import_lose(import, "any DH-HMAC-CHAP keys, since the file has none: add a "
				    "dhchap-key-file for each host that had one");
}
