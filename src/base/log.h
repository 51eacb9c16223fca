/* One line a message on standard error. Silent until enabled, so the library prints nothing. */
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

/* Control characters and broken UTF-8 are escaped, so a peer's text cannot forge a line. */
void log_line(const char *format, ...) PRINTF_LIKE(1, 2);

/* The same, for news that is no problem. The journal gives it a lower priority. */
void log_news(const char *format, ...) PRINTF_LIKE(1, 2);

void log_line_limited(struct log_limit *limit, const char *format, ...) PRINTF_LIKE(2, 3);

/* For whatever a peer can trigger: each call site prints LOG_BURST lines in LOG_WINDOW_S. */
#define log_limited(...)                                    \
	do {                                                \
		static struct log_limit site_limit;         \
		log_line_limited(&site_limit, __VA_ARGS__); \
	} while (0)
