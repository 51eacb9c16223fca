/*
 * `volume->policy` counts the rulings, above the DENY_ bits of a stranger. A stranger is denied at
 * least what anyone is, so with no reservation one load settles a request. Otherwise a user works
 * out its verdict once for each policy.
 */
#include "volume/nexus.h"

#include "base/text.h"
#include "volume/backend.h"

#define DENY_ALL (DENY_WRITE | DENY_READ | DENY_USE)
#define GENERATION_STEP (GENERATION_REVOKED + 1)
#define RULING_TRIES_MAX 8

static const struct reservations none;

static const struct reservations *current(const struct volume *volume)
{
	return volume->reservations ? volume->reservations : &none;
}

static struct reservations *duplicate(const struct reservations *state)
{
	return memcpy(must(malloc(sizeof(*state))), state,
		      offsetof(struct reservations, registrants) +
			      (size_t)state->count * sizeof(state->registrants[0]));
}

/* With the lock held, like the next. */
static uint64_t judge(const struct volume *volume, const struct volume_nexus *nexus)
{
	if (volume->seized_by)
		return volume->seized_by == nexus ? 0 : DENY_ALL;
	return reservations_denied(current(volume), nexus ? nexus->host : NULL);
}

static void new_policy(struct volume *volume)
{
	atomic_store(&volume->policy,
		     ((atomic_load(&volume->policy) | DENY_ALL) + 1) | judge(volume, NULL));
}

unsigned volume_denied(struct volume *volume, struct volume_nexus *nexus)
{
	uint64_t policy = atomic_load_explicit(&volume->policy, memory_order_acquire);

	if (!nexus || !(policy & DENY_ALL))
		return policy & DENY_ALL;

	uint64_t verdict = atomic_load_explicit(&nexus->verdict, memory_order_relaxed);
	if ((verdict ^ policy) > DENY_ALL) {
		pthread_mutex_lock(&volume->lock);
		verdict =
			(atomic_load(&volume->policy) & ~(uint64_t)DENY_ALL) | judge(volume, nexus);
		atomic_store(&nexus->verdict, verdict);
		pthread_mutex_unlock(&volume->lock);
	}
	return verdict & DENY_ALL;
}

/* With the lock held. */
static void notify(struct volume_nexus *nexus, unsigned event)
{
	atomic_fetch_or(&nexus->events, event);
	if (event && nexus->on_event)
		loop_post(nexus->loop, nexus->on_event);
}

void volume_announce(struct volume *volume, unsigned event)
{
	pthread_mutex_lock(&volume->lock);
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link)
		notify(nexus, event);
	pthread_mutex_unlock(&volume->lock);
}

static bool has_counted(const struct volume_nexus *nexus)
{
	for (int i = 0; i < COUNTERS; i++)
		if (nexus->usage.counts[i])
			return true;
	return false;
}

/* With the lock held. */
static size_t tally_of(struct volume *volume, enum protocol protocol, const char *host)
{
	size_t at = 0;

	while (at < volume->tally_count && (volume->tallies[at].protocol != protocol ||
					    strcmp(volume->tallies[at].host, host) != 0))
		at++;
	if (at == volume->tally_count) {
		volume->tallies = must(reallocarray(volume->tallies, ++volume->tally_count,
						    sizeof(struct host_usage)));
		volume->tallies[at] = (struct host_usage){ .protocol = protocol };
		text_copy(volume->tallies[at].host, sizeof(volume->tallies[at].host), host);
	}
	return at;
}

static size_t tally_for(struct volume *volume, const struct volume_nexus *nexus)
{
	size_t before = volume->tally_count, at = tally_of(volume, nexus->protocol, nexus->label);

	if (at < before || at < HOST_USAGES_MAX)
		return at;
	volume->tally_count = before;
	return tally_of(volume, nexus->protocol, "");
}

struct host_usage *volume_usage(struct volume *volume, size_t *count)
{
	pthread_mutex_lock(&volume->lock);
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link)
		if (has_counted(nexus))
			tally_for(volume, nexus);
	*count = volume->tally_count;

	struct host_usage *copy = NEW_ARRAY(struct host_usage, *count);

	for (size_t i = 0; i < *count; i++)
		copy[i] = volume->tallies[i];
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link) {
		size_t at = has_counted(nexus) ? tally_for(volume, nexus) : *count;

		if (at < *count) /* Else it has only just begun. */
			usage_add(&copy[at].usage, &nexus->usage);
	}
	pthread_mutex_unlock(&volume->lock);
	return copy;
}

void nexus_join(struct volume_nexus *nexus, struct volume *volume)
{
	nexus->volume = volume;
	pthread_mutex_lock(&volume->lock);
	list_append(&volume->nexuses, &nexus->link);
	pthread_mutex_unlock(&volume->lock);
}

void nexus_leave(struct volume_nexus *nexus)
{
	struct volume *volume = nexus->volume;

	pthread_mutex_lock(&volume->lock);
	atomic_fetch_or(&nexus->generation, GENERATION_REVOKED);
	if (list_linked(&nexus->link) && has_counted(nexus)) {
		size_t at = tally_for(volume, nexus);

		usage_add(&volume->tallies[at].usage, &nexus->usage);
	}
	list_remove(&nexus->link);
	if (volume->seized_by == nexus) {
		volume->seized_by = NULL;
		new_policy(volume);
	}
	pthread_mutex_unlock(&volume->lock);
}

void nexus_announce(struct volume_nexus *nexus, unsigned event)
{
	pthread_mutex_lock(&nexus->volume->lock);
	list_for_each (other, &nexus->volume->nexuses, struct volume_nexus, link)
		if (other != nexus && other->host->protocol == nexus->host->protocol)
			notify(other, event);
	pthread_mutex_unlock(&nexus->volume->lock);
}

bool volume_can_persist(const struct volume *volume)
{
	return volume->backend->save;
}

struct reservations *volume_reservations(struct volume *volume)
{
	pthread_mutex_lock(&volume->lock);
	struct reservations *copy = volume->seized_by ? NULL : duplicate(current(volume));
	pthread_mutex_unlock(&volume->lock);
	return copy;
}

void volume_restore_reservations(struct volume *volume, const struct reservations *state)
{
	pthread_mutex_lock(&volume->lock);
	free(volume->reservations);
	volume->reservations = reservations_worth_keeping(state) ? duplicate(state) : NULL;
	new_policy(volume);
	pthread_mutex_unlock(&volume->lock);
}

bool volume_follow_reservations(struct volume *volume, const struct reservations *state,
				bool saving)
{
	pthread_mutex_lock(&volume->lock);

	bool differs =
		(saving || !volume->reservation) && !reservations_equal(current(volume), state);

	if (differs) {
		free(volume->reservations);
		volume->reservations = duplicate(state);
		new_policy(volume);
	}
	pthread_mutex_unlock(&volume->lock);
	return differs;
}

static void set_ruling(struct volume *volume, bool reservation)
{
	pthread_mutex_lock(&volume->lock);
	volume->reservation = reservation;
	pthread_mutex_unlock(&volume->lock);
}

static void change_reservations(struct reservation_request *reservation, struct volume *volume);

static void finish(struct reservation_request *reservation)
{
	set_ruling(reservation->barrier.volume, false);
	free(reservation->next);
	free(reservation->effects);
	volume_barrier_lower(&reservation->barrier);
	reservation->done(reservation, reservation->status);
}

// NOLINTNEXTLINE(misc-no-recursion): a ruling starts again only from a later turn of the loop.
static void install(struct job *job)
{
	struct reservation_request *reservation =
		container_of(job, struct reservation_request, job);
	struct volume *volume = reservation->barrier.volume;

	if (reservation->status == -ESTALE && ++reservation->tries < RULING_TRIES_MAX) {
		free(reservation->next);
		free(reservation->effects);
		reservation->next = NULL;
		reservation->status = 0;
		change_reservations(reservation, volume);
		return;
	}
	if (reservation->status == -ESTALE)
		reservation->status = -EAGAIN;
	if (!reservation->status) {
		pthread_mutex_lock(&volume->lock);
		list_for_each (nexus, &volume->nexuses, struct volume_nexus, link) {
			int index = reservations_find(current(volume), nexus->host);

			if (index >= 0)
				notify(nexus, reservation->effects->events[index]);
			if (index >= 0 && reservation->effects->aborted[index])
				atomic_fetch_add(&nexus->generation, GENERATION_STEP);
		}
		struct reservations *old = volume->reservations;
		volume->reservations = reservation->next;
		reservation->next = old;
		new_policy(volume);
		pthread_mutex_unlock(&volume->lock);
	}
	finish(reservation);
}

static void save(struct job *job)
{
	struct reservation_request *reservation =
		container_of(job, struct reservation_request, job);
	struct volume *volume = reservation->barrier.volume;

	int code = volume->backend->save(volume, reservation->next);

	reservation->status =
		!code || (volume->server_number && (code == -ESTALE || code == -ENOLINK)) ? code
											  : -EIO;
}

static void clear_all(struct reservation_request *reservation, struct volume *volume)
{
	pthread_mutex_lock(&volume->lock);
	volume->seized_by = NULL;
	reservation->next = duplicate(&none);
	reservation->next->generation = current(volume)->generation + (current(volume)->count > 0);
	pthread_mutex_unlock(&volume->lock);
	for (int i = 0; i < REGISTRANTS_MAX; i++)
		reservation->effects->events[i] = VOLUME_EVENT_RESERVATION_PREEMPTED;
}

static void change_reservations(struct reservation_request *reservation, struct volume *volume)
{
	reservation->effects = NEW(struct reservation_effects);
	set_ruling(volume, true);
	/* A SCSI host registers each of its paths, so a standby has to take that. It fences nobody.
	 */
	if (volume->role && (reservation->kind == RESERVATION_OP_CLEAR_ALL ||
			     reservation->change.action != RESERVATION_REGISTER))
		reservation->status = -ENOLINK;
	else if (reservation->kind == RESERVATION_OP_CLEAR_ALL)
		clear_all(reservation, volume);
	else if ((reservation->next = volume_reservations(volume)))
		reservation->status =
			reservations_apply(reservation->next, reservation->issuer.nexus->host,
					   &reservation->change, reservation->effects);
	else
		reservation->status = -EBUSY;
	if (!reservation->status && reservation->next->persistent && !volume_can_persist(volume))
		reservation->status = -ENOTSUP;
	if (!reservation->status && volume_can_persist(volume))
		job_submit(&reservation->job, &volume->record_queue, reservation->barrier.turn.loop,
			   save, install);
	else
		install(&reservation->job);
}

/* With the lock held. SPC-4 section 5.12.3 says how the two kinds of reservation get along. */
static int seize_or_yield(struct volume *volume, struct volume_nexus *nexus, bool seize)
{
	const struct reservations *state = current(volume);

	if (state->count)
		return state->type && !reservations_denied(state, nexus->host) ? 0 : -EBUSY;
	if (volume->seized_by && volume->seized_by != nexus)
		return seize ? -EBUSY : 0;
	volume->seized_by = seize ? nexus : NULL;
	return 0;
}

static void reset(struct volume *volume, const struct reservation_request *reservation)
{
	volume->seized_by = NULL;
	list_for_each (nexus, &volume->nexuses, struct volume_nexus, link) {
		if (nexus->host->protocol != reservation->issuer.nexus->host->protocol)
			continue;
		atomic_fetch_or(&nexus->events, reservation->event);
		/* The one that asked aborts its own, and may have sent new ones since. */
		if (nexus != reservation->issuer.nexus)
			atomic_fetch_add(&nexus->generation, GENERATION_STEP);
	}
}

static void drained(struct volume_barrier *barrier)
{
	struct reservation_request *reservation =
		container_of(barrier, struct reservation_request, barrier);
	struct volume *volume = barrier->volume;

	if ((reservation->kind == RESERVATION_OP_PERSISTENT ||
	     reservation->kind == RESERVATION_OP_CLEAR_ALL) &&
	    !nexus_ref_aborted(reservation->issuer)) {
		change_reservations(reservation, volume);
		return;
	}
	pthread_mutex_lock(&volume->lock);
	if (nexus_ref_aborted(reservation->issuer))
		reservation->status = -ECANCELED;
	else if (reservation->kind == RESERVATION_OP_RESET)
		reset(volume, reservation);
	else
		reservation->status = seize_or_yield(volume, reservation->issuer.nexus,
						     reservation->kind == RESERVATION_OP_RESERVE6);
	new_policy(volume);
	pthread_mutex_unlock(&volume->lock);
	finish(reservation);
}

void volume_submit_reservation(struct reservation_request *reservation, struct loop *loop)
{
	reservation->next = NULL;
	reservation->effects = NULL;
	reservation->tries = 0;
	reservation->status = 0;
	volume_barrier_raise(&reservation->barrier,
			     reservation->issuer.nexus ? reservation->issuer.nexus->volume
						       : reservation->volume,
			     loop, 0, VOLUME_WHOLE, drained);
}
