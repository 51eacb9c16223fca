#include "rig.h"

#include "base/text.h"
#include "network.h"

struct rig rig;

void rig_export(void)
{
	rig.exports[RIG_NVME] = catalog_add(nvme_target_catalog(rig.nvme), RIG_NQN,
					    &(struct export_identity){ .serial = "1" }, NULL);
	rig.exports[RIG_ISCSI] = catalog_add(iscsi_target_catalog(rig.iscsi), RIG_IQN,
					     &(struct export_identity){ 0 }, NULL);
	rig.exports[RIG_RNBD] =
		catalog_add(&rig.rnbd.catalog, "disk", &(struct export_identity){ 0 }, NULL);
	for (int i = 0; i < RIG_SERVICES; i++)
		export_map_volume(rig.exports[i], i == RIG_NVME, rig.volume);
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
	rig.nvme = nvme_target_create(rig.loops, rig.fabric, &rig.access);
	rig.iscsi = iscsi_target_create(rig.loops, rig.fabric, &rig.access);
	rnbd_server_init(&rig.rnbd, rig.fabric, &rig.access, 4);
	rig_export();
}

void rig_listen(enum rig_service service, uint16_t port)
{
	struct fabric_listen_params where = { .address = network_here };
	struct error err;

	address_set_port(&where.address, port);
	assert(!port_open(&rig.ports[service], rig.loop, &where.address, &err));
	where.port = rig.ports[service];
	where.address = *port_address(where.port);
	assert(service != RIG_RNBD || !rtrs_server_listen(&rig.rnbd.rtrs, &where, &err));
	for (int rdma = 1; rdma >= 0; rdma--) {
		struct nvme_listen_config nvme = { rdma ? NVME_TRANSPORT_RDMA : NVME_TRANSPORT_TCP,
						   .where = where };

		assert(service != RIG_NVME || !nvme_target_listen(rig.nvme, &nvme, &err));
		assert(service != RIG_ISCSI ||
		       !iscsi_target_listen(rig.iscsi,
					    &(struct iscsi_listen_config){ rdma, 0, where }, &err));
	}
}

void rig_stop(void)
{
	nvme_target_stop(rig.nvme);
	iscsi_target_stop(rig.iscsi);
	rtrs_server_stop(&rig.rnbd.rtrs);
	for (int i = 0; i < RIG_SERVICES; i++)
		if (rig.ports[i])
			port_close(rig.ports[i]);
	for (int turns = 0; !nvme_target_idle(rig.nvme) || !iscsi_target_idle(rig.iscsi) ||
			    !roster_empty(&rig.rnbd.rtrs.roster) || !fabric_idle(rig.fabric);
	     turns++) {
		assert(turns < 1000);
		loop_turn(rig.loop, 1000);
	}
	rig_unexport();
	nvme_target_destroy(rig.nvme);
	iscsi_target_destroy(rig.iscsi);
	fabric_destroy(rig.fabric);
	loop_pool_destroy(rig.loops);
	volume_close(rig.volume);
	loop_destroy(rig.loop);
	rig.loop = NULL;
}
