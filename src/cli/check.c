/* ferry check */
#include <stdio.h>

#include "base/files.h"
#include "base/log.h"
#include "cli/serving.h"
#include "server/plan.h"

static int run(const struct command *command, int argc, char **argv)
{
	struct arguments arguments;
	char path[PATH_MAX] = "", *text = NULL;
	struct config_text file = { .path = path };
	struct error err;

	arguments_parse(&arguments, command, argc, argv, NULL, NULL);
	file_clean_path(path, sizeof(path), arguments.operands[0]);

	int code = file_read_whole(path, CONFIG_BYTES_MAX, &text, &file.length, &err);

	file.text = text;

	int volume_count = code ? code : plan_check(&file, &err);

	free(text);
	if (volume_count < 0) {
		log_line("%s", err.text);
		return err.code == -EINVAL ? EXIT_MISUSED : EXIT_FAILED;
	}
	if (arguments.json)
		print_json(
			json_pack("{s:b, s:I}", "ok", true, "volumes", (json_int_t)volume_count));
	else
		printf("The file is valid, and has %d volume%s.\n", volume_count,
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
