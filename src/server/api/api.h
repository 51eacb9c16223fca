/*
 * The HTTPS API. Each connection has a thread of libmicrohttpd's, with a low priority, and each
 * call is a client of the control requests. So a slow caller holds up nothing but itself.
 */
#pragma once

#include "server/server.h"

/* Unless they say otherwise, these are for the main loop, and do nothing without an API. */

/* Sets server->api. Connections wait in the socket's backlog until api_release(). */
int api_open(struct server *server, struct error *err);
void api_release(struct api *api);

/* Takes no further connection, and has each answer end its own. */
void api_hold(struct api *api);

/* On any thread, after api_hold(): ends the idle connections. Returns whether none is left. */
bool api_drain(struct api *api);

int api_socket(const struct api *api);

/* After control_quiesce(). Turns the main loop until every connection has ended. */
void api_close(struct api *api);
