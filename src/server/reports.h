/* What a server says of itself, as JSON that the caller owns. Any thread may ask. */
#pragma once

#include "server/server.h"

/* With \xNN for what JSON or a terminal could not take. */
json_t *report_text(const char *text);

/* The ports, and each volume with its URLs and the commands that connect to it. */
json_t *report_volumes(struct server *server);
json_t *report_usage(struct server *server);

/* With `drop` not NULL, only the sessions of that host or address, which are ended. */
json_t *report_sessions(struct server *server, const char *drop);

/* These two with the lock held. */
json_t *report_volume(const struct server *server, const struct served_volume *served,
		      const struct address *local, size_t local_count);
json_t *report_reservations(struct volume *volume);

/* ways.c: adds to an entry's "urls" and "commands". `local` has the machine's addresses. */
void endpoints_add(json_t *entry, const struct server *server, const struct served_volume *served,
		   const struct address *local, size_t local_count);

/* For a change: tells a volume's other gateways of this one's ways to it. */
void endpoints_announce(struct server *server, const struct served_volume *served);
