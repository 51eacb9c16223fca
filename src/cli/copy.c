/* ferry copy */
#include <inttypes.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/endpoint.h"

#define CHUNK_BYTES (256 * KIB)
#define CHUNKS 32
#define GRAIN_BYTES (4 * KIB) /* The smallest hole, and a whole number of any disk's blocks. */
#define HOLE_STEP_BYTES (256 * MIB)
#define PROGRESS_EVERY_NS (200 * NS_PER_MS)

static const struct option_spec options[] = {
	{ "verify", NULL, "read both sides again afterwards, and compare" },
	{ 0 },
};

/* A piece of the work. When its last request has completed, `then` runs or it becomes free. */
struct chunk {
	struct copy *copy;
	uint64_t offset, length;
	unsigned pending;
	void (*then)(struct chunk *chunk);
	uint8_t data[CHUNK_BYTES], other[CHUNK_BYTES];
};

struct copy {
	struct endpoint from, to;
	bool verify;
	struct chunk chunks[CHUNKS];
	uint64_t zero_bytes;
	/* The destination's block in which the source ends. Its remaining bytes are preserved. */
	uint8_t last_block[GRAIN_BYTES];
	struct error error;
	uint64_t shown_ns;
};

static void step_done(struct chunk *chunk, int status, const struct endpoint *side)
{
	struct copy *copy = chunk->copy;

	if (status && !copy->error.code)
		error_format(&copy->error, status, "%s: failed near byte %" PRIu64 ": %s",
			     side->name, chunk->offset, strerror(-status));
	chunk->pending--;
}

static void source_done(void *chunk, int status)
{
	step_done(chunk, status, &((struct chunk *)chunk)->copy->from);
}

static void destination_done(void *chunk, int status)
{
	step_done(chunk, status, &((struct chunk *)chunk)->copy->to);
}

/* A NULL `data` stands for zeros. */
static void put(struct chunk *chunk, const uint8_t *data, uint64_t length, uint64_t offset)
{
	chunk->pending++;
	if (data)
		endpoint_write(&chunk->copy->to, data, length, offset, destination_done, chunk);
	else
		endpoint_zero(&chunk->copy->to, length, offset, destination_done, chunk);
	chunk->copy->zero_bytes += data ? 0 : length;
}

static void write_chunk(struct chunk *chunk)
{
	const struct copy *copy = chunk->copy;
	size_t length = round_up(chunk->length, copy->to.block_size);
	size_t used = chunk->length % copy->to.block_size, start = 0;
	bool zeros = false;

	memcpy(chunk->data + chunk->length, copy->last_block + used, length - chunk->length);
	for (size_t at = 0; at < length; at += GRAIN_BYTES) {
		bool here = copy->to.can_zero &&
			    all_zero(chunk->data + at, MIN(GRAIN_BYTES, length - at));

		if (here != zeros && at > start) {
			put(chunk, zeros ? NULL : chunk->data + start, at - start,
			    chunk->offset + start);
			start = at;
		}
		zeros = here;
	}
	put(chunk, zeros ? NULL : chunk->data + start, length - start, chunk->offset + start);
}

static void read_source(struct chunk *chunk, void (*then)(struct chunk *chunk))
{
	struct copy *copy = chunk->copy;

	chunk->length = MIN(CHUNK_BYTES, copy->from.size_bytes - chunk->offset);
	chunk->then = then;
	chunk->pending++;
	endpoint_read(&copy->from, chunk->data, chunk->length, chunk->offset, source_done, chunk);
}

static void begin_copying(struct chunk *chunk)
{
	struct copy *copy = chunk->copy;
	uint64_t hole = endpoint_hole_end(&copy->from, chunk->offset) - chunk->offset;

	chunk->length = MIN(hole / GRAIN_BYTES * GRAIN_BYTES, HOLE_STEP_BYTES);
	if (chunk->length && copy->to.can_zero)
		put(chunk, NULL, chunk->length, chunk->offset);
	else
		read_source(chunk, write_chunk);
}

static void compare(struct chunk *chunk)
{
	size_t at = 0;

	if (memcmp(chunk->data, chunk->other, chunk->length) == 0)
		return;
	while (chunk->data[at] == chunk->other[at])
		at++;
	error_format(&chunk->copy->error, -EIO,
		     "%s differs from the source at byte %" PRIu64 "; copy it again",
		     chunk->copy->to.name, chunk->offset + at);
}

static void begin_verifying(struct chunk *chunk)
{
	struct endpoint *to = &chunk->copy->to;

	read_source(chunk, compare);
	chunk->pending++;
	endpoint_read(to, chunk->other, round_up(chunk->length, to->block_size), chunk->offset,
		      destination_done, chunk);
}

static void begin_reading_last_block(struct chunk *chunk)
{
	struct copy *copy = chunk->copy;
	uint32_t block_size = copy->to.block_size;

	chunk->length = 1;
	chunk->pending++;
	endpoint_read(&copy->to, copy->last_block, block_size,
		      copy->from.size_bytes / block_size * block_size, destination_done, chunk);
}

static void begin_flushing(struct chunk *chunk)
{
	chunk->length = 1;
	chunk->pending++;
	endpoint_flush(&chunk->copy->to, destination_done, chunk);
}

static void show_progress(struct copy *copy, const char *doing, uint64_t done, uint64_t total)
{
	uint64_t now_ns = sys->now_ns();

	if (!doing || now_ns < copy->shown_ns + PROGRESS_EVERY_NS || !isatty(STDERR_FILENO))
		return;
	copy->shown_ns = now_ns;
	fprintf(stderr, "\r%s: %s of %s (%.0f%%)\033[K", doing, text_size(done).text,
		text_size(total).text, 100.0 * (double)done / (double)MAX(total, 1));
}

/* Calls `begin` on free chunks until they cover `total` bytes. `begin` sets each one's length. */
static void sweep(struct copy *copy, const char *doing, uint64_t total,
		  void (*begin)(struct chunk *chunk))
{
	uint64_t next = 0;

	for (bool busy = true; busy && !copy->error.code;) {
		bool waiting = false;

		for (struct chunk *chunk = copy->chunks; chunk < copy->chunks + CHUNKS; chunk++) {
			if (!chunk->pending && !chunk->then && next < total && !copy->error.code) {
				chunk->offset = next;
				begin(chunk);
				next += chunk->length;
			}
			if (!chunk->pending && chunk->then && !copy->error.code) {
				void (*then)(struct chunk * chunk) = chunk->then;

				chunk->then = NULL;
				then(chunk);
			}
			waiting |= chunk->pending;
		}
		show_progress(copy, doing, next, total);
		if (waiting)
			endpoint_wait(&copy->from, &copy->to, &copy->error);
		busy = waiting || next < total;
	}
}

static void transfer(struct copy *copy)
{
	uint64_t size = copy->from.size_bytes;

	for (size_t i = 0; i < CHUNKS; i++)
		copy->chunks[i].copy = copy;
	if (size % copy->to.block_size)
		sweep(copy, NULL, 1, begin_reading_last_block);
	sweep(copy, "Copying", size, begin_copying);
	sweep(copy, NULL, 1, begin_flushing);
	/* If the target's machine restarted, it has forgotten writes that no flush had covered. */
	if (!copy->error.code && !copy->verify && endpoint_reconnects(&copy->to)) {
		log_line("the destination was reconnected to, so the copy is verified");
		copy->verify = true;
	}
	if (copy->verify)
		sweep(copy, "Verifying", size, begin_verifying);
	if (copy->shown_ns)
		fputs("\r\033[K", stderr);
}

static void report(const struct copy *copy, uint64_t elapsed_ns, bool as_json)
{
	uint64_t size = copy->from.size_bytes, zeros = MIN(copy->zero_bytes, size);
	double seconds = (double)elapsed_ns / NS_PER_S;

	if (as_json)
		print_json(json_pack("{s:I, s:I, s:f, s:b}", "size_bytes", (json_int_t)size,
				     "zero_bytes", (json_int_t)zeros, "seconds", seconds,
				     "verified", copy->verify));
	else
		printf("Copied%s %s, %s of it zeros, in %.1f s\n",
		       copy->verify ? " and verified" : "", text_size(size).text,
		       text_size(zeros).text, seconds);
}

static int take_option(void *copy, int index, const char *value, struct error *err)
{
	((struct copy *)copy)->verify = true;
	return 0;
}

static int run(const struct command *command, int argc, char **argv)
{
	static struct copy copy;
	struct arguments arguments;
	uint64_t start_ns = sys->now_ns();

	copy.to.fd = -1;
	arguments_parse(&arguments, command, argc, argv, take_option, &copy);

	int code = endpoint_open_source(&copy.from, arguments.operands[0],
					reading_options(&arguments), &copy.error);
	if (!code)
		code = endpoint_open_destination(&copy.to, arguments.operands[1],
						 copy.from.size_bytes, remote_options(&arguments),
						 &copy.error);
	if (!code)
		transfer(&copy);
	endpoint_close(&copy.from);
	endpoint_close(&copy.to);
	arguments_free(&arguments);
	if (copy.error.code) {
		log_line("%s", copy.error.text);
		return code == -EINVAL ? EXIT_MISUSED : EXIT_FAILED;
	}
	report(&copy, sys->now_ns() - start_ns, arguments.json);
	return EXIT_DONE;
}

const struct command copy_command = {
	.name = "copy",
	.synopsis = "[OPTION]... SOURCE DESTINATION",
	.summary = "Copy a disk, keeping its holes, and flush the copy.\n"
		   "Each side is a file, a block device or a URL.",
	.examples =
		"  ferry copy image.raw nvme+rdma://192.0.2.1/nqn.2026-01.com.example:disk\n"
		"  ferry copy --verify nvme+tcp://nas/nqn.2026-01.com.example:disk backup.img\n",
	.options = options,
	.is_client = true,
	.operands = 2,
	.run = run,
};
