#include "volume/gather.h"

#define HOLD_MS 1

/* One for each loop. `volume` is only compared. */
static _Thread_local struct {
	const struct volume *volume;
	uint64_t end;
	struct block_io *first, *last;
	void (*issue)(struct block_io *first);
	struct timer hold;
} run;

static void release(struct timer *hold)
{
	struct block_io *first = run.first;

	timer_stop(hold);
	run.first = NULL;
	if (first)
		run.issue(first);
}

void gather_submit(struct block_io *io, bool busy, void (*issue)(struct block_io *first))
{
	const struct block_request *request = &io->request;

	io->behind = NULL;
	if (request->op != BLOCK_WRITE) {
		issue(io);
		return;
	}

	bool follows_on = io->volume == run.volume && request->offset == run.end;

	if (!follows_on)
		release(&run.hold);
	if (run.first)
		run.last->behind = io;
	else
		run.first = io;
	run.last = io;
	run.issue = issue;
	run.volume = io->volume;
	run.end = request->offset + request->length;
	run.hold.expired = release;
	if (!follows_on || !busy || request->length < GATHER_PIECE_MIN ||
	    run.end / GATHER_BYTES != request->offset / GATHER_BYTES)
		release(&run.hold);
	else if (!timer_running(&run.hold))
		timer_start(io->loop, &run.hold, HOLD_MS);
}
