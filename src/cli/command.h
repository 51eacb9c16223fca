/* What the commands share: their options and help, their exit statuses, and their output. */
#pragma once

#include <jansson.h>

#include "base/error.h"

enum {
	EXIT_DONE = 0,
	EXIT_FAILED = 1,
	EXIT_MISUSED = 2,
	EXIT_TOO_OLD = 3, /* The running server cannot be upgraded, only restarted. */
};

struct option_spec {
	const char *name;
	const char *value; /* The value's name in the help; NULL for a flag. */
	const char *help;
};

struct arguments {
	char **operands;
	int operand_count;
	bool json;
	char **remote; /* Options for ferry_open(). The first is access-mode=ro. */
	size_t remote_count;
};

struct command {
	const char *name, *synopsis, *summary, *examples;
	const struct option_spec *options; /* Omits --json and --help; a zeroed entry ends it. */
	bool is_client;			   /* It takes the library's options too. */
	bool takes_program;		   /* Its options end at the first operand. */
	int operands;			   /* How many it requires; -1 for any number. */
	int (*run)(const struct command *command, int argc, char **argv);
};

extern const struct command serve_command, ls_command, info_command, copy_command, bench_command,
	run_command, ctl_command, top_command, doctor_command, import_command, check_command,
	adopt_command, backup_command, backups_command, restore_command;

typedef int option_fn(void *context, int index, const char *value, struct error *err);

/*
 * Passes each of the command's own options to `take`. After --help or a mistake, it exits. Names
 * cannot be shortened, so that a new option never breaks a script.
 */
void arguments_parse(struct arguments *arguments, const struct command *command, int argc,
		     char **argv, option_fn *take, void *context);
void arguments_free(struct arguments *arguments);

/* The library's options as the user gave them. */
static inline const char *const *remote_options(const struct arguments *arguments)
{
	return (const char *const *)arguments->remote + 1;
}

/* The library's options for a disk that is only read, so that opening it keeps no writer out. */
static inline const char *const *reading_options(const struct arguments *arguments)
{
	return (const char *const *)arguments->remote;
}

/* Logs why a call of the library failed, and returns the exit status for that. */
int library_failed(int code);

/* Whether an answer to a question is yes. */
bool is_agreement(const char *answer);

/* Returns a key's text, or "-" if it has none. */
const char *text_in(const json_t *object, const char *key);

/* Prints rows, each an array of texts, in columns, and drops the reference to them. */
void print_table(json_t *rows);

/* Prints the document on one line, and drops the reference to it. */
void print_json(json_t *document);
