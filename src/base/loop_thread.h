/*
 * A loop with a thread of its own, and a standby thread that takes the loop over when a system call
 * overstays.
 *
 * A write to the page cache takes a microsecond as a plain call, and tens through a worker. But it
 * can block for ever, and most file systems cannot say beforehand that it would. So the loop makes
 * such a call itself, "inline", while the standby watches. If the call has not returned within
 * about 10 ms, the standby carries on with the loop. The first thread is then in effect a worker:
 * when its call returns, it posts the result to the loop and ends. Go's scheduler does the same.
 */
#pragma once

#include <sched.h>

#include "base/work_queue.h"

/* How one kind of call on one file has behaved. It starts zeroed, and loops share it. */
struct inline_pace {
	_Atomic uint64_t slow_until_ns; /* Until then, such calls belong on workers. */
	_Atomic uint64_t excess_ns;	/* How much longer than expected they have lately taken. */
};

/* The caller embeds it, and sets `pace`, `job.work` and `job.done`. */
struct inline_job {
	struct job job;
	struct inline_pace *pace;
};

/* Makes a loop, and starts its thread. */
int loop_thread_start(struct loop **loop, struct error *err);

/* Waits for the loop's threads to end, and destroys it. Nothing may be left on the loop. */
void loop_thread_stop(struct loop *loop);

/* Keeps the loop on these CPUs from its next turn on. Any thread may call it, once for a loop. */
void loop_thread_confine(struct loop *loop, const cpu_set_t *cpus);

/* Whether a standby watches this loop, and calls of this kind have lately been quick. */
bool inline_job_allowed(struct loop *loop, const struct inline_pace *pace);

/*
 * Runs `work` on this thread, and then `done` on the loop. It does not return if the loop is taken
 * over meanwhile, so it has to be the last thing that a task does. `work` may touch only what a
 * worker may. Unless `expected_ns` is 0, the call is timed against that for `pace`.
 */
void inline_job_run(struct inline_job *inline_job, struct loop *loop, uint64_t expected_ns);
