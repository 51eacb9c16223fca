/* tgt's targets.conf, numbered and named as tgt-admin 1.0.85 does it. */
#include <ctype.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>

#include "base/files.h"
#include "base/text.h"
#include "import/import.h"

#define INCLUDE_DEPTH_MAX 4
#define LINE_BYTES (PATH_MAX + 64)

/* Each block is an object of lists of values. A target has its disks as an object under "". */
struct parser {
	struct import *import;
	json_t *top, *targets, *target, *disk;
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

/* Splits "key value" or "key = value", without the quotes around the value. */
static char *split(char *line)
{
	char *end = line + strcspn(line, " \t="), *value = end + strspn(end, " \t=");
	size_t length = strlen(value);

	*end = '\0';
	for (char *at = line; *at; at++)
		*at = (char)tolower((uint8_t)*at);
	if (length < 2 || *value != '"' || value[length - 1] != '"')
		return value;
	value[length - 1] = '\0';
	return value + 1;
}

static int parse(struct parser *parser, const char *path, const char *text, struct error *err);

// NOLINTNEXTLINE(misc-no-recursion): the depth is limited.
static int include(struct parser *parser, const char *from, const char *pattern, struct error *err)
{
	char folder[PATH_MAX], whole[PATH_MAX], *text;
	glob_t found = { 0 };
	size_t length;
	int code = 0;

	if (!from)
		return 0;
	if (parser->depth == INCLUDE_DEPTH_MAX)
		return error_set(err, -EINVAL, "includes are nested more than %d deep",
				 INCLUDE_DEPTH_MAX);
	text_copy(folder, sizeof(folder), from);
	if (file_path_within(whole, sizeof(whole), dirname(folder), pattern))
		glob(whole, strchr(whole, '*') ? 0 : GLOB_NOCHECK, NULL, &found);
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

	if (strcmp(line, "include") == 0)
		return include(parser, path, value, err);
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

// NOLINTNEXTLINE(misc-no-recursion)
static int parse(struct parser *parser, const char *path, const char *text, struct error *err)
{
	char line[LINE_BYTES], where[PATH_MAX];

	text += strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
	for (unsigned number = 1; *text; number++) {
		size_t length = strcspn(text, "\r\n"), used = strcspn(text, "#\r\n");

		text_copy(line, MIN(sizeof(line), used + 1), text);
		text_trim(line, sizeof(line), line);
		text += length + (text[length] ? 1 + (strncmp(text + length, "\r\n", 2) == 0) : 0);
		if (used >= sizeof(line) ? error_set(err, -EINVAL, "the line is too long")
					 : *line && take_line(parser, path, line, err)) {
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

static bool protects(struct import *import, const json_t *block, const char *path)
{
	const json_t *value;
	bool read_only = false;
	size_t i;

	json_array_foreach (json_object_get(block, "params"), i, value) {
		if (strcmp(json_string_value(value), "readonly=1") == 0)
			read_only = true;
		else if (strcmp(json_string_value(value), "thin_provisioning=1") != 0)
			import_lose(import, "the parameter %s of %s", json_string_value(value),
				    path);
	}
	return read_only;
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

	json_t *volume = import_volume(import, "", path,
				       strtol(option(disk, target, "block-size", "512"), NULL, 10));

	if (!volume)
		return;
	import_set(volume, "target", iqn);
	json_object_set_new(volume, "lun", json_integer(lun));
	take_identity(volume, disk, target, tid, lun);
	if (protects(import, disk, path) + protects(import, target, path) ||
	    strcmp(option(disk, target, "readonly", "0"), "0") != 0)
		json_object_set(volume, "read-only", json_true());
	if (json_object_get(disk, "direct-store"))
		import_lose(
			import,
			"the vendor, product and serial number that tgt takes from the device %s",
			path);
	list_unknown(import, disk, path);
}

static void take_account(struct import *import, json_t *group, const json_t *target, bool mutual)
{
	const char *key = mutual ? "outgoinguser" : "incominguser";
	char user[LINE_BYTES];

	text_copy(user, sizeof(user), option(NULL, target, key, ""));

	char *end = user + strcspn(user, " \t"), *secret = end + strspn(end, " \t");

	*end = '\0';
	import_chap(import, group, mutual, user, secret);
	if (json_array_size(json_object_get(target, key)) > 1)
		import_lose(import,
			    "every %s of %s but the first: give each host its own under 'allow'",
			    key, import_text(group, "iqn"));
}

static long own_lun(const json_t *disk, const json_t *target)
{
	return strtol(option(disk, target, "lun", "0"), NULL, 10) % 65536;
}

static void take_target(struct import *import, const json_t *top, const char *iqn, json_t *target,
			long tid)
{
	json_t *group = import_group(import, "targets", "iqn", iqn),
	       *disks = json_object_get(target, ""), *who;
	const char **paths = sorted_keys(disks);
	bool *taken = NEW_ARRAY(bool, 65536);
	long next = 1;
	size_t i;

	import_listener(
		import, "*", "iscsi-port", 3260,
		option(NULL, target, "driver", option(NULL, top, "default-driver", "iscsi")));
	json_array_foreach (json_object_get(target, "initiator-address"), i, who)
		import_append(group, "allow",
			      strcmp(json_string_value(who), "ALL") == 0 ? json_string("any")
									 : json_incref(who));
	json_array_foreach (json_object_get(target, "initiator-name"), i, who)
		import_append(group, "allow", json_incref(who));
	if (!json_array_size(json_object_get(group, "allow")))
		import_append(group, "allow", json_string("any"));
	take_account(import, group, target, false);
	take_account(import, group, target, true);
	list_unknown(import, target, iqn);
	for (i = 0; paths[i]; i++)
		taken[labs(own_lun(json_object_get(disks, paths[i]), NULL))] = true;
	for (i = 0; paths[i]; i++) {
		json_t *disk = json_object_get(disks, paths[i]);
		long lun = labs(own_lun(disk, target));

		while (!lun && next < 65535 && taken[next])
			next++;
		take_disk(import, iqn, target, paths[i], disk, tid, lun ? lun : next++);
	}
	free(taken);
	free(paths);
}

int import_tgt(struct import *import, const char *path, const char *text, struct error *err)
{
	struct parser parser = { import, json_object(), .targets = json_object() };
	int code = parse(&parser, path, text, err);

	if (!code && (parser.target || !json_object_size(parser.targets)))
		code = error_set(err, -EINVAL, "%s %s", path ? path : "it",
				 parser.target ? "ends inside a <target>"
					       : "has no <target>, and is not the JSON that "
						 "nvmetcli or targetcli saves");

	const char **names = sorted_keys(parser.targets);
	long tid = 0;

	for (size_t i = 0; names[i] && !code; i++) {
		json_t *target = json_object_get(parser.targets, names[i]);
		long own = strtol(option(NULL, target, "controller_tid", "0"), NULL, 10) % 65536;

		tid = own ? own : tid + 1;
		take_target(import, parser.top, names[i], target, tid);
	}
	list_unknown(import, parser.top, "the file");
	free(names);
	json_decref(parser.top);
	json_decref(parser.targets);
	return code;
}
