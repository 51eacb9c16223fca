/*
 * What every provider has to do. By default both ends are the embedded iWARP on loopback; the lab
 * runs it on devices:
 *
 *   test_fabric_contract [--between ACTIVE PASSIVE ADDRESS] [--list | TEST]
 *
 * Each end is iwarp, crc (iwarp with CRC), shm, verbs, or srq (verbs with a shared receive queue).
 */
#include "fabric/fabric.h"
#include "support.h"

#define DEPTH 16
#define MESSAGE_BYTES 20000
#define WINDOW_BYTES POOL_SLAB

struct end {
	const char *kind;
	struct fabric *fabric;
	struct fabric_params params;
	struct fabric_conn *conn;
	struct pool_account account;
	uint8_t *buffer; /* WINDOW_BYTES. */
	struct list inbox;
	bool established, closing, closed;
	enum fabric_event cause;
	struct fabric_private greeting;
};

struct work {
	struct fabric_op op;
	int status;
	bool done;
};

static struct end active = { .kind = "iwarp" }, passive = { .kind = "iwarp" };
static const char *host = "127.0.0.1";
static struct address address;
static struct loop_pool *loops;
static struct port *port;
static struct fabric_listener *listener;
static const char *rejection;
static int moves;

static void established(struct fabric_conn *conn)
{
	struct end *end = conn->owner;

	assert_false(end->established);
	end->established = true;
	end->greeting = conn->greeting;
	if (end->params.region)
		return;
	pool_account_init(&end->account, conn->pool);
	end->buffer = pool_take(&end->account, WINDOW_BYTES);
	assert_non_null(end->buffer);
	seeded_fill(end->buffer, WINDOW_BYTES);
}

static void received(struct fabric_conn *conn, struct fabric_message *message)
{
	struct end *end = conn->owner;

	assert_true(end->established && !end->closing);
	list_append(&end->inbox, &message->link);
}

static void closing(struct fabric_conn *conn)
{
	struct end *end = conn->owner;
	struct fabric_message *message;

	assert_false(end->closing);
	end->closing = true;
	end->cause = conn->cause;
	end->greeting = conn->greeting;
	while ((message = list_pop(&end->inbox, struct fabric_message, link)))
		fabric_release(conn, message);
}

static void stopped(struct fabric_conn *conn)
{
	struct end *end = conn->owner;

	assert_true(end->closing);
	if (end->buffer)
		pool_give(&end->account, end->buffer, WINDOW_BYTES);
}

static void closed(struct fabric_conn *conn)
{
	struct end *end = conn->owner;

	assert_true(end->closing && !end->closed);
	end->closed = true;
	end->conn = NULL;
}

static void requested(struct fabric_conn *conn)
{
	if (moves) {
		moves--;
		fabric_move(conn, test_loop);
		return;
	}
	if (rejection) {
		fabric_reject(conn, rejection, strlen(rejection));
		return;
	}
	passive.conn = conn;
	fabric_accept(conn, &passive.params);
}

static bool in_memory(const struct end *end)
{
	return strcmp(end->kind, "shm") == 0;
}

static bool embedded(const struct end *end)
{
	return in_memory(end) || strcmp(end->kind, "iwarp") == 0 || strcmp(end->kind, "crc") == 0;
}

static void end_reset(struct end *end)
{
	static const struct fabric_conn_ops ops = { established, received, closing, closed,
						    stopped };

	*end = (struct end){
		.kind = end->kind,
		.fabric = end->fabric,
		.params = { .ops = &ops,
			    .owner = end,
			    .receive_depth = DEPTH,
			    .receive_bytes = MESSAGE_BYTES,
			    .send_depth = 8,
			    .reads_in = end == &active ? 4 : 0,
			    .reads_out = end == &active ? 0 : 16,
			    .exposes = end == &active },
	};
	list_init(&end->inbox);
}

static void end_create(struct end *end)
{
	struct fabric_config config = {
		.mode = in_memory(end)	? FABRIC_SHM
			: embedded(end) ? FABRIC_IWARP
					: FABRIC_VERBS,
		.crc = strcmp(end->kind, "crc") == 0,
		.shared_receives = strcmp(end->kind, "srq") == 0 ? 2 * DEPTH : 0,
	};

	end->fabric = fabric_create(test_loop, loops, &config);
	end_reset(end);
}

static void listen_anew(void)
{
	static uint16_t device_port = 20000;
	struct fabric_listen_params params = { .devices = FABRIC_ALL_DEVICES,
					       .request = requested };
	struct error err = { 0 };

	port = NULL;
	assert_true(address_parse(&address, host));
	if (embedded(&passive)) {
		assert_int_equal(port_open(&port, test_loop, &address, 0, &err), 0);
		address = *port_address(port);
	} else {
		address_set_port(&address, device_port++);
	}
	params.address = address;
	params.port = port;
	fabric_listen(passive.fabric, &params, &listener, &err);
	assert_string_equal(err.text, "");
}

static int begin(void **state)
{
	test_begin(state);
	loops = loop_pool_create_single(test_loop);
	end_create(&active);
	end_create(&passive);
	rejection = NULL;
	listen_anew();
	return 0;
}

static void unlisten(void)
{
	if (listener)
		fabric_listener_close(listener);
	if (port)
		port_close(port);
	listener = NULL;
	port = NULL;
}

static int finish(void **state)
{
	unlisten();
	if (active.conn)
		fabric_close(active.conn);
	if (passive.conn)
		fabric_close(passive.conn);
	turn_until(fabric_idle(active.fabric) && fabric_idle(passive.fabric));
	fabric_destroy(active.fabric);
	fabric_destroy(passive.fabric);
	loop_pool_destroy(loops);
	return test_end(state);
}

static void dial(void)
{
	active.conn = fabric_connect(active.fabric, test_loop, &address, &active.params);
}

static void connect_both(void)
{
	dial();
	turn_until(active.closing || (active.established && passive.established));
	assert_false(active.closing);
}

static void work_done(struct fabric_op *op, int status)
{
	struct work *work = container_of(op, struct work, op);

	assert_false(work->done);
	work->done = true;
	work->status = status;
}

static void post(struct end *end, void (*how)(struct fabric_conn *, struct fabric_op *),
		 struct work *work, struct fabric_op op)
{
	*work = (struct work){ .op = op };
	work->op.done = work_done;
	how(end->conn, &work->op);
	assert_false(work->done);
}

static int await(struct work *work)
{
	turn_until(work->done);
	return work->status;
}

static struct fabric_message *await_message(struct end *end)
{
	turn_until(end->closing || !list_empty(&end->inbox));
	assert_false(end->closing);
	return list_pop(&end->inbox, struct fabric_message, link);
}

/* A Send from one end to the other, which also shows that the Writes before it have been placed. */
static void signal_to(struct end *from, struct end *to, uint32_t invalidate)
{
	struct work send;

	post(from, fabric_send, &send,
	     (struct fabric_op){ .header = "!",
				 .header_length = 1,
				 .key = invalidate,
				 .invalidate = invalidate });
	fabric_release(to->conn, await_message(to));
	assert_int_equal(await(&send), 0);
}

static struct fabric_window connect_and_expose(void)
{
	connect_both();
	struct fabric_window window = {
		.data = active.buffer, .length = WINDOW_BYTES, .readable = true, .writable = true
	};
	fabric_expose(active.conn, &window);
	signal_to(&active, &passive, 0);
	return window;
}

static struct fabric_op aimed(const struct fabric_window *window, size_t offset, size_t length)
{
	return (struct fabric_op){
		.data = passive.buffer + offset,
		.length = (uint32_t)length,
		.remote_address = window->address + offset,
		.key = window->key,
	};
}

static void assert_begins(const struct fabric_private *private, const void *data, size_t length)
{
	assert_true(private->length >= length);
	assert_memory_equal(private->data, data, length);
	assert_true(all_zero(private->data + length, private->length - length));
}

static void private_data_and_addresses_reach_both_ends(void **state)
{
	uint8_t request[56], reply[56];

	seeded_fill(request, sizeof(request));
	seeded_fill(reply, sizeof(reply));
	fabric_private_set(&active.params.greeting, request, sizeof(request));
	fabric_private_set(&passive.params.greeting, reply, sizeof(reply));
	assert_true(fabric_listener_serves(listener, &address));
	connect_both();
	assert_begins(&passive.greeting, request, sizeof(request));
	assert_begins(&active.greeting, reply, sizeof(reply));
	assert_string_equal(address_text(&passive.conn->local).text, address_text(&address).text);
	assert_true(address_same_host(&passive.conn->peer, &active.conn->local));
}

static void a_rejection_carries_its_reason(void **state)
{
	rejection = "not now";
	/* On a device, a rejection races with the flush of the receives. */
	for (int i = 0; i < 20; i++) {
		end_reset(&active);
		dial();
		turn_until(active.closed);
		assert_false(active.established);
		assert_int_equal(active.cause, FABRIC_EV_REJECTED);
		assert_begins(&active.greeting, rejection, strlen(rejection));
	}
}

static void a_port_with_no_listener_refuses(void **state)
{
	unlisten();
	turn_until(fabric_idle(passive.fabric));
	dial();
	turn_until(active.closed);
	assert_int_equal(active.cause, FABRIC_EV_REFUSED);
}

static void sends_arrive_whole_and_in_order_both_ways(void **state)
{
	connect_both();
	for (int round = 0; round < 8; round++) {
		struct end *from = round % 2 ? &passive : &active,
			   *to = round % 2 ? &active : &passive;
		struct work sends[DEPTH]; /* Twice the send queue. */

		for (size_t i = 0; i < DEPTH; i++) {
			uint32_t header = i == 1 ? FABRIC_HEADER_MAX
					  : i	 ? seeded(FABRIC_HEADER_MAX)
						 : 0;
			uint32_t room = MESSAGE_BYTES - header;

			post(from, fabric_send, &sends[i],
			     (struct fabric_op){ .header = from->buffer + i,
						 .header_length = header,
						 .data = from->buffer + i + header,
						 .length = i == 1  ? room
							   : i % 3 ? seeded(room)
								   : 0 });
		}
		for (size_t i = 0; i < DEPTH; i++) {
			struct fabric_message *message = await_message(to);

			assert_int_equal(message->length,
					 sends[i].op.header_length + sends[i].op.length);
			assert_memory_equal(message->data, from->buffer + i, message->length);
			fabric_release(to->conn, message);
			assert_int_equal(await(&sends[i]), 0);
		}
		/* After this, `to` is known to have reposted its receives. */
		signal_to(to, from, 0);
	}
}

static void a_send_posted_before_established_waits_for_it(void **state)
{
	struct work send;

	dial();
	post(&active, fabric_send, &send,
	     (struct fabric_op){ .header = "early", .header_length = 5 });
	struct fabric_message *message = await_message(&passive);
	assert_memory_equal(message->data, "early", 5);
	fabric_release(passive.conn, message);
	assert_int_equal(await(&send), 0);
}

static void a_write_changes_its_range_and_nothing_else(void **state)
{
	static const size_t ranges[][2] = { { 1, 1 }, { 4093, 70001 }, { 0, WINDOW_BYTES } };
	static uint8_t expected[WINDOW_BYTES];
	struct fabric_window window = connect_and_expose();
	struct work write;

	memcpy(expected, active.buffer, WINDOW_BYTES);
	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++) {
		post(&passive, fabric_write, &write, aimed(&window, ranges[i][0], ranges[i][1]));
		signal_to(&passive, &active, 0);
		assert_true(write.done && !write.status);
		memcpy(expected + ranges[i][0], passive.buffer + ranges[i][0], ranges[i][1]);
		assert_memory_equal(active.buffer, expected, WINDOW_BYTES);
	}
	assert_true(fabric_withdraw(active.conn, &window));
}

/* A peer that gets more Reads at once than it offered ends the connection. */
static void reads_keep_to_the_offered_depth(void **state)
{
	static const unsigned offers[] = { 1, 8, 255 };

	for (size_t offer = 0; offer < ARRAY_SIZE(offers); offer++) {
		struct work reads[32];
		size_t each = WINDOW_BYTES / ARRAY_SIZE(reads);

		end_reset(&active);
		end_reset(&passive);
		active.params.reads_in = offers[offer];
		struct fabric_window window = connect_and_expose();
		assert_int_equal(passive.conn->read_depth,
				 MIN(offers[offer], passive.params.reads_out));
		for (size_t i = 0; i < ARRAY_SIZE(reads); i++)
			post(&passive, fabric_read, &reads[i], aimed(&window, i * each, each));
		for (size_t i = 0; i < ARRAY_SIZE(reads); i++)
			assert_int_equal(await(&reads[i]), 0);
		assert_memory_equal(passive.buffer, active.buffer, WINDOW_BYTES);
		fabric_close(active.conn);
		turn_until(active.closed && passive.closed);
	}
}

static void a_read_that_the_peer_cannot_serve_fails_alone(void **state)
{
	struct work read;

	active.params.reads_in = 0;
	struct fabric_window window = connect_and_expose();
	post(&passive, fabric_read, &read, aimed(&window, 0, 512));
	assert_int_equal(await(&read), -EOPNOTSUPP);
	signal_to(&passive, &active, 0);
}

static void read_fails_the_connection(struct fabric_op op)
{
	struct work read;

	post(&passive, fabric_read, &read, op);
	assert_int_equal(await(&read), -ECANCELED);
	turn_until(active.closed && passive.closed);
}

static void a_wrong_key_ends_the_connection(void **state)
{
	struct fabric_window window = connect_and_expose();

	window.key ^= 0x10100;
	read_fails_the_connection(aimed(&window, 0, 512));
}

static void an_address_outside_the_key_ends_the_connection(void **state)
{
	struct fabric_window window = connect_and_expose();

	window.address += 1ULL << 31;
	read_fails_the_connection(aimed(&window, 0, 512));
}

static void a_key_is_dead_once_withdrawn(void **state)
{
	struct fabric_window window = connect_and_expose(), again = window;
	struct work read;

	assert_true(fabric_withdraw(active.conn, &window));
	fabric_expose(active.conn, &again);
	signal_to(&active, &passive, 0);
	post(&passive, fabric_read, &read, aimed(&again, 0, 512));
	assert_int_equal(await(&read), 0);
	read_fails_the_connection(aimed(&window, 0, 512));
}

/* On a device we invalidate our keys ourselves, so `keys_invalidable` must be false there. */
static void a_key_is_dead_once_invalidated(void **state)
{
	struct fabric_window window = connect_and_expose();

	assert_int_equal(active.conn->keys_invalidable, embedded(&active));
	assert_true(passive.conn->can_invalidate);
	if (!active.conn->keys_invalidable)
		return;
	signal_to(&passive, &active, window.key);
	read_fails_the_connection(aimed(&window, 0, 512));
}

static void a_send_longer_than_the_receive_ends_the_connection(void **state)
{
	struct work send;

	connect_both();
	post(&active, fabric_send, &send,
	     (struct fabric_op){ .data = active.buffer, .length = MESSAGE_BYTES + 64 });
	turn_until(active.closed && passive.closed);
	assert_true(send.done);
}

static void write_region(const struct fabric_region *region, struct work *work)
{
	post(&active, fabric_write, work,
	     (struct fabric_op){ .data = active.buffer,
				 .length = 512,
				 .remote_address = region->address + 7,
				 .key = region->key });
}

static void a_regions_key_opens_it_to_its_own_connections_only(void **state)
{
	struct fabric_region mine, theirs;
	struct work write;

	assert_true(fabric_region_create(&mine, 4096) && fabric_region_create(&theirs, 4096));
	passive.params.region = &theirs;
	connect_both();
	write_region(&theirs, &write);
	signal_to(&active, &passive, 0);
	assert_memory_equal(theirs.data + 7, active.buffer, 512);
	memset(theirs.data, 0, theirs.bytes);

	/* The first connection stays open, so that its key stays valid. */
	struct end first[] = { active, passive };

	for (int i = 0; i < 2; i++) {
		first[i].conn->owner = &first[i];
		list_init(&first[i].inbox);
		list_init(&first[i].account.claims);
	}
	end_reset(&active);
	end_reset(&passive);
	passive.params.region = &mine;
	connect_both();
	write_region(&theirs, &write);
	/* Keys are per connection here, so the Write hit `mine` and broke no rule. */
	if (mine.key == theirs.key)
		fabric_close(active.conn);
	turn_until(active.closed && passive.closed);
	assert_true(all_zero(theirs.data, theirs.bytes));
	fabric_close(first[0].conn);
	turn_until(first[0].closed && first[1].closed);
	fabric_region_destroy(&mine);
	fabric_region_destroy(&theirs);
}

static void a_request_can_move_before_it_is_decided(void **state)
{
	moves = 3;
	fabric_private_set(&active.params.greeting, "hello", 5);
	connect_both();
	assert_int_equal(moves, 0);
	assert_begins(&passive.greeting, "hello", 5);
	signal_to(&active, &passive, 0);
}

static void closing_finishes_each_operation_once_and_tells_the_peer(void **state)
{
	struct fabric_window window = connect_and_expose();
	struct work work[24];

	for (size_t i = 0; i < ARRAY_SIZE(work); i++) {
		post(&passive, i % 2 ? fabric_read : fabric_write, &work[i],
		     aimed(&window, 0, 4096));
		if (i == 20)
			fabric_close(passive.conn);
	}
	fabric_close(passive.conn);
	turn_until(passive.closed && active.closed);
	for (size_t i = 0; i < ARRAY_SIZE(work); i++)
		assert_true(work[i].done &&
			    (work[i].status == -ECANCELED || (i <= 20 && !work[i].status)));
	assert_int_equal(passive.cause, FABRIC_EV_CLOSE);
	assert_int_not_equal(active.cause, FABRIC_EV_CLOSE);
}

/*
 * Until siw (Linux 6.12) has accepted a TCP connection, it takes that socket's events for the
 * listener's. So a close that comes sooner closes the listener, and no event says so. One that
 * comes while the request is being accepted can hit a BUG() in iwcm.c. siw never closes that soon
 * itself, because the connection manager waits for the reply.
 */
static void closing_at_any_moment_of_set_up_is_clean(void **state)
{
	for (int turns = 0; turns < 12; turns++) {
		end_reset(&active);
		end_reset(&passive);
		dial();
		if (embedded(&active) && !embedded(&passive))
			turn_until(passive.established || passive.closed || active.closing);
		for (int i = 0; i < turns; i++)
			turn();
		if (active.closing)
			fail_msg("after %d turns, %s", turns, fabric_event_text(active.cause));
		fabric_close(active.conn);
		turn_until(active.closed);
		assert_int_equal(active.cause, FABRIC_EV_CLOSE);
		/* The listener still answers, and rejects any request that is on its way. */
		rejection = "late";
		end_reset(&active);
		dial();
		turn_until(active.closed);
		assert_int_equal(active.cause, FABRIC_EV_REJECTED);
		if (passive.conn)
			fabric_close(passive.conn);
		/* Requests pass through workers, so the first may have been overtaken. */
		unlisten();
		turn_until(fabric_idle(passive.fabric));
		rejection = NULL;
		listen_anew();
	}
}

/* The lab also runs this with so few local ports that siw picks one that is in use. */
static void one_connection_can_follow_another(void **state)
{
	for (int i = 0; i < 24; i++) {
		end_reset(&active);
		end_reset(&passive);
		connect_both();
		fabric_close(active.conn);
		turn_until(active.closed && passive.closed);
	}
}

/* Between them, the two held connections have had every receive of a shared queue. */
static void a_connection_that_is_slow_to_close_keeps_no_receives(void **state)
{
	struct end held[2];
	struct work sends[DEPTH];

	for (size_t i = 0; i < ARRAY_SIZE(held); i++) {
		connect_both();
		for (size_t j = 0; j < DEPTH; j++)
			post(&active, fabric_send, &sends[j],
			     (struct fabric_op){ .header = "!", .header_length = 1 });
		turn_until(passive.conn->messages_held == DEPTH && sends[DEPTH - 1].done);
		fabric_hold(passive.conn);
		fabric_close(passive.conn);
		fabric_close(
			active.conn); /* Over shared memory it would hear only after the hold. */
		turn_until(active.closed && passive.conn->drain == DRAIN_WAITING);
		held[i] = passive;
		passive.conn->owner = &held[i];
		end_reset(&active);
		end_reset(&passive);
	}
	connect_both();
	signal_to(&active, &passive, 0);
	for (size_t i = 0; i < ARRAY_SIZE(held); i++) {
		fabric_drop(held[i].conn);
		turn_until(held[i].closed);
	}
}

static void connections_outlive_their_listener(void **state)
{
	connect_both();
	unlisten();
	signal_to(&active, &passive, 0);
	signal_to(&passive, &active, 0);
}

#define CONTRACT(function) cmocka_unit_test_setup_teardown(function, begin, finish)

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		CONTRACT(private_data_and_addresses_reach_both_ends),
		CONTRACT(a_rejection_carries_its_reason),
		CONTRACT(a_port_with_no_listener_refuses),
		CONTRACT(sends_arrive_whole_and_in_order_both_ways),
		CONTRACT(a_send_posted_before_established_waits_for_it),
		CONTRACT(a_write_changes_its_range_and_nothing_else),
		CONTRACT(reads_keep_to_the_offered_depth),
		CONTRACT(a_read_that_the_peer_cannot_serve_fails_alone),
		CONTRACT(a_wrong_key_ends_the_connection),
		CONTRACT(an_address_outside_the_key_ends_the_connection),
		CONTRACT(a_key_is_dead_once_withdrawn),
		CONTRACT(a_key_is_dead_once_invalidated),
		CONTRACT(a_send_longer_than_the_receive_ends_the_connection),
		CONTRACT(closing_finishes_each_operation_once_and_tells_the_peer),
		CONTRACT(closing_at_any_moment_of_set_up_is_clean),
		CONTRACT(one_connection_can_follow_another),
		CONTRACT(a_connection_that_is_slow_to_close_keeps_no_receives),
		CONTRACT(connections_outlive_their_listener),
		CONTRACT(a_regions_key_opens_it_to_its_own_connections_only),
		CONTRACT(a_request_can_move_before_it_is_decided),
	};

	if (argc >= 5 && strcmp(argv[1], "--between") == 0) {
		active.kind = argv[2];
		passive.kind = argv[3];
		host = argv[4];
		argv += 4;
	}
	return run_tests_of(tests, ARRAY_SIZE(tests), argv[1]);
}
