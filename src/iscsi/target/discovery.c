/* Text requests, of any length both ways, and SendTargets. */
#include <strings.h>

#include "iscsi/target/core.h"

void *iscsi_text_arrives(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;

	if (conn->text_reply) {
		iscsi_inbox_break(&conn->inbox, "two text requests at once");
		return NULL;
	}
	if (!conn->login && conn->text_in.length + conn->inbox.data_bytes > ISCSI_TEXT_MAX) {
		iscsi_inbox_break(&conn->inbox, "a text of more than 32 KiB");
		return NULL;
	}
	return iscsi_text_extend(&conn->text_in, conn->inbox.data_bytes);
}

uint32_t iscsi_text_piece(struct iscsi_task *task, uint32_t limit, const void **data)
{
	struct iscsi_conn *conn = task->conn;
	size_t length = MIN(conn->text_out.length - conn->text_sent, limit);

	*data = length ? conn->text_out.bytes + conn->text_sent : NULL;

	const char *end = length ? memrchr(*data, '\0', length) : NULL;
	if (end)
		length = (size_t)(end - (const char *)*data) + 1;
	conn->text_sent += length;
	conn->text_reply = task;
	return (uint32_t)length;
}

/*
 * The address that the initiator used comes first. Others follow where they were given by name,
 * since nobody knows which addresses behind a wildcard it can reach.
 */
static void list_portals(struct iscsi_conn *conn, const struct export *node, struct iscsi_text *out)
{
	struct target *target = conn->base.target;

	for (int used = 1; used >= 0; used--) {
		struct address last = { 0 };

		list_for_each (portal, &target->portals, struct portal, link) {
			const struct address *listening = &portal->config.where.address;
			struct address address = used ? conn->base.local : *listening;

			address_set_port(&address, address_port(listening));
			if (address.any.sa_family == AF_INET6)
				address.v6.sin6_scope_id = 0;
			if (!used &&
			    (address_covers(listening, &conn->base.local) ||
			     address_is_wildcard(listening) || address_is_loopback(listening)))
				continue;
			if (!portal_serves(portal, used ? &conn->base.local : listening) ||
			    (address_same_host(&address, &last) &&
			     address_port(&address) == address_port(&last)))
				continue;
			iscsi_text_add(out, "TargetAddress=%s,%u", address_text(&address).text,
				       export_port(node, portal->config.listener));
			last = address;
		}
	}
}

static void list_other_servers(struct iscsi_conn *conn, const struct export *node,
			       struct iscsi_text *out)
{
	struct address address;
	size_t count;
	struct remote_portal *portals = export_remote_portals(node, &count);

	for (size_t i = 0; i < count; i++)
		if (portal_address(&portals[i], portal_protocol(conn->base.portal),
				   &conn->base.peer, &address))
			iscsi_text_add(out, "TargetAddress=%s,%u", address_text(&address).text,
				       portals[i].group);
	free(portals);
}

static void send_targets(struct iscsi_conn *conn, const char *which)
{
	struct catalog *catalog = &conn->base.target->catalog;

	bool all = strcmp(which, "All") == 0;

	if (conn->node ? all : !*which) {
		iscsi_text_add(&conn->text_out, "SendTargets=Reject");
		return;
	}
	pthread_mutex_lock(&conn->base.target->lock);
	pthread_mutex_lock(&catalog->lock);
	list_for_each (node, &catalog->exports, struct export, link) {
		if (!export_admits(node, &conn->base.peer, conn->initiator))
			continue;
		if (!all && (*which ? strcasecmp(which, node->name) != 0 : node != conn->node))
			continue;
		iscsi_text_add(&conn->text_out, "TargetName=%s", node->name);
		list_portals(conn, node, &conn->text_out);
		list_other_servers(conn, node, &conn->text_out);
	}
	pthread_mutex_unlock(&catalog->lock);
	pthread_mutex_unlock(&conn->base.target->lock);
}

/* Of the login's keys, only the length that the initiator takes can change afterwards. */
static void answer(struct iscsi_conn *conn)
{
	const char *which = iscsi_text_find(&conn->text_in, "SendTargets");
	uint32_t bytes;

	conn->text_sent = conn->text_out.length = 0;
	for (const char *pair = NULL; (pair = iscsi_text_next(&conn->text_in, pair));) {
		if (iscsi_value_number(iscsi_pair_value(pair, "MaxRecvDataSegmentLength"), 512,
				       0xffffff, &bytes))
			conn->terms.agreed[ISCSI_SEGMENT] = bytes;
		else if (!iscsi_pair_value(pair, "SendTargets") &&
			 !iscsi_pair_value(pair, "InitiatorAlias"))
			iscsi_text_add(&conn->text_out, "%.*s=NotUnderstood",
				       (int)strcspn(pair, "="), pair);
	}
	if (which)
		send_targets(conn, which);
}

void iscsi_text_received(struct iscsi_task *task)
{
	struct iscsi_conn *conn = task->conn;
	struct iscsi_header header = { .opcode = ISCSI_TEXT_RESPONSE, .lun = task->request.lun };
	bool whole = !(task->request.flags & ISCSI_CONTINUE);
	const void *data;

	if (from_be32(task->request.transfer_tag) == ISCSI_NO_TAG)
		conn->text_sent = conn->text_out.length = 0;
	if (whole && conn->text_in.length) {
		bool valid = iscsi_text_valid(&conn->text_in);

		if (valid)
			answer(conn);
		conn->text_in.length = 0;
		if (!valid) {
			iscsi_task_reject(task, ISCSI_REJECT_FIELD);
			return;
		}
	}

	uint32_t length = iscsi_text_piece(task, iscsi_peer_segment(conn), &data);
	bool more = conn->text_sent < conn->text_out.length;
	if (!more && whole && (task->request.flags & ISCSI_FINAL)) {
		header.flags = ISCSI_FINAL;
		header.transfer_tag = to_be32(ISCSI_NO_TAG);
	} else if (length && ((const char *)data)[length - 1]) {
		header.flags = ISCSI_CONTINUE;
	}
	iscsi_task_reply(task, header, data, length);
}
