/* Our initiators send no reservation commands, so rulings are made here in their hosts' names. */
#include "sim.h"
#include "volume/users.h"

/* A host's key is its number plus one. */
static int holder, wanted;
static bool changing;
static struct host_id host;
static struct volume_user user;
static struct volume_ruling ruling;

void fence_reset(void)
{
	holder = wanted = NOBODY;
}

bool fence_changing(void)
{
	return changing;
}

static void ruled(struct volume_ruling *done, int status);

static void rule(struct reservation_change change)
{
	ruling = (struct volume_ruling){ wanted == NOBODY ? RULING_CLEAR : RULING_RESERVATION,
					 change, .pass = volume_user_pass(&user), .done = ruled };
	volume_rule(&ruling, rig.loop);
}

static void ruled(struct volume_ruling *done, int status)
{
	if (!status && wanted != NOBODY && done->change.action == RESERVATION_REGISTER) {
		rule((struct reservation_change){
			holder == NOBODY ? RESERVATION_RESERVE : RESERVATION_PREEMPT,
			(uint64_t)wanted + 1, (uint64_t)holder + 1, RESERVATION_WRITE_EXCLUSIVE,
			.abort = one_in(2) });
		return;
	}
	volume_user_leave(&user);
	changing = false;
	if (status && !model_excuses_errors)
		violation("a ruling failed for no reason: %s", strerror(-status));
	holder = wanted = status ? holder : wanted;
	model_fence_settled(holder);
}

void fence_change(void)
{
	int candidate = (int)draw(HOSTS);

	if (changing)
		return;
	wanted = NOBODY;
	list_for_each (other, &rig.volume->users, struct volume_user, link) {
		if ((int)other->protocol == candidate && candidate != PROTOCOL_RNBD &&
		    holder != candidate && !one_in(3)) {
			wanted = candidate;
			host = *other->host;
		}
	}
	changing = true;
	user = (struct volume_user){ .host = &host };
	volume_user_join(&user, rig.volume);
	model_fence_changing();
	rule((struct reservation_change){ RESERVATION_REGISTER, .new_key = (uint64_t)wanted + 1,
					  .ignore_key = true });
}

void fence_check_restored(void)
{
	struct reservations *state = volume_reservations(rig.volume);
	int found = state->type ? (int)state->registrants[state->holder].key - 1 : NOBODY;

	free(state);
	if (found != holder)
		violation("a restart moved the reservation from host %d to %d", holder, found);
}
