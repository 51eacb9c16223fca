#include "server/descriptions.h"

#include "server/labels.h"

json_t *description_get(const json_t *description, const char *key)
{
	const char *present;
	json_t *value;

	json_object_foreach ((json_t *)description, present, value)
		if (strcasecmp(present, key) == 0)
			return value;
	return NULL;
}

void description_put(json_t *description, const char *key, json_t *value)
{
	const char *present;
	json_t *old;
	void *next;

	json_object_foreach_safe (description, next, present, old)
		if (strcasecmp(present, key) == 0)
			json_object_del(description, present);
	if (!json_is_null(value))
		json_object_set_new(description, key, value);
}

static json_t *as_list(const json_t *value)
{
	if (json_is_array(value))
		return must(json_deep_copy(value));
	return value && !(json_is_string(value) && !json_string_length(value))
		       ? must(json_pack("[O]", value))
		       : json_array();
}

json_t *description_list(const json_t *description, const char *key)
{
	return as_list(description_get(description, key));
}

int description_change_labels(json_t *description, const json_t *changes, struct error *err)
{
	json_t *texts = description_list(description, "label"), *more = as_list(changes),
	       *labels = NULL;
	int code = 0;

	json_array_extend(texts, more);
	for (size_t i = 0; !code && i < json_array_size(texts); i++)
		code = labels_change(&labels, json_string_value(json_array_get(texts, i)) ?: "",
				     err);
	if (!code)
		description_put(description, "label", labels_as_texts(labels));
	json_decref(labels);
	json_decref(more);
	json_decref(texts);
	return code ? error_prefix(err, "label") : 0;
}

/* An entry with secrets is an object. */
static const char *host_of(const json_t *entry)
{
	return json_string_value(json_is_object(entry) ? description_get(entry, "host") : entry)
		       ?: "";
}

static bool has_host(const json_t *entries, const json_t *entry)
{
	for (size_t i = 0; i < json_array_size(entries); i++)
		if (access_same_entry(host_of(json_array_get(entries, i)), host_of(entry)))
			return true;
	return false;
}

void description_change_access(json_t *description, enum access_change change, const json_t *hosts)
{
	json_t *before = description_list(description, "allow"), *after = json_array(), *entry;
	size_t i;

	json_array_foreach (before, i, entry)
		if (change == ACCESS_GRANT ||
		    has_host(hosts, entry) == (change == ACCESS_GRANT_ONLY))
			json_array_append(after, entry);
	json_array_foreach (hosts, i, entry)
		if (change != ACCESS_REVOKE && !has_host(after, entry))
			json_array_append(after, entry);
	description_put(description, "allow", after);
	json_decref(before);
}
