#include "base/work_queue.h"

#include "base/sys.h"

void work_queue_init(struct work_queue *work_queue, unsigned width)
{
	*work_queue = (struct work_queue){ .lock = PTHREAD_MUTEX_INITIALIZER, .width = width };
	list_init(&work_queue->waiting);
}

static void finish(struct task *task)
{
	struct job *job = container_of(task, struct job, finish);

	job->done(job);
}

void job_submit(struct job *job, struct work_queue *work_queue, struct loop *loop,
		void (*work)(struct job *), void (*done)(struct job *))
{
	*job = (struct job){
		.finish.run = finish,
		.work_queue = work_queue,
		.loop = loop,
		.work = work,
		.done = done,
	};
	pthread_mutex_lock(&work_queue->lock);
	bool start = work_queue->running < work_queue->width;
	if (!work_queue->running)
		atomic_store(&work_queue->progress_ns, sys->now_ns());
	if (start)
		work_queue->running++;
	else
		list_append(&work_queue->waiting, &job->link);
	pthread_mutex_unlock(&work_queue->lock);
	if (start)
		sys->offload(job);
}

void job_execute(struct job *job)
{
	struct work_queue *work_queue = job->work_queue;

	while (job) {
		job->work(job);
		pthread_mutex_lock(&work_queue->lock);
		struct job *next = list_pop(&work_queue->waiting, struct job, link);
		if (!next)
			work_queue->running--;
		atomic_store(&work_queue->progress_ns, work_queue->running ? sys->now_ns() : 0);
		pthread_mutex_unlock(&work_queue->lock);
		/* Last, because the work queue's owner may go away once its final job is done. */
		loop_post(job->loop, &job->finish);
		job = next;
	}
}
