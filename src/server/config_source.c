#include "server/config_source.h"

#include <malloc.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "server/reports.h"

#define RELOADS_MAX 4 /* Under way at once, as when a disk is stuck. */

/* Reads the file that --config names. */
static int read_own(const char *path, struct applied_file *own, struct error *err)
{
	*own = (struct applied_file){ file_whole_path(path), .config_path = file_whole_path(path) };
	if (file_read_whole(path, CONFIG_BYTES_MAX, &own->text, &own->length, err))
		return err->code;
	identity_hash(own->config_hash, own->text, own->length);
	return 0;
}

/* Parses `desired->file`, which messages call `path`. */
static int parse(const struct serve_options *command_line, struct desired *desired,
		 const char *path, bool stored, struct error *err)
{
	struct config_text file = { path, desired->file.text, desired->file.length, stored,
				    desired->is_start };

	return config_load(&desired->config, command_line, path ? &file : NULL, err);
}

/* Leaves `loaded` zeroed unless it was stored for this same --config. */
static void load_last_good(const char *state_dir, const struct applied_file *own,
			   struct applied_file *loaded)
{
	struct error err;

	if (applied_file_load(loaded, state_dir, true, &err))
		log_line("%s", err.text);
	if (loaded->path && strcmp(loaded->config_path, own->config_path) != 0)
		applied_file_free(loaded);
}

static bool same_text(const struct applied_file *a, const struct applied_file *b)
{
	return a->text && a->length == b->length && memcmp(a->text, b->text, a->length) == 0;
}

static int parse_own(const struct serve_options *command_line, struct desired *desired,
		     struct error *err)
{
	return command_line->file && read_own(command_line->file, &desired->file, err)
		       ? err->code
		       : parse(command_line, desired, command_line->file, false, err);
}

int config_source_at_start(const struct serve_options *command_line, struct desired *desired,
			   struct error *err)
{
	desired->is_start = true;
	return parse_own(command_line, desired, err);
}

int config_source_recall(const struct serve_options *command_line, const char *state_dir,
			 struct desired *desired, struct error *err)
{
	struct applied_file applied;

	if (command_line->file)
		load_last_good(state_dir, &desired->file, &applied);
	else if (applied_file_load(&applied, state_dir, false, err))
		return err->code;
	desired->keeps_requests =
		applied.path && uuid_compare(applied.config_hash, desired->file.config_hash) == 0;
	if (!desired->keeps_requests || same_text(&desired->file, &applied)) {
		applied_file_free(&applied);
		return 0;
	}
	if (command_line->file)
		log_line("serving %s, which was applied after %s last changed; a reload returns to "
			 "that",
			 applied.path, command_line->file);
	desired_free(desired);
	*desired = (struct desired){ NULL, applied, .is_start = true, .keeps_requests = true };
	return parse(command_line, desired, applied.path, true, err);
}

int config_source_last_good(const struct serve_options *command_line, struct desired *desired,
			    struct error *err)
{
	struct applied_file own = { 0 };

	desired->is_start = desired->keeps_requests = true;
	if (command_line->file) {
		char state_dir[PATH_MAX];

		read_own(command_line->file, &own, err);
		config_find_state_dir(
			command_line,
			own.text ? &(struct config_text){ own.path, own.text, .length = own.length }
				 : NULL,
			state_dir);
		load_last_good(state_dir, &own, &desired->file);
	}

	/* The same text can only do better if it was accepted under looser rules. */
	bool may_help =
		desired->file.path &&
		(!same_text(&own, &desired->file) ||
		 config_load_fails(command_line, &(struct config_text){ own.path, own.text,
									.length = own.length }));

	applied_file_free(&own);
	return may_help ? parse(command_line, desired, desired->file.path, true, err)
			: error_set(err, -ENOENT, "there is no earlier configuration");
}

int config_source_reload(const struct server *server, struct desired *desired, struct error *err)
{
	if (server->command_line->file || !server->control)
		return parse_own(server->command_line, desired, err);
	return applied_file_load(&desired->file, server->fixed.state_dir, false, err)
		       ? err->code
		       : parse(server->command_line, desired, desired->file.path, true, err);
}

int config_source_apply(const struct server *server, const struct config_text *file,
			struct desired *desired, json_t *warnings, struct error *err)
{
	const char *own = server->command_line->file;
	struct applied_file *applied = &desired->file;

	if (own) {
		char *real = realpath(own, NULL), *given = realpath(file->path, NULL);

		if (!real || !given || strcmp(real, given) != 0)
			json_array_append_new(
				warnings,
				json_string("a reload returns to the file that --config "
					    "names, as a restart does once that has changed"));
		free(real);
		free(given);
		read_own(own, applied, err);
	}
	saved_export_set_text(&applied->path, file->path);
	saved_export_set_text(&applied->text, file->text);
	applied->length = file->length;
	return parse(server->command_line, desired, file->path, false, err);
}

void config_source_read_added(const struct server *server, struct server_config *config,
			      json_t *warnings)
{
	dictionary_for_each (item, &server->state.exports) {
		const struct saved_export *saved = item->value;
		char name[VOLUME_NAME_BYTES];
		struct volume_spec *spec;
		struct error err;

		export_file_name(saved, name);
		if (!saved->added || !export_file_ends(saved, ENDING_LIVE) ||
		    served_find(server, name))
			continue;

		json_t *description = json_loads(saved->added, JSON_DECODE_ANY, NULL);

		if (config_read_volume(&spec, description, true, &err)) {
			error_prefix(&err, name);
			error_prefix(&err, "an added volume is left out");
			json_array_append_new(warnings, report_text(err.text));
		} else {
			/* It keeps the name that it has been listed under. */
			text_copy(spec->config.name, sizeof(spec->config.name), name);
			config_add_volume(config, spec, &err); /* The plan counts the volumes. */
		}
		json_decref(description);
	}
}

void config_source_set_problem(struct server *server, const char *problem)
{
	char status[sizeof(struct error)];

	pthread_mutex_lock(&server->lock);

	bool is_news = problem || server->config_problem;

	saved_export_set_text(&server->config_problem, problem);
	pthread_mutex_unlock(&server->lock);
	if (!is_news)
		return;
	text_escape(status, sizeof(status), problem ? problem : "");
	sd_notifyf(0, "STATUS=%s%s", problem ? "Serving the last good configuration: " : "",
		   status);
}

static void reloaded(struct change *change)
{
	struct server *server = change->server;

	if (change->err.code)
		log_line("%s; nothing has changed", change->err.text);
	else
		log_news("reloaded the configuration, with %zu changes",
			 json_array_size(change->report));
	for (size_t i = 0; i < json_array_size(change->warnings); i++)
		log_line("%s", json_string_value(json_array_get(change->warnings, i)));
	if (change->err.code != -EAGAIN)
		config_source_set_problem(server, change->err.code ? change->err.text : NULL);
	change_destroy(change);
	malloc_trim(0);
	sd_notify(0, "READY=1");
	server->reload_count--;
	if (server->reload_wanted)
		server_reload(server);
}

static void read_for_reload(struct job *job)
{
	struct change *change = container_of(job, struct change, job);
	struct error err;

	if (config_source_reload(change->server, &change->desired, &err))
		change->err = err;
}

static void submit_reload(struct job *job)
{
	struct change *change = container_of(job, struct change, job);

	if (change->err.code)
		reloaded(change);
	else
		change_submit(change);
}

void server_reload(struct server *server)
{
	server->reload_wanted = server->reload_count == RELOADS_MAX || server->is_upgrading;
	if (server->reload_wanted)
		return;

	struct change *change = change_create(server);

	change->done = reloaded;
	server->reload_count++;
	sd_notify(0, "RELOADING=1");
	job_submit(&change->job, &server->reloads, server->main_loop, read_for_reload,
		   submit_reload);
}
