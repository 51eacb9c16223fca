#include "fuzz.h"

uint8_t fuzz_protection;

static struct fabric_listener *listener;
static bool target_worked;

static uint64_t ticking_now_ns(void)
{
	return network_clock_ns += NS_PER_US;
}

static void not_random(void *data, size_t length)
{
	memset(data, 0, length);
	if (length >= 20) /* The two challenges of mutual CHAP have to differ. */
		memcpy(data, &network_clock_ns, sizeof(network_clock_ns));
}

static int jumping_wait(int poll_fd, struct epoll_event *events, int room, int timeout_ms)
{
	bool is_target = poll_fd == rig.loop->poll_fd;

	if (!is_target)
		fuzz_run_target();

	int count = network_sys.poll_wait(poll_fd, events, room, 0);

	target_worked |= is_target && count;
	if (!count && timeout_ms) {
		assert(timeout_ms > 0); /* A wait without a limit would never end. */
		network_clock_ns += (uint64_t)timeout_ms * NS_PER_MS;
	}
	return count;
}

void fuzz_run_target(void)
{
	do {
		target_worked = false;
		loop_turn(rig.loop, 0);
	} while (target_worked);
}

void fuzz_begin(enum fuzz_target kind)
{
	static struct credentials chap = { .chap = { { "user", "secret" },
						     { "target", "other" } } };
	static struct sys_ops calls;

	calls = network_sys;
	calls.now_ns = ticking_now_ns;
	calls.random = not_random;
	calls.poll_wait = jumping_wait;
	calls.offload = job_execute;
	sys = &calls;
	network_reset();
	rig_start((struct volume_config){ .source = "mem:2M",
					  .block_size = 512,
					  .protection = fuzz_protection },
		  kind == FUZZ_ISCSI_WITH_CHAP ? &chap : NULL);
	if (kind != FUZZ_FABRIC)
		rig_listen(kind == FUZZ_ISCSI_WITH_CHAP ? RIG_ISCSI : (enum rig_service)kind, 0);
}

struct fabric_conn *fuzz_connect(void (*request)(struct fabric_conn *conn),
				 const struct fabric_params *params)
{
	struct fabric_listen_params where = { .address = network_here, .request = request };
	struct error err;

	assert(!port_open(&rig.ports[0], rig.loop, &network_here, 0, &err));
	where.port = rig.ports[0];
	assert(!fabric_listen(rig.fabric, &where, &listener, &err));
	return fabric_connect(rig.fabric, rig.loop, &network_here, params);
}

void fuzz_end(void)
{
	fuzz_run_target();
	if (listener)
		fabric_listener_close(listener);
	listener = NULL;
	rig_stop();
	assert(network_all_closed());
}
