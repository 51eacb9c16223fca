/* ferry info */
#include <ferry/ferry.h>
#include <inttypes.h>

#include "base/text.h"
#include "cli/command.h"

static const struct {
	const char *name, *label;
	enum {
		TEXT,
		SWITCH,
		NUMBER
	} type;
} facts[] = {
	{ "read_only", "Read-only:", SWITCH },
	{ "uuid", "UUID:", TEXT },
	{ "nguid", "NGUID:", TEXT },
	{ "serial", "Serial:", TEXT },
	{ "model", "Model:", TEXT },
	{ "firmware", "Firmware:", TEXT },
	{ "write_cache", "Write cache:", SWITCH },
	{ "discard", "Discard:", SWITCH },
	{ "write_zeroes", "Write zeroes:", SWITCH },
	{ "map", "Reports holes:", SWITCH },
	{ "protection", "Protection:", NUMBER },
	{ "max_transfer_bytes", "Transfer limit:", NUMBER },
	{ "queue_depth", "Queue depth:", NUMBER },
	{ "carrier", "Carried by:", TEXT },
};

static void show_json(struct ferry_disk *disk)
{
	json_t *report = json_pack("{s:I, s:i}", "size_bytes", (json_int_t)ferry_size(disk),
				   "block_size", (int)ferry_block_size(disk));

	for (size_t i = 0; i < ARRAY_SIZE(facts); i++) {
		const char *text = ferry_property(disk, facts[i].name);

		json_object_set_new(
			report, facts[i].name,
			!text			  ? json_null()
			: facts[i].type == SWITCH ? json_boolean(strcmp(text, "yes") == 0)
			: facts[i].type == NUMBER ? json_integer(strtoll(text, NULL, 10))
						  : json_string(text));
	}
	print_json(report);
}

static void show_text(struct ferry_disk *disk)
{
	printf("%-16s%s (%" PRIu64 " bytes)\n", "Size:", text_size(ferry_size(disk)).text,
	       ferry_size(disk));
	printf("%-16s%u\n", "Block size:", ferry_block_size(disk));
	for (size_t i = 0; i < ARRAY_SIZE(facts); i++) {
		const char *text = ferry_property(disk, facts[i].name);

		if (text)
			printf("%-16s%s\n", facts[i].label, text);
	}
}

static int run(const struct command *command, int argc, char **argv)
{
	struct arguments arguments;
	struct ferry_disk *disk;

	arguments_parse(&arguments, command, argc, argv, NULL, NULL);
	int code = ferry_open(arguments.operands[0], remote_options(&arguments), &disk);
	arguments_free(&arguments);
	if (code)
		return library_failed(code);
	if (arguments.json)
		show_json(disk);
	else
		show_text(disk);
	ferry_close(disk);
	return EXIT_DONE;
}

const struct command info_command = {
	.name = "info",
	.synopsis = "[OPTION]... URL",
	.summary = "Show a disk's size, identity and features.",
	.examples = "  ferry info nvme+rdma://192.0.2.1/nqn.2026-01.com.example:disk\n"
		    "  ferry info --json nvme+tcp://nas/nqn.2026-01.com.example:pool/2\n",
	.is_client = true,
	.operands = 1,
	.run = run,
};
