#include "base/crew.h"

#include <sched.h>

#include "base/log.h"
#include "base/threads.h"

struct member {
	struct loop *loop; /* NULL until started. */
	pthread_t thread;
	struct task stop;
	bool stopped;
};

/* Owned by the home loop. */
struct crew {
	struct loop *home;
	unsigned size, dealt;
	struct member *members;
};

struct crew *crew_create(struct loop *home, unsigned size)
{
	struct crew *crew = NEW(struct crew);

	*crew = (struct crew){ home, size, 0, NEW_ARRAY(struct member, size) };
	return crew;
}

struct crew *crew_create_solo(struct loop *home)
{
	return crew_create(home, 0);
}

static void member_stop(struct task *task)
{
	container_of(task, struct member, stop)->stopped = true;
}

static void *member_main(void *argument)
{
	struct member *member = argument;

	while (!member->stopped)
		loop_turn(member->loop, -1);
	return NULL;
}

static int member_start(struct member *member, struct error *err)
{
	int code = loop_create(&member->loop, err);

	if (code)
		return code;
	member->stop.run = member_stop;
	code = thread_start(&member->thread, "ferry-loop", member_main, member);
	if (!code)
		return 0;
	loop_destroy(member->loop);
	member->loop = NULL;
	return error_set(err, code, "cannot start a thread: %s; check ulimit -u", strerror(-code));
}

struct loop *crew_deal(struct crew *crew, unsigned among)
{
	struct error err;

	if (!crew->size)
		return crew->home;
	struct member *member = &crew->members[crew->dealt++ % CLAMP(among, 1, crew->size)];
	if (member->loop || member_start(member, &err) == 0)
		return member->loop;
	log_limited("%s; the connection shares the listeners' loop", err.text);
	return crew->home;
}

void crew_destroy(struct crew *crew)
{
	for (unsigned i = 0; i < crew->size; i++) {
		struct member *member = &crew->members[i];

		if (!member->loop)
			continue;
		loop_post(member->loop, &member->stop);
		pthread_join(member->thread, NULL);
		loop_destroy(member->loop);
	}
	free(crew->members);
	free(crew);
}

unsigned crew_size(const struct crew *crew)
{
	return MAX(crew->size, 1);
}

unsigned crew_usable_cpus(void)
{
	cpu_set_t cpus;

	return sched_getaffinity(0, sizeof(cpus), &cpus) ? 1 : (unsigned)CPU_COUNT(&cpus);
}
