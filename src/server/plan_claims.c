/* Gives each volume its names and numbers, and refuses any that two volumes would have. */
#include <stdio.h>

#include "base/text.h"
#include "server/plan.h"

#define SET_ASIDE "for a host in"

struct claim {
	char key[SERVICE_NAME_BYTES + 32];
};

/* A subsystem or a target that volumes share, as it is to be. */
struct group {
	enum service service;
	const struct volume_spec **members;
	size_t count;
	const struct volume_spec *first_open;
	int lowest_new; /* Lower numbers may have been in use before the state was lost. */
};

struct claiming {
	struct plan *plan;
	struct dictionary groups; /* By name. */
};

static struct claim claim_of(const char *kind, const char *name, int number)
{
	struct claim claim;

	snprintf(claim.key, sizeof(claim.key), number == NUMBER_NONE ? "%s %s" : "%s %s, number %d",
		 kind, name, number);
	return claim;
}

static struct claim claim_of_bytes(const char *kind, const uint8_t bytes[16])
{
	char digits[33];

	text_hex(digits, bytes, 16);
	return claim_of(kind, digits, NUMBER_NONE);
}

static struct claim claim_of_number(enum service service, const char *group, int number)
{
	return claim_of(services[service].name_key, group, number);
}

const struct volume_spec *plan_number_holder(const struct plan *plan, const char *group, int number)
{
	const struct volume_spec *holder = NULL;

	for (enum service i = 0; i < NAMED_SERVICES && !holder; i++)
		holder = dictionary_get(&plan->claims, claim_of_number(i, group, number).key);
	return holder;
}

struct export_name plan_hosts_number_key(const char *target, int number)
{
	struct export_name key;

	snprintf(key.text, sizeof(key.text), "%d of a host in %.190s", number, target);
	return key;
}

static bool was_used(const struct state *state, const char *group, int number)
{
	return state_numbered(state, group, number) ||
	       state_numbered(state, plan_hosts_number_key(group, number).text, number);
}

/* Returns the other volume that has the claim, or NULL once this one has it. */
static const struct volume_spec *take(struct plan *plan, struct claim claim,
				      const struct volume_spec *spec)
{
	const struct volume_spec *holder = dictionary_get(&plan->claims, claim.key);

	if (!holder)
		dictionary_set(&plan->claims, claim.key, (void *)spec);
	return holder == spec ? NULL : holder;
}

static int refuse_both(const struct volume_spec *holder, const struct volume_spec *spec,
		       struct claim claim, struct error *err)
{
	return error_set(err, -EINVAL,
			 "'%s' and '%s' cannot both have the %s; volumes share a name only through "
			 "--subsystem or --target",
			 holder->config.name, spec->config.name, claim.key);
}

static int insist(struct plan *plan, struct claim claim, const struct volume_spec *spec,
		  struct error *err)
{
	const struct volume_spec *holder = take(plan, claim, spec);

	return holder ? refuse_both(holder, spec, claim, err) : 0;
}

static int join_group(struct claiming *claiming, const struct volume_spec *spec,
		      enum service service, struct error *err)
{
	const char *name = spec->mappings[service].name;
	struct claim claim = claim_of_number(service, name, NUMBER_NONE);
	struct group *group = dictionary_get(&claiming->groups, name);

	if (!group) {
		if (insist(claiming->plan, claim, spec, err))
			return err->code;
		group = NEW(struct group);
		*group = (struct group){ service, .lowest_new = services[service].first_number };
		dictionary_set(&claiming->groups, name, group);
	}
	if (group->count == GROUP_VOLUMES_MAX)
		return error_set(err, -EINVAL, "a %s holds up to %d volumes",
				 services[service].group_key, GROUP_VOLUMES_MAX);
	group->members = must(reallocarray(group->members, group->count + 1, sizeof(void *)));
	group->members[group->count++] = spec;
	return 0;
}

/* Claims what a description gives; and of a volume that is not in the plan, what it has. */
static int claim_given(struct claiming *claiming, const struct volume_spec *spec, struct error *err)
{
	struct plan *plan = claiming->plan;
	const struct identity *given = &spec->identity;

	if (take(plan, claim_of("name", spec->config.name, NUMBER_NONE), spec))
		return error_set(err, -EINVAL,
				 "two volumes would be named '%s'; give each file once, with a "
				 "name of its own, as NAME=SOURCE",
				 spec->config.name);
	for (enum service i = 0; i < NAMED_SERVICES; i++) {
		const struct mapping_spec *mapping = &spec->mappings[i];

		if (mapping->grouped && join_group(claiming, spec, i, err))
			return err->code;
		if (*mapping->name && (!mapping->grouped || mapping->number != NUMBER_NONE) &&
		    insist(plan,
			   claim_of_number(i, mapping->name,
					   mapping->grouped ? mapping->number : NUMBER_NONE),
			   spec, err))
			return err->code;
	}

	const struct {
		const char *kind;
		const uint8_t *bytes;
	} names[] = { { "uuid", given->uuid },
		      { "nguid", given->nguid },
		      { "naa", given->naa },
		      { "adopt-identity", spec->config.adopt } };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (!all_zero(names[i].bytes, 16) &&
		    insist(plan, claim_of_bytes(names[i].kind, names[i].bytes), spec, err))
			return err->code;
	return 0;
}

/* Claims what is known only of a volume that is open. */
static int claim_found(struct claiming *claiming, const struct volume_spec *spec, struct error *err)
{
	if (uuid_is_null(spec->disk.uuid))
		return 0;

	struct claim uuid = claim_of_bytes("uuid", spec->disk.uuid);
	const struct volume_spec *holder = take(claiming->plan, uuid, spec);

	/* Several read-only volumes may be one file. */
	if (holder && !(holder->config.read_only && spec->config.read_only))
		return refuse_both(holder, spec, uuid, err);
	for (enum service i = 0; i < NAMED_SERVICES; i++) {
		struct export_name name = mapping_export_name(spec, i);
		struct group *group = spec->mappings[i].grouped
					      ? dictionary_get(&claiming->groups, name.text)
					      : NULL;

		if (!group &&
		    insist(claiming->plan, claim_of_number(i, name.text, NUMBER_NONE), spec, err))
			return err->code;
		if (group && !group->first_open)
			group->first_open = spec;
		if (group && group->first_open->disk.server_number != spec->disk.server_number)
			return error_set(
				err, -EINVAL,
				"the volumes of %s have to be all local, or all in one Ceph "
				"pool and namespace",
				name.text);
	}
	return 0;
}

static bool looks_default(const struct mapping_spec *mapping, enum service service)
{
	const char *prefix = services[service].name_prefix;

	return *mapping->name && strncmp(mapping->name, prefix, strlen(prefix)) == 0;
}

/* False only if the two cannot have a claim in common. It spares a small change most of the work.
 */
static bool may_meet(const struct volume_spec *changed, const struct volume_spec *other)
{
	for (enum service i = 0; i < NAMED_SERVICES; i++) {
		const struct mapping_spec *a = &changed->mappings[i], *b = &other->mappings[i];

		if (looks_default(a, i) || looks_default(b, i) ||
		    (*a->name && strcmp(a->name, b->name) == 0))
			return true;
	}
	return memcmp(changed->disk.uuid, other->disk.uuid, sizeof(uuid_t)) == 0 ||
	       !all_zero(&changed->identity_mask, sizeof(struct identity)) ||
	       !uuid_is_null(changed->config.adopt);
}

/* The running volumes have no conflicts among themselves. */
static void claim_neighbours(struct claiming *claiming, const struct step *step)
{
	struct error ignored;

	list_for_each (other, &claiming->plan->server->volumes, struct served_volume, link) {
		if (other == step->served || !may_meet(step->spec, other->spec))
			continue;
		claim_given(claiming, other->spec, &ignored);
		claim_found(claiming, other->spec, &ignored);
	}
}

static bool take_number(struct plan *plan, struct volume_spec *spec, enum service service,
			int number)
{
	struct mapping_spec *mapping = &spec->mappings[service];

	if (number < services[service].first_number || number > services[service].last_number ||
	    take(plan, claim_of_number(service, mapping->name, number), spec))
		return false;
	mapping->number = number;
	return true;
}

/* The mapping that the same disk has in the same subsystem or target now, or NULL. */
static const struct mapping_spec *running_mapping(const struct step *step, enum service service)
{
	const struct volume_spec *old = step->served ? step->served->spec : NULL;

	return old && old->mappings[service].grouped &&
			       strcmp(old->mappings[service].name,
				      step->spec->mappings[service].name) == 0 &&
			       spec_same_source(old, step->spec)
		       ? &old->mappings[service]
		       : NULL;
}

/* A number that hosts know the disk by. Another volume's `nsid` or `lun` cannot take it. */
static int keep_number(struct claiming *claiming, struct step *step, enum service service,
		       struct error *err)
{
	const struct mapping_spec *old = running_mapping(step, service);
	const char *group = step->spec->mappings[service].name;
	int number =
		old && step->served->volume ? old->number : saved_export_number(step->saved, group);

	if (number == NUMBER_NONE || take_number(claiming->plan, step->spec, service, number))
		return 0;

	const struct volume_spec *holder = plan_number_holder(claiming->plan, group, number);
	bool is_current =
		old ? old->given_number == NUMBER_NONE : claiming->plan->desired->is_start;

	if (!is_current || !holder || holder->mappings[service].given_number == NUMBER_NONE ||
	    (!old && state_numbered(&claiming->plan->server->state, group, number) != step->saved))
		return 0;
	error_format(err, -EINVAL,
		     "it is served as number %d of %s, which another volume asks for; give one of "
		     "the two another number",
		     number, group);
	return step_blame(claiming->plan, step, err);
}

/* If the state directory has been lost, the disk itself may still know its number. */
static int recover_number(struct claiming *claiming, struct step *step, enum service service,
			  struct error *err)
{
	const struct state *state = &claiming->plan->server->state;
	const char *name = step->spec->mappings[service].name;
	struct group *group = dictionary_get(&claiming->groups, name);
	const struct disk_mark *mark = step->opens && step->facts ? &step->facts->mark : NULL;
	int number = mark ? disk_mark_number(mark, name) : NUMBER_NONE;

	if (number != NUMBER_NONE && !state_numbered(state, name, number) &&
	    take_number(claiming->plan, step->spec, service, number))
		group->lowest_new = MAX(group->lowest_new, number + 1);
	if (!mark || !mark->cannot_tell || !claiming->plan->desired->is_start || !state->is_new ||
	    step->spec->origin != FROM_FILE || group->count == 1)
		return 0;
	error_format(err, -EINVAL,
		     "%s holds data, and the state directory does not say which number hosts know "
		     "it by in %s; restore that directory, or give each volume its '%s'",
		     step->spec->config.source, name, services[service].number_key);
	return step_blame(claiming->plan, step, err);
}

/* A waiting volume has a number set aside, which no host has seen yet. */
static int keep_reserved_number(struct claiming *claiming, struct step *step, enum service service,
				struct error *err)
{
	const struct mapping_spec *old = running_mapping(step, service);

	if (old)
		take_number(claiming->plan, step->spec, service, old->number);
	return 0;
}

/* The lowest number that no disk has had. If there is none, the one that was freed longest ago. */
static int choose_number(struct claiming *claiming, struct step *step, enum service service,
			 struct error *err)
{
	struct plan *plan = claiming->plan;
	const struct state *state = &plan->server->state;
	const char *name = step->spec->mappings[service].name;
	struct group *group = dictionary_get(&claiming->groups, name);
	int first = services[service].first_number, end = first + GROUP_VOLUMES_MAX,
	    oldest = NUMBER_NONE;
	uint64_t oldest_ns = UINT64_MAX;

	if (state->damaged) {
		error_format(err, -EBADMSG, "it gets no new number while another's is unknown: %s",
			     state->damaged->problem);
		return step_fail(plan, step, err);
	}
	for (int number = group->lowest_new; number < end; number++) {
		const void *wanted_by =
			dictionary_get(&plan->claims, claim_of(SET_ASIDE, name, number).key);

		group->lowest_new += number == group->lowest_new && !wanted_by;
		if ((!wanted_by || wanted_by == step->spec) && !was_used(state, name, number) &&
		    take_number(plan, step->spec, service, number))
			return 0;
	}
	for (int number = first; number < end; number++) {
		const struct saved_export *former = state_numbered(state, name, number);
		uint64_t freed_ns = former ? former->changed_ns : 0;

		if (freed_ns < oldest_ns && !plan_number_holder(plan, name, number)) {
			oldest = number;
			oldest_ns = freed_ns;
		}
	}
	take_number(plan, step->spec, service,
		    oldest); /* The group is not full, so there is one. */
	return 0;
}

/* A number that `visible-to` gives one host is not free for a volume that this host would see. */
static void set_aside_hosts_numbers(struct claiming *claiming, const char *name,
				    struct group *group)
{
	for (size_t i = 0; group->service == SERVICE_ISCSI && i < group->count; i++) {
		const struct visibility *visibility = group->members[i]->visibility;

		for (size_t j = 0; visibility && j < visibility->count; j++)
			if (visibility->hosts[j].lun != VISIBLE_OWN_NUMBER)
				take(claiming->plan,
				     claim_of(SET_ASIDE, name, visibility->hosts[j].lun),
				     group->members[i]);
	}
}

static int assign_numbers(struct claiming *claiming, struct error *err)
{
	/* Each is tried for all volumes before the next. */
	static int (*const passes[])(struct claiming *, struct step *, enum service,
				     struct error *) = { keep_number, recover_number,
							 keep_reserved_number, choose_number };
	struct plan *plan = claiming->plan;

	dictionary_for_each (item, &claiming->groups)
		set_aside_hosts_numbers(claiming, item->key, item->value);
	for (size_t pass = 0; pass < ARRAY_SIZE(passes); pass++)
		for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
			for (enum service i = 0; step->spec && i < NAMED_SERVICES; i++)
				if (step->spec->mappings[i].number == NUMBER_NONE &&
				    passes[pass](claiming, step, i, err))
					return err->code;
	return 0;
}

static int check_hosts_numbers(const struct plan *plan, const struct group *group,
			       struct error *err)
{
	struct visible_volume *volumes = NEW_ARRAY(struct visible_volume, group->count);
	const struct volume_spec **specs = NEW_ARRAY(const struct volume_spec *, group->count);
	size_t count = 0, culprit;

	for (size_t i = 0; group->service == SERVICE_ISCSI && i < group->count; i++) {
		const struct volume_spec *spec = specs[count] = group->members[i];

		volumes[count] = (struct visible_volume){ spec->config.name,
							  spec->mappings[SERVICE_ISCSI].number,
							  spec->visibility };
		count += volumes[count].number != NUMBER_NONE;
	}

	int code = visibility_check_numbers(volumes, count, &culprit, err);

	if (code && plan->desired->config)
		spec_blame(plan->config, specs[culprit], err);
	free(volumes);
	free(specs);
	return code;
}

/* An added volume that is not being served yet never prevents a start or a reload. */
static void leave_out(struct plan *plan, struct step *step, struct error *err)
{
	error_prefix(err, step->spec->config.name);
	json_array_append_new(plan->warnings,
			      json_sprintf("an added volume is left out: %s", err->text));
	*step = (struct step){ .problem = step->problem };
}

static int claim_all(struct claiming *claiming, struct error *err)
{
	struct plan *plan = claiming->plan;
	struct step *end = plan->steps + plan->step_count;

	for (struct step *step = plan->steps; step < end; step++) {
		if (!step->spec)
			continue;

		const struct volume *volume = step_volume(step);

		step->spec->disk.server_number = volume ? (uint8_t)volume->server_number : 0;
		step->spec->disk.block_size =
			volume ? volume->block_size : step->spec->config.block_size;
		uuid_clear(step->spec->disk.uuid);
		if (volume)
			uuid_copy(step->spec->disk.uuid, volume->identity.uuid);
		if (!plan->desired->config)
			claim_neighbours(claiming, step);
		if (mappings_resolve(plan->config, step->spec, err) == 0 &&
		    claim_given(claiming, step->spec, err) == 0)
			continue;
		if (!plan->desired->config || step->served || step->spec->origin != FROM_CONTROL)
			return step_blame(plan, step, err);
		leave_out(plan, step, err);
	}
	for (struct step *step = plan->steps; step < end; step++)
		if (step->spec && claim_found(claiming, step->spec, err) &&
		    step_fail(plan, step, err))
			return err->code;
	if (assign_numbers(claiming, err))
		return err->code;
	dictionary_for_each (item, &claiming->groups)
		if (check_hosts_numbers(plan, item->value, err))
			return err->code;
	return 0;
}

static void free_group(void *group)
{
	free(((struct group *)group)->members);
	free(group);
}

int plan_claim(struct plan *plan, struct error *err)
{
	struct claiming claiming = { .plan = plan };
	int code = claim_all(&claiming, err);

	dictionary_clear(&claiming.groups, free_group);
	return code;
}
