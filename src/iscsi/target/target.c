/* Nodes, listeners, and the register of sessions. */
#include <stdio.h>
#include <strings.h>

#include "base/text.h"
#include "iscsi/target/core.h"

struct iscsi_target *iscsi_target_create(struct loop_pool *loops, struct fabric *fabric,
					 const struct access_list *access)
{
	struct iscsi_target *target = NEW(struct iscsi_target);

	target->loops = loops;
	target->fabric = fabric;
	catalog_init(&target->catalog, ACCESS_IQN, access);
	roster_init(&target->roster);

	list_init(&target->portals);
	return target;
}

struct catalog *iscsi_target_catalog(struct iscsi_target *target)
{
	return &target->catalog;
}

int iscsi_target_listen(struct iscsi_target *target, const struct iscsi_listen_config *config,
			struct error *err)
{
	struct iscsi_portal *portal = NEW(struct iscsi_portal);

	portal->target = target;
	portal->config = *config;
	if (!config->iser) {
		iscsi_tcp_listen(portal);
	} else if (iscsi_iser_listen(portal, err)) {
		free(portal);
		return err->code;
	}
	pthread_mutex_lock(&target->roster.lock);
	portal->open = true;
	list_append(&target->portals, &portal->link);
	pthread_mutex_unlock(&target->roster.lock);
	return 0;
}

bool iscsi_portal_serves(const struct iscsi_portal *portal, const struct address *local)
{
	if (!portal->open)
		return false;
	return portal->listener ? fabric_listener_serves(portal->listener, local)
				: address_covers(&portal->config.where.address, local);
}

bool iscsi_target_serves(struct iscsi_target *target, bool iser, const struct address *address)
{
	bool serves = false;

	pthread_mutex_lock(&target->roster.lock);
	list_for_each (portal, &target->portals, struct iscsi_portal, link)
		serves |= portal->config.iser == iser &&
			  address_port(&portal->config.where.address) == address_port(address) &&
			  iscsi_portal_serves(portal, address);
	pthread_mutex_unlock(&target->roster.lock);
	return serves;
}

static void view_evicted(struct view *view)
{
	iscsi_conn_close(container_of(view, struct iscsi_conn, nexus.view), NULL);
}

/*
 * The old session is revoked here and now, so the new one need not wait for it: what it has at the
 * backend already lands before anything that overlaps it.
 */
uint16_t iscsi_session_begin(struct iscsi_conn *conn, const uint8_t isid[6])
{
	struct iscsi_target *target = conn->portal->target;
	struct scsi_nexus *nexus = &conn->nexus;
	char digits[2 * 6 + 1];

	if (conn->node) {
		*nexus = (struct scsi_nexus){
			.transport = &iscsi_scsi_transport,
			.account = &conn->account,
			.view = { conn->loop,
				  conn->portal->config.iser ? PROTOCOL_ISER : PROTOCOL_ISCSI_TCP,
				  conn->portal->config.listener,
				  .host.port =
					  export_port(conn->node, conn->portal->config.listener),
				  .host_name = conn->initiator, .peer = conn->peer,
				  .evicted = view_evicted }
		};
		text_hex(digits, isid, 6);
		snprintf(nexus->view.host.name, sizeof(nexus->view.host.name), "%s,i,0x%s",
			 conn->initiator, digits);
		snprintf(nexus->port_name, sizeof(nexus->port_name), "%s,t,0x%04x",
			 conn->node->name, nexus->view.host.port);
		scsi_nexus_open(nexus);
		view_open(&nexus->view, conn->node);
	}
	pthread_mutex_lock(&target->roster.lock);
	list_for_each (other, &target->roster.members, struct iscsi_conn, member.link) {
		if (other->has_nexus && other->node == conn->node &&
		    host_id_equal(&other->nexus.view.host, &nexus->view.host)) {
			view_revoke(&other->nexus.view);
			roster_evict(&other->member);
		}
	}
	conn->has_nexus = conn->node;
	uint16_t tsih = target->last_tsih = (uint16_t)(target->last_tsih % UINT16_MAX + 1);
	pthread_mutex_unlock(&target->roster.lock);
	return tsih;
}

void iscsi_session_end(struct iscsi_conn *conn)
{
	if (!conn->has_nexus)
		return;
	pthread_mutex_lock(&conn->member.roster->lock);
	conn->has_nexus = false;
	pthread_mutex_unlock(&conn->member.roster->lock);
	scsi_nexus_close(&conn->nexus);
}

void iscsi_node_evict(struct iscsi_conn *conn)
{
	struct roster *roster = conn->member.roster;

	pthread_mutex_lock(&roster->lock);
	list_for_each (other, &roster->members, struct iscsi_conn, member.link)
		if (other->has_nexus && other->node == conn->node)
			roster_evict(&other->member);
	pthread_mutex_unlock(&roster->lock);
}

void iscsi_target_unlisten(struct iscsi_target *target, unsigned listener)
{
	pthread_mutex_lock(&target->roster.lock);
	list_for_each (portal, &target->portals, struct iscsi_portal, link) {
		if (listener != LISTENERS_MAX && listener != portal->config.listener)
			continue;
		if (portal->open && portal->listener)
			fabric_listener_close(portal->listener);
		list_remove(&portal->service.link);
		portal->open = false;
	}
	pthread_mutex_unlock(&target->roster.lock);
}

void iscsi_target_stop(struct iscsi_target *target)
{
	roster_stop(&target->roster);
	iscsi_target_unlisten(target, LISTENERS_MAX);
}

bool iscsi_target_idle(struct iscsi_target *target)
{
	return roster_empty(&target->roster);
}

void iscsi_target_destroy(struct iscsi_target *target)
{
	struct iscsi_portal *portal;

	assert(list_empty(&target->catalog.exports) && target->roster.stopping &&
	       iscsi_target_idle(target));

	while ((portal = list_pop(&target->portals, struct iscsi_portal, link)))
		free(portal);
	free(target);
}
