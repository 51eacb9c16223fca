/* A server's metrics in Prometheus's text format, written a few lines at a time. */
#pragma once

#include <stdio.h>

#include "server/session_walk.h"
#include "server/volume_walk.h"

/* One scrape's progress. Its owner zeroes it, and calls exposition_end(). */
struct exposition {
	size_t family;
	bool family_begun;
	struct volume_walk volumes;
	struct session_walk sessions;
};

/* Writes at most one volume's or session's samples of one family. Returns false at the end. */
bool exposition_write_next(struct exposition *exposition, struct server *server, FILE *out);
void exposition_end(struct exposition *exposition);
