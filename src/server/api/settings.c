#include "server/api/settings.h"

#include "base/text.h"

enum kind {
	TEXT,
	NUMBER,
	SIZE,
	SWITCH,
	TEXTS,
	LABELS,
};

static const char *const kind_phrases[] = {
	[TEXT] = "a text",
	[NUMBER] = "a whole number",
	[SIZE] = "a number of bytes, or a text like \"1G\"",
	[SWITCH] = "true or false",
	[TEXTS] = "a list of texts",
	[LABELS] = "an object of texts, whose keys have no =",
};

static const struct field {
	const char *key, *setting; /* The latter is NULL for what is no part of a description. */
	enum kind kind;
} fields[] = {
	{ "pool", "pool", TEXT },
	{ "size", "size", SIZE },
	{ "cloned_from", NULL, TEXT },
	{ "name", NULL, TEXT },
	{ "allow", "allow", TEXTS },
	{ "labels", "label", LABELS },
	{ "block_size", "block-size", SIZE },
	{ "protection", "protection", NUMBER },
	{ "write_cache", "write-cache", SWITCH },
	{ "read_only", "read-only", SWITCH },
	{ "iops_limit", "iops-limit", NUMBER },
	{ "bandwidth_limit", "bandwidth-limit", SIZE },
};

/* An entry of `allow` could otherwise be an object, and name a file of secrets. */
static bool has_kind(const json_t *value, enum kind kind, bool may_remove)
{
	bool fits = kind == TEXTS ? json_is_array(value) : json_is_object(value);
	const char *key;
	json_t *each;
	size_t i;

	switch (kind) {
	case TEXT:
		return json_is_string(value);
	case NUMBER:
		return json_is_integer(value);
	case SIZE:
		return json_is_integer(value) || json_is_string(value);
	case SWITCH:
		return json_is_boolean(value);
	default:
		json_array_foreach (value, i, each)
			fits &= json_is_string(each);
		json_object_foreach ((json_t *)value, key, each)
			fits &= !strchr(key, '=') &&
				(json_is_string(each) || (may_remove && json_is_null(each)));
		return fits;
	}
}

static json_t *label_texts(const json_t *labels)
{
	json_t *texts = json_array(), *value;
	const char *key;

	json_object_foreach ((json_t *)labels, key, value)
		json_array_append_new(
			texts, json_is_null(value)
				       ? json_sprintf("%s-", key)
				       : json_sprintf("%s=%s", key, json_string_value(value)));
	return texts;
}

static json_t *describe(const json_t *given, bool may_remove, struct error *err)
{
	json_t *description = json_object();

	for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
		json_t *value = json_object_get(given, field->key);

		if (value && !has_kind(value, field->kind, may_remove)) {
			error_format(err, -EINVAL, "'%s' is %s", field->key,
				     kind_phrases[field->kind]);
			json_decref(description);
			return NULL;
		}
		if (value && field->setting)
			json_object_set_new(description, field->setting,
					    field->kind == LABELS ? label_texts(value)
								  : json_incref(value));
	}
	return description;
}

json_t *api_settings_for_creation(const json_t *given, struct error *err)
{
	if (json_object_get(given, "pool"))
		return describe(given, false, err);
	error_format(err, -EINVAL, "give 'pool', and 'size' or 'cloned_from'");
	return NULL;
}

static int add_resize(json_t *changes, const json_t *size, struct error *err)
{
	uint64_t bytes = (uint64_t)json_integer_value(size);

	if (json_is_string(size) && text_parse_size(json_string_value(size), &bytes, err))
		return error_prefix(err, "size");
	return json_object_set_new(changes, "resize",
				   json_pack("{s:I}", "size_bytes", (json_int_t)bytes));
}

/* Growing comes first, since a volume that has become read-only cannot. The name comes last. */
json_t *api_settings_for_change(const json_t *given, struct error *err)
{
	json_t *settings = describe(given, true, err), *changes = json_object();
	json_t *size = json_object_get(given, "size"), *name = json_object_get(given, "name");

	if (!settings || (size && add_resize(changes, size, err))) {
		json_decref(settings);
		json_decref(changes);
		return NULL;
	}
	json_object_del(settings, "size");
	if (json_object_size(settings))
		json_object_set_new(changes, "set", json_pack("{s:O}", "settings", settings));
	if (name)
		json_object_set_new(changes, "rename", json_pack("{s:O}", "new_name", name));
	json_decref(settings);
	return changes;
}

static json_t *label_object(const json_t *texts, struct error *err)
{
	json_t *labels = json_object(), *each;
	size_t i;

	json_array_foreach (texts, i, each) {
		const char *text = json_string_value(each), *equals = strchr(text, '=');

		if (!equals && (!*text || text[strlen(text) - 1] != '-')) {
			error_format(err, -EINVAL, "'%.80s' is not KEY=VALUE", text);
			json_decref(labels);
			return NULL;
		}
		json_object_setn_new(labels, text,
				     equals ? (size_t)(equals - text) : strlen(text) - 1,
				     equals ? json_string(equals + 1) : json_null());
	}
	return labels;
}

/* A command line gives texts, and a null for what is unset. NULL after a failure. */
static json_t *value_of(const struct field *field, json_t *typed, struct error *err)
{
	const char *text = json_string_value(typed) ?: "0";
	uint64_t number;
	bool is_on;

	if (json_is_null(typed) && (field->kind == TEXTS || field->kind == LABELS)) {
		error_format(err, -EINVAL,
			     "the API cannot unset it; take each entry away by itself");
		return NULL;
	}
	if (field->kind == NUMBER)
		return text_parse_number(text, 0, INT64_MAX, &number, err)
			       ? NULL
			       : json_integer((json_int_t)number);
	if (field->kind == SWITCH)
		return text_parse_switch(text, &is_on, err) ? NULL : json_boolean(is_on);
	if (field->kind == LABELS)
		return label_object(typed, err);
	return field->kind == TEXTS ? json_incref(typed) : json_string(text);
}

json_t *api_settings_as_fields(const json_t *description, struct error *err)
{
	json_t *body = json_object(), *typed;
	const char *setting;

	json_object_foreach ((json_t *)description, setting, typed) {
		const struct field *field = fields, *end = fields + ARRAY_SIZE(fields);

		while (field < end && (!field->setting || strcasecmp(field->setting, setting) != 0))
			field++;
		if (field == end)
			error_format(err, -EINVAL, "it is given only on the server itself");
		if (field == end ||
		    json_object_set_new(body, field->key, value_of(field, typed, err))) {
			error_prefix(err, setting);
			json_decref(body);
			return NULL;
		}
	}
	return body;
}
