#include "base/loop_halt.h"

#include <semaphore.h>

#include "base/sys.h"

/* One loop, whose thread waits inside `task`. */
struct halted {
	struct task task;
	struct loop *loop; /* NULL if it has not been asked to stop. */
	struct loop_halt *halt;
	sem_t released;
};

/* Freed by loop_halt_end(). */
struct loop_halt {
	struct loop_pool *pool;
	sem_t answered; /* Each loop posts it when it stops, and when it goes on. */
	struct halted main, members[];
};

static void await(sem_t *semaphore, unsigned count)
{
	while (count)
		count -= sem_wait(semaphore) == 0;
}

static void stand_still(struct task *task)
{
	struct halted *halted = container_of(task, struct halted, task);

	sem_post(&halted->halt->answered);
	await(&halted->released, 1);
	halted->loop->now_ns = sys->now_ns();
	sem_post(&halted->halt->answered);
}

/* Returns how many answers to wait for. */
static unsigned ask(struct loop_halt *halt, struct halted *halted, struct loop *loop)
{
	if (!loop || halted->loop || loop == halt->main.loop)
		return 0;
	*halted = (struct halted){ .task.run = stand_still, loop, halt };
	sem_init(&halted->released, 0, 0);
	loop_post(loop, &halted->task);
	return 1;
}

struct loop_halt *loop_halt_begin(struct loop *main_loop, struct loop_pool *pool)
{
	unsigned size = loop_pool_size(pool), asked = 0;
	struct loop_halt *halt = must(calloc(1, sizeof(*halt) + size * sizeof(struct halted)));

	halt->pool = pool;
	sem_init(&halt->answered, 0, 0);
	/* The main loop comes first, because it is the one that starts the others. */
	await(&halt->answered, ask(halt, &halt->main, main_loop));
	loop_halt_enter(main_loop);
	for (unsigned i = 0; i < size; i++)
		asked += ask(halt, &halt->members[i], loop_pool_started(pool, i));
	await(&halt->answered, asked);
	return halt;
}

struct loop *loop_halt_at(struct loop_halt *halt, unsigned index)
{
	struct loop *loop = loop_pool_at(halt->pool, index);

	await(&halt->answered, ask(halt, &halt->members[index], loop));
	return loop;
}

const struct loop *loop_halt_enter(const struct loop *loop)
{
	const struct loop *former = loop_running;

	loop_running = loop;
	return former;
}

void loop_halt_end(struct loop_halt *halt)
{
	unsigned released = 1;

	loop_halt_enter(NULL);
	for (unsigned i = 0; i < loop_pool_size(halt->pool); i++) {
		if (halt->members[i].loop)
			sem_post(&halt->members[i].released);
		released += halt->members[i].loop != NULL;
	}
	sem_post(&halt->main.released);
	await(&halt->answered, released);
	free(halt);
}
