/* ferry check */
#include <stdio.h>

#include "base/files.h"
#include "base/log.h"
#include "cli/serving.h"

static int check(const struct config_text *file, size_t *volume_count, struct error *err)
{
	struct server_config *config;

	if (config_load(&config, &(struct serve_options){ 0 }, file, err))
		return err->code;

	int code = config_check_slips(config, err) || mappings_check(config, err) ? err->code : 0;

	*volume_count = config->volume_count;
	config_free(config);
	return code;
}

static int run(const struct command *command, int argc, char **argv)
{
	struct arguments arguments;
	char path[PATH_MAX] = "", *text = NULL;
	struct config_text file = { .path = path };
	size_t volume_count = 0;
	struct error err;

	arguments_parse(&arguments, command, argc, argv, NULL, NULL);
	file_clean_path(path, sizeof(path), arguments.operands[0]);

	int code = file_read_whole(path, CONFIG_BYTES_MAX, &text, &file.length, &err);

	file.text = text;
	if (!code)
		code = check(&file, &volume_count, &err);
	free(text);
	if (code) {
		log_line("%s", err.text);
		return code == -EINVAL ? EXIT_MISUSED : EXIT_FAILED;
	}
	if (arguments.json)
		print_json(
			json_pack("{s:b, s:I}", "ok", true, "volumes", (json_int_t)volume_count));
	else
		printf("The file is valid, and has %zu volume%s.\n", volume_count,
		       volume_count == 1 ? "" : "s");
	return EXIT_DONE;
}

const struct command check_command = {
	.name = "check",
	.synopsis = "[OPTION]... FILE",
	.summary = "Check a configuration file, with no server.\n"
		   "It reads the secrets that the file names, but opens no source.",
	.examples = "  ferry check /etc/ferry/ferry.yaml\n",
	.options = (const struct option_spec[]){ { 0 } },
	.operands = 1,
	.run = run,
};
