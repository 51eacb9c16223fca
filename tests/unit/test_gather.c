#include "support.h"
#include "volume/gather.h"

#define PIECE (128 * KIB)

static struct volume volumes[2];
static struct block_io ios[4096];
static size_t submitted, issued, runs;
static uint64_t last_run_bytes;

static void issue(struct block_io *first)
{
	size_t pieces = 0;

	last_run_bytes = 0;
	for (struct block_io *io = first; io; io = io->behind) {
		assert_ptr_equal(io->volume, first->volume);
		assert_int_equal(io->request.offset, first->request.offset + last_run_bytes);
		assert_true(io->request.op == BLOCK_WRITE || (io == first && !io->behind));
		assert_int_equal(io->status++, 0);
		last_run_bytes += io->request.length;
		pieces++;
	}
	assert_true(pieces <= GATHER_PIECES_MAX);
	issued += pieces;
	runs++;
}

static void submit(int volume, enum block_op op, uint64_t offset, uint64_t length, bool busy)
{
	struct block_io *io = &ios[submitted++];

	*io = (struct block_io){ .request = { op, .offset = offset, .length = length },
				 .volume = &volumes[volume],
				 .loop = test_loop };
	gather_submit(io, busy, issue);
}

static void a_stream_is_joined_and_a_lone_write_never_waits(void **state)
{
	submitted = issued = runs = 0;
	submit(0, BLOCK_WRITE, GATHER_BYTES - 2 * PIECE, PIECE, true);
	submit(0, BLOCK_WRITE, GATHER_BYTES - PIECE, PIECE, true);
	for (uint64_t at = GATHER_BYTES; at < 2 * GATHER_BYTES; at += PIECE)
		submit(0, BLOCK_WRITE, at, PIECE, true);
	assert_int_equal(runs, 3);
	assert_int_equal(last_run_bytes, GATHER_BYTES);
	submit(0, BLOCK_WRITE, 2 * GATHER_BYTES, PIECE, false);
	assert_int_equal(issued, submitted);
	submit(0, BLOCK_WRITE, 2 * GATHER_BYTES + PIECE, PIECE, true);
	assert_int_equal(issued, submitted - 1);
	turn_until(issued == submitted);
}

static void any_mix_is_issued_once_and_in_adjacent_runs(void **state)
{
	uint64_t end = 0;

	submitted = issued = runs = 0;
	while (submitted < ARRAY_SIZE(ios)) {
		uint64_t offset = seeded(20) ? end : 512 * (uint64_t)seeded(10000);
		uint64_t length = seeded(8) ? GATHER_PIECE_MIN : 512 * (1 + (uint64_t)seeded(512));

		submit(!seeded(40), seeded(30) ? BLOCK_WRITE : BLOCK_READ, offset, length, true);
		end = offset + length;
	}
	turn_until(issued == submitted);
	assert_true(runs < submitted / 2);
}

TEST_MAIN(TEST(a_stream_is_joined_and_a_lone_write_never_waits),
	  TEST(any_mix_is_issued_once_and_in_adjacent_runs))
