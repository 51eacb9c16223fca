/* ferry ctl */
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/command.h"
#include "server/control.h"

static const struct option_spec options[] = {
	{ "state-dir", "DIR", "the server's" },
	{ 0 },
};

/* Each operand goes into the request under its key. */
static const struct verb {
	const char *name, *usage;
	const char *keys[3];
} verbs[] = {
	{ "resize", "NAME SIZE", { "name", "size_bytes" } },
	{ "path", "NAME LISTENER STATE", { "name", "listener", "state" } },
};

static int take_option(void *state_dir, int index, const char *value, struct error *err)
{
	return file_clean_path(state_dir, PATH_MAX, value)
		       ? 0
		       : error_set(err, -EINVAL, "'%s' is not a folder's path", value);
}

static int put_operand(json_t *request, const char *key, const char *text, struct error *err)
{
	uint64_t bytes;

	if (strcmp(key, "size_bytes") != 0)
		return json_object_set_new(request, key, json_string(text))
			       ? error_set(err, -EINVAL, "'%s' is not UTF-8", text)
			       : 0;
	return text_parse_size(text, &bytes, err)
		       ? err->code
		       : json_object_set_new(request, key, json_integer((json_int_t)bytes));
}

static int make_request(json_t *request, const struct arguments *arguments, struct error *err)
{
	const struct verb *verb = NULL;
	int count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(verbs) && arguments->operand_count; i++)
		if (text_choice(arguments->operands[0], &verbs[i].name, 1) == 0)
			verb = &verbs[i];
	if (!verb)
		return error_set(err, -EINVAL, "say what to do; see 'ferry ctl --help'");
	while (count < (int)ARRAY_SIZE(verb->keys) && verb->keys[count])
		count++;
	if (arguments->operand_count != count + 1)
		return error_set(err, -EINVAL, "usage: ferry ctl %s %s", verb->name, verb->usage);
	json_object_set_new(request, "command", json_string(verb->name));
	for (int i = 0; i < count; i++)
		if (put_operand(request, verb->keys[i], arguments->operands[i + 1], err))
			return err->code;
	return 0;
}

static int run(const struct command *command, int argc, char **argv)
{
	json_t *request = json_object(), *reply = NULL;
	char state_dir[PATH_MAX] = "";
	struct arguments arguments;
	struct error err;

	config_default_state_dir(state_dir, sizeof(state_dir));
	arguments_parse(&arguments, command, argc, argv, take_option, state_dir);
	if (make_request(request, &arguments, &err) == 0)
		reply = control_ask(state_dir, request, &err);
	json_decref(request);
	if (!reply) {
		log_line("%s", err.text);
		return err.code == -EINVAL ? EXIT_MISUSED : EXIT_FAILED;
	}
	if (arguments.json)
		print_json(json_incref(reply));
	json_decref(reply);
	return EXIT_DONE;
}

const struct command ctl_command = {
	.name = "ctl",
	.synopsis = "[OPTION]... VERB [ARGUMENT]...",
	.summary = "Change a running server.\n\n"
		   "  resize NAME SIZE           grow a volume\n"
		   "  path NAME LISTENER STATE   optimized, non-optimized, standby or inaccessible",
	.examples = "  ferry ctl resize vm 20G\n"
		    "  ferry ctl path vm 192.0.2.1 standby\n",
	.options = options,
	.operands = -1,
	.run = run,
};
