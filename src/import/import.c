#include "import/import.h"

#include <stdarg.h>
#include <yaml.h>

#include "base/text.h"
#include "server/config.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

void import_lose(struct import *import, const char *format, ...)
{
	char raw[1024], line[sizeof(raw)];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(raw, sizeof(raw), format, arguments);
	va_end(arguments);
	text_escape(line, sizeof(line), raw);
	json_array_append_new(import->losses, json_string(line));
}

const char *import_text(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}

json_int_t import_number(const json_t *object, const char *key)
{
	const json_t *value = json_object_get(object, key);

	return json_is_string(value) ? strtoll(json_string_value(value), NULL, 10)
				     : json_is_true(value) + json_integer_value(value);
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

void import_listener(struct import *import, const char *address, const char *port_key,
		     json_int_t port, const char *protocol)
{
	import_append(import->config, "listen", json_string(address));
	import_append(import->config, "protocols", json_string(protocol));
	if (!json_object_get(import->config, port_key))
		json_object_set_new(import->config, port_key, json_integer(port));
	else if (import_number(import->config, port_key) != port)
		import_lose(import,
			    "port %" JSON_INTEGER_FORMAT
			    " on %s: ferry has one %s for all addresses",
			    port, address, port_key);
}

void import_secret(struct import *import, json_t *owner, const char *key, const char *secret)
{
	json_t *path = *secret ? json_sprintf("%s/%zu-%.*s", import->secrets_dir,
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
	if (*user)
		import_secret(import, owner,
			      mutual ? "mutual-chap-secret-file" : "chap-secret-file", secret);
}

json_t *import_group(struct import *import, const char *list, const char *key, const char *name)
{
	json_t *group = must(json_pack("{s:s, s:[]}", key, name, "allow"));

	import_append(import->config, list, group);
	return group;
}

json_t *import_volume(struct import *import, const char *name, const char *source,
		      json_int_t block_size)
{
	struct volume_spec spec = { .config.source = source };
	char *own = spec.config.name;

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
	spec_make_name(own, name, strlen(name));
	if (!*own)
		spec_default_name(&spec);

	size_t length = MIN(strlen(own), VOLUME_NAME_BYTES - 12);

	if (json_object_get(import->names, own))
		snprintf(own + length, VOLUME_NAME_BYTES - length, "-%zu",
			 json_object_size(import->names) + 1);
	json_object_set(import->names, own, json_true());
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

int import_read(struct import *import, const char *path, const char *text, size_t length,
		const char *secrets_dir, struct error *err)
{
	json_t *whole = memchr(text, 0, length) ? NULL : json_stringn(text, length);

	*import = (struct import){ json_object(), json_array(),	 json_object(),
				   secrets_dir,	  json_object(), json_object() };
	if (!whole)
		return error_set(err, -EINVAL, "%s is not text in UTF-8; save it as that",
				 path ? path : "it");
	text = json_string_value(whole);
	text += strncmp(text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;

	int code = text[strspn(text, " \t\r\n")] == '{'
			   ? read_json(import, path ? path : "it", text, err)
			   : import_tgt(import, path, text, err);

	json_decref(whole);
	if (!json_object_get(import->config, "volumes"))
		json_object_set_new(import->config, "volumes", json_array());
	move_to_end(import->config, "subsystems");
	move_to_end(import->config, "targets");
	move_to_end(import->config, "volumes");
	return code;
}

void import_free(struct import *import)
{
	json_decref(import->config);
	json_decref(import->losses);
	json_decref(import->secrets);
	json_decref(import->names);
	json_decref(import->sources);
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

void import_write_yaml(const struct import *import, FILE *out)
{
	yaml_emitter_t emitter;
	yaml_event_t event;

	for (size_t i = 0; i < json_array_size(import->losses); i++)
		fprintf(out, "# Not carried over: %s\n",
			json_string_value(json_array_get(import->losses, i)));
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
