#include "server/settings.h"

#include "base/files.h"
#include "base/text.h"
#include "server/labels.h"
#include "server/names.h"
#include "volume/pool_storage.h"

#define THREADS_MAX 1024
#define OF_SERVER (AS_FLAG | AT_TOP)
#define OF_VOLUME (AS_FLAG | IN_VOLUME)
#define OF_LIST (OF_SERVER | IN_VOLUME | IN_SUBSYSTEM | IN_TARGET)

#define TAKER(name)                                                                        \
	static int name(const struct setting_target *target, int which, const char *value, \
			struct error *err)
#define FIXED(field) offsetof(struct fixed_config, field)
#define IN_SPEC(field) offsetof(struct volume_spec, field)
/* A field's place and size, in one number. */
#define FIELD(type, field) (offsetof(type, field) << 8 | sizeof(((type *)0)->field))

static int take_int(void *base, int offset, const char *text, uint64_t low, uint64_t high,
		    struct error *err)
{
	uint64_t value = 0;
	int code = text_parse_number(text, low, high, &value, err);

	*(int *)((char *)base + offset) = (int)value;
	return code;
}

TAKER(take_source)
{
	char source[PATH_MAX];

	if (!file_clean_path(source, sizeof(source), value))
		return error_set(err, -EINVAL, "it is empty, or too long");
	free((char *)target->volume->config.source);
	target->volume->config.source = must(strdup(source));
	return 0;
}

TAKER(take_name)
{
	if (strlen(value) >= VOLUME_NAME_BYTES)
		return error_set(err, -EINVAL,
				 "it has %zu bytes, and a name can have %d; shorten it",
				 strlen(value), VOLUME_NAME_BYTES - 1);
	spec_set_name(target->volume, value, strlen(value));
	return *target->volume->config.name
		       ? 0
		       : error_set(err, -EINVAL, "'%s' has no letter and no digit", value);
}

TAKER(take_allow)
{
	if (!*target->access)
		*target->access = access_create();
	return access_add(*target->access, value, NULL, err);
}

TAKER(take_visible_to)
{
	if (!target->volume->visibility)
		target->volume->visibility = visibility_create();
	return visibility_add(target->volume->visibility, value, VISIBLE_OWN_NUMBER, false, err);
}

TAKER(take_visible_lun)
{
	return take_int(&target->visible->lun, 0, value, 0, ISCSI_LUN_MAX, err);
}

TAKER(take_visible_read_only)
{
	return text_parse_switch(value, &target->visible->read_only, err);
}

TAKER(take_host)
{
	return text_trim(target->host, SERVICE_NAME_BYTES, value)
		       ? 0
		       : error_set(err, -EINVAL, "it is too long");
}

TAKER(take_credential)
{
	if (!*target->credentials)
		*target->credentials = NEW(struct credentials);
	return credentials_set(*target->credentials, (enum credential)which, value, err);
}

TAKER(take_listen)
{
	return config_add_address(target->config, value, err);
}

static int parse_export_name(char *out, enum service service, const char *value, struct error *err)
{
	if (services[service].parse_name(out, value, err))
		return err->code;
	return strcmp(out, NVME_DISCOVERY_NQN) != 0
		       ? 0
		       : error_set(err, -EINVAL, "%s is discovery's own NQN; choose another", out);
}

TAKER(take_own_name)
{
	struct mapping_spec *mapping = target->group ? NULL : &target->volume->mappings[which];

	if (mapping && *mapping->name)
		return error_set(err, -EINVAL, "%s or %s has been given already",
				 services[which].name_key, services[which].group_key);

	char *name = mapping ? mapping->name : target->group->name;

	if (which == SERVICE_NVME && target->plain_names && (!mapping || mapping->grouped) &&
	    nvme_is_plain_name(value)) {
		text_copy(name, SERVICE_NAME_BYTES, value);
		return 0;
	}
	return parse_export_name(name, which, value, err);
}

TAKER(take_group_name)
{
	target->volume->mappings[which].grouped = true;
	return take_own_name(target, which, value, err);
}

TAKER(take_number)
{
	uint64_t first = (uint64_t)services[which].first_number;

	return take_int(&target->volume->mappings[which].given_number, 0, value, first,
			(uint64_t)services[which].last_number, err);
}

TAKER(take_lun_addressing)
{
	int choice = text_choice(value, (const char *[]){ "flat", "peripheral" }, 2);

	target->group->identity.peripheral_luns = choice == 1;
	return choice < 0 ? error_set(err, -EINVAL, "'%s' is not flat or peripheral", value) : 0;
}

TAKER(take_size)
{
	uint64_t *bytes = (uint64_t *)((char *)target->volume + which);

	if (text_parse_size(value, bytes, err))
		return err->code;
	return *bytes || which != IN_SPEC(config.create_bytes)
		       ? 0
		       : error_set(err, -EINVAL, "a disk needs at least one block");
}

TAKER(take_iops)
{
	return text_parse_number(value, 0, UINT32_MAX, &target->volume->iops_limit, err);
}

TAKER(take_read_only)
{
	return text_parse_switch(value, &target->volume->config.read_only, err);
}

TAKER(take_removable)
{
	return text_parse_switch(value, &target->volume->removable, err);
}

TAKER(take_write_cache)
{
	bool on;
	int code = text_parse_switch(value, &on, err);

	target->volume->config.write_through = !on;
	return code;
}

TAKER(take_format)
{
	if (text_choice(value, (const char *[]){ "raw" }, 1) < 0)
		return error_set(err, -EINVAL,
				 "'%s' is not raw, the only format that ferry serves; "
				 "convert the image with 'qemu-img convert -O raw'",
				 value);
	target->volume->config.raw = true;
	return 0;
}

TAKER(take_block_size)
{
	uint64_t bytes;

	if (text_parse_size(value, &bytes, err) || (bytes != 512 && bytes != 4096))
		return error_set(err, -EINVAL, "'%s' is not 512 or 4096", value);
	target->volume->config.block_size = target->volume->disk.block_size = (uint32_t)bytes;
	target->volume->config.insists_on_block_size = true;
	return 0;
}

TAKER(take_protection)
{
	int type, code = take_int(&type, 0, value, 1, 3, err);

	target->volume->config.protection = (uint8_t)type;
	return code;
}

TAKER(take_adopt)
{
	char uuid[UUID_STR_LEN];
	uint8_t *adopt = target->volume->config.adopt;

	if (!text_trim(uuid, sizeof(uuid), value) || uuid_parse(uuid, adopt) || uuid_is_null(adopt))
		return error_set(err, -EINVAL, "'%s' is not a UUID as 'ferry info' shows one",
				 value);
	return 0;
}

static void *identity_field(const struct setting_target *target, int which)
{
	memset((char *)&target->volume->identity_mask + (which >> 8), 0xff, (size_t)which & 0xff);
	return (char *)&target->volume->identity + (which >> 8);
}

TAKER(take_digits)
{
	uint8_t *field = identity_field(target, which);
	size_t size = (size_t)which & 0xff;
	bool is_naa = which == FIELD(struct identity, naa),
	     needed = is_naa || which == FIELD(struct identity, uuid);
	char text[64];

	if (!needed && text_choice(value, (const char *[]){ "none" }, 1) == 0)
		return 0;
	if (!text_trim(text, sizeof(text), value) || !text_parse_hex(field, size, text) ||
	    (needed && all_zero(field, size)) || (is_naa && *field >> 4 != 6))
		return error_set(err, -EINVAL, "'%s' is not %zu hexadecimal digits%s", value,
				 2 * size, is_naa ? " that begin with 6" : "");
	return 0;
}

static int take_ascii(char *field, size_t size, const char *value, struct error *err)
{
	bool plain = *value && strlen(value) < size;

	for (const char *at = value; *at; at++)
		plain &= *at >= ' ' && *at <= '~';
	if (!plain)
		return error_set(err, -EINVAL, "'%s' is not 1 to %zu characters of plain ASCII",
				 value, size - 1);
	text_copy(field, size, value);
	return 0;
}

TAKER(take_identity_text)
{
	return take_ascii(identity_field(target, which), (size_t)which & 0xff, value, err);
}

TAKER(take_export_text)
{
	return take_ascii((char *)&target->group->identity + (which >> 8), (size_t)which & 0xff,
			  value, err);
}

static bool enable_protocol(struct fixed_config *fixed, const char *name)
{
	for (int i = 0; i < SERVICE_COUNT; i++) {
		int carrier =
			text_choice(name, services[i].protocols, ARRAY_SIZE(services[i].protocols));

		if (carrier >= 0)
			return fixed->services[i].carried[carrier] = true;
	}
	return false;
}

TAKER(take_protocols)
{
	struct fixed_config *fixed = &target->config->fixed;
	char copy[256], *rest = copy, *name;
	bool any = false;

	for (int i = 0; i < SERVICE_COUNT; i++)
		memset(fixed->services[i].carried, 0, sizeof(fixed->services[i].carried));
	text_copy(copy, sizeof(copy), value);
	while ((name = strsep(&rest, ", \t\r\n"))) {
		if (*name && !enable_protocol(fixed, name))
			return error_set(err, -EINVAL,
					 "'%s' is no protocol; choose from nvme-rdma, nvme-tcp, "
					 "iser, iscsi and rnbd",
					 name);
		any |= *name != '\0';
	}
	return any ? 0 : error_set(err, -EINVAL, "the list is empty; try nvme-rdma,nvme-tcp");
}

TAKER(take_fabric)
{
	return fabric_parse_mode(value, &target->config->fixed.fabric.mode, err);
}

TAKER(take_crc)
{
	return text_parse_switch(value, &target->config->fixed.fabric.crc, err);
}

TAKER(take_tos)
{
	return socket_options_set_tos(&target->config->fixed.fabric.socket, value, err);
}

TAKER(take_advertise)
{
	return advertised_add(&target->config->fixed.advertised, value, err);
}

TAKER(take_srq)
{
	return take_int(&target->config->fixed, FIXED(fabric.shared_receives), value,
			NVME_ADMIN_ENTRIES, UINT16_MAX, err);
}

TAKER(take_port)
{
	return take_int(&target->config->fixed.services[which].port, 0, value, 0, UINT16_MAX, err);
}

TAKER(take_verbs_port)
{
	return take_int(&target->config->fixed.services[which].verbs_port, 0, value, 1, UINT16_MAX,
			err);
}

TAKER(take_discovery_port)
{
	target->config->fixed.discovery_port = PORT_NONE;
	return text_choice(value, (const char *[]){ "none", "off" }, 2) >= 0
		       ? 0
		       : take_int(&target->config->fixed, FIXED(discovery_port), value, 0,
				  UINT16_MAX, err);
}

TAKER(take_rtrs_depth)
{
	return take_int(&target->config->fixed, FIXED(rtrs_depth), value, 2, RTRS_DEPTH_MAX, err);
}

TAKER(take_threads)
{
	return take_int(&target->config->fixed, FIXED(threads), value, 1, THREADS_MAX, err);
}

TAKER(take_connections)
{
	return take_int(&target->config->fixed, FIXED(max_connections), value, 1, INT32_MAX, err);
}

/* An HTTP server's address. */
TAKER(take_endpoint)
{
	struct address *address = (struct address *)((char *)&target->config->fixed + which);
	char text[128], *colon = text_trim(text, sizeof(text), value) ? strrchr(text, ':') : NULL;
	uint64_t port;

	if (colon)
		*colon = '\0';
	if (!colon ||
	    !address_parse(address,
			   !*text || strcasecmp(text, "localhost") == 0 ? "127.0.0.1" : text) ||
	    text_parse_number(colon + 1, 0, UINT16_MAX, &port, err))
		return error_set(err, -EINVAL, "'%s' is not ADDR:PORT, like 127.0.0.1:%d", value,
				 which == FIXED(api) ? 8443 : 9420);
	address_set_port(address, (uint16_t)port);
	return 0;
}

TAKER(take_api_secret)
{
	target->config->fixed.api_has_tls |= which == API_CERTIFICATE;
	return api_secrets_read(&target->config->api, (enum api_secret)which, value, err);
}

TAKER(take_mdns)
{
	return text_parse_switch(value, &target->config->mdns, err);
}

TAKER(take_pool_name)
{
	char *name = target->pool ? target->pool->name : target->volume->pool;

	name_make(name, value, strlen(value));
	if (strchr(value, '/') || strlen(value) >= VOLUME_NAME_BYTES || !*name)
		return error_set(err, -EINVAL,
				 "'%.200s' is not a pool's name: that has letters or digits, no /, "
				 "and up to %d bytes",
				 value, VOLUME_NAME_BYTES - 1);
	return 0;
}

TAKER(take_pool_path)
{
	char text[PATH_MAX], location[PATH_MAX];

	if (!file_clean_path(text, sizeof(text), value))
		return error_set(err, -EINVAL, "it is empty, or too long");
	if (pool_storage_parse(location, text, err))
		return err->code;
	target->pool->location = must(strdup(location));
	return 0;
}

TAKER(take_quota)
{
	if (text_parse_size(value, &target->pool->quota_bytes, err))
		return err->code;
	return target->pool->quota_bytes ? 0
					 : error_set(err, -EINVAL, "for no quota, leave it out");
}

TAKER(take_label)
{
	return labels_add(&target->volume->labels, value, err);
}

TAKER(take_cloned_from)
{
	if (!text_is_clean(value))
		return error_set(err, -EINVAL, "it is not text");
	target->volume->cloned_from = must(strdup(value));
	return 0;
}

TAKER(take_gateway)
{
	char *name = memset(target->config->fixed.gateway, 0, SERVER_NAME_BYTES);

	name_make_ascii(name, value, strlen(value));
	return *name ? 0
		     : error_set(err, -EINVAL, "'%s' has no letter from a to z, and no digit",
				 value);
}

TAKER(take_state_dir)
{
	char *path = memset(target->config->fixed.state_dir, 0, PATH_MAX);

	return file_clean_path(path, PATH_MAX, value)
		       ? 0
		       : error_set(err, -EINVAL, "'%s' is not a folder's path", value);
}

#define CREDENTIAL(name, value, is_file, help) \
	{ name, value, help, OF_LIST | IN_HOST | (is_file)*IS_PATH, take_credential, 0 },

const struct setting settings[] = {
	[SETTING_SOURCE] = { "source", "SOURCE", NULL, IN_VOLUME | IS_PATH | MAY_HAVE_SCHEME,
			     take_source, 0 },
	[SETTING_NAME] = { "name", "NAME", NULL, IN_VOLUME, take_name, 0 },
	[SETTING_ALLOW] = { "allow", "WHO",
			    "any, an address, a network, an NQN or an IQN; repeatable",
			    OF_LIST | IS_LIST, take_allow, 0 },
	[SETTING_VISIBLE_TO] = { "visible-to", "HOST",
				 "show it only to this NQN or IQN; repeatable", IN_VOLUME | IS_LIST,
				 take_visible_to, 0 },
	CREDENTIALS(CREDENTIAL){ "host", "WHO", NULL, IN_HOST | IN_VISIBLE_HOST, take_host, 0 },
	{ "lun", "N", NULL, IN_VISIBLE_HOST, take_visible_lun, 0 },
	{ "read-only", NULL, NULL, IN_VISIBLE_HOST, take_visible_read_only, 0 },
	{ "listen", "ADDR", "IPv4, IPv6 or '*'; repeatable (default: loopback)",
	  OF_SERVER | IS_LIST, take_listen, 0 },
	{ "nqn", "NQN", "name the one volume's subsystem", OF_VOLUME | IN_SUBSYSTEM, take_own_name,
	  SERVICE_NVME },
	{ "subsystem", "NQN", "make volumes namespaces 1, 2, ... of one subsystem", OF_VOLUME,
	  take_group_name, SERVICE_NVME },
	{ "nsid", "N", "its number there", IN_VOLUME, take_number, SERVICE_NVME },
	{ "iqn", "IQN", "name the one volume's target", OF_VOLUME | IN_TARGET, take_own_name,
	  SERVICE_ISCSI },
	{ "target", "IQN", "make volumes LUNs 0, 1, ... of one target", OF_VOLUME, take_group_name,
	  SERVICE_ISCSI },
	{ "lun", "N", "its number there", IN_VOLUME, take_number, SERVICE_ISCSI },
	{ "lun-addressing", "flat|peripheral", NULL, IN_TARGET, take_lun_addressing, 0 },
	{ "size", "SIZE", "create a missing file, sparse", OF_VOLUME, take_size,
	  IN_SPEC(config.create_bytes) },
	{ "format", "raw", "serve even what looks like qcow2, VMDK or VHDX", OF_VOLUME, take_format,
	  0 },
	{ "read-only", NULL, "refuse every change", OF_VOLUME, take_read_only, 0 },
	{ "removable", NULL, "let SCSI hosts eject and load it", OF_VOLUME, take_removable, 0 },
	{ "write-cache", "on|off", "off makes every write durable (default: on)", OF_VOLUME,
	  take_write_cache, 0 },
	{ "block-size", "512|4096", "(default: as it was last served, or 512)", OF_VOLUME,
	  take_block_size, 0 },
	{ "protection", "1|2|3", "keep T10 PI of this type, and check each read", OF_VOLUME,
	  take_protection, 0 },
	{ "iops-limit", "N", "reads and writes a second, of each volume", OF_VOLUME, take_iops, 0 },
	{ "bandwidth-limit", "SIZE", "bytes a second, of each volume", OF_VOLUME, take_size,
	  IN_SPEC(bandwidth_limit) },
	{ "adopt-identity", "UUID", "make a restored copy the disk that hosts know", OF_VOLUME,
	  take_adopt, 0 },
	{ "label", "KEY=VALUE", "a note for programs; repeatable. With set, KEY- removes one",
	  IN_VOLUME | IS_LIST, take_label, 0 },
	{ "pool", "NAME", "the pool that it is in", IN_VOLUME, take_pool_name, 0 },
	{ "cloned-from", "NAME@SNAP", NULL, IN_VOLUME, take_cloned_from, 0 },
	{ "uuid", "UUID", NULL, IN_VOLUME, take_digits, FIELD(struct identity, uuid) },
	{ "nguid", "HEX", NULL, IN_VOLUME, take_digits, FIELD(struct identity, nguid) },
	{ "eui64", "HEX", NULL, IN_VOLUME, take_digits, FIELD(struct identity, eui64) },
	{ "naa", "HEX", NULL, IN_VOLUME, take_digits, FIELD(struct identity, naa) },
	{ "serial", "TEXT", NULL, IN_VOLUME, take_identity_text, FIELD(struct identity, serial) },
	{ "vendor", "TEXT", NULL, IN_VOLUME, take_identity_text, FIELD(struct identity, vendor) },
	{ "product", "TEXT", NULL, IN_VOLUME, take_identity_text, FIELD(struct identity, product) },
	{ "serial", "TEXT", NULL, IN_SUBSYSTEM, take_export_text,
	  FIELD(struct export_identity, serial) },
	{ "model", "TEXT", NULL, IN_SUBSYSTEM, take_export_text,
	  FIELD(struct export_identity, model) },
	{ "protocols", "LIST", "of nvme-rdma,nvme-tcp,iser,iscsi,rnbd (default: all)",
	  OF_SERVER | IS_JOINED, take_protocols, 0 },
	{ "fabric", "auto|verbs|iwarp", "RDMA by device, embedded, or both (default)", OF_SERVER,
	  take_fabric, 0 },
	{ "crc", NULL, "require CRC32C on the embedded iWARP", OF_SERVER, take_crc, 0 },
	{ "srq", "ENTRIES", "share receive queues on InfiniBand and RoCE", OF_SERVER, take_srq, 0 },
	{ "tos", "N", "type of service, for a lossless class: 106 is DSCP 26", OF_SERVER, take_tos,
	  0 },
	{ "advertise", "ADDR|PORT=PORT", "tell hosts this address, or this outer port; repeatable",
	  OF_SERVER | IS_LIST, take_advertise, 0 },
	{ "nvme-port", "PORT", "(default: 4420; 0 picks a free one)", OF_SERVER, take_port,
	  SERVICE_NVME },
	{ "discovery-port", "PORT", "(default: 8009; none turns it off)", OF_SERVER,
	  take_discovery_port, 0 },
	{ "nvme-verbs-port", "PORT", "a port of their own for RDMA devices", OF_SERVER,
	  take_verbs_port, SERVICE_NVME },
	{ "iscsi-port", "PORT", "for iSER too (default: 3260; 0 picks a free one)", OF_SERVER,
	  take_port, SERVICE_ISCSI },
	{ "iscsi-verbs-port", "PORT", "likewise for iSER on RDMA devices", OF_SERVER,
	  take_verbs_port, SERVICE_ISCSI },
	{ "rtrs-port", "PORT", "for RNBD (default: 1234; 0 picks a free one)", OF_SERVER, take_port,
	  SERVICE_RNBD },
	{ "rtrs-verbs-port", "PORT", "likewise for RNBD on RDMA devices", OF_SERVER,
	  take_verbs_port, SERVICE_RNBD },
	{ "rtrs-depth", "N", "requests at once in an RNBD session (default: 32)", OF_SERVER,
	  take_rtrs_depth, 0 },
	{ "threads", "N", "at most N I/O loops (default: the usable CPUs)", OF_SERVER, take_threads,
	  0 },
	{ "max-connections", "N", "for each of NVMe, iSCSI and RNBD (default: 32768)", OF_SERVER,
	  take_connections, 0 },
	{ "gateway", "NAME", "this server's, among those of an rbd: volume", OF_SERVER,
	  take_gateway, 0 },
	{ "metrics", "ADDR:PORT", "serve Prometheus metrics at /metrics", OF_SERVER, take_endpoint,
	  FIXED(metrics) },
	{ "mdns", NULL, "announce NVMe discovery through Avahi", OF_SERVER, take_mdns, 0 },
	{ "listen", "ADDR:PORT", NULL, IN_API, take_endpoint, FIXED(api) },
	{ "cert-file", "FILE", NULL, IN_API | IS_PATH, take_api_secret, API_CERTIFICATE },
	{ "key-file", "FILE", NULL, IN_API | IS_PATH, take_api_secret, API_KEY },
	{ "token-file", "FILE", NULL, IN_API | IS_PATH, take_api_secret, API_TOKENS },
	{ "name", "NAME", NULL, IN_POOL, take_pool_name, 0 },
	{ "path", "PATH", NULL, IN_POOL | IS_PATH | MAY_HAVE_SCHEME, take_pool_path, 0 },
	{ "quota", "SIZE", NULL, IN_POOL, take_quota, 0 },
	{ "state-dir", "DIR", "for identities, added volumes and the control socket",
	  OF_SERVER | IS_PATH, take_state_dir, 0 },
	{ 0 },
};

static_assert(ARRAY_SIZE(settings) <= SETTINGS_MAX, "a file's reader has a bit for each");

int setting_take(const struct setting_target *target, int index, const char *value,
		 struct error *err)
{
	const struct setting *setting = &settings[index];

	return setting->take(target,
			     setting->take == take_credential ? index - SETTING_FIRST_CREDENTIAL
							      : setting->which,
			     value, err);
}

bool setting_can_be_set(const char *key)
{
	static const char *const keys[] = { "allow",	 "visible-to", "read-only",
					    "removable", "iops-limit", "bandwidth-limit",
					    "label" };

	for (const struct setting *setting = settings; setting->name; setting++)
		if (setting->take == take_credential && strcasecmp(key, setting->name) == 0)
			return true;
	return text_choice(key, keys, ARRAY_SIZE(keys)) >= 0;
}
