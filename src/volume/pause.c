#include "volume/pause.h"

#include <semaphore.h>
#include <unistd.h>

#include "volume/layers/layers.h"

#define CLAIM_RETRY_US 2000

const char volume_claim_of_move[] = "it is being moved";

int volume_claim(struct volume *volume, const char *task, struct error *err)
{
	for (int tries = VOLUME_CLAIM_PATIENCE_S * 1000000 / CLAIM_RETRY_US;; tries--) {
		const char *other = NULL;

		if (atomic_compare_exchange_strong(&volume->claim, &other, task))
			return 0;
		if (!tries || other == volume_claim_of_move)
			return error_set(err, -EBUSY, "%s; try again when that is done", other);
		usleep(CLAIM_RETRY_US);
	}
}

void volume_unclaim(struct volume *volume)
{
	volume->claim = NULL;
}

/* One pause or one resumption. It belongs to `loop` until `done` is posted. */
struct change {
	struct task start;
	struct loop *loop;
	struct timer patience;
	sem_t done;
	unsigned patience_ms; /* 0 for a resumption. */
	size_t count, behind_count;
	struct member {
		struct task reached;
		struct change *change;
		struct volume *volume;
		bool is_stuck; /* Its pause has been cancelled. */
	} * members;
};

static void reached(struct task *task)
{
	struct change *change = container_of(task, struct member, reached)->change;

	if (--change->behind_count)
		return;
	timer_stop(&change->patience);
	sem_post(&change->done);
}

static void lost_patience(struct timer *timer)
{
	struct change *change = container_of(timer, struct change, patience);

	for (struct member *each = change->members; each < change->members + change->count; each++)
		each->is_stuck = quiesce_cancel(each->volume->quiesce);
}

static void start(struct task *task)
{
	struct change *change = container_of(task, struct change, start);

	for (struct member *each = change->members; each < change->members + change->count; each++)
		(change->patience_ms ? volume_quiesce : volume_resume)(each->volume, change->loop,
								       &each->reached);
	if (change->patience_ms)
		timer_start(change->loop, &change->patience, change->patience_ms);
}

/* Returns the members, for the caller to free. */
static struct member *run(struct volume *const *volumes, size_t count, struct loop *loop,
			  unsigned patience_ms)
{
	struct change change = { .start.run = start,
				 .loop = loop,
				 .patience.expired = lost_patience,
				 .patience_ms = patience_ms,
				 .count = count,
				 .behind_count = count,
				 .members = NEW_ARRAY(struct member, count) };

	for (size_t i = 0; i < count; i++)
		change.members[i] =
			(struct member){ { .run = reached }, &change, volumes[i], false };
	sem_init(&change.done, 0, !count);
	if (count)
		loop_post(loop, &change.start);
	while (sem_wait(&change.done))
		continue;
	sem_destroy(&change.done);
	return change.members;
}

int volumes_pause(struct volume *const *volumes, size_t count, struct loop *loop, struct error *err)
{
	return volumes_pause_within(volumes, count, loop, VOLUME_PAUSE_PATIENCE_S * 1000, err);
}

int volumes_pause_within(struct volume *const *volumes, size_t count, struct loop *loop,
			 unsigned patience_ms, struct error *err)
{
	struct member *members = run(volumes, count, loop, patience_ms);
	struct volume **paused = NEW_ARRAY(struct volume *, count);
	size_t paused_count = 0;
	int code = 0;

	for (size_t i = 0; i < count; i++)
		if (members[i].is_stuck)
			code = error_set(err, -ETIMEDOUT,
					 "%s: its storage has not finished its I/O in %u s",
					 volumes[i]->name, patience_ms / 1000);
		else
			paused[paused_count++] = volumes[i];
	if (code)
		volumes_resume(paused, paused_count, loop);
	free(members);
	free(paused);
	return code;
}

void volumes_resume(struct volume *const *volumes, size_t count, struct loop *loop)
{
	free(run(volumes, count, loop, 0));
}
