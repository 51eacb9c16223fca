/*
 * Announces the discovery controller by mDNS, through Avahi, so that hosts with nvme-stas connect
 * by themselves. A thread of its own talks to the daemon, and waits for it if it is not there.
 */
#pragma once

#include "server/server.h"

/* For a start, and a job of server->changes: announces what server->config now says. */
void announcer_update(struct server *server);

/* Does nothing if it is NULL. */
void announcer_close(struct announcer *announcer);
