/* Where a server's whole desired state comes from: its flags, its file, or the last good file. */
#pragma once

#include "server/change.h"

/*
 * For a start. These block. The first reads the flags and the file that --config names. Once the
 * server owns its state directory, the second brings in what has been applied since. After a
 * failure, the third reads the last good file instead, or fails if there is none that could help.
 */
int config_source_at_start(const struct serve_options *command_line, struct desired *desired,
			   struct error *err);
int config_source_recall(const struct serve_options *command_line, const char *state_dir,
			 struct desired *desired, struct error *err);
int config_source_last_good(const struct serve_options *command_line, struct desired *desired,
			    struct error *err);

/* These block too, on any worker. */
int config_source_reload(const struct server *server, struct desired *desired, struct error *err);
int config_source_apply(const struct server *server, const struct config_text *file,
			struct desired *desired, json_t *warnings, struct error *err);

/* For a job of server->changes: appends the added volumes that are not in the server. */
void config_source_read_added(const struct server *server, struct server_config *config,
			      json_t *warnings);

/* Notes why the file is not what is being served, or with NULL that it is. From any thread. */
void config_source_set_problem(struct server *server, const char *problem);

/* On the main loop: begins to read the configuration again, as SIGHUP asks. */
void server_reload(struct server *server);
