#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/sys.h"
#include "base/text.h"

static bool enabled;
static pthread_mutex_t limits_lock = PTHREAD_MUTEX_INITIALIZER;

void log_enable(void)
{
	enabled = true;
}

bool log_enabled(void)
{
	return enabled;
}

PRINTF_LIKE(2, 0) static void print(unsigned long dropped, const char *format, va_list args)
{
	char raw[2048], line[2048];

	if (!enabled)
		return;
	vsnprintf(raw, sizeof(raw), format, args);
	text_escape(line, sizeof(line), raw);
	if (dropped)
		fprintf(stderr, "ferry: %s (and %lu like it, not shown)\n", line, dropped);
	else
		fprintf(stderr, "ferry: %s\n", line);
}

void log_line(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	print(0, format, args);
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
	print(dropped, format, args);
	va_end(args);
}
