/* usage: sim [--plant FAULT] [--trace] FIRST_SEED [COUNT] */
#include <ferry/ferry.h>
#include <ftw.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/crc32c.h"
#include "sim.h"

#define STEPS 1500
#define DEPTH 4
#define SETTLE_STEPS_MAX 200000

static struct host {
	const char *url, *name;
	struct ferry_disk *disk;
	unsigned in_flight, failures;
} hosts[HOSTS] = {
	{ "nvme+rdma://127.0.0.1/" RIG_NQN, .name = "host-nqn=nqn.2026-01.test:a" },
	{ "nvme+tcp://127.0.0.1/" RIG_NQN, .name = "host-nqn=nqn.2026-01.test:b" },
	{ "iser://127.0.0.1/" RIG_IQN "/0", .name = "initiator-iqn=iqn.2026-01.test:c" },
	{ "iscsi://127.0.0.1/" RIG_IQN "/0", .name = "initiator-iqn=iqn.2026-01.test:d" },
	{ "rnbd://127.0.0.1/disk", .name = "access-mode=migration" },
};

static uint64_t seed, state;
static uint32_t digest;
static bool tracing, rough;
static const char *program, *planted;
static struct volume_config volume;
static char folder[] = "/dev/shm/ferry-sim-XXXXXX";

uint32_t draw(uint32_t below)
{
	state = state * UINT64_C(6364136223846793005) + 1442695040888963407;
	return (uint32_t)((state >> 32) * below >> 32);
}

bool one_in(uint32_t count)
{
	return draw(count) == 0;
}

void trace(const char *format, ...)
{
	char line[256];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	digest = crc32c(crc32c(digest, line, strlen(line)), &network_clock_ns,
			sizeof(network_clock_ns));
	if (tracing)
		printf("%10.6f %s\n", (double)network_clock_ns / NS_PER_S, line);
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
	return place->level ? remove(path) : 0;
}

// NOLINTBEGIN(bugprone-signal-handler,cert-sig30-c): a crashed simulator has nothing to lose.
static void empty_folder(void)
{
	assert(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

static void say_how_to_replay(void)
{
	printf("replay: %s%s%s --trace %" PRIu64 "\n", program, planted ? " --plant " : "",
	       planted ? planted : "", seed);
	fflush(stdout);
	empty_folder();
	rmdir(folder);
}
// NOLINTEND(bugprone-signal-handler,cert-sig30-c)

void violation(const char *format, ...)
{
	va_list arguments;

	printf("seed %" PRIu64 ": ", seed);
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
	say_how_to_replay();
	_exit(1);
}

static void aborted(int signal_number)
{
	say_how_to_replay(); // NOLINT(bugprone-signal-handler,cert-sig30-c,cert-msc54-cpp): it
			     // comes from assert().
}

static void seeded_random(void *data, size_t length)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)data)[i] = (uint8_t)draw(256);
}

static void step_server(void)
{
	network_clock_ns += draw(100) * NS_PER_US;
	if (one_in(2))
		disk_run_job();
	else if (rig.loop)
		loop_turn(rig.loop, 0);
}

/* Some events come late and all in any order. While a caller blocks, the server goes on. */
static int disorderly_wait(int poll_fd, struct epoll_event *events, int room, int timeout_ms)
{
	int count = network_sys.poll_wait(poll_fd, events, room, 0), kept = 0;

	for (int i = 0; i < count; i++) {
		struct epoll_event event = events[i];
		uint32_t place = draw((uint32_t)kept + 1);

		if (one_in(4))
			continue;
		events[kept++] = events[place];
		events[place] = event;
	}
	network_clock_ns += 20 * NS_PER_US;
	network_piece_bytes = one_in(8) ? 1 + draw(2000) : SIZE_MAX;
	if (timeout_ms && rig.loop && poll_fd == rig.loop->poll_fd)
		disk_run_job();
	else if (timeout_ms)
		step_server();
	if (timeout_ms && !count)
		network_clock_ns += NS_PER_MS;
	return kept;
}

static ssize_t halting_send(int fd, struct iovec *iov, size_t count, int flags)
{
	struct iovec part = { iov->iov_base, 1 + draw((uint32_t)iov->iov_len) };

	if (one_in(20))
		return -EAGAIN;
	return iov->iov_len && one_in(10) ? network_sys.send(fd, &part, 1, flags)
					  : network_sys.send(fd, iov, count, flags);
}

static void start_server(void)
{
	rig_start(volume, NULL);
	disk_opened();
	rig_listen(RIG_NVME, NVME_PORT);
	rig_listen(RIG_ISCSI, ISCSI_PORT);
	rig_listen(RIG_RNBD, RTRS_PORT);
}

static void fail_sockets(int code)
{
	for (int fd = 0; fd < network_fd_count; fd++)
		if (network_fds[fd].kind == FD_SOCKET)
			network_fds[fd].failure = code;
}

/* The server is taken apart in order, but nothing that it does meanwhile reaches host or disk. */
static void stop_server(void)
{
	fail_sockets(-ECONNRESET);
	disk_lose_power();
	while (fence_changing())
		loop_turn(rig.loop, 1);
	rig_stop();
	disk_restore_power();
}

static void crash(void)
{
	trace("the server crashes");
	model_excuses_errors = true;
	stop_server();
	model_crash();
	start_server();
	fence_check_restored();
}

/* One end hears at once that the link is gone. The other still gets what was sent, much later. */
static void cut_a_link(void)
{
	int live[NETWORK_FDS], count = 0;

	for (int fd = 0; fd < network_fd_count; fd++)
		if (network_fds[fd].kind == FD_SOCKET && (network_fds[fd].tail || one_in(8)))
			live[count++] = fd;
	if (!count)
		return;

	struct descriptor *end = &network_fds[live[draw((uint32_t)count)]];

	end->frozen_until_ns = network_clock_ns + draw(400) * NS_PER_MS;
	if (!one_in(4))
		network_fds[end->peer].failure = -ECONNRESET;
	trace("a link stalls or breaks");
}

/* Every host gives its connections up, and the server learns of that only much later. */
static void partition(void)
{
	uint64_t until_ns = network_clock_ns + draw(1000) * NS_PER_MS;

	trace("the network is partitioned");
	for (int fd = 0; fd < network_fd_count; fd++) {
		if (network_fds[fd].kind == FD_SOCKET && fd < network_fds[fd].peer)
			network_fds[fd].failure = -ETIMEDOUT;
		network_fds[fd].frozen_until_ns = until_ns;
	}
}

static void make_trouble(void)
{
	unsigned kind = draw(16);

	model_excuses_errors = true;
	if (kind < 3) {
		partition();
	} else if (kind < 9) {
		cut_a_link();
	} else if (kind < 12) {
		crash();
	} else if (kind == 12) {
		trace("the network device is removed, and returns");
		fail_sockets(-ENODEV);
	} else if (kind == 13) {
		trace("the volume is removed, and returns");
		rig_unexport();
		rig_export();
	} else {
		bool *fails = kind == 14 ? &disk_fails_writes : &disk_fails_syncs;

		*fails = !*fails;
		trace("the disk %s its %s", *fails ? "fails" : "does",
		      kind == 14 ? "writes" : "syncs");
	}
}

static void done(void *context, int status)
{
	struct op *op = context;

	hosts[op->host].in_flight--;
	hosts[op->host].failures += status != 0;
	model_end(op, status);
}

static void submit(struct host *host, struct op *op)
{
	const struct block_request *block = &op->request;
	int code =
		block->op == BLOCK_READ ? ferry_read(host->disk, block->data, block->length,
						     block->offset, done, op)
		: block->op == BLOCK_WRITE
			? ferry_write(host->disk, block->data, block->length, block->offset,
				      block->fua ? FERRY_FUA : 0, done, op)
		: block->op == BLOCK_ZERO
			? ferry_write_zeroes(host->disk, block->length, block->offset,
					     block->may_deallocate ? FERRY_DEALLOCATE : 0, done, op)
			: ferry_flush(host->disk, done, op);

	host->in_flight++;
	if (code)
		done(op, code);
}

static void open_host(struct host *host)
{
	const char *options[] = { "fabric=iwarp", host->name,
				  one_in(4) ? "digests=on" : "digests=off",
				  one_in(4) ? "crc=on" : "crc=off", NULL };

	if (!host->disk && ferry_open(host->url, options, &host->disk))
		trace("%s: %s", host->url, ferry_error());
}

static void close_host(struct host *host)
{
	ferry_close(host->disk);
	host->disk = NULL;
}

static void step(bool more)
{
	struct host *host = &hosts[draw(HOSTS)];
	struct op *op;

	step_server();
	if (one_in(20))
		network_clock_ns += draw(20) * NS_PER_MS;
	if (one_in(more ? 8 : 2))
		streams_step(more);
	if (host->disk && ferry_poll(host->disk, 0) < 0)
		close_host(host);
	if (!more)
		return;
	if (one_in(20))
		open_host(host);
	if (host->disk && host->in_flight < DEPTH && one_in(5) &&
	    (op = model_begin((int)(host - hosts))))
		submit(host, op);
	if (one_in(400))
		fence_change();
	if (rough && one_in(150))
		make_trouble();
}

static void settle(void)
{
	for (int steps = 0;; steps++) {
		bool busy = fence_changing() || !streams_finished();

		for (int i = 0; i < HOSTS; i++)
			busy |= hosts[i].in_flight > 0;
		if (!busy)
			return;
		if (steps == SETTLE_STEPS_MAX)
			violation("something never finished");
		step(false);
	}
}

/* Once the trouble is over, every host gets the whole disk. */
static void read_back(struct host *host)
{
	for (int tries = 0; !tries || host->failures; tries++) {
		if (tries == 3)
			violation("%s did not recover", host->url);
		if (tries)
			network_clock_ns += NS_PER_S;
		open_host(host);
		host->failures = !host->disk;
		for (unsigned block = 0; host->disk && block < DISK_BLOCKS; block += OP_BLOCKS_MAX)
			submit(host, model_begin_read((int)(host - hosts), block, OP_BLOCKS_MAX));
		settle();
	}
}

static void run_seed(void)
{
	state = seed * UINT64_C(0x9e3779b97f4a7c15);
	rough = !one_in(8);
	volume = (struct volume_config){ .source = "disk",
					 .state_dir = "state",
					 .block_size = BLOCK_BYTES,
					 .protection = one_in(3) ? (uint8_t)(1 + draw(3)) : 0 };
	network_reset();
	model_reset();
	fence_reset();
	disk_create();
	trace("protection %u", volume.protection);
	start_server();
	streams_start();
	for (int i = 0; i < HOSTS; i++)
		open_host(&hosts[i]);
	for (int i = 0; i < STEPS; i++)
		step(true);
	settle();
	for (int i = 0; i < HOSTS; i++)
		read_back(&hosts[i]);
	crash();
	read_back(&hosts[draw(HOSTS)]);
	for (int i = 0; i < HOSTS; i++)
		close_host(&hosts[i]);
	streams_stop();
	stop_server();
	assert(network_all_closed());
	empty_folder();
}

int main(int argc, char **argv)
{
	static struct sys_ops calls;

	program = *argv++;
	if (*argv && strcmp(*argv, "--plant") == 0 && argv[1] && plant(argv[1])) {
		planted = argv[1];
		argv += 2;
	}
	tracing = *argv && strcmp(*argv, "--trace") == 0;
	argv += tracing;
	if (!*argv || **argv == '-') {
		fputs("usage: sim [--plant FAULT] [--trace] FIRST_SEED [COUNT]\n", stderr);
		return 2;
	}

	uint64_t first = strtoull(argv[0], NULL, 10),
		 count = argv[1] ? strtoull(argv[1], NULL, 10) : 1;

	calls = network_sys;
	calls.random = seeded_random;
	calls.poll_wait = disorderly_wait;
	calls.send = halting_send;
	disk_install(&calls);
	sys = &calls;
	assert(mkdtemp(folder) && chdir(folder) == 0);
	signal(SIGABRT, aborted);
	for (seed = first; seed < first + count; seed++)
		run_seed();
	printf("%" PRIu64 " seeds passed, with the digest %08x\n", count, digest);
	return rmdir(folder);
}
