#include "volume/backends/write_merging.h"

#define HOLD_MS 1

static void release(struct timer *hold)
{
	struct write_merger *merger = container_of(hold, struct write_merger, hold);
	struct merge_piece *first = merger->first;

	timer_stop(hold);
	merger->first = NULL;
	if (first)
		merger->issue(first);
}

void write_merger_submit(struct write_merger *merger, struct merge_piece *piece, bool busy)
{
	const struct block_request *request = piece->request;

	piece->next = NULL;
	if (request->op != BLOCK_WRITE) {
		merger->issue(piece);
		return;
	}

	bool follows_on = request->offset == merger->end;

	if (!follows_on)
		release(&merger->hold);
	if (merger->first)
		merger->last->next = piece;
	else
		merger->first = piece;
	merger->last = piece;
	merger->end = request->offset + request->length;
	merger->hold.expired = release;
	if (!follows_on || !busy || request->length < MERGE_PIECE_MIN ||
	    merger->end / MERGE_BYTES != request->offset / MERGE_BYTES)
		release(&merger->hold);
	else if (!timer_running(&merger->hold))
		timer_start(merger->loop, &merger->hold, HOLD_MS);
}
