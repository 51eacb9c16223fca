/* Blocking work, run on a worker thread and finished on the loop that asked for it. */
#pragma once

#include <stdatomic.h>

#include "base/loop.h"

/*
 * A queue's jobs start in order, at most `width` at once. Worker threads are made on demand, so a
 * queue whose jobs are stuck holds up no other queue.
 */
struct work_queue {
	pthread_mutex_t lock;
	struct list waiting;
	unsigned width, running;
	_Atomic uint64_t progress_ns; /* When it last woke up or finished a job; 0 while idle. */
};

/*
 * One submitter's share of a queue: two thirds of its width. Further jobs of that submitter wait
 * here, so that they do not stand in front of the others' jobs. It starts zeroed, and the queue's
 * lock protects it.
 */
struct work_share {
	struct list waiting;
	unsigned admitted;
};

/* Embedded by the caller, who leaves it alone from job_submit() until `done`. */
struct job {
	struct list link;
	struct task finish;
	struct work_queue *queue;
	struct work_share *share;
	struct loop *loop;
	void (*work)(struct job *job);
	void (*done)(struct job *job);
};

void work_queue_init(struct work_queue *queue, unsigned width);

/* Whether the queue has jobs, and has finished none for `patience_ns`. It takes no lock. */
static inline bool work_queue_stuck(struct work_queue *queue, uint64_t now_ns, uint64_t patience_ns)
{
	uint64_t progress_ns = atomic_load_explicit(&queue->progress_ns, memory_order_relaxed);

	return progress_ns && progress_ns + patience_ns < now_ns;
}

/* `done` runs exactly once, on `loop`, never inside this call. `share` may be NULL. */
void job_submit_in_share(struct job *job, struct work_queue *queue, struct work_share *share,
			 struct loop *loop, void (*work)(struct job *), void (*done)(struct job *));

static inline void job_submit(struct job *job, struct work_queue *queue, struct loop *loop,
			      void (*work)(struct job *), void (*done)(struct job *))
{
	job_submit_in_share(job, queue, NULL, loop, work, done);
}

/* For sys->offload: does the work of this job, and then of those that wait in its queue. */
void job_execute(struct job *job);
