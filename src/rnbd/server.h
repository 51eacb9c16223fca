/* The RNBD server: volumes by name, over RTRS. Call all of this on the main loop. */
#pragma once

#include "export/catalog.h"
#include "rtrs/server/server.h"

/* Embedded by its owner. It needs no destroying, once its roster and its catalog are empty. */
struct rnbd_server {
	struct rtrs_server rtrs; /* Listen and stop through this. */
	struct catalog catalog;	 /* Each export is a device, with its volume as unit 0. */
};

/* The fabric outlives the server. */
void rnbd_server_init(struct rnbd_server *server, struct fabric *fabric,
		      const struct access_list *access, unsigned depth);
