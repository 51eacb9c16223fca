/* SendTargets (RFC 7143 appendix C). */
#include "export/walk.h"
#include "iscsi/target/core.h"

/* A task's `owned`, while it answers SendTargets. */
struct listing {
	struct catalog_walk walk;
	struct iscsi_task *task;
	size_t portal_count;
	struct listed_portal {
		struct address_text address;
		unsigned listener;
	} portals[];
};

static void add_portal(struct iscsi_task *task, struct address address, unsigned listener)
{
	size_t count = ((struct listing *)task->owned)->portal_count + 1;
	struct listing *listing =
		must(realloc(task->owned, sizeof(*listing) + count * sizeof(struct listed_portal)));

	listing->portals[listing->portal_count++] =
		(struct listed_portal){ address_text(&address), listener };
	task->owned = listing;
}

/*
 * The address that the initiator used comes first. Others follow where they were given by name,
 * since nobody knows which addresses behind a wildcard it can reach.
 */
static void list_portals(struct iscsi_task *task)
{
	const struct target_conn *conn = &task->conn->base;
	const struct advertised *advertised = &conn->target->config.advertised;

	pthread_mutex_lock(&conn->target->lock);
	/* One advertised address can stand for only one of the server's. */
	for (int used = 1; used >= advertised_has_address(advertised); used--) {
		struct address last = { 0 };

		list_for_each (portal, &conn->target->portals, struct portal, link) {
			const struct address *listening = &portal->config.where.address;
			struct address address = used ? conn->local : *listening;

			address_set_port(&address, address_port(listening));
			if (address.any.sa_family == AF_INET6)
				address.v6.sin6_scope_id = 0;
			if (!used &&
			    (address_covers(listening, &conn->local) ||
			     address_is_wildcard(listening) || address_is_loopback(listening)))
				continue;
			if (!portal_serves(portal, used ? &conn->local : listening) ||
			    (address_same_host(&address, &last) &&
			     address_port(&address) == address_port(&last)))
				continue;
			add_portal(task, advertised_for(advertised, &address),
				   portal->config.listener);
			last = address;
		}
	}
	pthread_mutex_unlock(&conn->target->lock);
}

static void list_node(struct catalog_walk *walk, struct export *node)
{
	const struct listing *listing = container_of(walk, struct listing, walk);
	struct iscsi_conn *conn = listing->task->conn;
	struct iscsi_text *out = &conn->text_out;
	struct address address;
	size_t count;
	struct remote_portal *remote = export_remote_portals(node, &count);

	iscsi_text_add(out, "TargetName=%s", node->name);
	for (size_t i = 0; i < listing->portal_count; i++)
		iscsi_text_add(out, "TargetAddress=%s,%u", listing->portals[i].address.text,
			       export_port(node, listing->portals[i].listener));
	for (size_t i = 0; i < count; i++)
		if (remote_portal_address(&remote[i], portal_protocol(conn->base.portal),
					  &conn->base.peer, &address))
			iscsi_text_add(out, "TargetAddress=%s,%u", address_text(&address).text,
				       remote[i].group);
	free(remote);
}

static void listed(struct catalog_walk *walk)
{
	struct iscsi_task *task = container_of(walk, struct listing, walk)->task;

	task->state = ISCSI_TASK_IDLE;
	if (task->conn->base.closing)
		iscsi_task_end(task);
	else
		iscsi_text_respond(task);
}

void iscsi_send_targets(struct iscsi_task *task, const char *which)
{
	struct iscsi_conn *conn = task->conn;
	struct catalog *catalog = &conn->base.target->catalog;
	bool all = strcmp(which, "All") == 0;

	if (conn->node ? all : !*which) {
		iscsi_text_add(&conn->text_out, "SendTargets=Reject");
		iscsi_text_respond(task);
		return;
	}
	task->owned = NEW(struct listing);
	list_portals(task);

	struct listing *listing = task->owned;

	listing->task = task;
	listing->walk = (struct catalog_walk){ conn->base.loop, &conn->base.peer, conn->initiator,
					       list_node, .done = listed };
	if (all) {
		task->state = ISCSI_TASK_LISTING;
		conn->text_reply = task;
		catalog_walk_start(&listing->walk, catalog);
		return;
	}
	pthread_mutex_lock(&catalog->lock);

	struct export *node = catalog_find(catalog, *which ? which : conn->node->name);

	if (node && export_admits(node, &conn->base.peer, conn->initiator))
		list_node(&listing->walk, node);
	pthread_mutex_unlock(&catalog->lock);
	listed(&listing->walk);
}
