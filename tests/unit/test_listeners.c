/* Which addresses let hosts in between the steps of a change. */
#include <unistd.h>

#include "server/server.h"
#include "support.h"

static struct server server;
static struct server_config *configs[2];

/* NVMe's ICReq begins with a zero. The MPA request carries an admin queue's connect data. */
static const uint8_t greetings[CARRIER_COUNT][52] = {
	[OVER_RDMA] = "MPA ID Req Frame\x40\x01\x00\x20\0\0\0\0\x20\0\x1f",
};

static struct server_config *listening_on(const char *first, const char *second)
{
	struct server_config *config = NEW(struct server_config);
	struct error err;

	assert_int_equal(config_add_address(config, first, &err), 0);
	assert_int_equal(config_add_address(config, second, &err), 0);
	config->listener_numbers[1] = 1;
	return config;
}

static struct target *nvme(void)
{
	return server.targets[SERVICE_NVME];
}

/* Returns the socket of a connection that the target has taken, or -1. */
static int greet(const char *host, enum carrier carrier)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	struct address address;
	char reply[256];

	turn_until(target_idle(nvme()));
	assert_true(address_parse(&address, host));
	address_set_port(&address, (uint16_t)server.port_numbers[SERVICE_NVME]);
	if (connect(fd, &address.any, address_length(&address)) == 0) {
		assert_true(write(fd, greetings[carrier], carrier == OVER_TCP ? 1 : 52) > 0);
		turn_until(!target_idle(nvme()) || !recv(fd, reply, sizeof(reply), MSG_DONTWAIT) ||
			   errno == ECONNRESET);
	}
	if (!target_idle(nvme()))
		return fd;
	close(fd);
	return -1;
}

static void expect(const char *host, bool admitted)
{
	for (enum carrier carrier = 0; carrier < CARRIER_COUNT; carrier++) {
		int fd = greet(host, carrier);

		assert_int_equal(fd >= 0, admitted);
		if (admitted)
			close(fd);
		errno = 0;
	}
}

/* A step of a change, which waits for the main loop and so needs a thread of its own. */
struct change_step {
	const struct server_config *config; /* To prepare, unless there is an `end`. */
	void (*end)(struct server *server);
	int code;
	atomic_bool done;
};

static void *take_step(void *context)
{
	struct change_step *step = context;
	struct error err;

	if (step->end)
		step->end(&server);
	else
		step->code = listeners_prepare(&server, step->config, &err);
	step->done = true;
	return NULL;
}

static void await_step(struct change_step *step)
{
	pthread_t thread;

	assert_int_equal(pthread_create(&thread, NULL, take_step, step), 0);
	turn_until(step->done);
	pthread_join(thread, NULL);
	assert_int_equal(step->code, 0);
}

static void prepare(const struct server_config *config)
{
	await_step(&(struct change_step){ .config = config });
}

static void end_with(void (*end)(struct server *server))
{
	await_step(&(struct change_step){ .end = end });
}

/* The server listens on .1 and .2, and the next configuration has .2 and `new_address`. */
static void start(const char *new_address)
{
	static const struct access_list anyone;

	server = (struct server){ .main_loop = test_loop,
				  .discovery_port = PORT_NONE,
				  .lock = PTHREAD_MUTEX_INITIALIZER };
	server.fixed.fabric.mode = FABRIC_IWARP;
	server.fixed.services[SERVICE_NVME] =
		(struct service_config){ { true, true }, .verbs_port = PORT_NONE };
	server.loops = loop_pool_create_single(test_loop);
	server.fabric = fabric_create(test_loop, server.loops, &server.fixed.fabric);
	for (int i = 0; i < SERVICE_COUNT; i++)
		server.targets[i] = target_create(services[i].ops,
						  &(struct target_config){ test_loop, server.loops,
									   server.fabric, &anyone,
									   8, .session_depth = 4 });
	configs[0] = listening_on("127.0.0.1", "127.0.0.2");
	configs[1] = listening_on("127.0.0.2", new_address);
	prepare(configs[0]);
	expect("127.0.0.1", false);
	end_with(listeners_commit);
	expect("127.0.0.1", true);
}

static void stop(void)
{
	for (int i = 0; i < SERVICE_COUNT; i++)
		target_stop(server.targets[i]);
	listeners_close(&server);
	turn_until(target_idle(nvme()) && fabric_idle(server.fabric));
	loop_pool_destroy(server.loops);
	for (int i = 0; i < SERVICE_COUNT; i++)
		target_destroy(server.targets[i]);
	fabric_destroy(server.fabric);
	config_free(configs[0]);
	config_free(configs[1]);
}

static void only_shared_addresses_admit_until_the_commit(void **state)
{
	start("127.0.0.3");
	prepare(configs[1]);
	expect("127.0.0.1", false);
	expect("127.0.0.2", true);
	expect("127.0.0.3", false);
	end_with(listeners_commit);
	expect("127.0.0.1", false);
	expect("127.0.0.2", true);
	expect("127.0.0.3", true);
	stop();
}

static void an_abort_puts_everything_back(void **state)
{
	start("127.0.0.3");
	prepare(configs[1]);
	end_with(listeners_abort);
	expect("127.0.0.1", true);
	expect("127.0.0.2", true);
	expect("127.0.0.3", false);
	stop();
}

/* It would otherwise log in under the new access lists, which may be wider. */
static void a_host_that_has_yet_to_log_in_leaves_with_its_address(void **state)
{
	start("127.0.0.3");

	int fd = greet("127.0.0.1", OVER_TCP);

	assert_true(fd >= 0);
	settle();
	prepare(configs[1]);
	settle();
	assert_true(target_idle(nvme()));
	close(fd);
	end_with(listeners_commit);
	stop();
}

TEST_MAIN(TEST(only_shared_addresses_admit_until_the_commit), TEST(an_abort_puts_everything_back),
	  TEST(a_host_that_has_yet_to_log_in_leaves_with_its_address))
