/* What targetcli saves of LIO. */
#include <ctype.h>
#include <sys/stat.h>

#include "base/text.h"
#include "import/import.h"
#include "server/config.h"

#define NAA_PREFIX "6001405"

/* Above this LIO reports a LUN in the peripheral form, and ferry by default in the flat one. */
#define SAME_LUN_MAX 255

static json_int_t number_or(const json_t *object, const char *key, json_int_t otherwise)
{
	return json_object_get(object, key) ? import_number(object, key) : otherwise;
}

static const json_t *find_store(const json_t *saved, const char *path)
{
	const json_t *store;
	char own[512];
	size_t i;

	json_array_foreach (json_object_get(saved, "storage_objects"), i, store) {
		snprintf(own, sizeof(own), "/backstores/%s/%s", import_text(store, "plugin"),
			 import_text(store, "name"));
		if (strcmp(own, path) == 0)
			return store;
	}
	return NULL;
}

/* LIO's NAA name is its prefix, and the first hexadecimal digits of the serial number. */
static void take_identity(struct import *import, json_t *volume, const json_t *store)
{
	const char *serial = import_text(store, "wwn");
	bool aliased = import_number(json_object_get(store, "attributes"), "emulate_model_alias");
	char naa[33] = NAA_PREFIX "0000000000000000000000000", product[17];

	for (size_t used = strlen(NAA_PREFIX), i = 0; serial[i] && used < sizeof(naa) - 1; i++)
		if (isxdigit((uint8_t)serial[i]))
			naa[used++] = (char)tolower((uint8_t)serial[i]);
	text_copy(product, sizeof(product),
		  aliased				 ? import_text(store, "name")
		  : *import_text(store, "plugin") == 'b' ? "IBLOCK"
		  : *import_text(store, "plugin") == 'r' ? "RAMDISK-MCP"
							 : "FILEIO");
	if (*serial)
		import_naa(import, volume, naa);
	import_set(volume, "serial", serial);
	import_set(volume, "vendor", "LIO-ORG");
	import_set(volume, "product", product);
}

static json_t *take_store(struct import *import, const json_t *store, const char *path)
{
	const char *plugin = import_text(store, "plugin"), *source = import_text(store, "dev");
	const json_t *attributes = json_object_get(store, "attributes");
	json_int_t block_size = import_number(attributes, "block_size"),
		   size = import_number(store, "size");
	bool in_memory = strcmp(plugin, "ramdisk") == 0;
	struct stat about;
	char memory[32];

	if (!in_memory && strcmp(plugin, "block") != 0 && strcmp(plugin, "fileio") != 0) {
		import_lose(import, "%s, which is not a file, a block device or a RAM disk", path);
		return NULL;
	}
	snprintf(memory, sizeof(memory), "mem:%" JSON_INTEGER_FORMAT, size);

	json_t *volume = import_volume(import, import_text(store, "name"),
				       in_memory ? memory : source, block_size ? block_size : 512);

	if (!volume)
		return NULL;
	take_identity(import, volume, store);
	if (in_memory)
		import_lose(import, "what the RAM disk %s holds", path);
	/* LIO lets a file be shorter than its disk, and longer. */
	if (!in_memory && size && stat(source, &about) == 0 && S_ISREG(about.st_mode) &&
	    about.st_size != size) {
		if (about.st_size < size)
			json_object_set_new(volume, "size", json_integer(size));
		else
			import_lose(import, "the size of %s: hosts will see all of its file", path);
	}
	/* Hosts that were told of no cache send no flushes, and do not ask again on reconnecting.
	 */
	if (!in_memory && !(import_number(store, "write_back") &&
			    number_or(attributes, "emulate_write_cache", 1)))
		import_set(volume, "write-cache", "off");
	if (import_number(store, "readonly"))
		json_object_set(volume, "read-only", json_true());
	if (import_number(attributes, "pi_prot_type"))
		import_lose(import, "the protection information of %s", path);
	if (*import_text(store, "aptpl_metadata"))
		import_lose(import, "the reservations of %s", path);
	if (json_array_size(json_object_get(store, "alua_tpgs")) > 1)
		import_lose(import, "the ALUA groups of %s: set their states with 'ferry ctl path'",
			    path);
	return volume;
}

static const char *store_at(const json_t *group, json_int_t index)
{
	const json_t *lun;
	size_t i;

	json_array_foreach (json_object_get(group, "luns"), i, lun)
		if (import_number(lun, "index") == index)
			return import_text(lun, "storage_object");
	return "";
}

/* Maps each LUN that a host sees to its store and protection. Without `acl`, for any host. */
static json_t *view_of(const json_t *group, const json_t *acl)
{
	const json_t *attributes = json_object_get(group, "attributes"), *lun;
	json_int_t protected = acl ? import_number(attributes, "prod_mode_write_protect")
				   : number_or(attributes, "demo_mode_write_protect", 1);
	json_t *view = json_object();
	char key[32];
	size_t i;

	json_array_foreach (acl ? json_object_get(acl, "mapped_luns")
				: json_object_get(group, "luns"),
			    i, lun) {
		snprintf(key, sizeof(key), "%" JSON_INTEGER_FORMAT, import_number(lun, "index"));
		json_object_set_new(
			view, key,
			json_pack("{s:I, s:s, s:b}", "lun", import_number(lun, "index"), "store",
				  store_at(group, import_number(lun, acl ? "tpg_lun" : "index")),
				  "read-only", number_or(lun, "write_protect", protected) != 0));
	}
	return view;
}

/* A host's account and view, or NULL if it can use no disk. Without `acl`, for any host. */
static json_t *host_of(struct import *import, const char *iqn, const json_t *group,
		       const json_t *acl)
{
	const json_t *account = acl ? acl : group;
	const char *who = acl ? import_text(acl, "node_wwn") : "any";
	bool has_account =
		     *import_text(account, "chap_userid") && *import_text(account, "chap_password"),
	     mutual = has_account && *import_text(account, "chap_mutual_userid");
	json_int_t required = number_or(json_object_get(acl, "attributes"), "authentication", -1);
	json_t *view = view_of(group, acl);

	if (required < 0)
		required = number_or(json_object_get(group, "attributes"), "authentication", 1);
	if (!json_object_size(view) || (required && !has_account)) {
		import_lose(import, "the host '%s' of %s, which %s", who, iqn,
			    json_object_size(view) ? "has no CHAP account and so cannot log in"
						   : "sees no LUN");
		json_decref(view);
		return NULL;
	}
	if (has_account && !required)
		import_lose(import, "that the host '%s' of %s may log in without its CHAP account",
			    who, iqn);
	if (acl)
		import_check_host(import, who, false);
	return json_pack("{s:o, s:s, s:s, s:s, s:s}", "view", view, "user",
			 has_account ? import_text(account, "chap_userid") : "", "secret",
			 has_account ? import_text(account, "chap_password") : "", "mutual-user",
			 mutual ? import_text(account, "chap_mutual_userid") : "", "mutual-secret",
			 mutual ? import_text(account, "chap_mutual_password") : "");
}

/* The hosts that can use a disk through a portal group, by name. */
static json_t *hosts_of(struct import *import, const char *iqn, const json_t *group)
{
	json_t *hosts = json_object();
	const json_t *acl;
	size_t i;

	if (import_number(json_object_get(group, "attributes"), "generate_node_acls"))
		json_object_set_new(hosts, "any", host_of(import, iqn, group, NULL));
	json_array_foreach (json_object_get(group, "node_acls"), i, acl) {
		json_t *host = host_of(import, iqn, group, acl);

		if (host)
			json_object_set_new(hosts, import_text(acl, "node_wwn"), host);
		else if (json_object_get(hosts, "any"))
			import_refuse(import, "that %s keeps out %s while it admits any other host",
				      iqn, import_text(acl, "node_wwn"));
	}
	return hosts;
}

static void admit(struct import *import, json_t *target, const char *who, const json_t *host)
{
	json_t *entry = must(*import_text(host, "user") ? json_pack("{s:s}", "host", who)
							: json_string(who));

	import_chap(import, entry, false, import_text(host, "user"), import_text(host, "secret"));
	import_chap(import, entry, true, import_text(host, "mutual-user"),
		    import_text(host, "mutual-secret"));
	import_append(target, "allow", entry);
}

/* By store, the hosts that see it, each as an entry of "visible-to". The caller frees it. */
static json_t *users_of_stores(struct import *import, const char *iqn, json_t *hosts)
{
	json_t *stores = json_object(), *host, *item;
	const char *who, *lun;

	json_object_foreach (hosts, who, host) {
		json_object_foreach (json_object_get(host, "view"), lun, item) {
			const char *path = import_text(item, "store");
			const json_t *users = json_object_get(stores, path),
				     *last = json_array_get(users, json_array_size(users) - 1);

			if (last && strcmp(import_text(last, "host"), who) == 0)
				import_lose(import,
					    "LUN %s of the host '%s' of %s, its second for %s", lun,
					    who, iqn, path);
			else
				import_append(stores, path,
					      json_pack("{s:s, s:O, s:O}", "host", who, "lun",
							json_object_get(item, "lun"), "read-only",
							json_object_get(item, "read-only")));
		}
	}
	return stores;
}

static bool same_for_all(const json_t *users, const json_t *hosts)
{
	const json_t *first = json_array_get(users, 0), *user;
	size_t i;

	json_array_foreach (users, i, user)
		if (import_number(user, "lun") != import_number(first, "lun") ||
		    import_number(user, "read-only") != import_number(first, "read-only"))
			return false;
	return json_array_size(users) == json_object_size(hosts);
}

/* Returns false if the number is taken already, or is no LUN. */
static bool take_lun(bool taken[ISCSI_LUN_MAX + 1], json_int_t lun)
{
	return lun >= 0 && lun <= ISCSI_LUN_MAX && !taken[lun] && (taken[lun] = true);
}

/* Each host has its own LUN, so the volume's only has to differ from the other volumes'. */
static void restrict_volume(struct import *import, json_t *volume, json_t *users, bool *taken)
{
	json_int_t own = import_number(json_array_get(users, 0), "lun");
	json_t *user;
	size_t i;

	for (json_int_t next = 0; !take_lun(taken, own) && next <= ISCSI_LUN_MAX; next++)
		own = next;
	json_object_set_new(volume, "lun", json_integer(own));
	json_object_set(volume, "visible-to", users);
	json_array_foreach (users, i, user) {
		if (!import_number(user, "read-only"))
			json_object_del(user, "read-only");
		if (strcmp(import_text(user, "host"), "any") == 0)
			import_refuse(
				import,
				"that hosts without an ACL get %s otherwise than some host with "
				"one: 'visible-to' names every host that sees a volume",
				import_text(volume, "source"));
	}
}

static void take_hosts(struct import *import, const json_t *saved, const char *iqn, json_t *hosts)
{
	json_t *target = import_group(import, "targets", "iqn", iqn),
	       *stores = users_of_stores(import, iqn, hosts), *users, *item;
	bool *taken = NEW_ARRAY(bool, ISCSI_LUN_MAX + 1);
	const char *key;
	size_t i;

	json_object_foreach (hosts, key, item)
		admit(import, target, key, item);
	json_object_foreach (stores, key, users) {
		if (same_for_all(users, hosts))
			take_lun(taken, import_number(json_array_get(users, 0), "lun"));
		json_array_foreach (users, i, item)
			if (import_number(item, "lun") > SAME_LUN_MAX)
				import_set(target, "lun-addressing", "peripheral");
	}
	json_object_foreach (stores, key, users) {
		json_t *volume = take_store(import, find_store(saved, key), key);

		if (!volume)
			continue;
		import_set(volume, "target", iqn);
		if (!same_for_all(users, hosts)) {
			restrict_volume(import, volume, users, taken);
			continue;
		}
		json_object_set(volume, "lun", json_object_get(json_array_get(users, 0), "lun"));
		if (import_number(json_array_get(users, 0), "read-only"))
			json_object_set(volume, "read-only", json_true());
	}
	free(taken);
	json_decref(stores);
}

static void take_portals(struct import *import, const char *iqn, const json_t *group)
{
	const json_t *portal;
	size_t i;

	json_array_foreach (json_object_get(group, "portals"), i, portal) {
		const char *address = import_text(portal, "ip_address");
		json_int_t port = import_number(portal, "port");

		import_tcp_listener(import, iqn, address, "iscsi-port", port, "iscsi");
		if (import_number(portal, "iser"))
			import_tcp_listener(import, iqn, address, "iscsi-port", port, "iser");
	}
}

/* Portal groups that give the same hosts the same disks become one target. */
static void take_target(struct import *import, const json_t *saved, const json_t *target)
{
	const char *iqn = import_text(target, "wwn");
	const json_t *group;
	json_t *taken = NULL;
	size_t i;

	json_array_foreach (json_object_get(target, "tpgs"), i, group) {
		bool reachable = number_or(group, "enable", 1) &&
				 json_array_size(json_object_get(group, "portals"));
		json_t *hosts = reachable ? hosts_of(import, iqn, group) : NULL;
		json_int_t tag = import_number(group, "tag");

		if (!json_object_size(hosts)) {
			import_lose(import, "portal group %" JSON_INTEGER_FORMAT " of %s, which %s",
				    tag, iqn,
				    reachable ? "gives no host a disk"
					      : "is disabled or has no portal");
		} else if (taken && !json_equal(hosts, taken)) {
			import_refuse(import,
				      "portal group %" JSON_INTEGER_FORMAT
				      " of %s, whose hosts or LUNs differ from another's: a target "
				      "is the same on all addresses",
				      tag, iqn);
		} else {
			take_portals(import, iqn, group);
			if (!taken)
				taken = json_incref(hosts);
		}
		json_decref(hosts);
	}
	if (taken)
		take_hosts(import, saved, iqn, taken);
	json_decref(taken);
}

void import_lio(struct import *import, const json_t *saved)
{
	const json_t *item;
	size_t i;

	json_array_foreach (json_object_get(saved, "targets"), i, item) {
		if (strcmp(import_text(item, "fabric"), "iscsi") == 0)
			take_target(import, saved, item);
		else
			import_lose(import, "the %s target %s", import_text(item, "fabric"),
				    import_text(item, "wwn"));
	}
	json_array_foreach (json_object_get(saved, "storage_objects"), i, item)
		if (*import_text(item, "dev") &&
		    !json_object_get(import->sources, import_text(item, "dev")))
			import_lose(import, "the backstore %s", import_text(item, "name"));
	json_array_foreach (json_object_get(saved, "fabric_modules"), i, item)
		if (import_number(item, "discovery_enable_auth"))
			import_lose(import, "CHAP for discovery: ferry lists a target only to "
					    "hosts that it admits");
}
