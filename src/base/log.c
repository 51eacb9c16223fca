#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/text.h"

static bool enabled, to_journal;
static pthread_mutex_t limits_lock = PTHREAD_MUTEX_INITIALIZER;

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

PRINTF_LIKE(3, 0)
static void print(bool news, unsigned long dropped, const char *format, va_list args)
{
	/* The journal has the program's name, and takes a priority in its place. */
	const char *prefix = !to_journal ? "ferry: " : news ? "<6>" : "<4>";
	char raw[2048], line[2048];

	if (!enabled)
		return;
	vsnprintf(raw, sizeof(raw), format, args);
	text_escape(line, sizeof(line), raw);
	if (dropped)
		fprintf(stderr, "%s%s (and %lu like it, not shown)\n", prefix, line, dropped);
	else
		fprintf(stderr, "%s%s\n", prefix, line);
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
	unsigned long dropped = 0;
	va_list args;

	pthread_mutex_lock(&limits_lock);
	if (now_ns >= limit->window_end_ns) {
		dropped = limit->dropped;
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
	print(false, dropped, format, args);
	va_end(args);
}
