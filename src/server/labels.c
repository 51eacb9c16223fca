#include "server/labels.h"

#include "base/text.h"

/* Returns the value, or NULL if there is no '='. Leaves `key` empty if it is not a valid one. */
static const char *split(char key[LABEL_KEY_BYTES_MAX + 1], const char *text)
{
	size_t length = strcspn(text, "=");
	char *typed = must(strndup(text, length));

	if (!text_trim(key, LABEL_KEY_BYTES_MAX + 1, typed) || !text_is_clean(key))
		*key = '\0';
	free(typed);
	return text[length] ? text + length + 1 : NULL;
}

int labels_add(json_t **labels, const char *text, struct error *err)
{
	char key[LABEL_KEY_BYTES_MAX + 1], value[LABEL_VALUE_BYTES_MAX + 1];
	const char *typed = split(key, text);

	if (!*key || !typed || !text_trim(value, sizeof(value), typed) || !text_is_clean(value))
		return error_set(err, -EINVAL,
				 "'%.80s' is not KEY=VALUE, with 1 to %d bytes of text in the key "
				 "and up to %d in the value",
				 text, LABEL_KEY_BYTES_MAX, LABEL_VALUE_BYTES_MAX);
	if (!*labels)
		*labels = must(json_object());
	if (json_object_size(*labels) == LABELS_MAX && !json_object_get(*labels, key))
		return error_set(err, -EINVAL, "a volume has up to %d labels", LABELS_MAX);
	return json_object_set_new(*labels, key, json_string(value))
		       ? error_set(err, -EINVAL, "'%.80s' is not UTF-8", text)
		       : 0;
}

int labels_change(json_t **labels, const char *text, struct error *err)
{
	size_t length = strlen(text);

	if (strchr(text, '=') || !length || text[length - 1] != '-')
		return labels_add(labels, text, err);

	char key[LABEL_KEY_BYTES_MAX + 1], *typed = must(strndup(text, length - 1));

	split(key, typed);
	free(typed);
	json_object_del(*labels, key);
	return 0;
}

bool labels_equal(const json_t *a, const json_t *b)
{
	return json_object_size(a) ? json_equal(a, b) : !json_object_size(b);
}

bool labels_match(const json_t *labels, const json_t *wanted)
{
	const json_t *each;
	size_t i;

	json_array_foreach (wanted, i, each) {
		char key[LABEL_KEY_BYTES_MAX + 1];
		const char *value = split(key, json_string_value(each) ?: "");
		const char *own = json_string_value(json_object_get(labels, key));

		if (!own || (value && strcmp(own, value) != 0))
			return false;
	}
	return true;
}

json_t *labels_as_texts(const json_t *labels)
{
	json_t *texts = json_array(), *value;
	const char *key;

	json_object_foreach ((json_t *)labels, key, value)
		json_array_append_new(texts, json_sprintf("%s=%s", key, json_string_value(value)));
	return texts;
}
