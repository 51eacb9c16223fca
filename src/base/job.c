#include "base/job.h"

#include "base/sys.h"

void lane_init(struct lane *lane, unsigned width)
{
	*lane = (struct lane){ .lock = PTHREAD_MUTEX_INITIALIZER, .width = width };
	list_init(&lane->waiting);
}

static void finish(struct task *task)
{
	struct job *job = container_of(task, struct job, finish);

	job->done(job);
}

void job_submit(struct job *job, struct lane *lane, struct loop *loop, void (*work)(struct job *),
		void (*done)(struct job *))
{
	*job = (struct job){
		.finish.run = finish,
		.lane = lane,
		.loop = loop,
		.work = work,
		.done = done,
	};
	pthread_mutex_lock(&lane->lock);
	bool start = lane->running < lane->width;
	if (!lane->running)
		atomic_store(&lane->progress_ns, sys->now_ns());
	if (start)
		lane->running++;
	else
		list_append(&lane->waiting, &job->link);
	pthread_mutex_unlock(&lane->lock);
	if (start)
		sys->offload(job);
}

void job_execute(struct job *job)
{
	struct lane *lane = job->lane;

	while (job) {
		job->work(job);
		pthread_mutex_lock(&lane->lock);
		struct job *next = list_pop(&lane->waiting, struct job, link);
		if (!next)
			lane->running--;
		atomic_store(&lane->progress_ns, lane->running ? sys->now_ns() : 0);
		pthread_mutex_unlock(&lane->lock);
		/* Last, because the lane's owner may go away once its final job is done. */
		loop_post(job->loop, &job->finish);
		job = next;
	}
}
