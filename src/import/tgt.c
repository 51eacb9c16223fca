/* tgt's targets.conf, numbered and named as tgt-admin 1.0.85 does it. */
#include <ctype.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/files.h"
#include "base/text.h"
#include "import/import.h"

#define INCLUDE_DEPTH_MAX 4
#define LINE_BYTES (PATH_MAX + 64)

/* Each block is an object of lists of values. A target has its disks as an object under "". */
struct parser {
	struct import *import;
	json_t *top, *targets, *target, *disk;
	json_t *accounts; /* The secret of each user. tgt has one for all targets: the first. */
	unsigned depth;
};

static json_t *child(json_t *object, const char *key)
{
	if (!json_object_get(object, key))
		json_object_set_new(object, key, json_object());
	return json_object_get(object, key);
}

static bool is_store(const char *key)
{
	return strcmp(key, "backing-store") == 0 || strcmp(key, "direct-store") == 0;
}

/* Splits "key value" or "key = value", without the value's quotes and escapes. */
static char *split(char *line)
{
	char *end = line + strcspn(line, " \t="), *value = end + strspn(end, " \t=");
	size_t length = strlen(value);

	*end = '\0';
	if (length >= 2 && *value == '"' && value[length - 1] == '"') {
		value[length - 1] = '\0';
		value++;
	}
	for (char *at = value; *at; at++)
		if (*at == '\\' && at[1] && strchr("$\\\"#", at[1]))
			memmove(at, at + 1, strlen(at));
	return value;
}

static int parse(struct parser *parser, const char *path, const char *text, struct error *err);

// NOLINTNEXTLINE(misc-no-recursion): the depth is limited.
static int include(struct parser *parser, const char *from, const char *pattern, bool optional,
		   struct error *err)
{
	char folder[PATH_MAX], whole[PATH_MAX], *text;
	glob_t found = { 0 };
	struct stat about;
	size_t length;
	int code = 0;

	if (!from)
		return 0;
	if (parser->depth == INCLUDE_DEPTH_MAX)
		return error_set(err, -EINVAL, "includes are nested more than %d deep",
				 INCLUDE_DEPTH_MAX);
	text_copy(folder, sizeof(folder), from);
	if (!file_path_within(whole, sizeof(whole) - 2, dirname(folder), pattern))
		return error_set(err, -EINVAL, "the path is too long");
	if (stat(whole, &about) == 0 && S_ISDIR(about.st_mode))
		text_copy(whole + strlen(whole), 3, "/*");
	glob(whole, optional || strchr(whole, '*') ? 0 : GLOB_NOCHECK, NULL, &found);
	parser->depth++;
	for (size_t i = 0; i < found.gl_pathc && !code; i++) {
		code = file_read_whole(found.gl_pathv[i], IMPORT_BYTES_MAX, &text, &length, err);
		if (!code)
			code = parse(parser, found.gl_pathv[i], text, err);
		free(text);
	}
	parser->depth--;
	globfree(&found);
	return code;
}

static int take_bracket(struct parser *parser, char *line, struct error *err)
{
	line[strlen(line) - 1] = '\0';
	text_trim(line, LINE_BYTES, line + 1);

	const char *value = split(line);

	if (*line == '/' && parser->target)
		*(parser->disk ? &parser->disk : &parser->target) = NULL;
	else if (strcmp(line, "target") == 0 && *value && !parser->target)
		parser->target = child(parser->targets, value);
	else if (is_store(line) && *value && parser->target && !parser->disk)
		parser->disk = child(child(parser->target, ""), value);
	else
		return error_set(err, -EINVAL, "<%s> does not belong here", line);
	if (parser->disk && *line == 'd')
		import_append(parser->disk, line, json_string("yes"));
	return 0;
}

// NOLINTNEXTLINE(misc-no-recursion)
static int take_line(struct parser *parser, const char *path, char *line, struct error *err)
{
	json_t *valid = json_string(line);

	json_decref(valid);
	if (!valid)
		return error_set(err, -EINVAL, "this is not UTF-8");
	if (*line == '<')
		return line[strlen(line) - 1] == '>' ? take_bracket(parser, line, err)
						     : error_set(err, -EINVAL, "a '>' is missing");

	const char *value = split(line);

	if (strncmp(value, "<<", 2) == 0)
		return error_set(err, -EINVAL,
				 "here-documents are not read; write the value on this line");
	if (strcasecmp(line, "include") == 0 || strcasecmp(line, "includeoptional") == 0)
		return include(parser, path, value, strcasecmp(line, "include") != 0, err);
	if (is_store(line) && parser->target && *line == 'd')
		import_append(child(child(parser->target, ""), value), line, json_string("yes"));
	else if (is_store(line) && parser->target)
		child(child(parser->target, ""), value);
	else if (*line)
		import_append(parser->disk     ? parser->disk
			      : parser->target ? parser->target
					       : parser->top,
			      line, json_string(value));
	return 0;
}

static char *last_comment_end(char *line)
{
	char *last = NULL;

	for (char *at = line; (at = strstr(at, "*/")); at++)
		last = at;
	return last;
}

/*
 * Removes comments as Config::General does for tgt-admin. One of several lines has to open at the
 * start of a line, which leaves the pattern of an include alone.
 */
static void strip_comments(char *line, bool *in_comment)
{
	char *open = strstr(line, "/*"), *close = last_comment_end(line);

	if (open && close && close >= open + 2) {
		while (open > line && isspace((uint8_t)open[-1]))
			open--;
		close += 2 + strspn(close + 2, " \t");
		memmove(open, close, strlen(close) + 1);
	} else if (open == line + strspn(line, " \t")) {
		*in_comment = true;
	} else if (close) {
		*in_comment = false;
		memmove(line, close + 2, strlen(close + 2) + 1);
	}
	for (char *at = line; *at; at++) {
		if (*in_comment || (*at == '#' && (at == line || at[-1] != '\\'))) {
			*at = '\0';
			break;
		}
	}
}

// NOLINTNEXTLINE(misc-no-recursion)
static int parse(struct parser *parser, const char *path, const char *text, struct error *err)
{
	char line[LINE_BYTES], where[PATH_MAX];
	bool in_comment = false;
	size_t kept = 0; /* Of the lines before, which ended in a backslash. */

	text += strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
	for (unsigned number = 1; *text; number++) {
		text += strspn(text, " \t");

		size_t length = strcspn(text, "\r\n");
		bool fits = length < sizeof(line) - kept;

		text_copy(line + kept, MIN(sizeof(line) - kept, length + 1), text);
		text += length + (text[length] ? 1 + (strncmp(text + length, "\r\n", 2) == 0) : 0);
		strip_comments(line + kept, &in_comment);
		kept = strlen(line);
		if (fits && kept && line[kept - 1] == '\\' &&
		    (kept == 1 || line[kept - 2] != '\\')) {
			kept--;
			continue;
		}
		if (fits && in_comment)
			continue;
		kept = 0;
		text_trim(line, sizeof(line), line);
		if (fits ? *line && take_line(parser, path, line, err)
			 : error_set(err, -EINVAL, "the line is too long")) {
			snprintf(where, sizeof(where), "%s:%u", path ? path : "it", number);
			return error_prefix(err, where);
		}
	}
	return 0;
}

/* The disk's value for `key`, else the target's, else `otherwise`. */
static const char *option(const json_t *disk, const json_t *target, const char *key,
			  const char *otherwise)
{
	const json_t *values = json_object_get(json_object_get(disk, key) ? disk : target, key);

	return values ? json_string_value(json_array_get(values, 0)) : otherwise;
}

static int by_text(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Returns a NULL-terminated array, which the caller frees. */
static const char **sorted_keys(json_t *object)
{
	const char **keys = NEW_ARRAY(const char *, json_object_size(object) + 1), *key;
	size_t count = 0;
	json_t *value;

	json_object_foreach (object, key, value)
		keys[count++] = key;
	qsort(keys, count, sizeof(*keys), by_text);
	return keys;
}

static void list_unknown(struct import *import, json_t *block, const char *owner)
{
	static const char *const known[] = { "",
					     "allow-in-use",
					     "block-size",
					     "bs-type",
					     "controller_tid",
					     "default-driver",
					     "device-type",
					     "driver",
					     "ignore-errors",
					     "incominguser",
					     "initiator-address",
					     "initiator-name",
					     "lun",
					     "outgoinguser",
					     "product_id",
					     "readonly",
					     "scsi_id",
					     "scsi_sn",
					     "vendor_id",
					     "params",
					     "write-cache",
					     "direct-store" };
	const char *key;
	json_t *values;

	json_object_foreach (block, key, values)
		if (text_choice(key, known, ARRAY_SIZE(known)) < 0)
			import_lose(import, "the option %s of %s", key, owner);
}

/* tgt's NAA name is its SCSI ID read as hexadecimal digits, with 0 for any other character. */
static void take_identity(json_t *volume, const json_t *disk, const json_t *target, long tid,
			  long lun)
{
	char id[48], serial[48], naa[33] = "60000000000000000000000000000000";

	snprintf(id, sizeof(id), "IET     %04lx%04lx", tid, lun);
	snprintf(serial, sizeof(serial), "beaf%ld%ld", tid, lun);

	const char *own = option(disk, target, "scsi_id", id);

	for (size_t length = strlen(own), i = 1; i <= length && i < 32; i++)
		if (isxdigit((uint8_t)own[length - i]))
			naa[32 - i] = (char)tolower((uint8_t)own[length - i]);
	import_set(volume, "naa", naa);
	import_set(volume, "serial", option(disk, target, "scsi_sn", serial));
	import_set(volume, "vendor", option(disk, target, "vendor_id", "IET"));
	import_set(volume, "product", option(disk, target, "product_id", "VIRTUAL-DISK"));
}

static bool mentions(const json_t *disk, const json_t *target, const char *key, const char *text)
{
	const json_t *value;
	size_t i;

	for (int outer = 0; outer < 2; outer++)
		json_array_foreach (json_object_get(outer ? target : disk, key), i, value)
			if (strstr(json_string_value(value), text))
				return true;
	return false;
}

static void list_parameters(struct import *import, const json_t *block, const char *path)
{
	const json_t *value;
	size_t i;

	json_array_foreach (json_object_get(block, "params"), i, value)
		if (strcmp(json_string_value(value), "readonly=1") != 0 &&
		    strcmp(json_string_value(value), "thin_provisioning=1") != 0)
			import_lose(import, "the parameter %s of %s", json_string_value(value),
				    path);
}

/* A caching mode page (8) of the file's own may turn the cache off, so it counts as doing that. */
static bool writes_through(const json_t *disk, const json_t *target)
{
	return strcmp(option(disk, target, "write-cache", "on"), "off") == 0 ||
	       strstr(option(disk, target, "bsoflags", ""), "sync") ||
	       mentions(disk, target, "mode_page", "8:0:") ||
	       mentions(disk, target, "params", "mode_page=8:");
}

/* tgt-admin ignores a target's block-size, and asks the device for that of a direct store. */
static json_int_t block_size_of(const char *path, const json_t *disk)
{
	json_int_t of_device =
		json_object_get(disk, "direct-store") ? import_device_block_size(path) : 0;

	return of_device && !json_object_get(disk, "block-size")
		       ? of_device
		       : strtol(option(disk, NULL, "block-size", "512"), NULL, 10);
}

static void take_disk(struct import *import, const char *iqn, const json_t *target,
		      const char *path, json_t *disk, long tid, long lun)
{
	static const char *const plain[] = { "rdwr", "aio", "mmap" };
	const char *backend = option(disk, target, "bs-type", "rdwr");

	if (strcmp(option(disk, target, "device-type", "disk"), "disk") != 0 ||
	    text_choice(backend, plain, ARRAY_SIZE(plain)) < 0) {
		import_lose(import, "%s, which is not a disk on a file or a block device", path);
		return;
	}

	if (strcmp(option(disk, target, "online", "1"), "0") == 0 ||
	    mentions(disk, target, "params", "online=0"))
		import_refuse(import, "that %s is offline", path);
	if (*option(disk, target, "path", "") || mentions(disk, target, "params", "path="))
		import_refuse(import, "the path that takes the place of %s", path);

	json_t *volume = import_volume(import, "", path, block_size_of(path, disk));

	if (!volume)
		return;
	import_set(volume, "target", iqn);
	json_object_set_new(volume, "lun", json_integer(lun));
	take_identity(volume, disk, target, tid, lun);
	list_parameters(import, disk, path);
	list_parameters(import, target, path);
	if (writes_through(disk, target))
		import_set(volume, "write-cache", "off");
	if (mentions(disk, target, "params", "readonly=1") ||
	    strcmp(option(disk, target, "readonly", "0"), "0") != 0)
		json_object_set(volume, "read-only", json_true());
	if (json_object_get(disk, "direct-store"))
		import_lose(
			import,
			"the vendor, product and serial number that tgt takes from the device %s",
			path);
	list_unknown(import, disk, path);
}

/* tgt-admin takes the word after the user's name, and passes it through a shell. */
static void read_secret(struct import *import, const char *user, char *secret)
{
	size_t length = strcspn(secret, " \t");

	if (secret[length])
		import_lose(import,
			    "all but the first word of the secret of '%s', which is what tgt-admin "
			    "reads: set a new one",
			    user);
	secret[length] = '\0';

	bool quoted = length > 1 && strchr("'\"", *secret) && secret[length - 1] == *secret;
	const char *special = !quoted ? "$`\\;&|<>()'\"" : *secret == '"' ? "$`\\\"" : "'";

	if (quoted) {
		memmove(secret, secret + 1, length - 2);
		secret[length - 2] = '\0';
	}
	if (strpbrk(secret + (!quoted && *secret == '"'), special))
		import_refuse(import,
			      "the secret of '%s', which tgt-admin's shell changes: write in "
			      "single quotes what hosts use",
			      user);
}

/* Reads every account under `key`, and gives the first to `group` unless that is NULL. */
static void take_accounts(struct parser *parser, json_t *group, const json_t *block,
			  const char *key)
{
	char user[LINE_BYTES];
	const json_t *value;
	size_t i;

	json_array_foreach (json_object_get(block, key), i, value) {
		text_copy(user, sizeof(user), json_string_value(value));

		char *end = user + strcspn(user, " \t"), *secret = end + strspn(end, " \t");

		*end = '\0';
		if (!*user)
			import_refuse(parser->import, "an %s without a name", key);
		if (!json_object_get(parser->accounts, user)) {
			read_secret(parser->import, user, secret);
			import_set(parser->accounts, user, secret);
		}
		if (group && i == 0)
			import_chap(parser->import, group, *key == 'o', user,
				    import_text(parser->accounts, user));
		else if (group)
			import_lose(parser->import,
				    "the %s '%s' of %s: give each host its own under 'allow'", key,
				    user, import_text(group, "iqn"));
	}
}

/* tgt admits a host that matches both an address and a name, of those kinds that are listed. */
static void take_hosts(struct import *import, json_t *group, const json_t *target)
{
	json_t *addresses = json_object_get(target, "initiator-address"),
	       *names = json_object_get(target, "initiator-name"), *who;
	bool anywhere = !addresses;
	size_t i;

	json_array_foreach (addresses, i, who) {
		const char *text = json_string_value(who);

		if (strcmp(text, "ALL") == 0)
			anywhere = true;
		else
			import_check_network(import, text);
	}
	json_array_foreach (names, i, who)
		import_check_host(import, json_string_value(who), false);
	if (names && !anywhere)
		import_refuse(import,
			      "that a host of %s has to match both initiator-name and "
			      "initiator-address: one entry of 'allow' is enough to admit it",
			      import_text(group, "iqn"));
	if (anywhere && !names)
		import_append(group, "allow", json_string("any"));
	else
		json_object_set(group, "allow", names ? names : addresses);
}

static long own_lun(const json_t *disk, const json_t *target)
{
	return labs(strtol(option(target, disk, "lun", "0"), NULL, 10) % 65536);
}

/* tgt-admin numbers the backing stores and then the direct ones, each in the order of their paths.
 */
static void take_disks(struct import *import, const char *iqn, const json_t *target, long tid)
{
	json_t *disks = json_object_get(target, "");
	const char **paths = sorted_keys(disks), *missing = NULL;
	bool *taken = NEW_ARRAY(bool, 65536);
	struct stat about;
	long next = 1;

	for (size_t i = 0; paths[i]; i++)
		taken[own_lun(json_object_get(disks, paths[i]), NULL)] = true;
	for (int direct = 0; direct < 2; direct++) {
		for (size_t i = 0; paths[i]; i++) {
			json_t *disk = json_object_get(disks, paths[i]);
			long lun = own_lun(disk, target);

			if ((json_object_get(disk, "direct-store") != NULL) != direct)
				continue;
			if (!lun && stat(paths[i], &about) != 0)
				missing = paths[i];
			else if (!lun && missing)
				import_refuse(import,
					      "the LUN of %s, which depends on whether tgt found "
					      "%s: give each a 'lun'",
					      paths[i], missing);
			while (!lun && next < 65535 && taken[next])
				next++;
			take_disk(import, iqn, target, paths[i], disk, tid, lun ? lun : next++);
		}
	}
	free(taken);
	free(paths);
}

static void take_target(struct parser *parser, const char *iqn, json_t *target, long tid)
{
	struct import *import = parser->import;
	json_t *group = import_group(import, "targets", "iqn", iqn);

	import_listener(import, iqn, "*", "iscsi-port", 3260,
			option(NULL, target, "driver",
			       option(NULL, parser->top, "default-driver", "iscsi")));
	if (strcmp(option(NULL, target, "state", "ready"), "ready") != 0)
		import_refuse(import, "that %s is offline", iqn);
	take_hosts(import, group, target);
	take_accounts(parser, group, target, "incominguser");
	take_accounts(parser, json_object_get(target, "incominguser") ? group : NULL, target,
		      "outgoinguser");
	list_unknown(import, target, iqn);
	take_disks(import, iqn, target, tid);
}

int import_tgt(struct import *import, const char *path, const char *text, struct error *err)
{
	struct parser parser = { import, json_object(), .targets = json_object(),
				 .accounts = json_object() };
	int code = parse(&parser, path, text, err);

	if (!code && (parser.target || !json_object_size(parser.targets)))
		code = error_set(err, -EINVAL, "%s %s", path ? path : "it",
				 parser.target ? "ends inside a <target>"
					       : "has no <target>, and is not the JSON that "
						 "nvmetcli or targetcli saves");

	const char **names = sorted_keys(parser.targets);
	long tid = 0;

	take_accounts(&parser, NULL, parser.top, "incomingdiscoveryuser");
	take_accounts(&parser, NULL, parser.top, "outgoingdiscoveryuser");
	for (size_t i = 0; names[i] && !code; i++) {
		json_t *target = json_object_get(parser.targets, names[i]);
		long own = strtol(option(NULL, target, "controller_tid", "0"), NULL, 10) % 65536;

		tid = own ? own : tid + 1;
		take_target(&parser, names[i], target, tid);
	}
	list_unknown(import, parser.top, "the file");
	if (strcmp(option(NULL, parser.top, "iSNSAccessControl", "Off"), "On") == 0)
		import_refuse(import, "the access control of an iSNS server");
	import_lose(import, "any portals on tgtd's command line: 'listen' is its default");
	free(names);
	json_decref(parser.accounts);
	json_decref(parser.top);
	json_decref(parser.targets);
	return code;
}
