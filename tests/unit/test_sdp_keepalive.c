/* A quiet SDP connection finds out that its peer has died, although no program asked it to. */
#include "net/port.h"
#include "sdp/sdp.h"
#include "support.h"

static struct sdp_conn ends[2];

static void changed(struct sdp_conn *sdp)
{
}

/* The embedded iWARP stands in for a device, at the passive end. */
static void requested(struct fabric_conn *conn)
{
	assert_true(sdp_accept(&ends[1], conn));
	conn->pins_memory = true;
}

static ssize_t send_to_the_dead(int fd, struct iovec *iov, size_t count, int flags)
{
	return -ETIMEDOUT;
}

static void pass_half_a_minute(void)
{
	clock_skip_ms(30000);
	settle();
}

static void probes_with(uint64_t keepalive_ms)
{
	struct loop_pool *loops = loop_pool_create_single(test_loop);
	struct fabric *fabric =
		fabric_create(test_loop, loops, &(struct fabric_config){ .mode = FABRIC_IWARP });
	struct fabric_listen_params where = { .request = requested };
	struct fabric_listener *listener;
	struct error err;

	address_parse(&where.address, "127.0.0.1");
	assert_int_equal(port_open(&where.port, test_loop, &where.address, 0, &err), 0);
	where.address = *port_address(where.port);
	assert_int_equal(fabric_listen(fabric, &where, &listener, &err), 0);
	ends[0] = ends[1] = (struct sdp_conn){ .changed = changed };
	assert_true(sdp_connect(&ends[0], fabric, test_loop, &where.address, false));
	turn_until(ends[0].established && ends[1].established);
	if (keepalive_ms)
		sdp_set_keepalive(&ends[1], keepalive_ms);
	settle();
	for (int i = 0; i < 10; i++)
		pass_half_a_minute();
	assert_false(ends[0].over || ends[1].over);

	test_sys.send = send_to_the_dead;
	pass_half_a_minute();
	assert_int_equal(ends[1].failure, -ECONNRESET);

	for (int i = 0; i < 2; i++)
		sdp_close(&ends[i], true);
	fabric_listener_close(listener);
	port_close(where.port);
	turn_until(fabric_idle(fabric));
	for (int i = 0; i < 2; i++)
		sdp_destroy(&ends[i]);
	fabric_destroy(fabric);
	loop_pool_destroy(loops);
}

static void a_device_probes_unasked(void **state)
{
	probes_with(0);
}

static void a_device_does_not_wait_for_the_two_hours_of_tcp(void **state)
{
	probes_with(7200000);
}

TEST_MAIN(TEST(a_device_probes_unasked), TEST(a_device_does_not_wait_for_the_two_hours_of_tcp))
