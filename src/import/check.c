/* Puts the result through what 'ferry check' does, before any file of it has been written. */
#include "base/text.h"
#include "import/import.h"
#include "server/plan.h"
#include "server/settings.h"

#define LATE_LOSSES_BYTES KIB /* For those that the command adds. */

/* Takes the secrets from `import`, since their files do not exist yet. */
static int set_credential(const struct import *import, struct credentials *credentials,
			  enum credential which, const char *value, struct error *err)
{
	char plain[CHAP_TEXT_BYTES];
	const char *secret = json_string_value(json_object_get(import->secrets, value));
	bool is_file = settings[SETTING_FIRST_CREDENTIAL + which].traits & IS_PATH;
	const char *text = is_file ? secret : value;
	size_t length = strlen(text) - is_file; /* A file's text ends in a newline. */

	/* The server reads one line, and takes the space off it. */
	if (!text_trim(plain, sizeof(plain), import_skip_mark(text)) || strlen(plain) != length ||
	    strchr(plain, '\n'))
		return error_set(
			err, -EINVAL,
			"a user's name or a secret has to be one line of at most %d bytes, "
			"with no space at its ends",
			CHAP_TEXT_BYTES - 1);
	return credentials_set_text(credentials, which, plain, err);
}

/* Checks the secrets of each target and host, and removes them from the tree. */
// NOLINTNEXTLINE(misc-no-recursion): the tree is ours, and five levels deep.
static void take_out_secrets(struct import *import, json_t *value)
{
	struct credentials credentials = { 0 };
	struct error err;
	const char *key;
	json_t *item;
	size_t i;
	int code = 0;

	for (enum credential which = 0; which < CREDENTIAL_COUNT; which++) {
		key = settings[SETTING_FIRST_CREDENTIAL + which].name;
		if (!code && json_object_get(value, key))
			code = set_credential(import, &credentials, which, import_text(value, key),
					      &err);
		json_object_del(value, key);
	}
	if (code || config_check_secrets(&credentials, &err))
		import_refuse(import, "the secrets of %s%s: %s", import_text(value, "host"),
			      import_text(value, "iqn"), err.text);
	json_array_foreach (value, i, item)
		take_out_secrets(import, item);
	json_object_foreach (value, key, item)
		take_out_secrets(import, item);
}

/* The caller frees the text. */
static char *yaml_of(const struct import *import, size_t *length)
{
	char *text;
	FILE *out = must(open_memstream(&text, length));

	import_write_yaml(import, out);
	fclose(out);
	return text;
}

void import_check_result(struct import *import)
{
	struct import bare = { .config = json_deep_copy(import->config) };
	struct error err;
	size_t length;

	free(yaml_of(import, &length));
	if (length > CONFIG_BYTES_MAX - LATE_LOSSES_BYTES)
		import_refuse(import, "all of it: a configuration has at most %zu MiB",
			      CONFIG_BYTES_MAX / MIB);
	take_out_secrets(import, bare.config);

	char *text = yaml_of(&bare, &length);

	if (plan_check(&(struct config_text){ "/ferry.yaml", text, .length = length }, &err) < 0)
		import_refuse(import, "a value that ferry does not take: %s", err.text);
	free(text);
	json_decref(bare.config);
}
