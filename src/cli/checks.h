/* The findings of ferry doctor. */
#pragma once

#include "cli/command.h"

enum verdict {
	VERDICT_OK,
	VERDICT_WARNING,
	VERDICT_FAILED
};

/* Appends a finding to the JSON array `checks`. With VERDICT_OK, `remedy` is not used. */
void check_add(json_t *checks, const char *name, enum verdict verdict, const char *remedy,
	       const char *format, ...) PRINTF_LIKE(5, 6);

/*
 * checks_rdma.c: checks the devices, their links and their permissions, and locked memory. Root
 * checks the permissions as `service_user`, unless that is empty.
 */
void check_rdma(json_t *checks, const char *service_user);

/* checks_service.c: systemd's properties of ferry.service, or NULL if it has no such unit. */
json_t *service_properties(void);

/* `unanswered` is why no server replied, or NULL. Returns whether the service has a process. */
bool check_service(json_t *checks, const json_t *service, const struct error *unanswered);

/* checks_url.c: takes each step to a disk, up to the first that fails. */
void check_url(json_t *checks, const char *text, const char *const *options);
