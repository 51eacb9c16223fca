/* Sessions: their reinstatement, and their end by a cold reset. */
#include <stdio.h>

#include "base/text.h"
#include "iscsi/target/core.h"

static void view_evicted(struct view *view)
{
	iscsi_conn_close(container_of(view, struct iscsi_conn, nexus.view), NULL);
}

static struct iscsi_target *target_of(const struct iscsi_conn *conn)
{
	return container_of(conn->base.target, struct iscsi_target, base);
}

/* A session that this login replaces, or NULL. The host's name includes the ISID. */
static struct iscsi_conn *replaced_by(struct iscsi_conn *conn, uint64_t key)
{
	struct host_id host = conn->nexus.view.host;

	hash_for_each (other, &target_of(conn)->sessions, key, struct iscsi_conn, session_link) {
		if (conn->terms.agreed[ISCSI_REINSTATE_ANYWHERE])
			host.port = other->nexus.view.host.port;
		if (other->node == conn->node && host_id_equal(&other->nexus.view.host, &host))
			return other;
	}
	return NULL;
}

/*
 * RFC 7143 section 6.3.5. The old session is revoked here and now, so the new one need not wait for
 * it: what it has at the backend already lands before anything that overlaps it.
 */
static void reinstate(struct iscsi_target *target, struct iscsi_conn *conn, uint64_t key)
{
	struct iscsi_conn *old;

	while ((old = replaced_by(conn, key))) {
		view_revoke(&old->nexus.view);
		target_conn_evict(&old->base);
		hash_remove(&target->sessions, &old->session_link);
	}
}

static void open_session(struct iscsi_conn *conn)
{
	struct scsi_nexus *nexus = &conn->nexus;
	char digits[2 * 6 + 1];

	target_conn_identify(&conn->base, conn->initiator, "");
	if (conn->node) {
		*nexus = (struct scsi_nexus){
			.transport = &iscsi_scsi_transport,
			.account = &conn->base.account,
			.view = { conn->base.loop, portal_protocol(conn->base.portal),
				  conn->base.portal->config.listener,
				  .host.port = export_port(conn->node,
							   conn->base.portal->config.listener),
				  .host_name = conn->initiator, .peer = conn->base.peer,
				  .evicted = view_evicted }
		};
		text_hex(digits, conn->isid, sizeof(conn->isid));
		snprintf(nexus->view.host.name, sizeof(nexus->view.host.name), "%s,i,0x%s",
			 conn->initiator, digits);
		snprintf(nexus->port_name, sizeof(nexus->port_name), "%s,t,0x%04x",
			 conn->node->name, nexus->view.host.port);
		scsi_nexus_open(nexus);
		view_open(&nexus->view, conn->node);
	}
}

/* With the target's lock held. */
static void publish(struct iscsi_conn *conn, bool replaces)
{
	uint64_t key = hash_text(hash_pointer(HASH_START, conn->node), conn->nexus.view.host.name);

	if (!conn->node)
		return;
	if (replaces)
		reinstate(target_of(conn), conn, key);
	hash_insert(&target_of(conn)->sessions, &conn->session_link, key);
	conn->has_nexus = true;
}

void iscsi_session_adopt(struct iscsi_conn *conn)
{
	open_session(conn);
	pthread_mutex_lock(&conn->base.target->lock);
	publish(conn, false);
	pthread_mutex_unlock(&conn->base.target->lock);
}

uint16_t iscsi_session_begin(struct iscsi_conn *conn, const uint8_t isid[6])
{
	struct iscsi_target *target = target_of(conn);

	memcpy(conn->isid, isid, sizeof(conn->isid));
	open_session(conn);
	pthread_mutex_lock(&target->base.lock);
	publish(conn, true);
	uint16_t tsih = target->last_tsih = (uint16_t)(target->last_tsih % UINT16_MAX + 1);
	pthread_mutex_unlock(&target->base.lock);
	return tsih;
}

void iscsi_session_end(struct iscsi_conn *conn)
{
	if (!conn->has_nexus)
		return;
	pthread_mutex_lock(&conn->base.target->lock);
	conn->has_nexus = false;
	hash_remove(&target_of(conn)->sessions, &conn->session_link);
	pthread_mutex_unlock(&conn->base.target->lock);
	scsi_nexus_close(&conn->nexus);
}

void iscsi_node_evict(struct iscsi_conn *conn)
{
	struct target *target = conn->base.target;

	pthread_mutex_lock(&target->lock);
	list_for_each (other, &target->connections, struct iscsi_conn, base.link)
		if (other->has_nexus && other->node == conn->node)
			target_conn_evict(&other->base);
	pthread_mutex_unlock(&target->lock);
}
