/* The control requests that alter only what the server offers and remembers. */
#include <malloc.h>

#include "base/log.h"
#include "base/text.h"
#include "server/changes.h"
#include "server/reports.h"

static int put_volume(struct request *request, const struct served_volume *served)
{
	size_t local_count;
	struct address *local = address_list_local(&local_count);

	pthread_mutex_lock(&request->server->lock);
	request_put(request, "volume", report_volume(request->server, served, local, local_count));
	pthread_mutex_unlock(&request->server->lock);
	free(local);
	return 0;
}

static bool same_description(const struct volume_spec *a, const struct volume_spec *b)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		if (strcmp(a->mappings[i].name, b->mappings[i].name) != 0 ||
		    a->mappings[i].grouped != b->mappings[i].grouped ||
		    a->mappings[i].given_number != b->mappings[i].given_number)
			return false;
	return strcmp(a->config.source, b->config.source) == 0 &&
	       a->config.create_bytes == b->config.create_bytes &&
	       a->config.block_size == b->config.block_size &&
	       uuid_compare(a->config.adopt, b->config.adopt) == 0 &&
	       memcmp(&a->identity_mask, &b->identity_mask, sizeof(a->identity)) == 0 &&
	       a->config.write_through == b->config.write_through &&
	       a->config.read_only == b->config.read_only &&
	       a->config.protection == b->config.protection && a->iops_limit == b->iops_limit &&
	       a->bandwidth_limit == b->bandwidth_limit &&
	       memcmp(&a->identity, &b->identity, sizeof(a->identity)) == 0 &&
	       access_equal(a->access, b->access);
}

/* The description is saved before any host can write, so a restart forgets no volume with data. */
static int add_new(struct request *request, struct volume_spec *spec, json_t *description)
{
	struct server *server = request->server;
	struct volume *volume = NULL;
	struct error *err = &request->err, ignored;

	if (server->volume_count >= VOLUMES_MAX)
		return error_set(err, -ENOSPC, "a server has up to %d volumes", VOLUMES_MAX);
	if (config_check_groups(server->config, spec, err) ||
	    saved_exports_check_room(&server->saved_exports, err) ||
	    mappings_resolve(server->config, spec, err) ||
	    mappings_claim(server->claims, spec, CLAIM_GIVEN, NULL, err))
		return err->code;
	if (mappings_claim(server->claims, spec, CLAIM_FREE, NULL, err) == 0 &&
	    served_open(server, spec, true, &volume, err) == 0) {
		if (saved_exports_set(&server->saved_exports, spec, "added",
				      json_incref(description), err)) {
			volume_close(volume);
		} else {
			struct served_volume *served =
				served_add(server, spec_copy(spec), volume, true);

			if (!served->problem)
				return put_volume(request, served);
			error_format(err, -EIO, "%s", served->problem);
			served_remove(server, served);
			saved_exports_forget(&server->saved_exports, spec->config.name, &ignored);
		}
	}
	mappings_release(server->claims, spec, false);
	return err->code;
}

int change_add(struct request *request)
{
	struct volume_spec *spec;
	json_t *description;

	if (request_unpack(request, "{s:o}", "volume", &description) ||
	    config_read_volume(&spec, description, false, &request->err))
		return request->err.code;

	const struct served_volume *served = served_find(request->server, spec->config.name);
	int code;

	if (*spec->config.source != '/' && !volume_source_has_scheme(spec->config.source))
		code = error_set(&request->err, -EINVAL, "give the source's whole path, from /");
	else if (!served)
		code = add_new(request, spec, description);
	else if (served->spec->origin == FROM_CONTROL && same_description(served->spec, spec))
		code = put_volume(request, served);
	else
		code = error_set(
			&request->err, -EEXIST,
			"there is another volume named '%s'; remove it, or choose another name",
			served->name);
	if (!code && !served)
		log_news("added %s", spec->config.name);
	spec_free(spec);
	return code;
}

static const struct address *find_listener(const struct server_config *config, const char *text,
					   struct error *err)
{
	struct address address;

	for (size_t i = 0; i < config->address_count && address_parse(&address, text); i++)
		if (address_same_host(&address, &config->addresses[i]))
			return &config->addresses[i];
	error_format(err, -ENOENT,
		     "'%s' is no listener; give an address as --listen has it, like %s", text,
		     address_host_text(&config->addresses[0]).text);
	return NULL;
}

int change_path(struct request *request)
{
	struct server *server = request->server;
	const char *name, *where, *word;
	const struct address *listener;
	struct served_volume *served;

	if (request_unpack(request, "{s:s, s:s, s:s}", "name", &name, "listener", &where, "state",
			   &word))
		return request->err.code;

	int state = text_choice(word, (const char *[]){ "unavailable" }, 1) == 0
			    ? PATH_UNAVAILABLE
			    : text_choice(word, path_words, ARRAY_SIZE(path_words));

	if (state < 0)
		return error_set(&request->err, -EINVAL,
				 "'%s' is not optimized, non-optimized, standby or inaccessible",
				 word);
	if (!(served = request_find_open(request, name)) ||
	    !(listener = find_listener(server->config, where, &request->err)))
		return request->err.code;

	json_t *paths = json_object();

	json_object_update(
		paths,
		json_object_get(saved_exports_find(&server->saved_exports, served->spec), "paths"));
	json_object_del(paths, address_host_text(listener).text);
	if (state != PATH_OPTIMIZED)
		json_object_set_new(paths, address_host_text(listener).text,
				    json_string(path_words[state]));
	if (saved_exports_set(&server->saved_exports, served->spec, "paths", paths, &request->err))
		return request->err.code;
	volume_set_path(served->volume, (unsigned)(listener - server->config->addresses),
			(enum path_state)state);
	return 0;
}

int change_apply(struct request *request)
{
	struct server *server = request->server;
	struct server_config *config;
	struct config_text file = { 0 };
	int dry_run = false;

	if (request_unpack(request, "{s:s, s:s%, s?b}", "path", &file.path, "text", &file.text,
			   &file.length, "dry_run", &dry_run) ||
	    config_load(&config, server->command_line, &file, &request->err))
		return request->err.code;
	if (config_check_slips(config, &request->err)) {
		config_free(config);
		return request->err.code;
	}

	const char *own = server->command_line->file;
	char *real = own ? realpath(own, NULL) : NULL, *given = realpath(file.path, NULL);
	struct application how = { own ? NULL : &file, dry_run, json_array(),
				   .warnings = request->warnings };

	if (own && (!real || !given || strcmp(real, given) != 0))
		json_array_append_new(
			request->warnings,
			json_string(
				"a reload or a restart returns to the file that --config names"));
	free(real);
	free(given);
	request_put(request, "changes", how.changes);

	int code = server_apply(server, config, &how, &request->err);

	if (!code && !dry_run && json_array_size(how.changes))
		log_news("applied %s, with %zu changes", file.path, json_array_size(how.changes));
	malloc_trim(0);
	return code;
}
