/* The findings of ferry doctor. */
#pragma once

#include "cli/command.h"

enum verdict {
	VERDICT_OK,
	VERDICT_WARNING,
	VERDICT_FAILED
};

/* Adds one to a JSON array. `remedy` is NULL where all is well. */
void check_note(json_t *checks, const char *name, enum verdict verdict, const char *remedy,
		const char *format, ...) PRINTF_LIKE(5, 6);

/* checks_rdma.c: the devices, their links and their permissions, and locked memory. */
void check_rdma(json_t *checks);

/* checks_url.c: each step to a disk, up to the first that fails. */
void check_url(json_t *checks, const char *text, const char *const *options);
