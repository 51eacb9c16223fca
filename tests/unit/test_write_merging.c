#include "support.h"
#include "volume/backends/write_merging.h"

#define PIECE (128 * KIB)

static struct request {
	struct block_request block;
	struct merge_piece piece;
	unsigned times_issued;
} requests[4096];
static struct write_merger merger;
static size_t submitted, issued, runs;
static uint64_t last_run_bytes;

static void issue(struct merge_piece *first)
{
	size_t pieces = 0;

	last_run_bytes = 0;
	for (struct merge_piece *piece = first; piece; piece = piece->next) {
		assert_int_equal(piece->request->offset, first->request->offset + last_run_bytes);
		assert_true(piece->request->op == BLOCK_WRITE || (piece == first && !piece->next));
		assert_int_equal(container_of(piece, struct request, piece)->times_issued++, 0);
		last_run_bytes += piece->request->length;
		pieces++;
	}
	assert_true(pieces <= MERGE_PIECES_MAX);
	issued += pieces;
	runs++;
}

static void start_over(void)
{
	merger = (struct write_merger){ .loop = test_loop, .issue = issue };
	submitted = issued = runs = 0;
}

static void submit(enum block_op op, uint64_t offset, uint64_t length, bool busy)
{
	struct request *request = &requests[submitted++];

	*request = (struct request){ .block = { op, .offset = offset, .length = length },
				     .piece.request = &request->block };
	write_merger_submit(&merger, &request->piece, busy);
}

static void a_stream_is_joined_and_a_lone_write_never_waits(void **state)
{
	start_over();
	submit(BLOCK_WRITE, MERGE_BYTES - 2 * PIECE, PIECE, true);
	submit(BLOCK_WRITE, MERGE_BYTES - PIECE, PIECE, true);
	for (uint64_t at = MERGE_BYTES; at < 2 * MERGE_BYTES; at += PIECE)
		submit(BLOCK_WRITE, at, PIECE, true);
	assert_int_equal(runs, 3);
	assert_int_equal(last_run_bytes, MERGE_BYTES);
	submit(BLOCK_WRITE, 2 * MERGE_BYTES, PIECE, false);
	assert_int_equal(issued, submitted);
	submit(BLOCK_WRITE, 2 * MERGE_BYTES + PIECE, PIECE, true);
	assert_int_equal(issued, submitted - 1);
	turn_until(issued == submitted);
}

static void any_mix_is_issued_once_and_in_adjacent_runs(void **state)
{
	uint64_t end = 0;

	start_over();
	while (submitted < ARRAY_SIZE(requests)) {
		uint64_t offset = seeded(20) ? end : 512 * (uint64_t)seeded(10000);
		uint64_t length = seeded(8) ? MERGE_PIECE_MIN : 512 * (1 + (uint64_t)seeded(512));

		submit(seeded(30) ? BLOCK_WRITE : BLOCK_READ, offset, length, true);
		end = offset + length;
	}
	turn_until(issued == submitted);
	assert_true(runs < submitted / 2);
}

TEST_MAIN(TEST(a_stream_is_joined_and_a_lone_write_never_waits),
	  TEST(any_mix_is_issued_once_and_in_adjacent_runs))
