#include "server/volume_walk.h"

void volume_walk_choose(struct volume_walk *walk, const char *const *names, size_t count)
{
	size_t room = 1;

	for (size_t i = 0; i < count; i++)
		room += strlen(names[i]) + 1;
	walk->names = must(malloc(room));
	for (size_t i = 0; i < count; i++)
		walk->names_bytes =
			(size_t)(stpcpy(walk->names + walk->names_bytes, names[i]) - walk->names) +
			1;
}

static void copy_names(struct volume_walk *walk, struct server *server)
{
	pthread_mutex_lock(&server->lock);

	const char **names = NEW_ARRAY(const char *, server->volume_count);
	size_t count = 0;

	list_for_each (served, &server->volumes, struct served_volume, link)
		names[count++] = served->name;
	volume_walk_choose(walk, names, count);
	pthread_mutex_unlock(&server->lock);
	free(names);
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
