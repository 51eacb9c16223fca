/* The findings of ferry doctor. */
#pragma once

#include "cli/command.h"
#include "server/devices.h"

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
 * checks the permissions as `service_user`, unless that is empty. `only` is NULL for every port.
 */
void check_rdma(json_t *checks, const char *service_user, const struct fabric_port *only);
bool rdma_device_is_iwarp(const char *device);

/* checks_service.c: systemd's properties of ferry.service, or NULL if it has no such unit. */
json_t *service_properties(void);

/* `unanswered` is why no server replied, or NULL. Returns whether the service has a process. */
bool check_service(json_t *checks, const json_t *service, const struct error *unanswered);

/* checks_url.c: takes each step to a disk, up to the first that fails. */
void check_url(json_t *checks, const char *text, const char *const *options);

/* self_test.c: runs every protocol through the device that has this address. */
void check_self_test(json_t *checks, const struct address *address);
