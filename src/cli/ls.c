/* ferry ls */
#include <ferry/ferry.h>

#include "cli/command.h"

static void found(void *urls, const char *url)
{
	if (urls)
		json_array_append_new(urls, json_string(url));
	else
		puts(url);
}

static int run(const struct command *command, int argc, char **argv)
{
	struct arguments arguments;

	arguments_parse(&arguments, command, argc, argv, NULL, NULL);
	json_t *urls = arguments.json ? json_array() : NULL;
	int code = ferry_discover(arguments.operands[0], remote_options(&arguments), found, urls);
	if (urls && !code)
		print_json(json_pack("{s:O}", "urls", urls));
	json_decref(urls);
	arguments_free(&arguments);
	return code ? library_failed(code) : EXIT_DONE;
}

const struct command ls_command = {
	.name = "ls",
	.synopsis = "[OPTION]... URL",
	.summary = "List the disks that a target offers, one URL a line.\n"
		   "The URL needs only a scheme and a host.",
	.examples = "  ferry ls nvme+rdma://192.0.2.1\n"
		    "  ferry ls iser://192.0.2.1\n"
		    "  ferry ls --json 'nvme+tcp://[2001:db8::1]:8009'\n",
	.is_client = true,
	.operands = 1,
	.run = run,
};
