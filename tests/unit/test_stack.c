/* Limits, quiescing and changes of the stack, on two loops that the test turns by hand. */
#include "support.h"
#include "volume/nexus.h"

#define PENDING 1

struct request {
	struct block_io io;
	uint8_t data[512];
	int status;
};

struct signal {
	struct task task;
	bool raised;
};

static struct volume *volume;
static struct loop *loops[2];
static struct host_id host_ids[2] = { { HOST_NVME, .name = "a" }, { HOST_NVME, .name = "b" } };
static struct volume_nexus hosts[2];
static uint64_t frozen_ns;
static struct block_io *held[8];
static size_t held_count;

static uint64_t frozen_now_ns(void)
{
	return frozen_ns;
}

static void settle_both(void)
{
	for (int round = 0; round < 8; round++)
		loop_turn(loops[round % 2], 0);
}

static void pass_ms(uint64_t ms)
{
	frozen_ns += ms * NS_PER_MS;
	settle_both();
}

static int begin(void **state)
{
	struct volume_config config = { .source = "mem:1M", .block_size = 512 };
	struct error err;

	test_begin(state);
	frozen_ns = sys->now_ns();
	test_sys.now_ns = frozen_now_ns;
	held_count = 0;
	loops[0] = test_loop;
	assert_int_equal(loop_create(&loops[1], &err) + volume_open(&volume, &config, &err), 0);
	for (int i = 0; i < 2; i++) {
		hosts[i] =
			(struct volume_nexus){ &host_ids[i], host_ids[i].name, .loop = loops[i] };
		nexus_join(&hosts[i], volume);
	}
	return 0;
}

static int finish(void **state)
{
	nexus_leave(&hosts[0]);
	nexus_leave(&hosts[1]);
	assert_int_equal(volume_close(volume), 0);
	pass_ms(10000); /* Nothing of the volume may be left on a loop. */
	loop_destroy(loops[1]);
	return test_end(state);
}

static void request_done(struct block_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);

	assert_int_equal(request->status, PENDING);
	request->status = status;
}

/* Every request is for block 0. */
static void submit(struct request *request, int host, enum block_op op, uint8_t fill)
{
	request->io.request = (struct block_request){ op, .length = 512, .data = request->data };
	request->io.issuer = nexus_ref_take(&hosts[host]);
	request->io.done = request_done;
	request->status = PENDING;
	memset(request->data, fill, sizeof(request->data));
	volume_submit(volume, loops[host], &request->io);
	settle_both();
}

static uint8_t stored_byte(void)
{
	struct request read;

	volume_set_limits(volume, 0, 0);
	submit(&read, 1, BLOCK_READ, 0xff);
	assert_int_equal(read.status, 0);
	return read.data[0];
}

static void reservation_done(struct reservation_request *request, int status)
{
	assert_int_equal(status, 0);
	request->done = NULL;
}

static void change_reservations(int host, struct reservation_change change)
{
	struct reservation_request request = { RESERVATION_OP_PERSISTENT, change,
					       .issuer = nexus_ref_take(&hosts[host]),
					       .done = reservation_done };

	volume_submit_reservation(&request, loops[host]);
	settle_both();
	assert_null(request.done);
}

/* Leaves the limit at one request a second, with this second's used up by writing 'A'. */
static void use_up_the_limit(void)
{
	struct request write;

	volume_set_limits(volume, 1, 0);
	submit(&write, 0, BLOCK_WRITE, 'A');
	assert_int_equal(write.status, 0);
}

static void waiters_of_all_loops_leave_in_turn_at_the_rate(void **state)
{
	struct request writes[4];

	use_up_the_limit();
	for (int i = 0; i < 4; i++)
		submit(&writes[i], i % 2, BLOCK_WRITE, 'B');
	for (int i = 0; i < 4; i++) {
		pass_ms(500);
		assert_int_equal(writes[i].status, PENDING);
		pass_ms(500);
		assert_int_equal(writes[i].status, 0);
	}
}

static void preempt_and_abort_ends_the_waiters_without_landing_or_charge(void **state)
{
	struct request writes[120], next;

	change_reservations(0, (struct reservation_change){ RESERVATION_REGISTER, .new_key = 1 });
	change_reservations(1, (struct reservation_change){ RESERVATION_REGISTER, .new_key = 2 });
	use_up_the_limit();
	for (size_t i = 0; i < ARRAY_SIZE(writes); i++)
		submit(&writes[i], 0, BLOCK_WRITE, 'B');
	submit(&next, 1, BLOCK_READ, 0);
	change_reservations(1, (struct reservation_change){ RESERVATION_PREEMPT, 2, 1,
							    RESERVATION_WRITE_EXCLUSIVE,
							    .abort = true });
	for (size_t i = 0; i < ARRAY_SIZE(writes); i++)
		assert_int_equal(writes[i].status, -ECANCELED);
	pass_ms(1000);
	assert_int_equal(next.status, 0);
	assert_int_equal(next.data[0], 'A');
}

static void a_waiter_ends_when_it_is_cancelled_or_its_host_leaves(void **state)
{
	struct request cancelled, orphaned;

	use_up_the_limit();
	submit(&cancelled, 1, BLOCK_WRITE, 'B');
	submit(&orphaned, 0, BLOCK_WRITE, 'C');
	volume_cancel(&cancelled.io);
	assert_int_equal(cancelled.status, PENDING);
	settle_both();
	assert_int_equal(cancelled.status, -ECANCELED);
	assert_int_equal(orphaned.status, PENDING);
	nexus_leave(&hosts[0]);
	settle_both();
	assert_int_equal(orphaned.status, -ECANCELED);
	assert_int_equal(stored_byte(), 'A');
}

static void a_changed_limit_applies_to_the_waiters_and_keeps_their_order(void **state)
{
	struct request first, second, zero;

	use_up_the_limit();
	submit(&first, 0, BLOCK_WRITE, 'B');
	submit(&second, 0, BLOCK_WRITE, 'C');
	submit(&zero, 0, BLOCK_ZERO, 0);
	volume_set_limits(volume, 100, 0);
	pass_ms(10);
	assert_int_equal(first.status, 0);
	assert_int_equal(second.status, PENDING);
	assert_int_equal(stored_byte(), 0);
	assert_int_equal(second.status | zero.status, 0);
}

static void hold_request(struct block_channel *channel, struct block_io *io)
{
	io->holder = channel;
	held[held_count++] = io;
}

static void release_request(void)
{
	struct block_io *io = held[--held_count];

	block_submit_below(io->holder, io);
	settle_both();
}

static void raise_signal(struct task *task)
{
	container_of(task, struct signal, task)->raised = true;
}

static void start(struct signal *signal,
		  void (*change)(struct volume *, struct loop *, struct task *))
{
	*signal = (struct signal){ .task.run = raise_signal };
	change(volume, test_loop, &signal->task);
	settle_both();
}

static void a_layer_goes_in_and_out_between_requests(void **state)
{
	static const struct block_ops holding = { .submit = hold_request };
	struct block_device layer = { .ops = &holding };
	struct request write, read, later;
	struct signal signal;

	start(&signal, volume_quiesce);
	assert_true(signal.raised);
	submit(&write, 0, BLOCK_WRITE, 'A');
	assert_int_equal(volume_insert_layer(volume, &layer), 0);
	start(&signal, volume_resume);
	submit(&read, 1, BLOCK_READ, 0);
	assert_int_equal(held_count, 2);

	start(&signal, volume_quiesce);
	submit(&later, 1, BLOCK_READ, 0);
	release_request();
	assert_true(!signal.raised && read.status == 0);
	release_request();
	assert_true(signal.raised && write.status == 0 && later.status == PENDING);
	volume_remove_layer(volume, &layer);
	start(&signal, volume_resume);
	assert_true(signal.raised && later.status == 0 && later.data[0] == 'A' && !held_count);
}

static void waiters_for_the_limit_do_not_hold_up_quiescing(void **state)
{
	static const struct block_ops greedy = { .io_context_bytes = BLOCK_IO_CONTEXT_BYTES };
	struct request write;
	struct signal signal;

	use_up_the_limit();
	submit(&write, 0, BLOCK_WRITE, 'B');
	start(&signal, volume_quiesce);
	assert_true(signal.raised);
	assert_int_equal(volume_insert_layer(volume, &(struct block_device){ .ops = &greedy }),
			 -E2BIG);
	pass_ms(1000);
	assert_int_equal(write.status, PENDING);
	start(&signal, volume_resume);
	assert_int_equal(write.status, 0);
}

#define STACK(function) cmocka_unit_test_setup_teardown(function, begin, finish)

TEST_MAIN(STACK(waiters_of_all_loops_leave_in_turn_at_the_rate),
	  STACK(preempt_and_abort_ends_the_waiters_without_landing_or_charge),
	  STACK(a_waiter_ends_when_it_is_cancelled_or_its_host_leaves),
	  STACK(a_changed_limit_applies_to_the_waiters_and_keeps_their_order),
	  STACK(a_layer_goes_in_and_out_between_requests),
	  STACK(waiters_for_the_limit_do_not_hold_up_quiescing))
