/* Subsystems and listeners. */
#include "base/sys.h"
#include "base/text.h"
#include "nvme/target/core.h"

static void subsystem_init(struct nvme_subsystem *subsystem, const char *nqn)
{
	struct identity identity;
	uuid_t uuid;

	text_copy(subsystem->nqn, sizeof(subsystem->nqn), nqn);
	identity_name_uuid(uuid, nqn);
	identity_from_uuid(&identity, uuid);
	text_copy(subsystem->serial, sizeof(subsystem->serial), identity.serial);
	list_init(&subsystem->controllers);
	/* After a restart, Linux refuses an ID that another of its paths still remembers. */
	sys->random(&subsystem->last_controller_id, sizeof(subsystem->last_controller_id));
}

struct nvme_target *nvme_target_create(struct crew *crew, struct fabric *fabric,
				       const struct access_list *access)
{
	struct nvme_target *target = NEW(struct nvme_target);

	target->crew = crew;
	target->fabric = fabric;
	target->access = access;
	roster_init(&target->roster);
	list_init(&target->subsystems);
	list_init(&target->portals);

	subsystem_init(&target->discovery, NVME_DISCOVERY_NQN);
	target->discovery.is_discovery = true;
	return target;
}

void nvme_target_add_subsystem(struct nvme_target *target, const char *nqn,
			       struct volume *const *volumes, size_t count)
{
	struct nvme_subsystem *subsystem = NEW(struct nvme_subsystem);

	assert(list_empty(&target->portals) && count && count <= NVME_NAMESPACES_MAX);
	subsystem_init(subsystem, nqn);
	text_copy(subsystem->serial, sizeof(subsystem->serial), volumes[0]->identity.serial);
	subsystem->volumes = NEW_ARRAY(struct volume *, count);
	for (; subsystem->volume_count < count; subsystem->volume_count++)
		subsystem->volumes[subsystem->volume_count] = volumes[subsystem->volume_count];
	list_append(&target->subsystems, &subsystem->link);
}

struct nvme_subsystem *nvme_target_find(struct nvme_target *target, const char *nqn)
{
	list_for_each (subsystem, &target->subsystems, struct nvme_subsystem, link)
		if (strcmp(subsystem->nqn, nqn) == 0)
			return subsystem;
	return strcmp(nqn, NVME_DISCOVERY_NQN) == 0 ? &target->discovery : NULL;
}

struct volume *nvme_subsystem_volume(const struct nvme_subsystem *subsystem, uint32_t nsid)
{
	return nsid - 1 < subsystem->volume_count ? subsystem->volumes[nsid - 1] : NULL;
}

static void discovery_changed(struct nvme_target *target)
{
	target->generation++;
	nvme_event_raise(&target->discovery, NVME_EVENT_DISCOVERY);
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

void nvme_target_unlisten(struct nvme_target *target)
{
	pthread_mutex_lock(&target->roster.lock);
	list_for_each (portal, &target->portals, struct nvme_portal, link) {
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
	nvme_target_unlisten(target);
}

bool nvme_target_idle(struct nvme_target *target)
{
	return roster_empty(&target->roster);
}

void nvme_target_destroy(struct nvme_target *target)
{
	struct nvme_subsystem *subsystem;
	struct nvme_portal *portal;

	assert(target->roster.stopping && nvme_target_idle(target));
	while ((subsystem = list_pop(&target->subsystems, struct nvme_subsystem, link))) {
		free(subsystem->volumes);
		free(subsystem);
	}
	while ((portal = list_pop(&target->portals, struct nvme_portal, link)))
		free(portal);
	free(target);
}
