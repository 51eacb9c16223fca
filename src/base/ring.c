#include "base/ring.h"

#include <liburing.h>
#include <stdatomic.h>

#include "base/log.h"
#include "base/loop_thread.h"
#include "base/sys.h"

#define ENTRIES 1024
#define EAGER_ENTRIES 4 /* The device works on these while the rest of a batch is prepared. */

struct ring {
	struct io_uring uring;
	struct loop *loop;
	struct watch watch;
	struct task submit;
	struct timer retry;
	unsigned in_flight;
	/* Submitting can block too: ext4 reads a file's extent tree from the disk right there. */
	struct inline_job enter;
	struct inline_pace pace;
	bool entering;
};

static atomic_bool refused;

static bool uring_open(struct io_uring *uring, unsigned entries)
{
	if (atomic_load_explicit(&refused, memory_order_relaxed))
		return false;
	int code = sys->ring_open(uring, entries);
	if (code && !atomic_exchange(&refused, true))
		log_line("io_uring is not available (%s); worker threads do its work",
			 strerror(-code));
	return code == 0;
}

bool ring_available(void)
{
	struct io_uring probe;

	if (!uring_open(&probe, 1))
		return false;
	io_uring_queue_exit(&probe);
	return true;
}

static void reap(struct watch *watch, uint32_t events)
{
	struct ring *ring = container_of(watch, struct ring, watch);
	struct io_uring_cqe *cqe;

	while (io_uring_peek_cqe(&ring->uring, &cqe) == 0) {
		struct ring_io *io = io_uring_cqe_get_data(cqe);
		int result = cqe->res;

		io_uring_cqe_seen(&ring->uring, cqe);
		ring->in_flight--;
		io->done(io, result);
	}
}

static void enter(struct job *job)
{
	io_uring_submit(&container_of(job, struct ring, enter.job)->uring);
}

static void entered(struct job *job)
{
	struct ring *ring = container_of(job, struct ring, enter.job);

	ring->entering = false;
	if (io_uring_sq_ready(&ring->uring)) /* The kernel was short of memory. */
		timer_start(ring->loop, &ring->retry, 1);
}

static void submit(struct task *task)
{
	struct ring *ring = container_of(task, struct ring, submit);

	timer_stop(&ring->retry);
	ring->entering = true;
	inline_job_run(&ring->enter, ring->loop, 0);
}

static void retry(struct timer *timer)
{
	struct ring *ring = container_of(timer, struct ring, retry);

	loop_defer(ring->loop, &ring->submit);
}

static struct ring *ring_create(struct loop *loop)
{
	struct io_uring uring;

	if (!uring_open(&uring, ENTRIES))
		return NULL;
	struct ring *ring = NEW(struct ring);
	ring->uring = uring;
	ring->loop = loop;
	ring->watch = (struct watch){ .ready = reap, .fd = uring.ring_fd };
	ring->submit.run = submit;
	ring->retry.expired = retry;
	ring->enter = (struct inline_job){ { .work = enter, .done = entered }, &ring->pace };
	loop->ring = ring;
	if (loop_watch(loop, &ring->watch, EPOLLIN))
		ring_destroy(loop);
	return loop->ring;
}

unsigned ring_in_flight(const struct loop *loop)
{
	return loop->ring ? loop->ring->in_flight : 0;
}

bool ring_submit(struct loop *loop, struct ring_io *io, bool write, int fd, void *data,
		 size_t length, uint64_t offset)
{
	struct ring *ring = loop->ring ? loop->ring : ring_create(loop);

	if (!ring || ring->in_flight == ENTRIES || ring->entering ||
	    (loop->thread && !inline_job_allowed(loop, &ring->pace)))
		return false;
	struct io_uring_sqe *sqe = io_uring_get_sqe(&ring->uring);
	io_uring_prep_rw(write ? IORING_OP_WRITE : IORING_OP_READ, sqe, fd, data, (unsigned)length,
			 offset);
	io_uring_sqe_set_data(sqe, io);
	ring->in_flight++;
	if (io_uring_sq_ready(&ring->uring) >= EAGER_ENTRIES)
		loop_defer_next(loop, &ring->submit);
	else
		loop_defer_late(loop, &ring->submit);
	return true;
}

void ring_destroy(struct loop *loop)
{
	struct ring *ring = loop->ring;

	if (!ring)
		return;
	assert(!ring->in_flight);
	timer_stop(&ring->retry);
	io_uring_queue_exit(&ring->uring);
	free(ring);
	loop->ring = NULL;
}
