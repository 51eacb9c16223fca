/* The old server's side of an upgrade. standby.h has the new one's. */
#pragma once

#include "server/requests.h"

/* After a success it does not return, and the new server answers the request. */
int request_upgrade(struct request *request);

/* The path by which this program was run, with its links unresolved. The caller frees it. */
char *upgrade_own_program(void);
