/*
 * Requests are checked without a lock. The low bits of `policy` are the DENY_ bits of a host that
 * cannot register, and the bits above them count the changes. No host is denied more than that one,
 * so without a reservation one load settles a request. With one, each nexus works out its own bits
 * once after each change, and keeps them in `denials` under the same count.
 */
#include "volume/reservation_state.h"

#include "volume/nexus.h"
#include "volume/source.h"

#define DENY_ALL (DENY_WRITE | DENY_READ | DENY_USE)
#define WHOLE_VOLUME (UINT64_C(1) << 63) /* A length that covers any volume. */

const struct reservations *reservation_state_current(const struct reservation_state *state)
{
	static const struct reservations none;

	return state->persistent ? state->persistent : &none;
}

static struct reservations *duplicate(const struct reservations *reservations)
{
	return memcpy(must(malloc(sizeof(*reservations))), reservations,
		      offsetof(struct reservations, registrants) +
			      (size_t)reservations->count * sizeof(reservations->registrants[0]));
}

/* The caller holds the volume's lock. */
static uint64_t denied_to(const struct reservation_state *state, const struct volume_nexus *nexus)
{
	if (state->reserve6_holder)
		return state->reserve6_holder == nexus ? 0 : DENY_ALL;
	return reservations_denied(reservation_state_current(state), nexus ? nexus->host : NULL);
}

void reservation_state_changed(struct reservation_state *state)
{
	state->policy = ((state->policy | DENY_ALL) + 1) | denied_to(state, NULL);
}

unsigned volume_denied(struct volume *volume, struct volume_nexus *nexus)
{
	struct reservation_state *state = &volume->reservations;
	uint64_t policy = atomic_load_explicit(&state->policy, memory_order_acquire);

	if (!nexus || !(policy & DENY_ALL))
		return policy & DENY_ALL;

	uint64_t denials = atomic_load_explicit(&nexus->denials, memory_order_relaxed);

	if ((denials ^ policy) > DENY_ALL) {
		pthread_mutex_lock(&volume->lock);
		denials = (state->policy & ~(uint64_t)DENY_ALL) | denied_to(state, nexus);
		nexus->denials = denials;
		pthread_mutex_unlock(&volume->lock);
	}
	return denials & DENY_ALL;
}

bool volume_can_persist(const struct volume *volume)
{
	return volume->source->save;
}

struct reservations *volume_reservations(struct volume *volume)
{
	const struct reservation_state *state = &volume->reservations;

	pthread_mutex_lock(&volume->lock);

	struct reservations *copy =
		state->reserve6_holder ? NULL : duplicate(reservation_state_current(state));

	pthread_mutex_unlock(&volume->lock);
	return copy;
}

bool volume_follow_reservations(struct volume *volume, const struct reservations *stored,
				bool saving)
{
	struct reservation_state *state = &volume->reservations;

	pthread_mutex_lock(&volume->lock);

	bool differs = (saving || !state->changing) &&
		       !reservations_equal(reservation_state_current(state), stored);

	if (differs) {
		free(state->persistent);
		state->persistent = duplicate(stored);
		reservation_state_changed(state);
	}
	pthread_mutex_unlock(&volume->lock);
	return differs;
}

void volume_restore_reservations(struct volume *volume, const struct reservations *stored)
{
	if (reservations_worth_keeping(stored))
		volume_follow_reservations(volume, stored, false);
}

static void request_done(struct block_io *io, int status)
{
	struct reservation_request *request = container_of(io, struct reservation_request, io);

	request->done(request, status);
}

void volume_submit_reservation(struct reservation_request *request, struct loop *loop)
{
	struct volume_nexus *nexus = request->issuer.nexus;

	request->io.request = (struct block_request){ .op = BLOCK_RESERVE,
						      .length = WHOLE_VOLUME,
						      .data = request };
	request->io.issuer = request->issuer;
	request->io.done = request_done;
	volume_submit(nexus ? nexus->volume : request->volume, loop, &request->io);
}
