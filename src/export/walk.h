/* Visits each export that admits a host, in steps that hold up neither the loop nor the lock. */
#pragma once

#include "export/catalog.h"

/* The caller embeds it, sets the fields up to `done`, and leaves it alone until that runs. */
struct catalog_walk {
	struct loop *loop;
	const struct address *peer;
	const char *host;
	/* With the catalog's lock held, in the order in which the exports were added. */
	void (*visit)(struct catalog_walk *walk, struct export *export);
	void (*done)(struct catalog_walk *walk);

	struct catalog_cursor cursor;
	struct timer pause;
};

/* For a small catalog, `done` runs inside this call. A walk is short, and cannot be cancelled. */
void catalog_walk_start(struct catalog_walk *walk, struct catalog *catalog);
