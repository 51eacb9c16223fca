/* ferry bench */
#include <ferry/ferry.h>
#include <inttypes.h>
#include <sys/mman.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/histogram.h"

#define DEPTH_MAX 4096
#define REQUEST_BYTES_MAX (64 * MIB)

enum {
	RW,
	BS,
	DEPTH,
	SECONDS,
	OVERWRITE
};

static const struct option_spec options[] = {
	[RW] = { "rw", "PATTERN", "randread (default), randwrite, read or write" },
	[BS] = { "bs", "SIZE", "of each request (default: 4k)" },
	[DEPTH] = { "depth", "N", "requests at once (default: 32)" },
	[SECONDS] = { "seconds", "SECONDS", "(default: 5)" },
	[OVERWRITE] = { "overwrite", NULL, "allow writing, which destroys the disk's data" },
	{ 0 },
};

enum {
	WRITES = 1,
	SEQUENTIAL = 2
};

static const char *const patterns[] = {
	[0] = "randread",
	[WRITES] = "randwrite",
	[SEQUENTIAL] = "read",
	[SEQUENTIAL | WRITES] = "write",
};

struct bench {
	int pattern;
	uint64_t request_bytes, depth, duration_ms;
	bool overwrite;

	struct ferry_disk *disk;
	uint64_t positions, cursor, end_ns, in_flight;
	int status;
	struct histogram latencies;
};

struct slot {
	struct bench *bench;
	uint8_t *data;
	uint64_t started_ns;
};

static int take_option(void *context, int index, const char *value, struct error *err)
{
	struct bench *bench = context;

	switch (index) {
	case RW:
		bench->pattern = text_choice(value, patterns, ARRAY_SIZE(patterns));
		if (bench->pattern < 0)
			return error_set(err, -EINVAL,
					 "'%s' is not randread, randwrite, read or write", value);
		return 0;
	case BS:
		if (text_parse_size(value, &bench->request_bytes, err))
			return err->code;
		if (!bench->request_bytes || bench->request_bytes > REQUEST_BYTES_MAX)
			return error_set(err, -EINVAL, "'%s' is not from one block to 64M", value);
		return 0;
	case DEPTH:
		return text_parse_number(value, 1, DEPTH_MAX, &bench->depth, err);
	case SECONDS:
		if (text_parse_seconds(value, &bench->duration_ms, err))
			return err->code;
		return bench->duration_ms ? 0 : error_set(err, -EINVAL, "it has to be more than 0");
	default:
		bench->overwrite = true;
		return 0;
	}
}

static uint64_t next_position(struct bench *bench)
{
	if (bench->pattern & SEQUENTIAL)
		return bench->cursor++ % bench->positions;
	/* Knuth's linear congruential generator, whose high bits are the good ones. */
	bench->cursor = bench->cursor * UINT64_C(6364136223846793005) + 1442695040888963407;
	return (uint64_t)((unsigned __int128)bench->cursor * bench->positions >> 64);
}

static void done(void *context, int status);

static void issue(struct slot *slot, uint64_t now_ns)
{
	struct bench *bench = slot->bench;
	uint64_t offset = next_position(bench) * bench->request_bytes;

	slot->started_ns = now_ns;
	bench->status = bench->pattern & WRITES
				? ferry_write(bench->disk, slot->data, bench->request_bytes, offset,
					      0, done, slot)
				: ferry_read(bench->disk, slot->data, bench->request_bytes, offset,
					     done, slot);
	bench->in_flight += !bench->status;
}

static void done(void *context, int status)
{
	struct slot *slot = context;
	struct bench *bench = slot->bench;
	uint64_t now_ns = sys->now_ns();

	bench->in_flight--;
	if (!bench->status)
		bench->status = status;
	histogram_add(&bench->latencies, now_ns - slot->started_ns);
	if (!bench->status && now_ns < bench->end_ns)
		issue(slot, now_ns);
}

static double in_us(uint64_t ns)
{
	return (double)ns / NS_PER_US;
}

static void report(struct bench *bench, uint64_t elapsed_ns, bool as_json)
{
	const struct histogram *latencies = &bench->latencies;
	double seconds = (double)elapsed_ns / NS_PER_S, iops = (double)latencies->total / seconds;
	double rate = iops * (double)bench->request_bytes;
	double p50 = in_us(histogram_quantile(latencies, 0.5));
	double p99 = in_us(histogram_quantile(latencies, 0.99));
	const char *carrier = ferry_property(bench->disk, "carrier");

	if (!as_json) {
		printf("%s of %s at depth %" PRIu64 " over %s: %.0f IOPS, %s/s; "
		       "latency p50 %.1f us, p99 %.1f us\n",
		       patterns[bench->pattern], text_size(bench->request_bytes).text, bench->depth,
		       carrier, iops, text_size((uint64_t)rate).text, p50, p99);
		return;
	}
	print_json(json_pack(
		"{s:s, s:I, s:I, s:s, s:f, s:I, s:f, s:f, s:{s:f, s:f, s:f, s:f, s:f}}", "rw",
		patterns[bench->pattern], "bs", (json_int_t)bench->request_bytes, "depth",
		(json_int_t)bench->depth, "carrier", carrier, "seconds", seconds, "ios",
		(json_int_t)latencies->total, "iops", iops, "bytes_per_second", rate, "latency_us",
		"mean", in_us(latencies->sum / latencies->total), "p50", p50, "p99", p99, "p999",
		in_us(histogram_quantile(latencies, 0.999)), "max", in_us(latencies->largest)));
}

static int measure(struct bench *bench, uint8_t *data, bool as_json)
{
	struct slot *slots = NEW_ARRAY(struct slot, bench->depth);
	int polled = 0;

	if (bench->pattern & WRITES)
		sys->random(data, bench->depth * bench->request_bytes);
	if (!(bench->pattern & SEQUENTIAL))
		sys->random(&bench->cursor, sizeof(bench->cursor));
	uint64_t start_ns = sys->now_ns();
	bench->end_ns = start_ns + bench->duration_ms * NS_PER_MS;
	for (uint64_t i = 0; i < bench->depth && !bench->status; i++) {
		slots[i] = (struct slot){ bench, data + i * bench->request_bytes, 0 };
		issue(&slots[i], start_ns);
	}
	while (bench->in_flight)
		polled = ferry_poll(bench->disk, -1);
	free(slots);
	if (polled < 0)
		log_line("%s", ferry_error());
	else if (bench->status)
		log_line("a request failed: %s", strerror(-bench->status));
	else
		report(bench, sys->now_ns() - start_ns, as_json);
	return polled < 0 || bench->status ? EXIT_FAILED : EXIT_DONE;
}

static int run_on_disk(struct bench *bench, bool as_json)
{
	size_t bytes = bench->depth * bench->request_bytes;

	bench->positions = ferry_size(bench->disk) / bench->request_bytes;
	if (bench->request_bytes % ferry_block_size(bench->disk) || !bench->positions) {
		log_line("--bs has to be a multiple of the disk's %u-byte block, and fit its %s",
			 ferry_block_size(bench->disk), text_size(ferry_size(bench->disk)).text);
		return EXIT_MISUSED;
	}
	uint8_t *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	if (data == MAP_FAILED) {
		log_line("cannot get %s for buffers; lower --depth or --bs", text_size(bytes).text);
		return EXIT_FAILED;
	}
	int status = measure(bench, data, as_json);
	munmap(data, bytes);
	return status;
}

static int run(const struct command *command, int argc, char **argv)
{
	static struct bench bench = { .request_bytes = 4 * KIB, .depth = 32, .duration_ms = 5000 };
	struct arguments arguments;
	int status = EXIT_MISUSED;

	arguments_parse(&arguments, command, argc, argv, take_option, &bench);
	if ((bench.pattern & WRITES) && !bench.overwrite) {
		log_line("--rw %s destroys the disk's data; add --overwrite to allow that",
			 patterns[bench.pattern]);
	} else {
		int code = ferry_open(
			arguments.operands[0],
			(bench.pattern & WRITES ? remote_options : reading_options)(&arguments),
			&bench.disk);

		status = code ? library_failed(code) : run_on_disk(&bench, arguments.json);
		ferry_close(bench.disk);
	}
	arguments_free(&arguments);
	return status;
}

const struct command bench_command = {
	.name = "bench",
	.synopsis = "[OPTION]... URL",
	.summary = "Measure a disk's speed.",
	.examples = "  ferry bench nvme+rdma://192.0.2.1/nqn.2026-01.com.example:disk\n"
		    "  ferry bench URL --rw write --bs 1M --depth 8 --overwrite --json\n",
	.options = options,
	.is_client = true,
	.operands = 1,
	.run = run,
};
