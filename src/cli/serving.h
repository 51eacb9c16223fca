/* What the commands about a server share. */
#pragma once

#include "cli/command.h"
#include "server/settings.h"

#define SYSTEM_STATE_DIR "/var/lib/ferry"

/* A command's own options, followed by the settings that it takes as flags. */
struct setting_options {
	struct option_spec specs[SETTINGS_MAX + 16];
	int settings[SETTINGS_MAX + 16]; /* Indexes of settings[]; -1 for the command's own. */
};

void setting_options_make(struct setting_options *options, const struct option_spec *own,
			  unsigned place);

int take_state_dir(char state_dir[PATH_MAX], const char *value, struct error *err);

/* For a command that needs no server: the user's own, or the system's if that has no records. */
void find_state_dir(char state_dir[PATH_MAX]);

/*
 * Calls control_connect(). An empty `state_dir` becomes that of the user's own server, or of the
 * system's if the user has none.
 */
int connect_to_server(char state_dir[PATH_MAX], struct error *err);

/* Makes one request on such a connection, and drops the reference to the request. */
json_t *ask_server(const char *state_dir, json_t *request, struct error *err);

/* Logs those of a reply, which may be NULL. */
void print_warnings(const json_t *reply);

/* Prints an entry of a list of volumes, with its URLs and the commands that connect to it. */
void print_volume(const json_t *entry);
