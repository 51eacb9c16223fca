/* A failure with a sentence for the operator: the object, what failed, the values, the remedy. */
#pragma once

#include "base/util.h"

struct error {
	int code; /* A negative errno, or 0 while nothing has failed. */
	char text[1024];
};

void error_format(struct error *err, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* Evaluates to `code`, so that a caller can `return error_set(...)`. */
#define error_set(err, code, ...)                           \
	({                                                  \
		int error_code = (code);                    \
		error_format(err, error_code, __VA_ARGS__); \
		error_code;                                 \
	})

/* Puts "subject: " before the sentence, and returns the code. */
int error_prefix(struct error *err, const char *subject);
