/* Our initiators send no reservation commands, so rulings are made here in their hosts' names. */
#include "sim.h"
#include "volume/nexus.h"

/* A host's key is its number plus one. */
static int holder, wanted;
static bool changing;
static struct host_id host;
static struct volume_nexus nexus;
static struct reservation_request reservation;

void fence_reset(void)
{
	holder = wanted = NOBODY;
}

bool fence_changing(void)
{
	return changing;
}

static void reservation_done(struct reservation_request *done, int status);

static void rule(struct reservation_change change)
{
	reservation = (struct reservation_request){ wanted == NOBODY ? RESERVATION_OP_CLEAR_ALL
								     : RESERVATION_OP_PERSISTENT,
						    change, .issuer = nexus_ref_take(&nexus),
						    .done = reservation_done };
	volume_submit_reservation(&reservation, rig.loop);
}

static void reservation_done(struct reservation_request *done, int status)
{
	if (!status && wanted != NOBODY && done->change.action == RESERVATION_REGISTER) {
		rule((struct reservation_change){
			holder == NOBODY ? RESERVATION_RESERVE : RESERVATION_PREEMPT,
			(uint64_t)wanted + 1, (uint64_t)holder + 1, RESERVATION_WRITE_EXCLUSIVE,
			.abort = one_in(2) });
		return;
	}
	nexus_leave(&nexus);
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
	list_for_each (other, &rig.volume->nexuses, struct volume_nexus, link) {
		if ((int)other->protocol == candidate && candidate != PROTOCOL_RNBD &&
		    holder != candidate && !one_in(3)) {
			wanted = candidate;
			host = *other->host;
		}
	}
	changing = true;
	nexus = (struct volume_nexus){ .host = &host };
	nexus_join(&nexus, rig.volume);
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
