/* A target's life, from its creation to the end of its last connection. */
#include "target/connection.h"

void target_discovery_changed(struct target *target)
{
	if (!target->ops->discovery_changed)
		return;
	pthread_mutex_lock(&target->lock);
	if (!target->stopping)
		target->ops->discovery_changed(target);
	pthread_mutex_unlock(&target->lock);
}

static void catalog_changed(struct catalog *catalog)
{
	target_discovery_changed(container_of(catalog, struct target, catalog));
}

struct target *target_create(const struct target_ops *ops, const struct target_config *config)
{
	struct target *target = must(calloc(1, ops->target_bytes));

	*target = (struct target){ ops, *config, .lock = PTHREAD_MUTEX_INITIALIZER };
	catalog_init(&target->catalog, ops->host_names, config->access);
	target->catalog.changed = catalog_changed;
	list_init(&target->portals);
	list_init(&target->connections);
	if (ops->init)
		ops->init(target);
	return target;
}

bool target_admits_address(struct target *target, const struct address *peer)
{
	return catalog_admit(&target->catalog, NULL, peer, NULL, NULL, NULL) == 0;
}

void target_stop(struct target *target)
{
	assert(loop_is_current(target->config.main_loop));
	pthread_mutex_lock(&target->lock);
	target->stopping = true;
	list_for_each (conn, &target->connections, struct target_conn, link)
		target_conn_evict(conn);
	pthread_mutex_unlock(&target->lock);
	target_unlisten(target, NULL);
}

bool target_idle(struct target *target)
{
	pthread_mutex_lock(&target->lock);
	bool idle = !target->connection_count;
	pthread_mutex_unlock(&target->lock);
	return idle;
}

void target_destroy(struct target *target)
{
	struct portal *portal;

	assert(loop_is_current(target->config.main_loop));
	assert(list_empty(&target->catalog.exports) && target->stopping && target_idle(target));
	while ((portal = list_pop(&target->portals, struct portal, link)))
		free(portal);
	free(target);
}
