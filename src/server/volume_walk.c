#include "server/volume_walk.h"

static void copy_names(struct volume_walk *walk, struct server *server)
{
	size_t room = 4 * KIB;

	walk->names = must(malloc(room));
	pthread_mutex_lock(&server->lock);
	list_for_each (served, &server->volumes, struct served_volume, link) {
		size_t bytes = strlen(served->name) + 1;

		if (walk->names_bytes + bytes > room)
			walk->names = must(realloc(walk->names, room *= 2));
		memcpy(walk->names + walk->names_bytes, served->name, bytes);
		walk->names_bytes += bytes;
	}
	pthread_mutex_unlock(&server->lock);
}

struct served_volume *volume_walk_lock_next(struct volume_walk *walk, struct server *server)
{
	if (!walk->names)
		copy_names(walk, server);
	while (walk->offset < walk->names_bytes) {
		const char *name = walk->names + walk->offset;

		walk->offset += strlen(name) + 1;
		pthread_mutex_lock(&server->lock);

		struct served_volume *served = served_find(server, name);

		if (served)
			return served;
		pthread_mutex_unlock(&server->lock);
	}
	walk->offset = 0;
	return NULL;
}

void volume_walk_end(struct volume_walk *walk)
{
	free(walk->names);
	*walk = (struct volume_walk){ 0 };
}
