#include "export/walk.h"

#define PAUSE_MS 1

static void step(struct timer *timer)
{
	struct catalog_walk *walk = container_of(timer, struct catalog_walk, pause);
	struct catalog *catalog = walk->cursor.catalog;
	struct export *export = NULL;

	pthread_mutex_lock(&catalog->lock);
	for (int i = 0; i < CATALOG_STEP && (export = catalog_cursor_next(&walk->cursor)); i++)
		if (export_admits(export, walk->peer, walk->host))
			walk->visit(walk, export);
	pthread_mutex_unlock(&catalog->lock);
	if (export)
		timer_start(walk->loop, timer, PAUSE_MS);
	else
		walk->done(walk);
}

void catalog_walk_start(struct catalog_walk *walk, struct catalog *catalog)
{
	assert(loop_is_current(walk->loop));
	walk->pause.expired = step;
	catalog_cursor_open(&walk->cursor, catalog);
	step(&walk->pause);
}
