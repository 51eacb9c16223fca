/* The planner's part in pools: who is a member, and whether a quota has room. */
#include "server/plan.h"
#include "server/pools.h"

/* Its volumes are served as before, and so a slip in a pool's name or path would go unnoticed. */
static void warn_of_strays(struct plan *plan)
{
	const struct volume_spec *first = NULL;
	size_t count = 0;

	for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
		if (!step->spec || !*step->spec->pool || pool_of_spec(plan->config, step->spec) ||
		    (step->served && !pool_of(plan->server, step->served)))
			continue;
		first = first ? first : step->spec;
		count++;
	}
	if (first)
		json_array_append_new(plan->warnings,
				      json_sprintf("the file has no pool '%s' at the place of %s, "
						   "so the API cannot reach "
						   "it; volumes like that: %zu",
						   first->pool, first->config.name, count));
}

static int check_room(const struct plan *plan, const struct step *step, struct error *err)
{
	const struct pool_spec *pool = pool_of_spec(plan->config, step->spec);
	const struct volume *volume = step_volume(step);

	if (!step->served && !pool)
		return error_set(err, -EINVAL, "%s is not in a pool named '%s'",
				 step->spec->config.source, step->spec->pool);
	if (!pool || !volume)
		return 0;

	uint64_t before_bytes = step->served ? volume->size_bytes : 0;
	uint64_t after_bytes = MAX(step->size_bytes, (uint64_t)volume->size_bytes);

	return after_bytes > before_bytes
		       ? pool_check_quota(plan->server, pool, after_bytes - before_bytes, err)
		       : 0;
}

int plan_check_pools(struct plan *plan, struct error *err)
{
	const struct step *step = plan->steps;

	if (plan->desired->config) {
		warn_of_strays(plan);
		return 0;
	}
	return plan->step_count && step->spec && *step->spec->pool ? check_room(plan, step, err)
								   : 0;
}
