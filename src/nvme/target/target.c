/* The target, and its listeners. */
#include "base/sys.h"

#include "nvme/target/core.h"

static void discovery_changed(struct nvme_target *target)
{
	target->generation++;
	list_for_each (controller, &target->discoverers, struct nvme_controller, link)
		nvme_event_raise(controller, NVME_EVENT_DISCOVERY);
}

static void catalog_changed(struct catalog *catalog)
{
	struct nvme_target *target = container_of(catalog, struct nvme_target, catalog);

	pthread_mutex_lock(&target->roster.lock);
	discovery_changed(target);
	pthread_mutex_unlock(&target->roster.lock);
}

struct nvme_target *nvme_target_create(struct loop_pool *loops, struct fabric *fabric,
				       const struct access_list *access)
{
	struct nvme_target *target = NEW(struct nvme_target);

	target->loops = loops;
	target->fabric = fabric;
	catalog_init(&target->catalog, ACCESS_NQN, access);
	target->catalog.changed = catalog_changed;
	roster_init(&target->roster);
	list_init(&target->controllers);
	list_init(&target->discoverers);
	list_init(&target->portals);
	/* After a restart, Linux refuses an ID that another of its paths still remembers. */
	sys->random(&target->last_controller_id, sizeof(target->last_controller_id));
	return target;
}

struct catalog *nvme_target_catalog(struct nvme_target *target)
{
	return &target->catalog;
}

void nvme_portal_changed(void *owner)
{
	struct nvme_portal *portal = owner;

	if (portal->config.discovery_only)
		return;
	pthread_mutex_lock(&portal->target->roster.lock);
	discovery_changed(portal->target);
	pthread_mutex_unlock(&portal->target->roster.lock);
}

int nvme_target_listen(struct nvme_target *target, const struct nvme_listen_config *config,
		       struct error *err)
{
	struct nvme_portal *portal = NEW(struct nvme_portal);

	portal->target = target;
	portal->config = *config;
	if (config->trtype == NVME_TRANSPORT_TCP) {
		nvme_tcp_listen(portal);
	} else if (nvme_rdma_listen(portal, err)) {
		free(portal);
		return err->code;
	}
	pthread_mutex_lock(&target->roster.lock);
	list_for_each (other, &target->portals, struct nvme_portal, link)
		portal->id = other->id;
	portal->id++;
	portal->open = true;
	list_append(&target->portals, &portal->link);
	discovery_changed(target);
	pthread_mutex_unlock(&target->roster.lock);
	return 0;
}

bool nvme_portal_serves(const struct nvme_portal *portal, const struct address *local)
{
	if (!portal->open || portal->config.discovery_only)
		return false;
	return portal->listener ? fabric_listener_serves(portal->listener, local)
				: address_covers(&portal->config.where.address, local);
}

bool nvme_target_serves(struct nvme_target *target, uint8_t trtype, const struct address *address)
{
	bool serves = false;

	pthread_mutex_lock(&target->roster.lock);
	list_for_each (portal, &target->portals, struct nvme_portal, link)
		serves |= portal->config.trtype == trtype &&
			  address_port(&portal->config.where.address) == address_port(address) &&
			  nvme_portal_serves(portal, address);
	pthread_mutex_unlock(&target->roster.lock);
	return serves;
}

void nvme_target_unlisten(struct nvme_target *target, unsigned listener)
{
	pthread_mutex_lock(&target->roster.lock);
	list_for_each (portal, &target->portals, struct nvme_portal, link) {
		if (listener != LISTENERS_MAX && listener != portal->config.listener)
			continue;
		list_remove(&portal->tls_service.link);
		if (portal->open && portal->listener)
			fabric_listener_close(portal->listener);
		list_remove(&portal->service.link);
		portal->open = false;
	}
	if (!target->roster.stopping)
		discovery_changed(target);
	pthread_mutex_unlock(&target->roster.lock);
}

void nvme_target_stop(struct nvme_target *target)
{
	roster_stop(&target->roster);
	nvme_target_unlisten(target, LISTENERS_MAX);
}

bool nvme_target_idle(struct nvme_target *target)
{
	return roster_empty(&target->roster);
}

void nvme_target_destroy(struct nvme_target *target)
{
	struct nvme_portal *portal;

	assert(list_empty(&target->catalog.exports) && target->roster.stopping &&
	       nvme_target_idle(target));

	while ((portal = list_pop(&target->portals, struct nvme_portal, link)))
		free(portal);
	free(target);
}
