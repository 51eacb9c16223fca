/* ferry COMMAND ... */
#include <signal.h>
#include <stdio.h>

#include "base/log.h"
#include "base/text.h"
#include "cli/command.h"
#include "server/keeper.h"

static const struct command *const commands[] = {
	&serve_command, &ls_command,	&info_command,	 &copy_command,	   &bench_command,
	&run_command,	&ctl_command,	&top_command,	 &doctor_command,  &import_command,
	&check_command, &adopt_command, &backup_command, &backups_command, &restore_command,
};

static void usage(FILE *out)
{
	fputs("Usage: ferry COMMAND [OPTION]... [ARGUMENT]...\n\n"
	      "RDMA storage in userspace.\n\nCommands:\n",
	      out);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(out, "  %-8s%.*s\n", commands[i]->name,
			(int)strcspn(commands[i]->summary, "\n"), commands[i]->summary);
	fputs("\n'ferry COMMAND --help' has each one's options, and 'ferry --version' the "
	      "version.\n\n"
	      "Examples:\n"
	      "  ferry serve --size 10G disk.img\n"
	      "  ferry ls nvme+rdma://127.0.0.1\n",
	      out);
}

static int dispatch(int argc, char **argv)
{
	static const char *const help[] = { "--help", "-h", "help" };
	static const char *const version[] = { "--version", "version" };

	if (argc < 2) {
		usage(stderr);
		return EXIT_MISUSED;
	}
	if (strcmp(argv[1], KEEPER_COMMAND) == 0)
		keeper_main(argc - 2, argv + 2);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (text_choice(argv[1], &commands[i]->name, 1) == 0)
			return commands[i]->run(commands[i], argc - 2, argv + 2);
	if (text_choice(argv[1], help, ARRAY_SIZE(help)) >= 0) {
		usage(stdout);
	} else if (text_choice(argv[1], version, ARRAY_SIZE(version)) >= 0) {
		puts("ferry " FERRY_VERSION);
	} else {
		log_line("'%s' is no command; 'ferry --help' lists them", argv[1]);
		return EXIT_MISUSED;
	}
	return EXIT_DONE;
}

int main(int argc, char **argv)
{
	log_enable();
	signal(SIGXFSZ, SIG_IGN); /* The write fails instead, and is reported. */
	int status = dispatch(argc, argv);
	if (fflush(stdout) || ferror(stdout)) {
		log_line("cannot write to standard output: %s", strerror(errno));
		status = EXIT_FAILED;
	}
	log_flush();
	return status;
}
