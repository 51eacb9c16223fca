/*
 * The log: one line for each message, on standard error. It is silent until it is enabled, so the
 * library prints nothing. Any thread may log.
 */
#pragma once

#include "base/util.h"

#define LOG_BURST 10
#define LOG_WINDOW_S 10

struct log_limit {
	uint64_t window_end_ns;
	unsigned printed;
	unsigned long dropped;
};

void log_enable(void);
bool log_enabled(void);

/*
 * From this call on, logging never waits for standard error. A line that cannot be written at once
 * is queued for a thread named "ferry-log", which exists only while lines are queued. If the queue
 * is full the line is dropped, and the number of dropped lines is logged in their place later.
 * Without this call, the caller writes each line itself and no thread is started.
 */
void log_never_wait(void);

/* Waits up to 2 s for queued lines to be written. A program calls it before it exits. */
void log_flush(void);

/* Returns how many lines have been dropped because standard error did not take them. */
uint64_t log_dropped_lines(void);

/* Control characters and broken UTF-8 are escaped, so a peer's text cannot forge a line. */
void log_line(const char *format, ...) PRINTF_LIKE(1, 2);

/* Logs news that is no problem, as log_line() does. The journal gives it a lower priority. */
void log_news(const char *format, ...) PRINTF_LIKE(1, 2);

/* Logs at most LOG_BURST lines in LOG_WINDOW_S for one `limit`, and counts the others. */
void log_line_limited(struct log_limit *limit, const char *format, ...) PRINTF_LIKE(2, 3);

/* For whatever a peer can trigger: each call site prints LOG_BURST lines in LOG_WINDOW_S. */
#define log_limited(...)                                    \
	do {                                                \
		static struct log_limit site_limit;         \
		log_line_limited(&site_limit, __VA_ARGS__); \
	} while (0)
