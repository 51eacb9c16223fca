#include "server/pool_intents.h"

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "server/server.h"
#include "volume/pool_storage.h"

#define INTENTS_FOLDER "unfinished"
#define INTENT_VERSION 1
#define RETRY_MS 35000 /* Ceph takes 30 s to forget that a dead server had an image open. */

struct intent_path {
	char text[PATH_MAX + sizeof("/" INTENTS_FOLDER "/") + NAME_MAX];
};

static struct intent_path path_in_folder(const struct server *server, const char *entry)
{
	struct intent_path path;

	snprintf(path.text, sizeof(path.text), "%s/" INTENTS_FOLDER "/%s", server->fixed.state_dir,
		 entry);
	return path;
}

static struct intent_path path_of(const struct server *server, const char *source)
{
	char entry[UUID_STR_LEN + sizeof(".json")];
	uuid_t hash;

	identity_name_uuid(hash, source);
	uuid_unparse_lower(hash, entry);
	memcpy(entry + strlen(entry), ".json", sizeof(".json"));
	return path_in_folder(server, entry);
}

int pool_intent_note(const struct server *server, const char *source, struct error *err)
{
	json_t *intent = must(json_pack("{s:i, s:s}", "version", INTENT_VERSION, "source", source));
	char *text = must(json_dumps(intent, JSON_INDENT(2)));
	bool failed = file_make_folders(path_in_folder(server, "").text, err) ||
		      file_replace(path_of(server, source).text, text, err);

	free(text);
	json_decref(intent);
	return failed ? err->code : 0;
}

int pool_intent_drop(const struct server *server, const char *source, struct error *err)
{
	struct intent_path path = path_of(server, source);
	int code = unlink(path.text) ? -errno : file_sync_entry(path.text);

	return !code || code == -ENOENT
		       ? 0
		       : error_set(err, -EIO, "cannot remove %s: %s", path.text, strerror(-code));
}

static int destroy(const struct server *server, const char *source, struct error *err)
{
	return pool_storage_of(source)->destroy(source, server->fixed.state_dir, err)
		       ? err->code
		       : pool_intent_drop(server, source, err);
}

static void keep_for_later(struct server *server, const char *source)
{
	pthread_mutex_lock(&server->sweeper.lock);
	json_object_set_new(server->sweeper.sources, source, json_true());
	pthread_mutex_unlock(&server->sweeper.lock);
	loop_post(server->main_loop, &server->sweeper.wakeup);
}

int pool_intent_carry_out(struct server *server, const char *source, struct error *err)
{
	if (destroy(server, source, err) == 0)
		return 0;
	keep_for_later(server, source);
	return err->code;
}

static bool is_served(struct server *server, const char *source)
{
	bool found = false;

	pthread_mutex_lock(&server->lock);
	list_for_each (served, &server->volumes, struct served_volume, link)
		found |= strcmp(served->spec->config.source, source) == 0 ||
			 strcmp(served_source(served), source) == 0;
	pthread_mutex_unlock(&server->lock);
	return found;
}

static struct server *server_of(struct pool_sweeper *sweeper)
{
	return container_of(sweeper, struct server, sweeper);
}

static void sweep(struct job *job)
{
	struct pool_sweeper *sweeper = container_of(job, struct pool_sweeper, job);
	struct server *server = server_of(sweeper);
	const char *source;
	struct error err;
	json_t *unused;

	pthread_mutex_lock(&sweeper->lock);

	json_t *sources = sweeper->sources;

	sweeper->sources = json_object();
	pthread_mutex_unlock(&sweeper->lock);
	json_object_foreach (sources, source, unused) {
		if (server->is_stopping)
			break;
		if (is_served(server, source))
			pool_intent_drop(server, source, &err);
		else if (pool_intent_carry_out(server, source, &err))
			log_limited("%s is left over, and is deleted later: %s", source, err.text);
		else
			log_news("deleted %s, which was left over from an unfinished request",
				 source);
	}
	json_decref(sources);
}

static void swept(struct job *job)
{
	container_of(job, struct pool_sweeper, job)->is_busy = false;
}

static void try_later(struct task *task)
{
	struct pool_sweeper *sweeper = container_of(task, struct pool_sweeper, wakeup);

	if (!timer_running(&sweeper->retry))
		timer_start(server_of(sweeper)->main_loop, &sweeper->retry, RETRY_MS);
}

static void try_now(struct timer *timer)
{
	struct pool_sweeper *sweeper = container_of(timer, struct pool_sweeper, retry);
	struct server *server = server_of(sweeper);

	if (sweeper->is_busy || server->is_upgrading) {
		try_later(&sweeper->wakeup);
	} else if (server->running) {
		sweeper->is_busy = true;
		job_submit(&sweeper->job, &sweeper->queue, server->main_loop, sweep, swept);
	}
}

void pool_sweeper_init(struct pool_sweeper *sweeper)
{
	*sweeper = (struct pool_sweeper){ PTHREAD_MUTEX_INITIALIZER, json_object(),
					  .wakeup.run = try_later, .retry.expired = try_now };
	work_queue_init(&sweeper->queue, 1);
}

/* An added volume that has been left out is not served, and still has its source. */
static bool is_remembered(const struct server *server, const char *source)
{
	dictionary_for_each (item, &server->state.exports) {
		const struct saved_export *saved = item->value;

		if (export_file_ends(saved, ENDING_LIVE) && saved_export_has_source(saved, source))
			return true;
	}
	return false;
}

static void read_intent(struct server *server, const char *path)
{
	json_t *intent = json_load_file(path, JSON_REJECT_DUPLICATES, NULL);
	const char *source;
	struct error err;
	int version;

	if (json_unpack(intent, "{s:i, s:s}", "version", &version, "source", &source) ||
	    version != INTENT_VERSION || !pool_storage_of(source) ||
	    strcmp(path, path_of(server, source).text) != 0)
		log_line("cannot use %s: it is damaged, or from a newer ferry; delete the source "
			 "that it names, if no volume has that",
			 path);
	else if (!is_remembered(server, source))
		json_object_set_new(server->sweeper.sources, source, json_true());
	else if (pool_intent_drop(server, source, &err))
		log_line("%s", err.text);
	json_decref(intent);
}

/* A damaged export does not say which source it has, so nothing is deleted while there is one. */
void pool_sweeper_start(struct server *server)
{
	DIR *folder = server->control && !server->state.damaged
			      ? opendir(path_in_folder(server, "").text)
			      : NULL;

	if (!folder)
		return;
	for (const struct dirent *entry; (entry = readdir(folder));) {
		struct intent_path path = path_in_folder(server, entry->d_name);

		if (strstr(entry->d_name, ".json.new-"))
			unlink(path.text);
		else if (*entry->d_name != '.')
			read_intent(server, path.text);
	}
	closedir(folder);
	if (json_object_size(server->sweeper.sources))
		try_now(&server->sweeper.retry);
}

void pool_sweeper_await(struct server *server)
{
	while (server->sweeper.is_busy)
		loop_turn(server->main_loop, -1);
}

void pool_sweeper_close(struct server *server)
{
	pool_sweeper_await(server);
	timer_stop(&server->sweeper.retry);
	if (server->main_loop)
		loop_unpost(server->main_loop, &server->sweeper.wakeup);
	json_decref(server->sweeper.sources);
}
