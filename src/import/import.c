#include "import/import.h"

#include <stdarg.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <yaml.h>

#include "base/files.h"
#include "base/text.h"
#include "server/config.h"
#include "server/names.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

PRINTF_LIKE(2, 0) static void add_sentence(json_t *list, const char *format, va_list arguments)
{
	char raw[1024], line[sizeof(raw)];

	vsnprintf(raw, sizeof(raw), format, arguments);
	text_escape(line, sizeof(line), raw);
	json_array_append_new(list, json_string(line));
}

void import_lose(struct import *import, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	add_sentence(import->losses, format, arguments);
	va_end(arguments);
}

void import_refuse(struct import *import, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	add_sentence(import->refusals, format, arguments);
	va_end(arguments);
}

const char *import_text(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}

json_int_t import_number(const json_t *object, const char *key)
{
	const json_t *value = json_object_get(object, key);
	const char *text = json_string_value(value);
	bool on;

	if (text)
		return text_parse_switch(text, &on, &(struct error){ 0 }) == 0
			       ? on
			       : strtoll(text, NULL, 10);
	if (json_is_real(value))
		return (json_int_t)MAX(MIN(json_real_value(value), 0x1p62), -0x1p62);
	return json_is_true(value) + json_integer_value(value);
}

void import_set(json_t *object, const char *key, const char *text)
{
	if (*text)
		json_object_set_new(object, key, json_string(text));
}

void import_append(json_t *object, const char *key, json_t *value)
{
	const json_t *item;
	size_t i;

	if (!json_object_get(object, key))
		json_object_set_new(object, key, json_array());
	json_array_foreach (json_is_string(value) ? json_object_get(object, key) : NULL, i, item) {
		if (json_equal(item, value)) {
			json_decref(value);
			return;
		}
	}
	json_array_append_new(json_object_get(object, key), value);
}

void import_listener(struct import *import, const char *name, const char *address,
		     const char *port_key, json_int_t port, const char *protocol)
{
	if (!json_object_get(import->portals, name))
		json_object_set_new(import->portals, name, json_object());
	import_append(json_object_get(import->portals, name), protocol, json_string(address));
	import_append(import->config, "listen", json_string(address));
	import_append(import->config, "protocols", json_string(protocol));
	if (!json_object_get(import->config, port_key))
		json_object_set_new(import->config, port_key, json_integer(port));
	else if (import_number(import->config, port_key) != port)
		import_refuse(import,
			      "port %" JSON_INTEGER_FORMAT
			      " on %s for %s, beside port %" JSON_INTEGER_FORMAT
			      ": ferry has one %s for all addresses",
			      port, address, name, import_number(import->config, port_key),
			      port_key);
}

void import_tcp_listener(struct import *import, const char *name, const char *address,
			 const char *port_key, json_int_t port, const char *protocol)
{
	struct address parsed;

	if (address_parse(&parsed, address) && address_is_wildcard(&parsed) &&
	    parsed.any.sa_family == AF_INET6) {
		import_listener(import, name, "0.0.0.0", port_key, port, protocol);
		address = "::";
	}
	import_listener(import, name, address, port_key, port, protocol);
}

static bool any_covers(const json_t *addresses, const json_t *address)
{
	struct address wide, narrow;
	const json_t *item;
	size_t i;

	json_array_foreach (addresses, i, item)
		if (json_equal(item, address) ||
		    (address_parse(&wide, json_string_value(item)) &&
		     address_parse(&narrow, json_string_value(address)) &&
		     address_covers(&wide, &narrow)))
			return true;
	return false;
}

/* ferry offers every export over every protocol on every address, so the old target has to. */
static void check_portals(struct import *import, const char *name, const json_t *portals)
{
	const json_t *protocol, *address;
	size_t i, j;

	json_array_foreach (json_object_get(import->config, "protocols"), i, protocol) {
		json_array_foreach (json_object_get(import->config, "listen"), j, address) {
			if (any_covers(json_object_get(portals, json_string_value(protocol)),
				       address))
				continue;
			import_refuse(import,
				      "that %s is not offered over %s on %s: a server offers "
				      "everything on all of its addresses and protocols",
				      name, json_string_value(protocol),
				      json_string_value(address));
			return;
		}
	}
}

void import_check_host(struct import *import, const char *name, bool nvme)
{
	if (access_name_kind(name) != (nvme ? ACCESS_NQN : ACCESS_IQN))
		import_refuse(import, "the host '%s', whose name is no %s", name,
			      nvme ? "NQN" : "IQN");
}

void import_check_network(struct import *import, const char *text)
{
	struct address parsed;
	char host[64];

	text_copy(host, MIN(sizeof(host), strcspn(text, "/") + 1), text);
	if (!address_parse(&parsed, host))
		import_refuse(import, "the host '%s', which is no address", text);
}

json_int_t import_device_block_size(const char *path)
{
	struct stat about;
	char file[96], size[16];

	if (stat(path, &about) != 0 || !S_ISBLK(about.st_mode))
		return 0;
	for (int parent = 0; parent < 2; parent++) {
		snprintf(file, sizeof(file), "/sys/dev/block/%u:%u/%squeue/logical_block_size",
			 major(about.st_rdev), minor(about.st_rdev), parent ? "../" : "");
		if (file_read_line(file, size, sizeof(size)))
			return strtol(size, NULL, 10);
	}
	return 0;
}

void import_secret(struct import *import, json_t *owner, const char *key, const char *secret)
{
	json_t *path = *secret ? json_sprintf("%s/%zu-%.*s", import->options.secrets_dir,
					      json_object_size(import->secrets) + 1,
					      (int)(strlen(key) - strlen("-file")), key)
			       : NULL;

	if (!path)
		return;
	json_object_set_new(import->secrets, json_string_value(path), json_sprintf("%s\n", secret));
	json_object_set_new(owner, key, path);
}

void import_chap(struct import *import, json_t *owner, bool mutual, const char *user,
		 const char *secret)
{
	import_set(owner, mutual ? "mutual-chap-user" : "chap-user", user);
	if (*user && !*secret)
		import_refuse(import, "the CHAP account '%s', which has no secret", user);
	if (*user)
		import_secret(import, owner,
			      mutual ? "mutual-chap-secret-file" : "chap-secret-file", secret);
}

void import_naa(struct import *import, json_t *volume, const char *naa)
{
	const char *owner = import_text(import->naa_names, naa);

	if (*owner) {
		import_lose(import,
			    "the NAA name of %s, which the old target gave %s too: hosts will see "
			    "a new WWID for it",
			    import_text(volume, "source"), owner);
		return;
	}
	import_set(import->naa_names, naa, import_text(volume, "source"));
	import_set(volume, "naa", naa);
}

json_t *import_group(struct import *import, const char *list, const char *key, const char *name)
{
	json_t *group = must(json_pack("{s:s, s:[]}", key, name, "allow"));

	import_append(import->config, list, group);
	return group;
}

/* A name that no other volume has, from the old one or else from the source. */
static void choose_name(struct import *import, char own[VOLUME_NAME_BYTES], const char *name,
			const char *source)
{
	struct volume_spec spec = { .config.source = source };
	const char *stem = spec.config.name;

	name_make(spec.config.name, name, strlen(name));
	if (!*stem) {
		spec_default_name(&spec);
		name = basename(source);
	}
	text_copy(own, VOLUME_NAME_BYTES, stem);

	/* A stem that has to make room for a number ends with a whole letter. */
	size_t kept = MIN(strlen(stem), VOLUME_NAME_BYTES - sizeof("-4294967295"));
	char shorter[VOLUME_NAME_BYTES];

	name_make(shorter, stem, kept);
	for (unsigned number = (unsigned)json_object_size(import->names) + 1;
	     json_object_get(import->names, own); number++)
		snprintf(own, VOLUME_NAME_BYTES, "%.*s-%u", (int)kept, shorter, number);
	if (strlen(name) >= VOLUME_NAME_BYTES || (kept < strlen(stem) && strcmp(own, stem) != 0))
		import_lose(import, "the whole of the long name '%.300s': its volume is '%s'", name,
			    own);
	json_object_set(import->names, own, json_true());
}

json_t *import_volume(struct import *import, const char *name, const char *source,
		      json_int_t block_size)
{
	char own[VOLUME_NAME_BYTES];

	if (!*source || (block_size != 512 && block_size != 4096)) {
		import_lose(import, "the disk '%s': %s", *source ? source : name,
			    *source ? "its blocks are not of 512 or 4096 bytes" : "it has no path");
		return NULL;
	}
	if (json_object_get(import->sources, source) && !volume_source_has_scheme(source)) {
		import_lose(import,
			    "a second export of %s: a volume has one target and one subsystem",
			    source);
		return NULL;
	}
	choose_name(import, own, name, source);
	json_object_set(import->sources, source, json_true());

	json_t *volume = must(json_pack("{s:s, s:s, s:I}", "name", own, "source", source,
					"block-size", block_size));

	import_append(import->config, "volumes", volume);
	return volume;
}

static int read_json(struct import *import, const char *path, const char *text, struct error *err)
{
	json_error_t problem;
	json_t *saved = json_loads(text, 0, &problem);
	int code = 0;

	/* The JSON parser's own message could show a secret. */
	if (!saved)
		code = error_set(err, -EINVAL, "%s:%d: this is not valid JSON, at column %d", path,
				 problem.line, problem.column);
	else if (json_object_get(saved, "storage_objects"))
		import_lio(import, saved);
	else if (json_object_get(saved, "subsystems"))
		import_nvmet(import, saved);
	else
		code = error_set(err, -EINVAL, "%s is not what nvmetcli or targetcli saves", path);
	json_decref(saved);
	return code;
}

static void move_to_end(json_t *object, const char *key)
{
	json_t *value = json_incref(json_object_get(object, key));

	json_object_del(object, key);
	json_object_set_new(object, key, value);
}

const char *import_skip_mark(const char *text)
{
	return text + (strncmp(text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0);
}

int import_check_text(const char *path, const char *text, size_t length, struct error *err)
{
	return memchr(text, 0, length)
		       ? error_set(err, -EINVAL, "%s is not text in UTF-8; save it as that", path)
		       : 0;
}

int import_read(struct import *import, const char *path, const char *text, size_t length,
		const struct import_options *options, struct error *err)
{
	const char *name;
	json_t *portals;

	*import = (struct import){ .config = json_object(),
				   .losses = json_array(),
				   .refusals = json_array(),
				   .portals = json_object(),
				   .secrets = json_object(),
				   .options = *options,
				   .names = json_object(),
				   .sources = json_object(),
				   .naa_names = json_object() };
	if (import_check_text(path ? path : "it", text, length, err))
		return err->code;

	char *whole = must(strndup(text, length));

	text = import_skip_mark(whole);

	int code = text[strspn(text, " \t\r\n")] == '{'
			   ? read_json(import, path ? path : "it", text, err)
			   : import_tgt(import, path, text, err);

	free(whole);
	if (!json_object_get(import->config, "volumes"))
		json_object_set_new(import->config, "volumes", json_array());
	move_to_end(import->config, "subsystems");
	move_to_end(import->config, "targets");
	move_to_end(import->config, "volumes");
	if (code)
		return code;
	json_object_foreach (import->portals, name, portals)
		check_portals(import, name, portals);
	if (!json_array_size(import->refusals))
		import_check_result(import);
	return json_array_size(import->refusals)
		       ? error_set(err, -ENOTSUP,
				   "%s is not imported; change those parts in a copy, or split it "
				   "among several servers",
				   path ? path : "it")
		       : 0;
}

void import_free(struct import *import)
{
	json_decref(import->config);
	json_decref(import->losses);
	json_decref(import->refusals);
	json_decref(import->portals);
	json_decref(import->secrets);
	json_decref(import->names);
	json_decref(import->sources);
	json_decref(import->naa_names);
}

static void emit_text(yaml_emitter_t *emitter, const char *text)
{
	yaml_event_t event;

	yaml_scalar_event_initialize(&event, NULL, NULL, (const uint8_t *)text, -1, true, true,
				     YAML_ANY_SCALAR_STYLE);
	yaml_emitter_emit(emitter, &event);
}

// NOLINTNEXTLINE(misc-no-recursion): the tree is ours, and five levels deep.
static void emit(yaml_emitter_t *emitter, json_t *value)
{
	yaml_event_t event;
	const char *key;
	json_t *item;
	size_t i;

	if (json_is_array(value)) {
		yaml_sequence_start_event_initialize(&event, NULL, NULL, true,
						     YAML_BLOCK_SEQUENCE_STYLE);
		yaml_emitter_emit(emitter, &event);
		json_array_foreach (value, i, item)
			emit(emitter, item);
		yaml_sequence_end_event_initialize(&event);
	} else if (json_is_object(value)) {
		yaml_mapping_start_event_initialize(&event, NULL, NULL, true,
						    YAML_BLOCK_MAPPING_STYLE);
		yaml_emitter_emit(emitter, &event);
		json_object_foreach (value, key, item) {
			emit_text(emitter, key);
			emit(emitter, item);
		}
		yaml_mapping_end_event_initialize(&event);
	} else {
		char *text =
			json_is_string(value) ? NULL : must(json_dumps(value, JSON_ENCODE_ANY));

		emit_text(emitter, text ? text : json_string_value(value));
		free(text);
		return;
	}
	yaml_emitter_emit(emitter, &event);
}

/* The sentence is escaped already, but YAML also forbids U+FFFE and U+FFFF, even in a comment. */
static void write_loss(const char *sentence, FILE *out)
{
	fputs("# Not carried over: ", out);
	for (const char *at = sentence; *at; at++) {
		bool forbidden = strncmp(at, "\xef\xbf", 2) == 0 && (uint8_t)at[2] >= 0xbe;

		fputc(forbidden ? '?' : *at, out);
		at += forbidden ? 2 : 0;
	}
	fputc('\n', out);
}

void import_write_yaml(const struct import *import, FILE *out)
{
	yaml_emitter_t emitter;
	yaml_event_t event;

	for (size_t i = 0; i < json_array_size(import->losses); i++)
		write_loss(json_string_value(json_array_get(import->losses, i)), out);
	yaml_emitter_initialize(&emitter);
	yaml_emitter_set_output_file(&emitter, out);
	yaml_emitter_set_unicode(&emitter, true);
	yaml_emitter_set_width(&emitter, -1);
	yaml_stream_start_event_initialize(&event, YAML_UTF8_ENCODING);
	yaml_emitter_emit(&emitter, &event);
	yaml_document_start_event_initialize(&event, NULL, NULL, NULL, true);
	yaml_emitter_emit(&emitter, &event);
	emit(&emitter, import->config);
	yaml_document_end_event_initialize(&event, true);
	yaml_emitter_emit(&emitter, &event);
	yaml_emitter_flush(&emitter);
	yaml_emitter_delete(&emitter);
}
