/* ferry import */
#include "import/import.h"

#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/serving.h"

#define USUAL_SECRETS_DIR "/etc/ferry/secrets"

enum {
	SECRETS_DIR,
	TGT_VERSION
};

static const struct option_spec options[] = {
	[SECRETS_DIR] = { "secrets-dir", "DIR", "write each secret to a file there" },
	[TGT_VERSION] = { "tgt-version", "1.0.N", "of the old tgt, as 'tgtd -V' prints it" },
	{ 0 },
};

struct given {
	char folder[PATH_MAX];
	unsigned tgt_release;
};

static int take_tgt_version(struct given *given, const char *value, struct error *err)
{
	char version[32];
	uint64_t release;

	if (!text_trim(version, sizeof(version), value) || strncmp(version, "1.0.", 4) != 0 ||
	    text_parse_number(version + 4, 1, UINT16_MAX, &release, err))
		return error_set(err, -EINVAL, "'%s' is not a version like 1.0.85", value);
	given->tgt_release = (unsigned)release;
	return 0;
}

static int take_option(void *context, int index, const char *value, struct error *err)
{
	char here[PATH_MAX], *folder = ((struct given *)context)->folder;

	if (index == TGT_VERSION)
		return take_tgt_version(context, value, err);
	return getcwd(here, sizeof(here)) && file_path_within(folder, PATH_MAX, here, value) &&
			       text_is_clean(folder)
		       ? 0
		       : error_set(err, -EINVAL, "'%s' is not a folder's path in UTF-8", value);
}

/* Never overwrites a different secret, because another configuration may be using it. */
static int write_secret(const char *path, const char *secret, struct error *err)
{
	char *old;
	size_t length;

	if (file_read_whole(path, 4 * KIB, &old, &length, err) == -ENOENT)
		return file_replace(path, secret, err);

	bool same = old && strcmp(old, secret) == 0;

	free(old);
	return same ? 0
		    : error_set(err, -EEXIST,
				"%s holds something else; choose another --secrets-dir", path);
}

static int settle_secrets(struct import *import, const char *folder, struct error *err)
{
	const char *path;
	json_t *secret;

	if (!*folder && json_object_size(import->secrets))
		import_lose(import, "the secrets: add --secrets-dir, which writes their files");
	json_object_foreach (*folder ? import->secrets : NULL, path, secret)
		if (file_make_folders(folder, err) ||
		    write_secret(path, json_string_value(secret), err))
			return err->code;
	return 0;
}

static int run(const struct command *command, int argc, char **argv)
{
	struct given given = { 0 };
	const char *folder = given.folder;
	char path[PATH_MAX] = "", *text;
	struct import import = { 0 };
	struct arguments arguments;
	struct error err;
	size_t length;

	arguments_parse(&arguments, command, argc, argv, take_option, &given);
	file_clean_path(path, sizeof(path), arguments.operands[0]);

	struct import_options choices = { *folder ? folder : USUAL_SECRETS_DIR, given.tgt_release };
	bool failed = file_read_whole(path, IMPORT_BYTES_MAX, &text, &length, &err) ||
		      import_read(&import, path, text, length, &choices, &err) ||
		      settle_secrets(&import, folder, &err);

	for (size_t i = 0; i < json_array_size(import.refusals); i++)
		log_line("cannot carry over: %s",
			 json_string_value(json_array_get(import.refusals, i)));
	if (failed)
		log_line("%s", err.text);
	for (size_t i = 0; !failed && i < json_array_size(import.losses); i++)
		log_line("not carried over: %s",
			 json_string_value(json_array_get(import.losses, i)));
	if (!failed && arguments.json)
		print_json(json_pack("{s:O, s:O}", "config", import.config, "not_carried_over",
				     import.losses));
	else if (!failed)
		import_write_yaml(&import, stdout);
	import_free(&import);
	free(text);
	return failed ? EXIT_FAILED : EXIT_DONE;
}

const struct command import_command = {
	.name = "import",
	.synopsis = "[OPTION]... FILE",
	.summary = "Print another target's configuration as ferry's.\n"
		   "FILE is what nvmetcli or targetcli has saved, or tgt's targets.conf.",
	.examples = "  ferry import /etc/nvmet/config.json >ferry.yaml\n"
		    "  ferry import --secrets-dir /etc/ferry/secrets /etc/tgt/targets.conf "
		    ">ferry.yaml\n",
	.options = options,
	.operands = 1,
	.run = run,
};
