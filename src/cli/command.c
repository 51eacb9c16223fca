#include "cli/command.h"

#include <ferry/ferry.h>
#include <stdio.h>
#include <strings.h>

#include "auth/credentials.h"
#include "base/log.h"
#include "base/text.h"

#define HELP_COLUMN 28
#define COLUMNS_MAX 10
#define SPEC_OF(name, value, is_file, help) { name, value, help },

/* A client command passes each of these to the library, as the option of the same name. */
static const struct option_spec remote_specs[] = {
	{ "fabric", "auto|verbs|iwarp",
	  "RDMA by device, embedded, or whichever answers (default)" },
	{ "crc", NULL, "CRC32C on the embedded iWARP" },
	{ "tos", "N", "type of service, for a lossless class: 106 is DSCP 26" },
	{ "source-address", "ADDR", "connect from this address, and so through its device" },
	{ "digests", NULL, "header and data digests on TCP" },
	{ "host-nqn", "NQN", "this host's name (default: from /etc/nvme/hostnqn)" },
	{ "initiator-iqn", "IQN", "its iSCSI name (default: from /etc/machine-id)" },
	CREDENTIALS(SPEC_OF){ "access-mode", "auto|ro|rw|migration", "how to open an RNBD device" },
	{ "path", "HOST[:PORT]", "a further address of the target; repeatable" },
	{ "path-policy", "POLICY", "min-inflight (default), round-robin or min-latency" },
	{ "timeout", "SECONDS", "for connecting, and for each request (default: 30)" },
	{ "reconnect", "SECONDS", "how long to retry a lost connection (default: 30)" },
	{ 0 },
};

enum {
	COMMON_JSON,
	COMMON_HELP
};

static const struct option_spec common_specs[] = {
	[COMMON_JSON] = { "json", NULL, "report as JSON" },
	[COMMON_HELP] = { "help", NULL, "show this" },
	{ 0 },
};

static void print_specs(const struct option_spec *spec)
{
	for (; spec && spec->name; spec++) {
		int width = printf("  --%s %s", spec->name, spec->value ? spec->value : "");

		printf("%*s%s\n", MAX(HELP_COLUMN + 3 - width, 1), "", spec->help);
	}
}

static _Noreturn void show_help(const struct command *command)
{
	printf("Usage: ferry %s %s\n\n%s\n\nOptions:\n", command->name, command->synopsis,
	       command->summary);
	print_specs(command->options);
	print_specs(command->is_client ? remote_specs : NULL);
	print_specs(common_specs);
	printf("\nExamples:\n%s", command->examples);
	exit(EXIT_DONE);
}

static int find_spec(const struct option_spec *specs, const char *name)
{
	for (int i = 0; specs && specs[i].name; i++)
		if (strcasecmp(specs[i].name, name) == 0)
			return i;
	return -1;
}

struct parser {
	struct arguments *arguments;
	const struct command *command;
	char **next; /* Ends with NULL. */
	option_fn *take;
	void *context;
};

static void add_remote(struct arguments *arguments, const char *name, const char *value)
{
	if (asprintf(&arguments->remote[arguments->remote_count++], "%s=%s", name,
		     value ? value : "on") < 0)
		abort();
}

static int parse_option(struct parser *parser, const char *word, struct error *err)
{
	const struct option_spec *tables[] = { parser->command->options, common_specs,
					       parser->command->is_client ? remote_specs : NULL };
	const struct option_spec *table = NULL;
	const char *equals = strchr(word, '=');
	const char *value = equals ? equals + 1 : NULL;
	char typed[64], option[64];
	int index = -1;

	text_copy(typed, equals ? MIN(sizeof(typed), (size_t)(value - word)) : sizeof(typed), word);
	text_trim(option, sizeof(option), strcmp(typed, "-h") == 0 ? "--help" : typed);
	for (size_t i = 0; i < ARRAY_SIZE(tables) && index < 0 && option[1] == '-'; i++) {
		table = tables[i];
		index = find_spec(table, option + 2);
	}
	if (!table || index < 0)
		return error_set(err, -EINVAL, "%s is no option of this command", option);
	if (table[index].value && !value && !(value = *parser->next++))
		return error_set(err, -EINVAL, "%s needs a value: %s", option, table[index].value);
	if (!table[index].value && value)
		return error_set(err, -EINVAL, "%s takes no value", option);

	if (table == remote_specs)
		add_remote(parser->arguments, table[index].name, value);
	else if (table != common_specs)
		return parser->take(parser->context, index, value, err) ? error_prefix(err, option)
									: 0;
	else if (index == COMMON_HELP)
		show_help(parser->command);
	else
		parser->arguments->json = true;
	return 0;
}

void arguments_parse(struct arguments *arguments, const struct command *command, int argc,
		     char **argv, option_fn *take, void *context)
{
	struct parser parser = { arguments, command, argv, take, context };
	bool options_ended = false;
	struct error err = { 0 };

	/* The operands are moved to the front of argv, over words that have been read. */
	*arguments = (struct arguments){ .operands = argv };
	if (command->is_client) {
		arguments->remote = NEW_ARRAY(char *, argc + 2);
		add_remote(arguments, "access-mode", "ro");
	}
	while (!err.code && parser.next < argv + argc) {
		char *word = *parser.next++;

		if (!options_ended && strcmp(word, "--") == 0)
			options_ended = true;
		else if (!options_ended && word[0] == '-' && word[1])
			parse_option(&parser, word, &err);
		else if (strcmp(word, "\r") != 0) /* A space before a CRLF leaves this word. */
			argv[arguments->operand_count++] = word;
		options_ended |= command->takes_program && arguments->operand_count;
	}
	if (!err.code && command->operands >= 0 && arguments->operand_count != command->operands)
		error_format(&err, -EINVAL, "usage: ferry %s %s", command->name, command->synopsis);
	if (err.code) {
		log_line("%s; see 'ferry %s --help'", err.text, command->name);
		exit(EXIT_MISUSED);
	}
}

void arguments_free(struct arguments *arguments)
{
	for (size_t i = 0; i < arguments->remote_count; i++)
		free(arguments->remote[i]);
	free(arguments->remote);
}

int library_failed(int code)
{
	log_line("%s", ferry_error());
	return code == -EINVAL ? EXIT_MISUSED : EXIT_FAILED;
}

void print_json(json_t *document)
{
	json_dumpf(must(document), stdout, JSON_REAL_PRECISION(12));
	putchar('\n');
	json_decref(document);
}

bool is_agreement(const char *answer)
{
	static const char *const words[] = { "y", "yes" };

	return text_choice(answer, words, ARRAY_SIZE(words)) >= 0;
}

const char *text_in(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text && *text ? text : "-";
}

void print_table(json_t *rows)
{
	int widths[COLUMNS_MAX] = { 0 };
	const json_t *row, *cell;
	size_t i, j;

	json_array_foreach (rows, i, row)
		json_array_foreach (row, j, cell)
			widths[j] = MAX(widths[j], (int)json_string_length(cell));
	json_array_foreach (rows, i, row) {
		json_array_foreach (row, j, cell)
			printf("%-*s", j + 1 < json_array_size(row) ? widths[j] + 2 : 0,
			       json_string_value(cell));
		putchar('\n');
	}
	json_decref(rows);
}
