/* Takes a server from what it does to what a configuration says, touching only what differs. */
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "server/changes.h"
#include "server/reports.h"
#include "volume/nexus.h"

struct step {
	struct volume_spec *spec;
	struct served_volume *served; /* The running volume that is kept for it, or NULL. */
	struct volume *opened;
};

struct plan {
	struct server *server;
	struct server_config *config;
	const struct application *how;
	json_t *claims;
	json_t *staying;       /* The set of the names of volumes that stay open. */
	json_t *freed_sources; /* The set of the sources of volumes that are to be closed. */
	struct step *steps;
	size_t step_count;
};

static void warn(const struct plan *plan, const char *text)
{
	json_array_append_new(plan->how->warnings, report_text(text));
}

static void list_change(const struct plan *plan, const char *action, const char *name, json_t *what)
{
	json_array_append_new(plan->how->changes,
			      must(json_pack("{s:s, s:s, s:o}", "action", action, "name", name,
					     "what", what ? what : json_array())));
}

static int blame(const struct plan *plan, const struct volume_spec *spec, struct error *err)
{
	return spec->origin == FROM_CONTROL ? error_prefix(err, spec->config.name)
					    : spec_blame(plan->config, spec, err);
}

static int claim(struct plan *plan, struct volume_spec *spec, enum claim_pass pass,
		 struct error *err)
{
	if ((pass != CLAIM_GIVEN || mappings_resolve(plan->config, spec, err) == 0) &&
	    mappings_claim(plan->claims, spec, pass,
			   saved_exports_find(&plan->server->saved_exports, spec), err) == 0)
		return 0;
	return blame(plan, spec, err);
}

/*
 * Adds the volumes of earlier `add` requests to the configuration. One that conflicts with it fails
 * the change if it is being served, and is otherwise left out, so that it never prevents a start.
 */
static int include_added(struct plan *plan, const json_t *described, struct error *err)
{
	struct server *server = plan->server;
	const char *name;
	json_t *saved;

	json_object_foreach (server->saved_exports.by_name, name, saved) {
		const struct served_volume *served = served_find(server, name);
		struct volume_spec *spec = NULL;

		if (!json_object_get(saved, "added") || json_object_get(described, name))
			continue;
		if (served && served->spec->origin == FROM_CONTROL)
			spec = spec_copy(served->spec);
		else if (config_read_volume(&spec, json_object_get(saved, "added"), true, err))
			error_prefix(err, name);
		if (spec && claim(plan, spec, CLAIM_GIVEN, err) == 0) {
			if (config_add_volume(plan->config, spec, err))
				return err->code;
			continue;
		}
		spec_free(spec);
		if (served)
			return err->code;
		log_line("an added volume is left out: %s", err->text);
	}
	return 0;
}

/* Hosts lose a disk whose number changes, so another volume's `nsid` or `lun` cannot take it. */
static int check_numbers_stay(const struct plan *plan, const struct volume_spec *spec,
			      struct error *err)
{
	const struct served_volume *served = served_find(plan->server, spec->config.name);

	for (int i = 0; served && served->volume && i < NAMED_SERVICES; i++) {
		const struct mapping_spec *old = &served->spec->mappings[i],
					  *new = &spec->mappings[i];

		if (old->given_number != NUMBER_NONE || new->given_number != NUMBER_NONE ||
		    !old->grouped || !new->grouped || old->number == new->number ||
		    strcmp(old->name, new->name) != 0 ||
		    strcmp(served->spec->config.source, spec->config.source) != 0)
			continue;
		error_set(err, -EINVAL,
			  "it is served as number %d of %s, which another volume asks for; give "
			  "one of the two another number",
			  old->number, old->name);
		return blame(plan, spec, err);
	}
	return 0;
}

static int assign_mappings(struct plan *plan, struct error *err)
{
	struct server_config *config = plan->config;
	json_t *described = json_object();
	int code = 0;

	for (size_t i = 0; !code && i < config->volume_count; i++)
		if (!(code = claim(plan, config->volumes[i], CLAIM_GIVEN, err)))
			json_object_set(described, config->volumes[i]->config.name, json_true());
	if (!code)
		code = include_added(plan, described, err);
	json_decref(described);
	if (code)
		return code;
	saved_exports_mark_used(&plan->server->saved_exports, plan->claims);
	for (enum claim_pass pass = CLAIM_REMEMBERED; pass < CLAIM_PASSES; pass++)
		for (size_t i = 0; i < config->volume_count; i++)
			if (claim(plan, config->volumes[i], pass, err))
				return err->code;
	for (size_t i = 0; i < config->volume_count; i++)
		if (check_numbers_stay(plan, config->volumes[i], err))
			return err->code;
	return 0;
}

static void add_if(json_t *what, bool differs, const char *name)
{
	if (differs)
		json_array_append_new(what, json_string(name));
}

static json_t *reasons_to_reopen(const struct volume_spec *old, const struct volume_spec *new)
{
	json_t *what = json_array();

	add_if(what, strcmp(old->config.source, new->config.source) != 0, "source");
	add_if(what, old->config.block_size != new->config.block_size, "block-size");
	add_if(what, old->config.write_through != new->config.write_through, "write-cache");
	add_if(what, old->config.read_only != new->config.read_only, "read-only");
	add_if(what, new->config.protection && old->config.protection != new->config.protection,
	       "protection");
	add_if(what,
	       memcmp(&old->identity, &new->identity, sizeof(old->identity)) != 0 ||
		       memcmp(&old->identity_mask, &new->identity_mask, sizeof(old->identity)) !=
			       0 ||
		       (!uuid_is_null(new->config.adopt) &&
			uuid_compare(old->config.adopt, new->config.adopt) != 0),
	       "identity");
	return what;
}

static bool must_grow(const struct served_volume *served, const struct volume_spec *new)
{
	const struct volume_config *wanted = &new->config;

	return served->volume && wanted->grows && wanted->create_bytes > served->volume->size_bytes;
}

static json_t *differences(const struct served_volume *served, const struct volume_spec *new)
{
	const struct volume_spec *old = served->spec;
	json_t *what = json_array();
	bool access_differs = false;

	for (int i = 0; i < SERVICE_COUNT; i++) {
		add_if(what, !mapping_same(&old->mappings[i], &new->mappings[i]),
		       i < NAMED_SERVICES ? services[i].group_key : "rnbd");
		access_differs |= !access_equal(old->mappings[i].access, new->mappings[i].access);
	}
	add_if(what, access_differs, "allow");
	add_if(what, old->iops_limit != new->iops_limit, "iops-limit");
	add_if(what, old->bandwidth_limit != new->bandwidth_limit, "bandwidth-limit");
	add_if(what, must_grow(served, new), "size");
	return what;
}

static bool has_address(const struct server_config *config, size_t index,
			const struct address *address)
{
	return index < config->address_count &&
	       address_same_host(&config->addresses[index], address);
}

static void compare_servers(const struct plan *plan)
{
	const struct server_config *old = plan->server->config, *new = plan->config;

	for (size_t i = 0; i < old->address_count; i++)
		if (!has_address(new, i, &old->addresses[i]))
			list_change(plan, "unlisten", address_host_text(&old->addresses[i]).text,
				    NULL);
	for (size_t i = 0; i < new->address_count; i++)
		if (!has_address(old, i, &new->addresses[i]))
			list_change(plan, "listen", address_host_text(&new->addresses[i]).text,
				    NULL);
	if (!access_equal(old->access, new->access))
		list_change(plan, "change", "the server", json_pack("[s]", "allow"));
}

static void compare_volumes(struct plan *plan)
{
	json_t *named = json_object();

	plan->step_count = plan->config->volume_count;
	plan->steps = NEW_ARRAY(struct step, plan->step_count);

	for (size_t i = 0; i < plan->step_count; i++) {
		struct volume_spec *spec = plan->config->volumes[i];
		struct served_volume *served = served_find(plan->server, spec->config.name);
		json_t *reasons = served ? reasons_to_reopen(served->spec, spec) : NULL;
		bool stays = served && !json_array_size(reasons);
		json_t *what = stays ? differences(served, spec) : json_incref(reasons);

		plan->steps[i] = (struct step){ spec, stays ? served : NULL, NULL };
		json_object_set(named, spec->config.name, json_true());
		if (stays)
			json_object_set(plan->staying, spec->config.name, json_true());
		if (!stays || json_array_size(what))
			list_change(plan,
				    stays    ? "change"
				    : served ? "replace"
					     : "add",
				    spec->config.name, json_incref(what));
		json_decref(what);
		json_decref(reasons);
	}
	list_for_each (served, &plan->server->volumes, struct served_volume, link) {
		if (!json_object_get(plan->staying, served->name) && served->volume &&
		    volume_can_persist(served->volume))
			json_object_set_nocheck(plan->freed_sources, served->spec->config.source,
						json_true());
		if (!json_object_get(named, served->name))
			list_change(plan, "remove", served->name, NULL);
	}
	json_decref(named);
}

/* A volume cannot be grown from two threads, and the other one may be stuck on its disk. */
static int check_resizes(const struct plan *plan, struct error *err)
{
	for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
		if (step->served && must_grow(step->served, step->spec) &&
		    change_is_resizing(step->served->volume))
			return error_set(err, -EBUSY,
					 "%s is being resized; try again when that has finished",
					 step->served->name);
	return 0;
}

/*
 * Whether a volume that cannot be opened waits instead of failing the start. That holds for one
 * from the file or a request, and for one of several on the command line whose record is unusable.
 */
static bool may_wait(const struct plan *plan, const struct volume_spec *spec, int code)
{
	return !plan->server->running &&
	       (spec->origin != FROM_FLAGS ||
		(plan->step_count > 1 && (code == -EBADMSG || code == -ENOTSUP)));
}

/* Opens new volumes before any old one is closed, if it can, so that a mistake changes nothing. */
static int open_new(struct plan *plan, struct error *err)
{
	for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
		const struct volume_config *config = &step->spec->config;
		int code = 0;

		if (step->served || json_object_get(plan->freed_sources, config->source))
			continue;
		if (!plan->how->dry_run)
			code = served_open(plan->server, step->spec, plan->server->running,
					   &step->opened, err);
		else if (!config->create_bytes && !volume_source_has_scheme(config->source) &&
			 access(config->source, R_OK))
			code = error_set(err, -errno, "%s: %s", config->source, strerror(errno));
		else
			code = served_check_spec(plan->server, step->spec, err);
		if (code && !may_wait(plan, step->spec, code))
			return blame(plan, step->spec, err);
	}
	return 0;
}

static void adopt_config(struct plan *plan)
{
	struct server *server = plan->server;
	struct server_config *old = server->config;
	json_t *old_claims = server->claims;

	free(plan->config->volumes);
	plan->config->volumes = NULL;
	plan->config->volume_count = 0;
	for (int i = 0; i < SERVICE_COUNT; i++) {
		catalog_set_access(server->catalogs[i], plan->config->access);
		server->catalogs[i]->listeners = config_listener_set(plan->config);
	}
	pthread_mutex_lock(&server->lock);
	server->config = plan->config;
	pthread_mutex_unlock(&server->lock);
	server->claims = plan->claims;
	plan->claims = old_claims;
	plan->config = old;
}

static void carry_out(struct plan *plan)
{
	struct server *server = plan->server;
	bool removed_any = false;
	struct error err;

	/* Removals come first, so that a wider access list never exposes a volume that is to go. */
	list_for_each (served, &server->volumes, struct served_volume, link) {
		if (json_object_get(plan->staying, served->name))
			continue;
		if (!mappings_have_name(plan->claims, served->name) &&
		    saved_exports_forget(&server->saved_exports, served->name, &err))
			warn(plan, err.text);
		served_remove(server, served);
		removed_any = true;
	}
	for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
		if (step->served)
			served_unmap_changed(server, step->served, step->spec);
	/*
	 * An export gets a list of its own before the server's changes, and loses one afterwards,
	 * so that a host which both configurations admit is never evicted.
	 */
	adopt_config(plan);
	for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
		if (step->served && served_change(server, step->served, step->spec, &err))
			warn(plan, err.text);
	if (removed_any && served_close_removed(server, REMOVAL_PATIENCE_MS, &err))
		warn(plan, err.text);
	for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
		struct served_volume *served =
			step->served ? step->served
				     : served_add(server, step->spec, step->opened, false);

		step->opened = NULL;
		if (step->served) {
			served_restore_paths(server, served);
			endpoints_announce(server, served);
		}
		if (served->spec->origin == FROM_FILE &&
		    saved_exports_disown(&server->saved_exports, served->spec, &err))
			warn(plan, err.text);
		if (served->problem && server->running)
			warn(plan, served->problem);
	}
}

static int prepare(struct plan *plan, struct error *err)
{
	struct server *server = plan->server;

	// NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-*): both began as zeros.
	if (memcmp(&server->fixed, &plan->config->fixed, sizeof(server->fixed)) != 0)
		return error_set(err, -EINVAL,
				 "gateway, protocols, ports, fabric, crc, srq, rtrs-depth, "
				 "threads, max-connections, "
				 "metrics and state-dir change only with a restart");
	if (assign_mappings(plan, err)) {
		if (plan->how->misused)
			*plan->how->misused = true;
		return err->code;
	}
	if (server->config)
		compare_servers(plan);
	compare_volumes(plan);
	if (server->running && !plan->how->dry_run && json_array_size(plan->how->changes) &&
	    saved_exports_check_room(&server->saved_exports, err))
		return err->code;
	if (check_resizes(plan, err) || open_new(plan, err))
		return err->code;
	if (plan->how->dry_run)
		return 0;
	if (listeners_prepare(server, plan->config, err))
		return err->code;
	if (!plan->how->file ||
	    saved_exports_save_applied(&server->saved_exports, plan->how->file, err) == 0)
		return 0;
	listeners_abort(server);
	return err->code;
}

int server_apply(struct server *server, struct server_config *config, const struct application *how,
		 struct error *err)
{
	struct plan plan = { server,	    config,	   how,
			     json_object(), json_object(), .freed_sources = json_object() };
	int code = prepare(&plan, err);

	if (!code && !how->dry_run) {
		carry_out(&plan);
		listeners_commit(server);
	}
	for (size_t i = 0; i < plan.step_count; i++)
		if (plan.steps[i].opened)
			volume_close(plan.steps[i].opened);
	free(plan.steps);
	json_decref(plan.claims);
	json_decref(plan.staying);
	json_decref(plan.freed_sources);
	config_free(plan.config);
	return code;
}
