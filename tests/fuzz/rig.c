#include "rig.h"

#include <limits.h>

#include "../sim/network.h"
#include "base/text.h"

struct rig rig;

static const struct {
	const struct target_ops *ops;
	const char *export_name;
	unsigned number;
} services[RIG_SERVICES] = {
	[RIG_NVME] = { &nvme_target_ops, RIG_NQN, 1 },
	[RIG_ISCSI] = { &iscsi_target_ops, RIG_IQN, 0 },
	[RIG_RNBD] = { &rnbd_target_ops, "disk", 0 },
};

void rig_export(void)
{
	for (int i = 0; i < RIG_SERVICES; i++) {
		rig.exports[i] = catalog_add(&rig.targets[i]->catalog, services[i].export_name,
					     &(struct export_identity){ .serial = "1" }, NULL);
		export_map_volume(rig.exports[i], services[i].number, rig.volume, NULL);
	}
}

void rig_unexport(void)
{
	for (int i = 0; i < RIG_SERVICES; i++)
		export_remove(rig.exports[i]);
}

void rig_start(struct volume_config volume, struct credentials *credentials)
{
	struct error err;

	rig = (struct rig){ .access.credentials = credentials };
	text_copy(volume.name, sizeof(volume.name), "disk");
	assert(!loop_create(&rig.loop, &err) && !volume_open(&rig.volume, &volume, &err));
	rig.loops = loop_pool_create_single(rig.loop);
	rig.fabric =
		fabric_create(rig.loop, rig.loops, &(struct fabric_config){ .mode = FABRIC_IWARP });

	struct target_config config = {
		rig.loop,	   rig.loops, rig.fabric, &rig.access, .max_connections = UINT_MAX,
		.session_depth = 4
	};

	for (int i = 0; i < RIG_SERVICES; i++)
		rig.targets[i] = target_create(services[i].ops, &config);
	rig_export();
}

void rig_listen(enum rig_service service, uint16_t port)
{
	struct fabric_listen_params where = { .address = network_here };
	struct error err;

	address_set_port(&where.address, port);
	assert(!port_open(&rig.ports[service], rig.loop, &where.address, 0, &err));
	where.port = rig.ports[service];
	where.address = *port_address(where.port);
	for (int carrier = OVER_RDMA;
	     carrier >= (services[service].ops->tcp ? OVER_TCP : OVER_RDMA); carrier--)
		assert(!target_listen(rig.targets[service],
				      &(struct portal_config){ carrier, .where = where }, &err));
}

static bool idle(void)
{
	for (int i = 0; i < RIG_SERVICES; i++)
		if (!target_idle(rig.targets[i]))
			return false;
	return fabric_idle(rig.fabric);
}

void rig_stop(void)
{
	for (int i = 0; i < RIG_SERVICES; i++)
		target_stop(rig.targets[i]);
	for (int i = 0; i < RIG_SERVICES; i++)
		if (rig.ports[i])
			port_close(rig.ports[i]);
	for (int turns = 0; !idle(); turns++) {
		assert(turns < 1000);
		loop_turn(rig.loop, 1000);
	}
	rig_unexport();
	for (int i = 0; i < RIG_SERVICES; i++)
		target_destroy(rig.targets[i]);
	fabric_destroy(rig.fabric);
	loop_pool_destroy(rig.loops);
	volume_close(rig.volume);
	loop_destroy(rig.loop);
	rig.loop = NULL;
}
