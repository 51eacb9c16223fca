#include "base/log.h"

#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/text.h"
#include "base/threads.h"

#define TEXT_BYTES 2048
#define LINE_BYTES (TEXT_BYTES + 64) /* Under PIPE_BUF, so a shared pipe never splits a line. */
#define QUEUE_BYTES (256 * KIB)
#define FLUSH_PATIENCE_NS (2 * NS_PER_S)

static bool enabled, to_journal, never_wait;
static pthread_mutex_t limits_lock = PTHREAD_MUTEX_INITIALIZER;

/* Lines on their way to standard error. The lock is never held during a call that can block. */
static struct {
	pthread_mutex_t lock;
	pthread_cond_t drained;
	bool can_try; /* Standard error is a pipe or a socket, which can refuse a write. */
	bool has_writer;
	char *filling, *draining; /* The writer swaps them. Each has QUEUE_BYTES. */
	size_t filled_bytes;
	bool overflowed; /* Even lines that would fit are dropped, so that there is one gap. */
	uint64_t dropped, unreported;
} queue = { .lock = PTHREAD_MUTEX_INITIALIZER, .drained = PTHREAD_COND_INITIALIZER };

void log_enable(void)
{
	const char *journal = getenv("JOURNAL_STREAM");
	struct stat about;
	char own[48] = "";

	if (journal && fstat(STDERR_FILENO, &about) == 0)
		snprintf(own, sizeof(own), "%lu:%lu", (unsigned long)about.st_dev,
			 (unsigned long)about.st_ino);
	to_journal = journal && strcmp(journal, own) == 0;
	enabled = true;
}

bool log_enabled(void)
{
	return enabled;
}

/* The journal has the program's name, and takes a priority in its place. */
static const char *prefix_for(bool news)
{
	return !to_journal ? "ferry: " : news ? "<6>" : "<4>";
}

/* Blocks. Returns false if standard error has failed, as on a full disk or a closed pipe. */
static bool write_line(const char *line, size_t length)
{
	while (length) {
		ssize_t count = write(STDERR_FILENO, line, length);

		if (count > 0) {
			line += count;
			length -= (size_t)count;
		} else if (count && errno == EAGAIN) { /* Another process has set O_NONBLOCK. */
			poll(&(struct pollfd){ .fd = STDERR_FILENO, .events = POLLOUT }, 1, -1);
		} else if (!count || errno != EINTR) {
			return false;
		}
	}
	return true;
}

/* Blocks. Returns how many of the lines could not be written. */
static uint64_t write_lines(const char *lines, size_t bytes)
{
	uint64_t failed = 0;

	for (const char *line = lines, *end; line < lines + bytes; line = end) {
		end = (const char *)rawmemchr(line, '\n') + 1;
		failed += !write_line(line, (size_t)(end - line));
	}
	return failed;
}

static bool write_gap(uint64_t count)
{
	char line[128];
	int length = snprintf(line, sizeof(line),
			      "%sdropped %" PRIu64
			      " lines of this log, because standard error did not take them\n",
			      prefix_for(false), count);

	return write_line(line, (size_t)length);
}

static void *writer_main(void *unused)
{
	pthread_mutex_lock(&queue.lock);
	while (queue.filled_bytes) {
		char *lines = queue.filling;
		size_t bytes = queue.filled_bytes;
		uint64_t gap = queue.unreported;

		queue.filling = queue.draining;
		queue.draining = lines;
		queue.filled_bytes = queue.unreported = 0;
		queue.overflowed = false;
		pthread_mutex_unlock(&queue.lock);

		uint64_t failed = write_lines(lines, bytes);

		if (gap && write_gap(gap))
			gap = 0;
		pthread_mutex_lock(&queue.lock);
		queue.dropped += failed;
		queue.unreported += gap + failed;
	}
	queue.has_writer = false;
	pthread_cond_broadcast(&queue.drained);
	pthread_mutex_unlock(&queue.lock);
	return unused;
}

/* The caller holds the lock. If no thread can start, the next line or the flush tries again. */
static void start_writer(void)
{
	pthread_t thread;

	if (queue.has_writer || !queue.filled_bytes ||
	    thread_start(&thread, "ferry-log", writer_main, NULL))
		return;
	pthread_detach(thread);
	queue.has_writer = true;
}

/*
 * Returns how many bytes standard error took without blocking. Writing here gets a line out even if
 * the process crashes next. A file is never tried: a frozen file system ignores RWF_NOWAIT.
 */
static size_t try_write(struct iovec line)
{
	if (!queue.can_try || queue.has_writer || queue.filled_bytes || queue.unreported)
		return 0;

	ssize_t count = pwritev2(STDERR_FILENO, &line, 1, -1, RWF_NOWAIT);

	return (size_t)MAX(count, 0);
}

static void submit_line(char *line, size_t length)
{
	pthread_mutex_lock(&queue.lock);

	size_t written = try_write((struct iovec){ line, length }), rest = length - written;

	queue.overflowed |= rest > QUEUE_BYTES - queue.filled_bytes;
	if (queue.overflowed) {
		queue.dropped++;
		queue.unreported++;
	} else {
		memcpy(queue.filling + queue.filled_bytes, line + written, rest);
		queue.filled_bytes += rest;
	}
	start_writer();
	pthread_mutex_unlock(&queue.lock);
}

void log_never_wait(void)
{
	struct stat about;

	queue.can_try = fstat(STDERR_FILENO, &about) == 0 &&
			(S_ISFIFO(about.st_mode) || S_ISSOCK(about.st_mode));
	queue.filling = must(malloc(QUEUE_BYTES));
	queue.draining = must(malloc(QUEUE_BYTES));
	never_wait = true;
}

void log_flush(void)
{
	uint64_t end_ns = sys_linux.now_ns() + FLUSH_PATIENCE_NS;
	struct timespec deadline = timespec_of_ns(end_ns);

	pthread_mutex_lock(&queue.lock);
	start_writer();
	while (queue.has_writer &&
	       pthread_cond_clockwait(&queue.drained, &queue.lock, CLOCK_MONOTONIC, &deadline) == 0)
		continue;
	pthread_mutex_unlock(&queue.lock);
}

uint64_t log_dropped_lines(void)
{
	pthread_mutex_lock(&queue.lock);

	uint64_t dropped = queue.dropped;

	pthread_mutex_unlock(&queue.lock);
	return dropped;
}

PRINTF_LIKE(3, 0)
static void print(bool news, unsigned long suppressed, const char *format, va_list args)
{
	char raw[TEXT_BYTES], text[TEXT_BYTES], suffix[48] = "", line[LINE_BYTES];

	if (!enabled)
		return;
	vsnprintf(raw, sizeof(raw), format, args);
	text_escape(text, sizeof(text), raw);
	if (suppressed)
		snprintf(suffix, sizeof(suffix), " (and %lu like it, not shown)", suppressed);

	int length = snprintf(line, sizeof(line), "%s%s%s\n", prefix_for(news), text, suffix);

	if (never_wait)
		submit_line(line, (size_t)length);
	else
		fputs(line, stderr);
}

void log_line(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	print(false, 0, format, args);
	va_end(args);
}

void log_news(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	print(true, 0, format, args);
	va_end(args);
}

void log_line_limited(struct log_limit *limit, const char *format, ...)
{
	uint64_t now_ns = sys->now_ns();
	unsigned long suppressed = 0;
	va_list args;

	pthread_mutex_lock(&limits_lock);
	if (now_ns >= limit->window_end_ns) {
		suppressed = limit->dropped;
		*limit = (struct log_limit){ .window_end_ns = now_ns + LOG_WINDOW_S * NS_PER_S };
	}
	bool allowed = limit->printed < LOG_BURST;
	if (allowed)
		limit->printed++;
	else
		limit->dropped++;
	pthread_mutex_unlock(&limits_lock);
	if (!allowed)
		return;
	va_start(args, format);
	print(false, suppressed, format, args);
	va_end(args);
}
