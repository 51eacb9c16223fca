/* Blocking work, run on a worker and finished on the loop that asked for it. */
#pragma once

#include <stdatomic.h>

#include "base/loop.h"

/* Jobs of one work queue start in order, at most `width` at once: a stuck disk holds only its own.
 */
struct work_queue {
	pthread_mutex_t lock;
	struct list waiting;
	unsigned width, running;
	_Atomic uint64_t progress_ns; /* When it last woke up or finished a job; 0 while idle. */
};

/* Embedded by the caller, who leaves it alone from job_submit() until `done`. */
struct job {
	struct list link;
	struct task finish;
	struct work_queue *work_queue;
	struct loop *loop;
	void (*work)(struct job *job);
	void (*done)(struct job *job);
};

void work_queue_init(struct work_queue *work_queue, unsigned width);

/* Whether the work queue has jobs, and has finished none for `patience_ns`. It takes no lock. */
static inline bool work_queue_stuck(struct work_queue *work_queue, uint64_t now_ns,
				    uint64_t patience_ns)
{
	uint64_t progress_ns = atomic_load_explicit(&work_queue->progress_ns, memory_order_relaxed);

	return progress_ns && progress_ns + patience_ns < now_ns;
}

/* `done` runs exactly once, on `loop`, never inside this call. */
void job_submit(struct job *job, struct work_queue *work_queue, struct loop *loop,
		void (*work)(struct job *), void (*done)(struct job *));

/* For sys->offload: does the work of this job, and of those waiting in its work queue. */
void job_execute(struct job *job);
