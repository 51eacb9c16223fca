#include "server/commit.h"

#include "base/log.h"
#include "server/announcer.h"
#include "server/reports.h"
#include "server/storage_work.h"

/* Whether the state may stay as it is stored: no number is new that a later start could mistake. */
static bool can_do_without_storing(const struct plan *plan)
{
	const struct state *state = &plan->server->state;

	dictionary_for_each (item, &plan->edit.written) {
		const struct saved_export *saved = item->value,
					  *old = dictionary_get(&state->exports, item->key);

		for (size_t i = 0; i < saved->number_count; i++)
			if (saved_export_number(old, saved->numbers[i].group) !=
			    saved->numbers[i].number)
				return false;
	}
	for (size_t i = 0; plan->edit.ports && i < plan->config->address_count; i++)
		if (plan->config->listener_numbers[i] != i)
			return false;
	return (plan->desired->is_start || plan->desired->volume.wish == WISH_OPEN) &&
	       !plan->edit.removed.table.count;
}

static int store(struct plan *plan, struct server *server, bool rehearsal, struct error *err)
{
	const struct server_config *config = plan->desired->config;

	if (config && listeners_prepare(server, config, err))
		return err->code;

	int code = state_store(&server->state, &plan->edit, rehearsal, err);

	/* A full disk need not keep a server from serving what it served before. */
	if (code && can_do_without_storing(plan)) {
		log_line("%s", err->text);
		state_edit_free(&plan->edit);
		code = 0;
	}
	if (config && (code || rehearsal))
		listeners_abort(server);
	return code;
}

int plan_rehearse(struct plan *plan, struct server *server, struct error *err)
{
	return store(plan, server, true, err);
}

/* Everything that goes, goes first, so that a wider access list never exposes it. */
static void take_away(struct plan *plan, struct server *server, struct closings **closings)
{
	for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
		struct served_volume *served = step->served;

		if (step->deletes) /* Its check holds the volume. */
			storage_work_commit(container_of(step->facts, struct storage_work, facts));
		if (served && (!step->spec || step->replaces))
			closings_add(closings, served_withdraw(server, served), step);
		if (served && !step->spec) {
			served_destroy(server, served);
			step->served = NULL;
		} else if (served) {
			served_narrow(server, served, step->spec);
			if (strcmp(served->name, step->spec->config.name) != 0)
				served_unname(server, served);
		}
	}
}

/* The desired state gets the old configuration in exchange, and frees it. */
static void adopt_config(struct plan *plan, struct server *server)
{
	struct server_config *config = plan->desired->config;

	for (int i = 0; i < SERVICE_COUNT; i++) {
		catalog_set_access(server->catalogs[i], config->access);
		server->catalogs[i]->listeners = config_listener_set(config);
	}
	if (!server->offer) {
		applied_file_free(&server->applied);
		server->applied = plan->desired->file;
		plan->desired->file = (struct applied_file){ 0 };
	}
	plan->desired->config = server->config;
	pthread_mutex_lock(&server->lock);
	server->config = config;
	pthread_mutex_unlock(&server->lock);
}

static void carry_out(struct step *step, struct server *server)
{
	struct volume *opened =
		step->facts && !step->problem
			? storage_work_commit(container_of(step->facts, struct storage_work, facts))
			: NULL;

	if (!step->served)
		step->served = served_create(server);
	served_describe(server, step->served, step->spec);
	*step->owner = NULL;
	if (opened || step->served->volume)
		served_offer(server, step->served, opened);
	else if (step->problem)
		served_set_problem(server, step->served, step->problem);
}

int plan_commit(struct plan *plan, struct server *server, struct closings **closings,
		struct error *err)
{
	struct step *end = plan->steps + plan->step_count;
	bool is_whole = plan->desired->config;

	if (store(plan, server, false, err))
		return err->code;
	state_adopt(&server->state, &plan->edit);
	take_away(plan, server, closings);
	/*
	 * An export gets a list of its own before the server's changes, and loses one afterwards,
	 * so that a host which both configurations admit is never evicted.
	 */
	for (struct step *step = plan->steps; step < end; step++)
		if (step->served)
			served_confine(step->served, step->spec);
	if (is_whole)
		adopt_config(plan, server);
	for (struct step *step = plan->steps; step < end; step++)
		if (step->spec)
			carry_out(step, server);
	if (is_whole) {
		config_drop_volumes(server->config);
		listeners_commit(server);
		if (!plan->desired->is_start)
			announcer_update(server);
	}
	for (struct step *step = plan->steps; step < end; step++)
		if (step->served && !server->offer)
			endpoints_announce(server, step->served);
	return 0;
}
