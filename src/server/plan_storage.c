/* Decides what each step needs of its storage, and refuses what would lose or mix up a disk. */
#include "server/plan.h"
#include "server/pools.h"
#include "volume/nexus.h"

/* The source that the step's name has had, if no volume is to go on with that one. */
static const char *abandoned_source(const struct plan *plan, const struct step *step)
{
	const struct saved_export *saved =
		state_find(&plan->server->state, step->spec->config.name);

	if (step->spec->origin != FROM_FILE || step->saved || !saved || saved->problem ||
	    dictionary_get(&plan->in_use, saved->file) || volume_source_has_scheme(saved->source) ||
	    volume_source_has_scheme(step->spec->config.source))
		return NULL;
	return saved->source;
}

static int check_adoption(const struct plan *plan, const struct step *step, struct error *err)
{
	const uint8_t *adopt = step->spec->config.adopt;
	const char *holder = NULL;

	if (uuid_is_null(adopt))
		return 0;
	list_for_each (other, &plan->server->volumes, struct served_volume, link)
		if (other != step->served && other->volume &&
		    uuid_compare(other->volume->identity.uuid, adopt) == 0)
			holder = other->name;
	for (const struct step *other = plan->steps; other < plan->steps + plan->step_count;
	     other++)
		if (other != step && step_volume(other) &&
		    uuid_compare(step_volume(other)->identity.uuid, adopt) == 0)
			holder = other->spec->config.name;
	return holder ? error_set(err, -EINVAL,
				  "'%s' is being served with that identity; remove it first",
				  holder)
		      : 0;
}

static int describe_opening(const struct plan *plan, struct step *step, struct error *err)
{
	const struct volume_spec *spec = step->spec;
	const struct saved_export *named = state_find(&plan->server->state, spec->config.name);

	if (spec->origin == FROM_FILE)
		step->size_bytes = MAX(step->size_bytes, spec->config.create_bytes);
	if (!step->opens)
		return 0;
	if (step->saved && spec->origin != FROM_FLAGS)
		step->size_bytes = MAX(step->size_bytes, step->saved->size_bytes);
	step->may_create = spec->origin == FROM_FLAGS ||
			   !(plan->desired->is_start ||
			     (step->served && spec_same_source(step->served->spec, spec)));
	step->may_create &= !spec->is_redirected;
	step->former_source = abandoned_source(plan, step);
	if (named && named->problem)
		return error_set(err, -EBADMSG, "%s", named->problem);
	return check_adoption(plan, step, err);
}

/* Opening would find it locked, but a dry run takes no locks, and by then a volume may be closed.
 */
static int check_file_is_free(const struct plan *plan, const struct step *step, struct error *err)
{
	const struct volume_spec *spec = step->spec, *holder = NULL;

	if (!plan->server->config || volume_source_has_scheme(spec->config.source))
		return 0;
	if (plan->desired->config)
		holder = dictionary_get(&plan->files, spec->config.source);
	else
		list_for_each (other, &plan->server->volumes, struct served_volume, link)
			if (other != step->served && other->volume &&
			    spec_same_source(other->spec, spec))
				holder = other->spec;
	if (!holder || holder == spec || (holder->config.read_only && spec->config.read_only))
		return 0;
	return error_set(err, -EBUSY,
			 "%s: it is locked by '%s', and is named twice; give each file once, or "
			 "make both read-only",
			 spec->config.source, holder->config.name);
}

/* A volume that stays open comes before one that is to be opened. */
static void list_files(struct plan *plan)
{
	for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
		if (step->spec &&
		    (step->opens ? !dictionary_get(&plan->files, step->spec->config.source)
				 : step->served->volume != NULL))
			dictionary_set(&plan->files, step->spec->config.source, step->spec);
}

static bool has_data_only_in_memory(const struct served_volume *served)
{
	if (!served->volume || strncmp(served->spec->config.source, "mem:", strlen("mem:")) != 0)
		return false;

	size_t count;
	struct host_usage *hosts = volume_usage(served->volume, &count);
	bool written = false;

	while (count--)
		written |= hosts[count].usage.counts[COUNT_BYTES + BLOCK_WRITE] != 0;
	free(hosts);
	return written;
}

/* A mem: volume is known only by its name, so a new name would be a removal and an addition. */
static bool seems_renamed(const struct plan *plan, const struct step *step)
{
	for (size_t i = 0; !step->spec && i < plan->step_count; i++)
		if (!plan->steps[i].served &&
		    spec_same_source(plan->steps[i].spec, step->served->spec))
			return true;
	return false;
}

static int check_memory_stays(const struct plan *plan, const struct step *step, struct error *err)
{
	if (!step->served || (step->spec && !step->replaces) ||
	    !has_data_only_in_memory(step->served) ||
	    !(step->replaces || seems_renamed(plan, step)))
		return 0;
	return error_set(err, -EINVAL,
			 "%s has its data in memory, and this change would empty it; if that is "
			 "meant, run 'ferry ctl remove %s' first",
			 step->served->name, step->served->name);
}

int plan_steps(struct plan *plan, const struct dictionary *facts, struct error *err)
{
	struct step *end = plan->steps + plan->step_count;

	for (struct step *step = plan->steps; step < end; step++) {
		step->replaces = step->served && step->spec && !step->follows &&
				 spec_needs_reopening(step->served->spec, step->spec);
		step->opens |= step->replaces || !step->served;
		step->is_pooled |= step->spec && pool_of_spec(plan->config, step->spec);
		if (step->spec || step->deletes)
			step->facts = dictionary_get(facts, step->spec ? step->spec->config.name
								       : step->served->name);
	}
	plan_recall(plan);
	list_files(plan);
	for (struct step *step = plan->steps; step < end; step++) {
		if (check_memory_stays(plan, step, err))
			return err->code;

		int code = step->spec ? describe_opening(plan, step, err) : 0;

		if (!code && step->spec && step->opens)
			code = check_file_is_free(plan, step, err);
		if (!code && step->spec)
			code = plan_check_same_disk(plan, step, err);
		if (!code && step->facts && step->facts->code)
			code = error_set(err, step->facts->code, "%s", step->facts->problem);
		if (code && step_fail(plan, step, err))
			return code;
	}
	return 0;
}
