#include "volume/reservations.h"

#include <errno.h>

/* Removing a registrant clears its key, so that indices last until the change is complete. */
struct edit {
	struct reservations *state;
	const struct reservation_change *change;
	struct reservation_effects *effects;
	int self;
};

bool host_id_equal(const struct host_id *a, const struct host_id *b)
{
	return a->protocol == b->protocol && a->port == b->port && strcmp(a->name, b->name) == 0;
}

bool reservations_equal(const struct reservations *a, const struct reservations *b)
{
	for (int i = 0; a->count == b->count && i < a->count; i++)
		if (a->registrants[i].key != b->registrants[i].key ||
		    !host_id_equal(&a->registrants[i].host, &b->registrants[i].host))
			return false;
	return a->count == b->count && a->generation == b->generation &&
	       a->persistent == b->persistent && a->type == b->type &&
	       (!a->type || a->holder == b->holder);
}

static bool admits_registrants(enum reservation_type type)
{
	return type >= RESERVATION_WRITE_EXCLUSIVE_REGISTRANTS;
}

bool reservation_type_valid(unsigned type)
{
	return type == RESERVATION_WRITE_EXCLUSIVE || type == RESERVATION_EXCLUSIVE ||
	       (admits_registrants(type) && type <= RESERVATION_EXCLUSIVE_ALL);
}

bool reservation_held_by_all(enum reservation_type type)
{
	return type >= RESERVATION_WRITE_EXCLUSIVE_ALL;
}

int reservations_find(const struct reservations *state, const struct host_id *host)
{
	for (int i = 0; host && i < state->count; i++)
		if (host_id_equal(&state->registrants[i].host, host))
			return i;
	return -1;
}

static bool holds(const struct reservations *state, int index)
{
	return state->type && index >= 0 &&
	       (reservation_held_by_all(state->type) || state->holder == index);
}

bool reservations_held_by(const struct reservations *state, const struct host_id *host)
{
	return holds(state, reservations_find(state, host));
}

unsigned reservations_denied(const struct reservations *state, const struct host_id *host)
{
	int index = reservations_find(state, host);
	bool excludes_readers = state->type == RESERVATION_EXCLUSIVE ||
				state->type == RESERVATION_EXCLUSIVE_REGISTRANTS ||
				state->type == RESERVATION_EXCLUSIVE_ALL;

	if (!state->type || holds(state, index) || (index >= 0 && admits_registrants(state->type)))
		return 0;
	return DENY_WRITE | (excludes_readers ? DENY_READ : 0);
}

static void tell_others(const struct edit *edit, unsigned event)
{
	for (int i = 0; i < edit->state->count; i++)
		if (i != edit->self && edit->state->registrants[i].key)
			edit->effects->events[i] |= event;
}

static void drop_reservation(const struct edit *edit)
{
	if (admits_registrants(edit->state->type))
		tell_others(edit, VOLUME_EVENT_RESERVATION_RELEASED);
	edit->state->type = RESERVATION_NONE;
}

static void take_reservation(const struct edit *edit)
{
	edit->state->type = edit->change->type;
	edit->state->holder = edit->self;
}

static int find_or_add(struct reservations *state, const struct host_id *host)
{
	int index = reservations_find(state, host);

	if (index >= 0)
		return index;
	if (state->count == REGISTRANTS_MAX)
		return -EUSERS;
	state->registrants[state->count] = (struct registrant){ .host = *host };
	return state->count++;
}

static int set_key(struct reservations *state, const struct host_id *host, uint64_t key)
{
	if (!key && reservations_find(state, host) < 0)
		return 0;

	int index = find_or_add(state, host);

	if (index < 0)
		return index;
	state->registrants[index].key = key;
	return 0;
}

/* One that is not registered yet, such as on a port that is new, needs no key. */
static int check_others(const struct edit *edit)
{
	const struct reservation_change *change = edit->change;

	for (int i = 0; i < change->other_count; i++) {
		int index = reservations_find(edit->state, &change->others[i]);

		if (index >= 0 && change->all_new)
			return -EINVAL;
		if (index >= 0 && !change->ignore_key &&
		    edit->state->registrants[index].key != change->key)
			return -EBUSY;
	}
	return change->all_new && edit->self >= 0 ? -EINVAL : 0;
}

static int enrol(const struct edit *edit, const struct host_id *host)
{
	struct reservations *state = edit->state;
	const struct reservation_change *change = edit->change;
	uint64_t key = change->new_key;
	int code = check_others(edit);

	if (change->registrant == (edit->self < 0 ? REGISTRANT_KNOWN : REGISTRANT_NEW) &&
	    (edit->self < 0 || state->registrants[edit->self].key != key))
		return -EBUSY;
	for (int i = -1; !code && i < change->other_count; i++)
		code = set_key(state, i < 0 ? host : &change->others[i], key);
	if (code)
		return code;
	if (!change->keeps_persistence && (key || edit->self >= 0))
		state->persistent = change->persistent;
	if (state->type && !reservation_held_by_all(state->type) &&
	    !state->registrants[state->holder].key)
		drop_reservation(edit);
	return 0;
}

static int reserve(const struct edit *edit)
{
	if (!edit->state->type)
		take_reservation(edit);
	return holds(edit->state, edit->self) && edit->state->type == edit->change->type ? 0
											 : -EBUSY;
}

static int release(const struct edit *edit)
{
	if (!holds(edit->state, edit->self))
		return 0;
	if (edit->state->type != edit->change->type)
		return -EBADE;
	drop_reservation(edit);
	return 0;
}

static int clear(const struct edit *edit)
{
	tell_others(edit, VOLUME_EVENT_RESERVATION_PREEMPTED);
	edit->state->count = 0;
	return 0;
}

static int preempt(const struct edit *edit)
{
	struct reservations *state = edit->state;
	uint64_t victim = edit->change->new_key;
	bool takes_over = reservation_held_by_all(state->type)
				  ? !victim
				  : state->type && state->registrants[state->holder].key == victim;
	bool found = takes_over;

	if (takes_over ? !reservation_type_valid(edit->change->type) : !victim)
		return -EINVAL;
	for (int i = 0; i < state->count; i++) {
		if ((victim && state->registrants[i].key != victim) ||
		    (takes_over && i == edit->self))
			continue;
		found = true;
		state->registrants[i].key = 0;
		edit->effects->aborted[i] = edit->change->abort && i != edit->self;
		edit->effects->events[i] =
			i != edit->self ? VOLUME_EVENT_REGISTRATION_PREEMPTED : 0;
	}
	if (takes_over && state->type != edit->change->type)
		tell_others(edit, VOLUME_EVENT_RESERVATION_RELEASED);
	if (takes_over)
		take_reservation(edit);
	return found ? 0 : -EBUSY;
}

static int move(const struct edit *edit)
{
	struct reservations *state = edit->state;
	const struct reservation_change *change = edit->change;

	if (!holds(state, edit->self) || reservation_held_by_all(state->type))
		return -EBUSY;
	int index = find_or_add(state, &change->destination);
	if (index < 0)
		return index;
	if (index == edit->self || !change->new_key)
		return -EINVAL;
	state->registrants[index].key = change->new_key;
	state->holder = index;
	state->persistent = change->persistent;
	if (change->unregister)
		state->registrants[edit->self].key = 0;
	return 0;
}

static void sweep(struct reservations *state)
{
	int kept = 0, holder = state->holder;

	for (int i = 0; i < state->count; i++) {
		if (i == holder)
			state->holder = kept;
		if (state->registrants[i].key)
			state->registrants[kept++] = state->registrants[i];
	}
	state->count = kept;
	if (!kept)
		state->type = RESERVATION_NONE;
	if (!state->type || reservation_held_by_all(state->type))
		state->holder = NO_HOLDER;
}

int reservations_apply(struct reservations *state, const struct host_id *host,
		       const struct reservation_change *change, struct reservation_effects *effects)
{
	static int (*const actions[])(const struct edit *edit) = {
		[RESERVATION_RESERVE] = reserve, [RESERVATION_RELEASE] = release,
		[RESERVATION_CLEAR] = clear,	 [RESERVATION_PREEMPT] = preempt,
		[RESERVATION_MOVE] = move,
	};
	struct edit edit = { state, change, effects, reservations_find(state, host) };
	bool registers = change->action == RESERVATION_REGISTER;
	bool key_matches = change->key == (edit.self < 0 ? 0 : state->registrants[edit.self].key);

	if (change->action == RESERVATION_SET_PERSISTENCE) {
		state->persistent = change->persistent;
		return 0;
	}
	if (change->action == RESERVATION_RESERVE && !reservation_type_valid(change->type))
		return -EINVAL;
	if (registers ? !key_matches && !change->ignore_key : !key_matches || edit.self < 0)
		return -EBUSY;

	int code = registers ? enrol(&edit, host) : actions[change->action](&edit);
	sweep(state);
	state->generation +=
		change->action != RESERVATION_RESERVE && change->action != RESERVATION_RELEASE;
	return code;
}
