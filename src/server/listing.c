#include "server/listing.h"

#include "server/pools.h"
#include "server/reports.h"

static json_t *next_volume(struct listing *listing, struct server *server)
{
	if (!listing->local)
		listing->local = address_list_local(&listing->local_count);

	const struct served_volume *served;

	while ((served = volume_walk_lock_next(&listing->volumes, server)) &&
	       listing->kind == LISTING_POOL_VOLUMES && !pool_of(server, served))
		pthread_mutex_unlock(&server->lock);
	if (!served)
		return NULL;

	json_t *entry = report_volume(server, served, listing->local, listing->local_count);

	pthread_mutex_unlock(&server->lock);
	return entry;
}

static json_t *next_usage(struct listing *listing, struct server *server)
{
	const struct served_volume *served = volume_walk_lock_next(&listing->volumes, server);
	struct volume_status status;

	if (!served)
		return NULL;
	volume_status_copy(&status, served, true);
	pthread_mutex_unlock(&server->lock);

	json_t *entry = report_usage(&status);

	volume_status_free(&status);
	return entry;
}

json_t *listing_next(struct listing *listing, struct server *server)
{
	if (listing->kind == LISTING_VOLUMES || listing->kind == LISTING_POOL_VOLUMES)
		return next_volume(listing, server);
	if (listing->kind == LISTING_USAGE)
		return next_usage(listing, server);
	return session_walk_next(&listing->sessions, server);
}

void listing_end(struct listing *listing)
{
	volume_walk_end(&listing->volumes);
	session_walk_end(&listing->sessions);
	free(listing->local);
	listing->local = NULL;
}

json_t *listing_collect(struct listing *listing, struct server *server)
{
	json_t *entries = json_array(), *entry;

	while ((entry = listing_next(listing, server)))
		json_array_append_new(entries, entry);
	listing_end(listing);
	return entries;
}
