/*
 * The fabric's core, on a provider that does only what the test tells it to. Like a device whose
 * disconnect has failed, it never finishes or flushes what is posted.
 */
#include "fabric/provider.h"
#include "support.h"

#define FIRST_END FABRIC_EV_CLOSE

static struct {
	struct fabric *fabric;
	struct loop_pool *loops;
	struct fabric_conn *conn;
	char calls[16]; /* Established, Received, closinG, closeD; and Cancelled, Stop, destroY. */
	enum fabric_event cause;
	unsigned posted;
	struct fabric_message *message;
} seen;

static void record(char call)
{
	assert_true(strlen(seen.calls) + 1 < sizeof(seen.calls));
	seen.calls[strlen(seen.calls)] = call;
}

static void remember(struct fabric_conn *conn)
{
	seen.conn = conn;
	conn->send_slots = 4;
	conn->read_depth = 2;
}

static void count_post(struct fabric_conn *conn, struct fabric_op *op)
{
	seen.posted++;
}

static void take_back(struct fabric_conn *conn, struct fabric_message *message)
{
	free(message);
}

static void stop(struct fabric_conn *conn)
{
	record('S');
	fabric_stopped(conn);
}

static void destroy(struct fabric_conn *conn)
{
	record('Y');
	fabric_destroyed(conn);
}

static const struct fabric_provider scripted = {
	.resolve_address = remember,
	.arrive = remember,
	.resolve_route = remember,
	.connect = remember,
	.accept = remember,
	.post = count_post,
	.release = take_back,
	.stop = stop,
	.destroy = destroy,
};

static void established(struct fabric_conn *conn)
{
	record('E');
}

static void received(struct fabric_conn *conn, struct fabric_message *message)
{
	record('R');
	seen.message = message;
}

static void closing(struct fabric_conn *conn)
{
	record('G');
	seen.cause = conn->cause;
	assert_true(conn->error.code < 0 && *conn->error.text);
}

static void closed(struct fabric_conn *conn)
{
	record('D');
}

static void cancelled(struct fabric_op *op, int status)
{
	assert_int_equal(status, -ECANCELED);
	record('C');
}

static const struct fabric_conn_ops ops = { established, received, closing, closed, NULL };
static const struct fabric_params params = {
	.ops = &ops, .receive_depth = 2, .receive_bytes = 64, .send_depth = 4, .reads_out = 2
};

static void accept_it(struct fabric_conn *conn)
{
	fabric_accept(conn, &params);
}

static void begin(enum fabric_state wanted)
{
	static const struct fabric_listen_params listen = { .request = accept_it };
	static const enum fabric_event forward[] = {
		[FABRIC_RESOLVING_ADDRESS] = FABRIC_EV_ADDRESS_RESOLVED,
		[FABRIC_RESOLVING_ROUTE] = FABRIC_EV_ROUTE_RESOLVED,
		[FABRIC_CONNECTING] = FABRIC_EV_ESTABLISHED,
		[FABRIC_ARRIVING] = FABRIC_EV_REQUEST,
	};

	memset(&seen, 0, sizeof(seen));
	seen.loops = loop_pool_create_single(test_loop);
	seen.fabric = fabric_create(test_loop, seen.loops,
				    &(struct fabric_config){ .provider = &scripted });
	if (wanted == FABRIC_ARRIVING || wanted == FABRIC_ACCEPTING)
		fabric_arrive(seen.fabric, &scripted, &listen, test_loop, NULL);
	else
		fabric_connect(seen.fabric, test_loop, &(struct address){ 0 }, &params);
	turn_until(seen.conn);
	while (seen.conn->state != wanted)
		fabric_report(seen.conn, forward[seen.conn->state]);
	settle();
}

static void end(const char *calls)
{
	settle();
	assert_string_equal(seen.calls, calls);
	assert_true(fabric_idle(seen.fabric));
	assert_int_equal(loop_timeout_ms(test_loop), -1);
	fabric_destroy(seen.fabric);
	loop_pool_destroy(seen.loops);
}

static const struct {
	enum fabric_state state;
	const char *calls;
} waits[] = {
	{ FABRIC_RESOLVING_ADDRESS, "GSYD" }, { FABRIC_RESOLVING_ROUTE, "GSYD" },
	{ FABRIC_CONNECTING, "GSYD" },	      { FABRIC_ARRIVING, "SY" },
	{ FABRIC_ACCEPTING, "GSYD" },	      { FABRIC_LIVE, "EGSYD" },
};

static void the_table_leads_from_every_state_to_closed(void **state)
{
	for (enum fabric_event event = 0; event < FABRIC_EVENT_COUNT; event++) {
		assert_int_equal(fabric_next_state(FABRIC_CLOSED, event), FABRIC_INVALID);
		assert_int_equal(fabric_event_text(event) != NULL, event >= FIRST_END);
		for (enum fabric_state from = FABRIC_RESOLVING_ADDRESS; from < FABRIC_CLOSED;
		     from++) {
			enum fabric_state to = fabric_next_state(from, event);

			if (event >= FIRST_END)
				assert_int_equal(to, FABRIC_DRAINING);
			else if (to != FABRIC_INVALID && event != FABRIC_EV_RETRY &&
				 from != FABRIC_MOVING)
				assert_true(to >= from);
			assert_int_equal(to == FABRIC_CLOSED,
					 from == FABRIC_DRAINING && event == FABRIC_EV_DRAINED);
		}
	}
}

static void any_two_endings_in_any_state_are_one_teardown(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(waits); i++) {
		for (enum fabric_event first = FIRST_END; first < FABRIC_EVENT_COUNT; first++) {
			for (enum fabric_event second = FIRST_END; second < FABRIC_EVENT_COUNT;
			     second++) {
				begin(waits[i].state);
				fabric_report(seen.conn, first);
				fabric_report(seen.conn, second);
				fabric_report(seen.conn, FABRIC_EV_ESTABLISHED);
				end(waits[i].calls);
				assert_int_equal(seen.cause,
						 waits[i].state == FABRIC_ARRIVING ? 0 : first);
			}
		}
	}
}

static void every_state_of_set_up_has_a_deadline(void **state)
{
	for (size_t i = 0; waits[i].state != FABRIC_LIVE; i++) {
		begin(waits[i].state);
		clock_skip_ms(FABRIC_SETUP_MS);
		end(waits[i].calls);
	}
	begin(FABRIC_LIVE);
	assert_int_equal(loop_timeout_ms(test_loop), -1);
	fabric_close(seen.conn);
	end("EGSYD");
}

static void a_message_that_comes_before_established_waits_for_it(void **state)
{
	begin(FABRIC_ACCEPTING);
	fabric_deliver(seen.conn, NEW(struct fabric_message));
	settle();
	assert_string_equal(seen.calls, "");
	fabric_report(seen.conn, FABRIC_EV_ESTABLISHED);
	fabric_report(seen.conn, FABRIC_EV_ESTABLISHED);
	settle();
	fabric_release(seen.conn, seen.message);
	fabric_close(seen.conn);
	end("ERGSYD");
}

static void memory_stays_until_messages_and_holds_are_back(void **state)
{
	begin(FABRIC_LIVE);
	fabric_deliver(seen.conn, NEW(struct fabric_message));
	fabric_hold(seen.conn);
	fabric_report(seen.conn, FABRIC_EV_DEVICE_REMOVAL);
	settle();
	fabric_release(seen.conn, seen.message);
	settle();
	assert_string_equal(seen.calls, "ERGS");
	fabric_drop(seen.conn);
	end("ERGSYD");
}

static void flushes_that_never_come_leak_nothing_in_1000_cycles(void **state)
{
	for (int cycle = 0; cycle < 1000; cycle++) {
		struct fabric_op work[7];

		begin(FABRIC_LIVE);
		for (size_t i = 0; i < ARRAY_SIZE(work); i++) {
			work[i] = (struct fabric_op){ .done = cancelled };
			(i < 3 ? fabric_read : fabric_send)(seen.conn, &work[i]);
			/* The third Read waits for a Read slot, and Sends pass it. */
			assert_int_equal(seen.posted, MIN(i < 2 ? i + 1 : i, 4));
		}
		fabric_close(seen.conn);
		end("EGSCCCCCCCYD");
	}
}

static void a_close_between_two_providers_is_not_lost(void **state)
{
	static struct fabric_provider second;

	second = scripted;
	begin(FABRIC_CONNECTING);
	seen.fabric->providers[1] = &second;
	fabric_report(seen.conn, FABRIC_EV_REFUSED);
	fabric_close(seen.conn);
	end("SYGSYD");
}

TEST_MAIN(TEST(the_table_leads_from_every_state_to_closed),
	  TEST(any_two_endings_in_any_state_are_one_teardown),
	  TEST(every_state_of_set_up_has_a_deadline),
	  TEST(a_message_that_comes_before_established_waits_for_it),
	  TEST(memory_stays_until_messages_and_holds_are_back),
	  TEST(flushes_that_never_come_leak_nothing_in_1000_cycles),
	  TEST(a_close_between_two_providers_is_not_lost))
