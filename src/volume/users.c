/*
 * `volume->policy` counts the rulings, above the DENY_ bits of a stranger. A stranger is denied at
 * least what anyone is, so with no reservation one load settles a request. Otherwise a user works
 * out its verdict once for each policy.
 */
#include "volume/users.h"

#include "base/text.h"
#include "volume/backend.h"

#define DENY_ALL (DENY_WRITE | DENY_READ | DENY_USE)
#define EPOCH_STEP (EPOCH_REVOKED + 1)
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
static uint64_t judge(const struct volume *volume, const struct volume_user *user)
{
	if (volume->seized_by)
		return volume->seized_by == user ? 0 : DENY_ALL;
	return reservations_denied(current(volume), user ? user->host : NULL);
}

static void new_policy(struct volume *volume)
{
	atomic_store(&volume->policy,
		     ((atomic_load(&volume->policy) | DENY_ALL) + 1) | judge(volume, NULL));
}

unsigned volume_denied(struct volume *volume, struct volume_user *user)
{
	uint64_t policy = atomic_load_explicit(&volume->policy, memory_order_acquire);

	if (!user || !(policy & DENY_ALL))
		return policy & DENY_ALL;

	uint64_t verdict = atomic_load_explicit(&user->verdict, memory_order_relaxed);
	if ((verdict ^ policy) > DENY_ALL) {
		pthread_mutex_lock(&volume->lock);
		verdict =
			(atomic_load(&volume->policy) & ~(uint64_t)DENY_ALL) | judge(volume, user);
		atomic_store(&user->verdict, verdict);
		pthread_mutex_unlock(&volume->lock);
	}
	return verdict & DENY_ALL;
}

/* With the lock held. */
static void notify(struct volume_user *user, unsigned notice)
{
	atomic_fetch_or(&user->notices, notice);
	if (notice && user->noticed)
		loop_post(user->loop, user->noticed);
}

void volume_announce(struct volume *volume, unsigned notice)
{
	pthread_mutex_lock(&volume->lock);
	list_for_each (user, &volume->users, struct volume_user, link)
		notify(user, notice);
	pthread_mutex_unlock(&volume->lock);
}

static bool has_counted(const struct volume_user *user)
{
	for (int i = 0; i < COUNTERS; i++)
		if (user->usage.counts[i])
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
		volume->tallies = must(
			reallocarray(volume->tallies, ++volume->tally_count, sizeof(struct tally)));
		volume->tallies[at] = (struct tally){ .protocol = protocol };
		text_copy(volume->tallies[at].host, sizeof(volume->tallies[at].host), host);
	}
	return at;
}

static size_t tally_for(struct volume *volume, const struct volume_user *user)
{
	size_t before = volume->tally_count, at = tally_of(volume, user->protocol, user->label);

	if (at < before || at < TALLIES_MAX)
		return at;
	volume->tally_count = before;
	return tally_of(volume, user->protocol, "");
}

struct tally *volume_usage(struct volume *volume, size_t *count)
{
	pthread_mutex_lock(&volume->lock);
	list_for_each (user, &volume->users, struct volume_user, link)
		if (has_counted(user))
			tally_for(volume, user);
	*count = volume->tally_count;

	struct tally *copy = NEW_ARRAY(struct tally, *count);

	for (size_t i = 0; i < *count; i++)
		copy[i] = volume->tallies[i];
	list_for_each (user, &volume->users, struct volume_user, link) {
		size_t at = has_counted(user) ? tally_for(volume, user) : *count;

		if (at < *count) /* Else it has only just begun. */
			usage_add(&copy[at].usage, &user->usage);
	}
	pthread_mutex_unlock(&volume->lock);
	return copy;
}

void volume_user_join(struct volume_user *user, struct volume *volume)
{
	user->volume = volume;
	pthread_mutex_lock(&volume->lock);
	list_append(&volume->users, &user->link);
	pthread_mutex_unlock(&volume->lock);
}

void volume_user_leave(struct volume_user *user)
{
	struct volume *volume = user->volume;

	pthread_mutex_lock(&volume->lock);
	atomic_fetch_or(&user->epoch, EPOCH_REVOKED);
	if (list_linked(&user->link) && has_counted(user)) {
		size_t at = tally_for(volume, user);

		usage_add(&volume->tallies[at].usage, &user->usage);
	}
	list_remove(&user->link);
	if (volume->seized_by == user) {
		volume->seized_by = NULL;
		new_policy(volume);
	}
	pthread_mutex_unlock(&volume->lock);
}

void volume_user_announce(struct volume_user *user, unsigned notice)
{
	pthread_mutex_lock(&user->volume->lock);
	list_for_each (other, &user->volume->users, struct volume_user, link)
		if (other != user && other->host->protocol == user->host->protocol)
			notify(other, notice);
	pthread_mutex_unlock(&user->volume->lock);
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

	bool differs = (saving || !volume->ruling) && !reservations_equal(current(volume), state);

	if (differs) {
		free(volume->reservations);
		volume->reservations = duplicate(state);
		new_policy(volume);
	}
	pthread_mutex_unlock(&volume->lock);
	return differs;
}

static void set_ruling(struct volume *volume, bool ruling)
{
	pthread_mutex_lock(&volume->lock);
	volume->ruling = ruling;
	pthread_mutex_unlock(&volume->lock);
}

static void change_reservations(struct volume_ruling *ruling, struct volume *volume);

static void finish(struct volume_ruling *ruling)
{
	set_ruling(ruling->barrier.volume, false);
	free(ruling->next);
	free(ruling->effects);
	volume_barrier_lower(&ruling->barrier);
	ruling->done(ruling, ruling->status);
}

// NOLINTNEXTLINE(misc-no-recursion): a ruling starts again only from a later turn of the loop.
static void install(struct job *job)
{
	struct volume_ruling *ruling = container_of(job, struct volume_ruling, job);
	struct volume *volume = ruling->barrier.volume;

	if (ruling->status == -ESTALE && ++ruling->tries < RULING_TRIES_MAX) {
		free(ruling->next);
		free(ruling->effects);
		ruling->next = NULL;
		ruling->status = 0;
		change_reservations(ruling, volume);
		return;
	}
	if (ruling->status == -ESTALE)
		ruling->status = -EAGAIN;
	if (!ruling->status) {
		pthread_mutex_lock(&volume->lock);
		list_for_each (user, &volume->users, struct volume_user, link) {
			int index = reservations_find(current(volume), user->host);

			if (index >= 0)
				notify(user, ruling->effects->notices[index]);
			if (index >= 0 && ruling->effects->aborted[index])
				atomic_fetch_add(&user->epoch, EPOCH_STEP);
		}
		struct reservations *old = volume->reservations;
		volume->reservations = ruling->next;
		ruling->next = old;
		new_policy(volume);
		pthread_mutex_unlock(&volume->lock);
	}
	finish(ruling);
}

static void save(struct job *job)
{
	struct volume_ruling *ruling = container_of(job, struct volume_ruling, job);
	struct volume *volume = ruling->barrier.volume;

	int code = volume->backend->save(volume, ruling->next);

	ruling->status =
		!code || (volume->gateway && (code == -ESTALE || code == -ENOLINK)) ? code : -EIO;
}

static void clear_all(struct volume_ruling *ruling, struct volume *volume)
{
	pthread_mutex_lock(&volume->lock);
	volume->seized_by = NULL;
	ruling->next = duplicate(&none);
	ruling->next->generation = current(volume)->generation + (current(volume)->count > 0);
	pthread_mutex_unlock(&volume->lock);
	for (int i = 0; i < REGISTRANTS_MAX; i++)
		ruling->effects->notices[i] = NOTICE_RESERVATION_PREEMPTED;
}

static void change_reservations(struct volume_ruling *ruling, struct volume *volume)
{
	ruling->effects = NEW(struct reservation_effects);
	set_ruling(volume, true);
	/* A SCSI host registers each of its paths, so a standby has to take that. It fences nobody.
	 */
	if (volume->role &&
	    (ruling->kind == RULING_CLEAR || ruling->change.action != RESERVATION_REGISTER))
		ruling->status = -ENOLINK;
	else if (ruling->kind == RULING_CLEAR)
		clear_all(ruling, volume);
	else if ((ruling->next = volume_reservations(volume)))
		ruling->status = reservations_apply(ruling->next, ruling->pass.user->host,
						    &ruling->change, ruling->effects);
	else
		ruling->status = -EBUSY;
	if (!ruling->status && ruling->next->persistent && !volume_can_persist(volume))
		ruling->status = -ENOTSUP;
	if (!ruling->status && volume_can_persist(volume))
		job_submit(&ruling->job, &volume->record_lane, ruling->barrier.turn.loop, save,
			   install);
	else
		install(&ruling->job);
}

/* With the lock held. SPC-4 section 5.12.3 says how the two kinds of reservation get along. */
static int seize_or_yield(struct volume *volume, struct volume_user *user, bool seize)
{
	const struct reservations *state = current(volume);

	if (state->count)
		return state->type && !reservations_denied(state, user->host) ? 0 : -EBUSY;
	if (volume->seized_by && volume->seized_by != user)
		return seize ? -EBUSY : 0;
	volume->seized_by = seize ? user : NULL;
	return 0;
}

static void reset(struct volume *volume, const struct volume_ruling *ruling)
{
	volume->seized_by = NULL;
	list_for_each (user, &volume->users, struct volume_user, link) {
		if (user->host->protocol != ruling->pass.user->host->protocol)
			continue;
		atomic_fetch_or(&user->notices, ruling->notice);
		/* The one that asked aborts its own, and may have sent new ones since. */
		if (user != ruling->pass.user)
			atomic_fetch_add(&user->epoch, EPOCH_STEP);
	}
}

static void drained(struct volume_barrier *barrier)
{
	struct volume_ruling *ruling = container_of(barrier, struct volume_ruling, barrier);
	struct volume *volume = barrier->volume;

	if ((ruling->kind == RULING_RESERVATION || ruling->kind == RULING_CLEAR) &&
	    !volume_pass_expired(ruling->pass)) {
		change_reservations(ruling, volume);
		return;
	}
	pthread_mutex_lock(&volume->lock);
	if (volume_pass_expired(ruling->pass))
		ruling->status = -ECANCELED;
	else if (ruling->kind == RULING_RESET)
		reset(volume, ruling);
	else
		ruling->status =
			seize_or_yield(volume, ruling->pass.user, ruling->kind == RULING_SEIZE);
	new_policy(volume);
	pthread_mutex_unlock(&volume->lock);
	finish(ruling);
}

void volume_rule(struct volume_ruling *ruling, struct loop *loop)
{
	ruling->next = NULL;
	ruling->effects = NULL;
	ruling->tries = 0;
	ruling->status = 0;
	volume_barrier_raise(&ruling->barrier,
			     ruling->pass.user ? ruling->pass.user->volume : ruling->volume, loop,
			     0, VOLUME_WHOLE, drained);
}
