#include "base/loop_pool.h"

#include <sched.h>

#include "base/log.h"
#include "base/threads.h"

struct io_thread {
	struct loop *loop; /* NULL until started. */
	pthread_t thread;
	struct task stop;
	bool stopped;
};

/* Owned by the main loop. */
struct loop_pool {
	struct loop *main_loop;
	unsigned size, assigned;
	struct io_thread *threads;
};

struct loop_pool *loop_pool_create(struct loop *main_loop, unsigned size)
{
	struct loop_pool *loops = NEW(struct loop_pool);

	*loops = (struct loop_pool){ main_loop, size, 0, NEW_ARRAY(struct io_thread, size) };
	return loops;
}

struct loop_pool *loop_pool_create_single(struct loop *main_loop)
{
	return loop_pool_create(main_loop, 0);
}

static void io_thread_stop(struct task *task)
{
	container_of(task, struct io_thread, stop)->stopped = true;
}

static void *io_thread_main(void *argument)
{
	struct io_thread *io = argument;

	while (!io->stopped)
		loop_turn(io->loop, -1);
	return NULL;
}

static int io_thread_start(struct io_thread *io, struct error *err)
{
	int code = loop_create(&io->loop, err);

	if (code)
		return code;
	io->stop.run = io_thread_stop;
	code = thread_start(&io->thread, "ferry-loop", io_thread_main, io);
	if (!code)
		return 0;
	loop_destroy(io->loop);
	io->loop = NULL;
	return error_set(err, code, "cannot start a thread: %s; check ulimit -u", strerror(-code));
}

struct loop *loop_pool_next(struct loop_pool *loops, unsigned among)
{
	struct error err;

	if (!loops->size)
		return loops->main_loop;
	struct io_thread *io = &loops->threads[loops->assigned++ % CLAMP(among, 1, loops->size)];
	if (io->loop || io_thread_start(io, &err) == 0)
		return io->loop;
	log_limited("%s; the connection shares the listeners' loop", err.text);
	return loops->main_loop;
}

void loop_pool_destroy(struct loop_pool *loops)
{
	for (unsigned i = 0; i < loops->size; i++) {
		struct io_thread *io = &loops->threads[i];

		if (!io->loop)
			continue;
		loop_post(io->loop, &io->stop);
		pthread_join(io->thread, NULL);
		loop_destroy(io->loop);
	}
	free(loops->threads);
	free(loops);
}

unsigned loop_pool_size(const struct loop_pool *loops)
{
	return MAX(loops->size, 1);
}

unsigned loop_pool_usable_cpus(void)
{
	cpu_set_t cpus;

	return sched_getaffinity(0, sizeof(cpus), &cpus) ? 1 : (unsigned)CPU_COUNT(&cpus);
}
