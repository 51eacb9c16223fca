/* Finds a target's controllers, in the same time however many there are. */
#include "nvme/target/core.h"

#define CONTROLLERS_PER_SERVER (NVME_CONTROLLER_ID_MAX / SERVERS_MAX)

static uint64_t key_of(const struct export *subsystem, const void *data, size_t length)
{
	return hash_bytes(hash_pointer(HASH_START, subsystem), data, length);
}

struct nvme_controller *nvme_registry_find(struct nvme_target *target,
					   const struct export *subsystem, uint16_t id)
{
	hash_for_each (controller, &target->by_id, key_of(subsystem, &id, sizeof(id)),
		       struct nvme_controller, by_id)
		if (controller->subsystem == subsystem && controller->id == id)
			return controller;
	return NULL;
}

uint16_t nvme_registry_id_of_host(struct nvme_target *target, const struct export *subsystem,
				  const uint8_t hostid[16])
{
	hash_for_each (controller, &target->by_host, key_of(subsystem, hostid, 16),
		       struct nvme_controller, by_host)
		if (controller->subsystem == subsystem && controller->admin &&
		    memcmp(controller->hostid, hostid, sizeof(controller->hostid)) == 0)
			return controller->id;
	return NVME_ANY_CONTROLLER;
}

enum nvme_cache nvme_registry_cache_of_host(struct nvme_target *target,
					    const struct export *subsystem,
					    const uint8_t hostid[16])
{
	hash_for_each (controller, &target->by_host, key_of(subsystem, hostid, 16),
		       struct nvme_controller, by_host)
		if (controller->subsystem == subsystem && controller->admin &&
		    controller->cache != NVME_CACHE_UNDECIDED &&
		    memcmp(controller->hostid, hostid, sizeof(controller->hostid)) == 0)
			return controller->cache;
	return NVME_CACHE_UNDECIDED;
}

void nvme_registry_raise(struct nvme_target *target, const struct export *subsystem,
			 enum nvme_event event)
{
	hash_for_each (controller, &target->by_subsystem, key_of(subsystem, NULL, 0),
		       struct nvme_controller, by_subsystem)
		if (controller->subsystem == subsystem)
			nvme_event_raise(controller, event);
}

static uint64_t session_key(const struct nvme_controller *controller)
{
	return key_of(controller->subsystem, controller->session_id,
		      sizeof(controller->session_id));
}

struct nvme_controller *nvme_registry_take_session(struct nvme_target *target,
						   struct nvme_controller *controller)
{
	struct nvme_controller *previous = NULL;

	if (!controller->subsystem ||
	    all_zero(controller->session_id, sizeof(controller->session_id)))
		return NULL;
	hash_for_each (old, &target->by_session, session_key(controller), struct nvme_controller,
		       by_session)
		if (old->subsystem == controller->subsystem &&
		    memcmp(old->session_id, controller->session_id, sizeof(old->session_id)) == 0 &&
		    strcmp(old->hostnqn, controller->hostnqn) == 0)
			previous = old;
	if (previous)
		hash_remove(&target->by_session, &previous->by_session);
	hash_insert(&target->by_session, &controller->by_session, session_key(controller));
	return previous;
}

/*
 * Returns 0 if there is none. IDs are not reused soon, so a late I/O queue cannot join another
 * host's controller. The servers that share a subsystem each have a range of their own.
 */
static uint16_t free_id(struct nvme_target *target, const struct export *subsystem)
{
	unsigned server_number = subsystem ? subsystem->identity.server_number : 0;
	unsigned span = server_number ? CONTROLLERS_PER_SERVER : NVME_CONTROLLER_ID_MAX;

	for (unsigned tries = 0; tries < span; tries++) {
		uint16_t id = (uint16_t)(1 + (server_number ? server_number - 1 : 0) * span +
					 target->last_controller_id++ % span);

		if (!nvme_registry_find(target, subsystem, id))
			return id;
	}
	return 0;
}

bool nvme_registry_add(struct nvme_target *target, struct nvme_controller *controller)
{
	const struct export *subsystem = controller->subsystem;

	if (controller->id && nvme_registry_find(target, subsystem, controller->id))
		return false;
	if (!controller->id)
		controller->id = free_id(target, subsystem);
	if (!controller->id)
		return false;
	hash_insert(&target->by_id, &controller->by_id,
		    key_of(subsystem, &controller->id, sizeof(controller->id)));
	hash_insert(&target->by_host, &controller->by_host,
		    key_of(subsystem, controller->hostid, sizeof(controller->hostid)));
	hash_insert(&target->by_subsystem, &controller->by_subsystem, key_of(subsystem, NULL, 0));
	return true;
}

void nvme_registry_remove(struct nvme_target *target, struct nvme_controller *controller)
{
	hash_remove(&target->by_id, &controller->by_id);
	hash_remove(&target->by_host, &controller->by_host);
	hash_remove(&target->by_subsystem, &controller->by_subsystem);
	hash_remove(&target->by_session, &controller->by_session);
}
