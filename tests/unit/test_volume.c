/* The file backend's choices and its order of changes, with the test playing the workers. */
#include <unistd.h>

#include "support.h"
#include "volume/backends/file.h"

struct request {
	struct block_io io;
	uint8_t data[4096];
	int status;
	bool done;
};

static struct volume *volume;
static struct job *offloaded[8];
static size_t offloaded_count;
static unsigned syncs;
static uint64_t write_takes_ms, frozen_ns = NS_PER_S;

static void hold_job(struct job *job)
{
	offloaded[offloaded_count++] = job;
}

static void run_job(size_t index)
{
	struct job *job = offloaded[index];

	assert_true(index < offloaded_count);
	job_execute(job);
	settle();
}

static int counted_sync(int fd)
{
	syncs++;
	return 0;
}

static ssize_t paced_write(int fd, const void *data, size_t length, uint64_t offset)
{
	frozen_ns += write_takes_ms * NS_PER_MS;
	return sys_linux.file_write(fd, data, length, offset);
}

static uint64_t frozen_now_ns(void)
{
	return frozen_ns;
}

static int begin(void **state)
{
	struct volume_config config = {
		.source = "disk.img", .state_dir = "state", .create_bytes = MIB, .block_size = 512
	};
	struct error err;

	test_begin(state);
	unlink(config.source);
	assert_int_equal(volume_open(&volume, &config, &err), 0);
	((struct file_volume *)volume->state)->in_memory = false;
	offloaded_count = syncs = write_takes_ms = 0;
	test_sys.now_ns = frozen_now_ns;
	test_sys.offload = hold_job;
	test_sys.file_sync = counted_sync;
	test_sys.file_write = paced_write;
	return 0;
}

static int finish(void **state)
{
	assert_int_equal(volume_close(volume), 0);
	return test_end(state);
}

static void request_done(struct block_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);

	assert_false(request->done);
	request->done = true;
	request->status = status;
}

static void submit(struct request *request, enum block_op op, uint64_t offset, uint8_t fill,
		   bool fua)
{
	*request = (struct request){
		.io.request = { op, fua, false, offset, sizeof(request->data),
				.data = request->data },
		.io.done = request_done,
	};
	memset(request->data, fill, sizeof(request->data));
	volume_submit(volume, test_loop, &request->io);
	assert_false(request->done);
	settle();
}

static uint8_t byte_at(uint64_t offset)
{
	uint8_t byte = 0;

	assert_int_equal(pread(((struct file_volume *)volume->state)->fd, &byte, 1, (off_t)offset),
			 1);
	return byte;
}

static void a_slow_change_never_lands_on_a_later_one(void **state)
{
	struct request old, later, apart;

	submit(&old, BLOCK_ZERO, 0, 0, false);
	submit(&later, BLOCK_WRITE, 3584, 'B', false);
	submit(&apart, BLOCK_WRITE, 8192, 'C', false);
	assert_true(apart.done && !old.done && !later.done);
	run_job(0);
	assert_true(old.done && later.done);
	assert_int_equal(byte_at(3584), 'B');
}

static void flushes_share_a_sync_only_if_it_began_after_them(void **state)
{
	struct request first, second, third;

	submit(&first, BLOCK_FLUSH, 0, 0, false);
	submit(&second, BLOCK_FLUSH, 0, 0, false);
	run_job(0);
	assert_true(first.done && second.done);
	assert_int_equal(syncs, 1);
	submit(&third, BLOCK_FLUSH, 0, 0, false);
	run_job(1);
	assert_true(third.done);
	assert_int_equal(syncs, 2);
}

static void fua_needs_a_sync_that_began_after_its_write(void **state)
{
	struct request write, flush;

	submit(&write, BLOCK_WRITE, 0, 'A', true);
	submit(&flush, BLOCK_FLUSH, 0, 0, false);
	run_job(1);
	run_job(0);
	assert_false(write.done);
	run_job(2);
	assert_true(write.done);
	assert_int_equal(syncs, 2);
}

static void writes_leave_the_loop_after_a_slow_one_and_come_back(void **state)
{
	struct request write;

	write_takes_ms = 50;
	submit(&write, BLOCK_WRITE, 0, 'A', false);
	assert_true(write.done);
	write_takes_ms = 0;
	submit(&write, BLOCK_WRITE, 0, 'B', false);
	assert_false(write.done);
	run_job(0);
	assert_int_equal(byte_at(0), 'B');
	frozen_ns += 2 * NS_PER_S;
	submit(&write, BLOCK_WRITE, 0, 'C', false);
	assert_true(write.done);
}

static void writes_stay_off_the_loop_while_a_worker_is_stuck(void **state)
{
	struct request stuck, write;

	submit(&stuck, BLOCK_ZERO, 0, 0, false);
	frozen_ns += 60 * NS_PER_S;
	submit(&write, BLOCK_WRITE, 8192, 'A', false);
	assert_false(write.done);
	run_job(0);
	run_job(1);
	assert_true(stuck.done && write.done);
}

static void bad_ranges_are_refused_before_the_backend(void **state)
{
	static const struct {
		uint64_t offset;
		int status;
	} cases[] = { { MIB - 512, -ERANGE }, { UINT64_MAX - 511, -ERANGE }, { 100, -EINVAL } };
	struct request write;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		submit(&write, BLOCK_WRITE, cases[i].offset, 'A', false);
		assert_int_equal(write.status, cases[i].status);
	}
	assert_int_equal(byte_at(MIB - 1), 0);
}

#define VOLUME(function) cmocka_unit_test_setup_teardown(function, begin, finish)

TEST_MAIN(VOLUME(a_slow_change_never_lands_on_a_later_one),
	  VOLUME(flushes_share_a_sync_only_if_it_began_after_them),
	  VOLUME(fua_needs_a_sync_that_began_after_its_write),
	  VOLUME(writes_leave_the_loop_after_a_slow_one_and_come_back),
	  VOLUME(writes_stay_off_the_loop_while_a_worker_is_stuck),
	  VOLUME(bad_ranges_are_refused_before_the_backend))
