/*
 * A view is saved as an array of runs, by rising number. A run is links with consecutive numbers
 * and the same state, so that a host with a thousand disks costs little more than a host with one.
 */
#include "export/handover.h"

#include "base/handover.h"
#include "base/text.h"

#define UUID_DIGITS (2 * sizeof(uuid_t))
#define NUMBER_MAX (INT32_MAX / 2)

static const struct {
	unsigned bit;
	const char *name;
} event_names[] = {
	{ VOLUME_EVENT_STARTED, "started" },
	{ VOLUME_EVENT_TARGET_RESET, "target_reset" },
	{ VOLUME_EVENT_RESET, "reset" },
	{ VOLUME_EVENT_RESERVATION_PREEMPTED, "reservation_preempted" },
	{ VOLUME_EVENT_RESERVATION_RELEASED, "reservation_released" },
	{ VOLUME_EVENT_REGISTRATION_PREEMPTED, "registration_preempted" },
	{ VOLUME_EVENT_SETTINGS, "settings" },
	{ VOLUME_EVENT_RESIZED, "resized" },
	{ VOLUME_EVENT_PATH, "path" },
	{ VOLUME_EVENT_MAPPINGS, "mappings" },
	{ VOLUME_EVENT_LOADED, "loaded" },
	{ VOLUME_EVENT_REMOVABLE, "removable" },
};

struct link_state {
	unsigned events;
	int locks_medium, has_flushed, has_reserve6,
		read_only; /* Flags, as Jansson unpacks them. */
};

static struct link_state state_of(const struct view_link *link)
{
	const struct volume_nexus *nexus = &link->nexus;

	return (struct link_state){ nexus->events, nexus->locks_medium, nexus->has_flushed,
				    nexus->volume->reservations.reserve6_holder == nexus,
				    nexus_is_read_only(nexus) };
}

static json_t *save_run(struct view_link *const *links, size_t count)
{
	struct link_state state = state_of(links[0]);
	char *uuids = NEW_ARRAY(char, (count * UUID_DIGITS) + 1);
	json_t *run, *events = state.events ? must(json_array()) : NULL;

	for (size_t i = 0; i < count; i++)
		text_hex(uuids + i * UUID_DIGITS, links[i]->nexus.volume->identity.uuid,
			 sizeof(uuid_t));
	for (size_t i = 0; i < ARRAY_SIZE(event_names); i++)
		if (state.events & event_names[i].bit)
			json_array_append_new(events, json_string_nocheck(event_names[i].name));
	run = must(json_pack("{si ss so*}", "first", (int)links[0]->number, "uuids", uuids,
			     "events", events));
	free(uuids);
	handover_set_flag(run, "locks_medium", state.locks_medium);
	handover_set_flag(run, "has_flushed", state.has_flushed);
	handover_set_flag(run, "reserve6", state.has_reserve6);
	handover_set_flag(run, "read_only", state.read_only);
	return run;
}

static bool continues_run(const struct view_link *before, const struct view_link *link)
{
	struct link_state a = state_of(before), b = state_of(link);

	return link->number == before->number + 1 && memcmp(&a, &b, sizeof(a)) == 0;
}

json_t *view_save(const struct view *view)
{
	json_t *runs = must(json_array());

	for (size_t start = 0, end = 1; start < view->link_count; start = end++) {
		while (end < view->link_count &&
		       continues_run(view->links[end - 1], view->links[end]))
			end++;
		json_array_append_new(runs, save_run(view->links + start, end - start));
	}
	return runs;
}

struct loading {
	struct view *view;
	size_t next_link;   /* Those before it have been dealt with. */
	int next_number;    /* No further run may begin below it. */
	bool disks_changed; /* The host does not have the disks that it had. */
};

static void report_change(struct loading *loading, unsigned number)
{
	loading->disks_changed = true;
	if (loading->view->changed)
		loading->view->changed(loading->view, number);
}

/* Returns the link with that number or NULL, after reporting those below it as new. */
static struct view_link *advance_to(struct loading *loading, unsigned number)
{
	const struct view *view = loading->view;

	while (loading->next_link < view->link_count &&
	       view->links[loading->next_link]->number <= number) {
		struct view_link *link = view->links[loading->next_link++];

		if (link->number == number)
			return link;
		report_change(loading, link->number);
	}
	return NULL;
}

static void load_link(struct view_link *link, const struct link_state *state)
{
	struct volume_nexus *nexus = &link->nexus;
	struct volume *volume = nexus->volume;

	pthread_mutex_lock(&volume->lock);
	nexus->events = state->events | volume->upgrade_events;
	if (nexus_is_read_only(nexus) != (bool)state->read_only)
		nexus->events |= VOLUME_EVENT_SETTINGS;
	nexus->locks_medium = state->locks_medium && volume->removable;
	nexus->has_flushed = state->has_flushed;
	if (state->has_reserve6 && list_linked(&nexus->link)) {
		volume->reservations.reserve6_holder = nexus;
		reservation_state_changed(&volume->reservations);
	}
	pthread_mutex_unlock(&volume->lock);
}

static bool load_events(const json_t *names, unsigned *events)
{
	for (size_t i = 0; i < json_array_size(names); i++) {
		const char *name = json_string_value(json_array_get(names, i));
		size_t known = 0;

		while (name && known < ARRAY_SIZE(event_names) &&
		       strcmp(name, event_names[known].name) != 0)
			known++;
		if (!name || known == ARRAY_SIZE(event_names))
			return false;
		*events |= event_names[known].bit;
	}
	return !names || json_is_array(names);
}

static bool load_run(struct loading *loading, json_t *run)
{
	struct link_state state = { 0 };
	json_t *events = NULL;
	const char *uuids;
	size_t digits;
	int number;

	if (json_unpack(run, "{si ss% s?o s?b s?b s?b s?b}", "first", &number, "uuids", &uuids,
			&digits, "events", &events, "locks_medium", &state.locks_medium,
			"has_flushed", &state.has_flushed, "reserve6", &state.has_reserve6,
			"read_only", &state.read_only) ||
	    number < loading->next_number || number > NUMBER_MAX || digits > NUMBER_MAX ||
	    digits % UUID_DIGITS || !load_events(events, &state.events))
		return false;
	for (const char *uuid = uuids; uuid < uuids + digits; uuid += UUID_DIGITS, number++) {
		struct view_link *link = advance_to(loading, (unsigned)number);
		char own[UUID_DIGITS + 1];

		if (link)
			text_hex(own, link->nexus.volume->identity.uuid, sizeof(uuid_t));
		if (link && memcmp(own, uuid, UUID_DIGITS) == 0)
			load_link(link, &state);
		else
			report_change(loading, (unsigned)number);
	}
	loading->next_number = number;
	return true;
}

int view_load(struct view *view, const json_t *saved, struct error *err)
{
	struct loading loading = { .view = view };
	bool valid = json_is_array(saved), has_events = false;

	for (size_t i = 0; valid && i < json_array_size(saved); i++)
		valid = load_run(&loading, json_array_get(saved, i));
	if (!valid)
		return error_set(err, -EINVAL, "the saved list of a host's disks is not valid");
	advance_to(&loading, UINT32_MAX);
	for (size_t i = 0; i < view->link_count; i++) {
		struct volume_nexus *nexus = &view->links[i]->nexus;

		if (loading.disks_changed && !(nexus->events & VOLUME_EVENT_STARTED))
			nexus->events |= VOLUME_EVENT_MAPPINGS;
		has_events |= nexus->events != 0;
	}
	if (view->export && view->on_event && (has_events || loading.disks_changed))
		loop_post(view->loop, &view->wakeup);
	return 0;
}
