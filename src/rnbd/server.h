/* The RNBD server: volumes by name, over RTRS. Call all of this on the home loop. */
#pragma once

#include "auth/access.h"
#include "rtrs/server/server.h"
#include "volume/volume.h"

struct rnbd_server {
	struct rtrs_server
		rtrs; /* Listen and stop through this. Its roster's lock guards `exports`. */
	const struct access_list *access;
	struct list exports;
};

/* The fabric and the list outlive the server. */
struct rnbd_server *rnbd_server_create(struct fabric *fabric, const struct access_list *access,
				       unsigned depth);

/* Under the volume's name. The volume outlives the server. */
void rnbd_server_add(struct rnbd_server *server, struct volume *volume);

/* Once both its roster and its fabric are idle. */
void rnbd_server_destroy(struct rnbd_server *server);
