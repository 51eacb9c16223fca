#include "server/acceptor.h"

#include "base/sys.h"

#define PAUSE_MS 100

static void resume(struct timer *timer)
{
	acceptor_start(container_of(timer, struct acceptor, pause));
}

static void accept_client(struct watch *watch, uint32_t events)
{
	struct acceptor *acceptor = container_of(watch, struct acceptor, listener);
	int fd = acceptor->accept ? acceptor->accept(acceptor) : sys->accept(watch->fd);

	if (fd >= 0) {
		acceptor->accepted(acceptor, fd);
		return;
	}
	loop_watch(acceptor->loop, watch, 0);
	timer_start(acceptor->loop, &acceptor->pause, PAUSE_MS);
}

void acceptor_init(struct acceptor *acceptor, int fd)
{
	acceptor->listener = (struct watch){ .ready = accept_client, .fd = fd };
	acceptor->pause.expired = resume;
}

void acceptor_start(struct acceptor *acceptor)
{
	loop_watch(acceptor->loop, &acceptor->listener, EPOLLIN);
}

void acceptor_stop(struct acceptor *acceptor)
{
	timer_stop(&acceptor->pause);
	loop_watch(acceptor->loop, &acceptor->listener, 0);
}
