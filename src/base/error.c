#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_format(struct error *err, int code, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(err->text, sizeof(err->text), format, args);
	va_end(args);
	err->code = code;
}

int error_prefix(struct error *err, const char *subject)
{
	struct error cause = *err;

	return error_set(err, cause.code, "%s: %s", subject, cause.text);
}
