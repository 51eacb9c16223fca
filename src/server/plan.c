/* Pairs the desired volumes with the running ones. */
#include "server/plan.h"

#include "base/text.h"
#include "server/names.h"
#include "server/offer.h"
#include "server/pools.h"
#include "server/refusals.h"

static struct step *add_step(struct plan *plan, struct served_volume *served,
			     struct volume_spec **owner)
{
	struct step *step = &plan->steps[plan->step_count++];

	*step = (struct step){ served, owner ? *owner : NULL, .owner = owner };
	return step;
}

/* A step that leaves the description as it is. Its names and numbers are worked out on a copy. */
static struct step *add_kept(struct plan *plan, struct served_volume *served)
{
	struct step *step = add_step(plan, served, NULL);

	step->spec = step->copy = spec_copy(served->spec);
	step->owner = &step->copy;
	return step;
}

struct volume *step_volume(const struct step *step)
{
	if (!step->spec || step->problem)
		return NULL;
	if (step->opens)
		return step->facts ? step->facts->opened : NULL;
	return step->served->volume;
}

int step_blame(const struct plan *plan, const struct step *step, struct error *err)
{
	if (!plan->desired->config)
		return err->code;
	return step->spec->origin == FROM_CONTROL ? error_prefix(err, step->spec->config.name)
						  : spec_blame(plan->config, step->spec, err);
}

/*
 * At a start, a volume from the file or from a request may wait, and so may one of several on the
 * command line whose record is unusable. One that is waiting already may go on, through an upgrade
 * too.
 */
int step_fail(const struct plan *plan, struct step *step, struct error *err)
{
	bool unusable = err->code == -EBADMSG || err->code == -ENOTSUP;

	if (!step->spec)
		return err->code;
	if (plan->server->offer ? !offer_has_open(plan->server->offer, step->spec->config.name)
	    : plan->desired->is_start
		    ? step->spec->origin != FROM_FLAGS || (plan->step_count > 1 && unusable)
		    : plan->desired->config && !step->opens && !step->served->volume) {
		if (!step->problem)
			step->problem = must(strdup(err->text));
		return 0;
	}
	return step_blame(plan, step, err);
}

/* Whether a request has removed the file's volume, or put another in its place. */
static bool is_overruled(const struct plan *plan, const struct volume_spec *spec)
{
	const struct state *state = &plan->server->state;
	const struct saved_export *saved = state_find(state, spec->config.name);

	return plan->desired->keeps_requests && spec->origin == FROM_FILE && saved &&
	       (saved->added ||
		dictionary_get(&state->exports,
			       export_file_of(spec->config.name, ENDING_REMOVED).name));
}

/* The file may take over an added volume, but not push it out. */
static int check_takeover(const struct plan *plan, const struct step *step, struct error *err)
{
	const struct volume_spec *spec = step->spec;
	const struct saved_export *saved = state_find(&plan->server->state, spec->config.name);

	if (spec->origin != FROM_FILE || !saved || !saved->added ||
	    !export_file_ends(saved, ENDING_LIVE) ||
	    saved_export_has_source(saved, spec->config.source))
		return 0;
	error_format(err, -EINVAL,
		     "'%s' has been added with the source %s; remove or rename that volume, or "
		     "choose another name",
		     spec->config.name, saved->source);
	return step_blame(plan, step, err);
}

struct pairing {
	struct dictionary described; /* The first step of each name. */
	struct dictionary unpaired;  /* The served volumes, by name. */
	struct dictionary by_source; /* Those of them that a new name may stand for. */
};

static void pair(struct pairing *pairing, struct step *step, struct served_volume *served)
{
	if (step->served || !served || dictionary_get(&pairing->unpaired, served->name) != served)
		return;
	step->served = served;
	dictionary_set(&pairing->unpaired, served->name, NULL);
}

/* A disk is known by its source first, so that a new name is a rename, and only then by its name.
 */
static void pair_volumes(struct plan *plan, struct pairing *pairing)
{
	struct step *end = plan->steps + plan->step_count;

	for (struct step *step = plan->steps; step < end; step++) {
		struct served_volume *served = served_find(plan->server, step->spec->config.name);

		if (served && spec_same_source(served->spec, step->spec))
			pair(pairing, step, served);
	}
	dictionary_for_each (item, &pairing->unpaired) {
		const struct volume_spec *spec = ((struct served_volume *)item->value)->spec;

		if (spec->origin != FROM_CONTROL && spec_source_lasts(spec))
			dictionary_set(&pairing->by_source, spec->config.source, item->value);
	}
	for (struct step *step = plan->steps; step < end; step++)
		if (step->spec->origin != FROM_CONTROL)
			pair(pairing, step,
			     dictionary_get(&pairing->by_source, step->spec->config.source));
	for (struct step *step = plan->steps; step < end; step++)
		pair(pairing, step, served_find(plan->server, step->spec->config.name));
}

static int list_all_volumes(struct plan *plan, struct error *err)
{
	const struct server *server = plan->server;
	struct server_config *config = plan->config;
	struct pairing pairing = { 0 };
	int code = 0;

	plan->steps = NEW_ARRAY(struct step, config->volume_count + server->volume_count);
	for (size_t i = 0; i < config->volume_count && !code; i++) {
		const struct volume_spec *spec = config->volumes[i];
		bool is_hidden = spec->origin == FROM_CONTROL &&
				 (dictionary_get(&pairing.described, spec->config.name) ||
				  served_find(server, spec->config.name) ||
				  !state_find(&server->state, spec->config.name));

		if (is_hidden)
			continue;
		if (is_overruled(plan, spec)) {
			json_array_append_new(
				plan->warnings,
				json_sprintf("the file's %s has been removed with 'ferry ctl'; "
					     "a reload brings it back",
					     spec->config.name));
			continue;
		}

		struct step *step = add_step(plan, NULL, &config->volumes[i]);

		plan_redirect(plan, step->spec);
		dictionary_set(&pairing.described, spec->config.name, step);
		code = check_takeover(plan, step, err);
	}
	list_for_each (served, &server->volumes, struct served_volume, link)
		dictionary_set(&pairing.unpaired, served->name, served);
	pair_volumes(plan, &pairing);
	dictionary_for_each (item, &pairing.unpaired) {
		struct served_volume *served = item->value;

		if (served->spec->origin == FROM_CONTROL)
			add_kept(plan, served);
		else
			add_step(plan, served, NULL);
	}
	dictionary_clear(&pairing.described, NULL);
	dictionary_clear(&pairing.unpaired, NULL);
	dictionary_clear(&pairing.by_source, NULL);
	if (!code && plan->step_count > VOLUMES_MAX) {
		size_t count = 0;

		for (size_t i = 0; i < plan->step_count; i++)
			count += plan->steps[i].spec != NULL;
		if (count > VOLUMES_MAX)
			code = error_set(err, -EINVAL, "a server has up to %d volumes",
					 VOLUMES_MAX);
	}
	return code;
}

static int refuse_name(const struct served_volume *holder, struct error *err)
{
	return error_set(err, -EEXIST,
			 "there is another volume named '%s'; remove it, or choose another name",
			 holder->name);
}

static int list_added(struct plan *plan, struct served_volume *served, struct error *err)
{
	struct desired_volume *wanted = &plan->desired->volume;

	if (served &&
	    (served->spec->origin != FROM_CONTROL || !spec_same(served->spec, wanted->spec)))
		return refuse_name(served, err);
	if (served) {
		add_kept(plan, served);
		return 0;
	}
	if (plan->server->volume_count >= VOLUMES_MAX)
		return error_set(err, -ENOSPC, "a server has up to %d volumes", VOLUMES_MAX);
	add_step(plan, NULL, &wanted->spec);
	return config_check_groups(plan->config, wanted->spec, err);
}

static int list_rewritten(struct plan *plan, struct served_volume *served, struct error *err)
{
	struct desired_volume *wanted = &plan->desired->volume;
	const char *name = wanted->spec->config.name;
	const struct served_volume *holder = served_find(plan->server, name);

	if (!served->spec->description || strcmp(served->spec->description, wanted->rewritten) != 0)
		return error_set(err, -EAGAIN, "%s has been changed meanwhile; try again",
				 served->name);
	if (holder && holder != served)
		return refuse_name(holder, err);
	add_step(plan, served, &wanted->spec);
	return 0;
}

static int list_removed(struct plan *plan, struct served_volume *served, struct error *err)
{
	struct step *step = add_step(plan, served, NULL);

	step->deletes = plan->desired->volume.wish == WISH_DELETE;
	if (plan->desired->volume.spares_used && served_check_unused(served, err))
		return err->code;
	if (!step->deletes)
		return 0;
	step->is_pooled = pool_of(plan->server, served);
	if (served->spec->origin != FROM_CONTROL)
		return error_set(err, -EINVAL, "only an added volume is deleted, and %s is %s",
				 served->name, origin_phrases[served->spec->origin]);
	if (served_require_open(served, err))
		return err->code;
	return step->is_pooled || volume_can_delete(served->volume)
		       ? 0
		       : error_set(
				 err, -EINVAL,
				 "%s is not a file that ferry may write, so it does not delete it",
				 served->spec->config.source);
}

static int check_listener(const struct plan *plan, struct error *err)
{
	const struct address *listener = &plan->desired->volume.listener;

	for (size_t i = 0; i < plan->config->address_count; i++)
		if (address_same_host(listener, &plan->config->addresses[i]))
			return 0;
	return error_set(err, REFUSED_UNKNOWN,
			 "'%s' is no listener; give an address as --listen has it, like %s",
			 address_host_text(listener).text,
			 address_host_text(&plan->config->addresses[0]).text);
}

static int list_one_volume(struct plan *plan, struct error *err)
{
	const struct desired_volume *wanted = &plan->desired->volume;
	struct served_volume *served = served_find(plan->server, wanted->name);

	plan->steps = NEW(struct step);
	switch (wanted->wish) {
	case WISH_ADD:
		return list_added(plan, served, err);
	case WISH_OPEN:
		if (served && !served->volume)
			add_kept(plan, served)->opens = true;
		return 0;
	case WISH_FOLLOW:
		if (served && served_has_moved(served))
			plan_follow(plan, add_kept(plan, served));
		return 0;
	case WISH_REMOVE:
	case WISH_DELETE:
		return served ? list_removed(plan, served, err) : 0;
	default:
		break;
	}
	if (!served)
		return error_set(err, REFUSED_UNKNOWN, "%s has been removed meanwhile",
				 wanted->name);
	if (wanted->wish == WISH_REWRITE)
		return list_rewritten(plan, served, err);
	if (served_require_open(served, err))
		return err->code;
	add_kept(plan, served)->size_bytes = wanted->size_bytes;
	if (wanted->wish == WISH_PATH)
		return check_listener(plan, err);
	return volume_check_resize(served->volume, wanted->size_bytes, err)
		       ? error_prefix(err, served->name)
		       : 0;
}

int plan_make(struct plan *plan, const struct server *server, struct desired *desired,
	      const struct dictionary *facts, struct error *err)
{
	*plan = (struct plan){ server, desired, desired->config ? desired->config : server->config,
			       .warnings = json_array() };
	// NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-*): both began as zeros.
	if (memcmp(&server->fixed, &plan->config->fixed, sizeof(server->fixed)) != 0)
		return error_set(
			err, -EINVAL,
			"gateway, protocols, ports, advertise, fabric, crc, srq, tos, "
			"rtrs-depth, threads, max-connections, metrics, the API's address, "
			"whether it has TLS, and state-dir change only with a restart; 'ferry ctl "
			"upgrade' changes all but "
			"the first and the last from the server's own file");
	plan->misused = true;
	if (desired->config ? list_all_volumes(plan, err) : list_one_volume(plan, err))
		return err->code;
	plan->misused = false;
	if (plan_steps(plan, facts, err) || plan_check_pools(plan, err))
		return err->code;
	if (plan_claim(plan, err)) {
		plan->misused = err->code == -EINVAL;
		return err->code;
	}
	if (desired->config)
		plan_number_ports(plan);
	plan_remember(plan);
	return 0;
}

void plan_free(struct plan *plan)
{
	for (size_t i = 0; i < plan->step_count; i++) {
		spec_free(plan->steps[i].copy);
		free(plan->steps[i].problem);
	}
	free(plan->steps);
	state_edit_free(&plan->edit);
	json_decref(plan->warnings);
	dictionary_clear(&plan->claims, NULL);
	dictionary_clear(&plan->in_use, NULL);
	dictionary_clear(&plan->files, NULL);
}

void desired_free(struct desired *desired)
{
	config_free(desired->config);
	applied_file_free(&desired->file);
	spec_free(desired->volume.spec);
	free(desired->volume.rewritten);
	*desired = (struct desired){ 0 };
}

int plan_check(const struct config_text *file, struct error *err)
{
	struct desired desired = { 0 };
	struct plan plan;

	if (config_load(&desired.config, &(struct serve_options){ 0 }, file, err))
		return err->code;

	struct server *server = NEW(struct server);

	list_init(&server->volumes);
	server->fixed = desired.config->fixed;

	int code = plan_make(&plan, server, &desired, &(struct dictionary){ 0 }, err);
	int count = (int)plan.step_count;

	plan_free(&plan);
	desired_free(&desired);
	free(server);
	return code ? code : count;
}
