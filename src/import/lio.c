/* What targetcli saves of LIO. */
#include <ctype.h>
#include <sys/stat.h>

#include "base/text.h"
#include "import/import.h"

#define NAA_PREFIX "6001405"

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
static void take_identity(json_t *volume, const json_t *store)
{
	const char *serial = import_text(store, "wwn");
	bool aliased = import_number(json_object_get(store, "attributes"), "emulate_model_alias");
	char naa[33] = NAA_PREFIX "0000000000000000000000000", product[17];

	for (size_t used = strlen(NAA_PREFIX), i = 0; serial[i] && used < sizeof(naa) - 1; i++)
		if (isxdigit((uint8_t)serial[i]))
			naa[used++] = serial[i];
	text_copy(product, sizeof(product),
		  aliased				 ? import_text(store, "name")
		  : *import_text(store, "plugin") == 'b' ? "IBLOCK"
							 : "FILEIO");
	import_set(volume, "naa", *serial ? naa : "");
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
	take_identity(volume, store);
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

/* Maps each LUN of a portal group to the number that a host sees and whether it is read-only. */
static json_t *view_of(const json_t *group, const json_t *acl)
{
	bool protected =
		import_number(json_object_get(group, "attributes"), "demo_mode_write_protect");
	json_t *view = json_object();
	const json_t *lun;
	char key[32];
	size_t i;

	json_array_foreach (acl ? json_object_get(acl, "mapped_luns")
				: json_object_get(group, "luns"),
			    i, lun) {
		snprintf(key, sizeof(key), "%" JSON_INTEGER_FORMAT,
			 import_number(lun, acl ? "tpg_lun" : "index"));
		json_object_set_new(
			view, key,
			json_pack("{s:I, s:b}", "lun", import_number(lun, "index"), "read-only",
				  acl ? import_number(lun, "write_protect") != 0 : protected));
	}
	return view;
}

/* `account` is NULL if the group does not authenticate. */
static void admit(struct import *import, json_t *target, const char *who, const json_t *account)
{
	if (account && !*import_text(account, "chap_userid")) {
		import_lose(import,
			    "the host '%s' of %s, which has no CHAP account and so cannot log in",
			    who, import_text(target, "iqn"));
		return;
	}

	json_t *entry = must(json_pack(account ? "{s:s}" : "s", account ? "host" : who, who));

	import_chap(import, entry, false, import_text(account, "chap_userid"),
		    import_text(account, "chap_password"));
	import_chap(import, entry, true, import_text(account, "chap_mutual_userid"),
		    import_text(account, "chap_mutual_password"));
	import_append(target, "allow", entry);
}

static void take_group(struct import *import, const json_t *saved, const char *iqn,
		       const json_t *group)
{
	const json_t *attributes = json_object_get(group, "attributes"),
		     *acls = json_object_get(group, "node_acls"), *item;
	bool open = import_number(attributes, "generate_node_acls"),
	     authenticates = import_number(attributes, "authentication");
	json_t *target = import_group(import, "targets", "iqn", iqn),
	       *view = view_of(group, open ? NULL : json_array_get(acls, 0));
	char key[32];
	size_t i;

	if (open)
		admit(import, target, "any", authenticates ? group : NULL);
	json_array_foreach (acls, i, item) {
		json_t *own = view_of(group, item);

		if (json_equal(own, view))
			admit(import, target, import_text(item, "node_wwn"),
			      authenticates ? item : NULL);
		else
			import_lose(
				import,
				"the entry for %s in %s: all hosts of a target see the same LUNs",
				import_text(item, "node_wwn"), iqn);
		json_decref(own);
	}
	json_array_foreach (json_object_get(group, "luns"), i, item) {
		const char *path = import_text(item, "storage_object");

		snprintf(key, sizeof(key), "%" JSON_INTEGER_FORMAT, import_number(item, "index"));

		const json_t *seen = json_object_get(view, key);
		json_t *volume = seen ? take_store(import, find_store(saved, path), path) : NULL;

		if (!seen)
			import_lose(import,
				    "%s, which the hosts of %s that are carried over do not see",
				    path, iqn);
		if (!volume)
			continue;
		import_set(volume, "target", iqn);
		json_object_set(volume, "lun", json_object_get(seen, "lun"));
		if (import_number(seen, "read-only"))
			json_object_set(volume, "read-only", json_true());
	}
	json_decref(view);
}

static void take_target(struct import *import, const json_t *saved, const json_t *target)
{
	const char *iqn = import_text(target, "wwn");
	const json_t *group, *portal;
	bool taken = false;
	size_t i, j;

	json_array_foreach (json_object_get(target, "tpgs"), i, group) {
		if (!import_number(group, "enable")) {
			import_lose(import, "a disabled portal group of %s", iqn);
			continue;
		}
		json_array_foreach (json_object_get(group, "portals"), j, portal) {
			import_listener(import, import_text(portal, "ip_address"), "iscsi-port",
					import_number(portal, "port"), "iscsi");
			if (import_number(portal, "iser"))
				import_append(import->config, "protocols", json_string("iser"));
		}
		if (taken)
			import_lose(import,
				    "the LUNs and hosts of a further portal group of %s: its "
				    "addresses have those of the first",
				    iqn);
		else
			take_group(import, saved, iqn, group);
		taken = true;
	}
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
	if (json_array_size(json_object_get(import->config, "listen")) > 1 &&
	    json_array_size(json_object_get(import->config, "targets")) > 1)
		import_lose(import, "which target is on which address: ferry offers each on all");
}
