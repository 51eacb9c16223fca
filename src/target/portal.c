/* Where a target listens, over TCP and RDMA. */
#include "base/sys.h"
#include "net/tls.h"
#include "target/connection.h"

static void start_socket(struct task *task)
{
	struct target_conn *conn = container_of(task, struct target_conn, socket.start);

	conn->target->ops->tcp->start(conn, conn->socket.fd, conn->socket.tls);
}

static void accept_socket(struct portal *portal, int fd, bool tls)
{
	struct target *target = portal->target;
	struct loop_pool *loops = target->config.loops;
	struct loop *loop = loop_pool_next(loops, loop_pool_size(loops));

	/* The start is posted under the lock, so that no eviction can reach the loop before it. */
	pthread_mutex_lock(&target->lock);

	struct target_conn *conn =
		target_conn_admit_locked(portal, loop, target->ops->tcp->conn_bytes);

	if (conn) {
		conn->socket.fd = fd;
		conn->socket.tls = tls;
		conn->socket.start.run = start_socket;
		loop_post(loop, &conn->socket.start);
	}
	pthread_mutex_unlock(&target->lock);
	if (!conn)
		sys->close(fd);
}

static void plain_accepted(struct port_service *service, int fd)
{
	accept_socket(container_of(service, struct portal, service), fd, false);
}

static void tls_accepted(struct port_service *service, int fd)
{
	accept_socket(container_of(service, struct portal, tls_service), fd, true);
}

static void listen_tcp(struct portal *portal)
{
	const struct target_tcp_ops *tcp = portal->target->ops->tcp;

	if (tcp->takes_tls) {
		portal->tls_service.first_byte = TLS_FIRST_BYTE;
		portal->tls_service.accept = tls_accepted;
		port_add_service(portal->config.where.port, &portal->tls_service);
	}
	portal->service.first_byte = tcp->first_byte;
	portal->service.ignored_bits = tcp->ignored_bits;
	portal->service.accept = plain_accepted;
	port_add_service(portal->config.where.port, &portal->service);
}

static void addresses_changed(void *owner)
{
	struct portal *portal = owner;

	if (!portal->config.discovery_only)
		target_discovery_changed(portal->target);
}

static int listen_rdma(struct portal *portal, struct fabric_listen_params params, struct error *err)
{
	const struct target *target = portal->target;

	params.by_gid = target->ops->rdma_by_gid;
	params.owner = portal;
	params.request = target->ops->rdma_requested;
	params.changed = addresses_changed;
	return fabric_listen(target->config.fabric, &params, &portal->listener, err);
}

/* A device's port that is apart from the TCP port is a third portal of its address. */
static void number_portal(struct portal *portal, unsigned listener)
{
	portal->config.listener = listener;
	portal->id = (uint16_t)(1 + 2 * listener + (portal->config.carrier == OVER_TCP) +
				(portal->config.where.port ? 0 : 2 * LISTENERS_MAX));
}

static bool is_at(const struct portal *portal, const struct address *address)
{
	return address_same_host(&portal->config.where.address, address);
}

static bool is_for(const struct portal *portal, const struct portal_config *config)
{
	const struct address *address = &config->where.address;

	return portal->config.carrier == config->carrier &&
	       portal->config.discovery_only == config->discovery_only && is_at(portal, address) &&
	       address_port(&portal->config.where.address) == address_port(address);
}

/* Connections point to a portal, so a closed one is kept, and used when its address returns. */
static struct portal *find_or_add_portal(struct target *target, const struct portal_config *config)
{
	list_for_each (portal, &target->portals, struct portal, link)
		if (!portal->bound && is_for(portal, config))
			return portal;

	struct portal *portal = NEW(struct portal);

	portal->target = target;
	portal->config = *config;
	pthread_mutex_lock(&target->lock);
	list_append(&target->portals, &portal->link);
	pthread_mutex_unlock(&target->lock);
	return portal;
}

struct portal *target_recall_portal(struct target *target, const struct portal_config *config,
				    uint16_t id)
{
	list_for_each (portal, &target->portals, struct portal, link)
		if (portal->bound && is_for(portal, config))
			return portal;

	struct portal *closed = find_or_add_portal(target, config);

	closed->id = id;
	return closed;
}

/* Its portal is never bound, so nothing that looks for addresses finds it. */
void target_accept_local(struct target *target, int fd)
{
	assert(loop_is_current(target->config.main_loop));

	struct portal *portal = find_or_add_portal(
		target,
		&(struct portal_config){ OVER_TCP, .where.address.any.sa_family = AF_UNIX });

	pthread_mutex_lock(&target->lock);
	portal->open = true;
	pthread_mutex_unlock(&target->lock);
	accept_socket(portal, fd, false);
}

int target_listen(struct target *target, const struct portal_config *config, struct error *err)
{
	assert(loop_is_current(target->config.main_loop));

	struct portal *portal = find_or_add_portal(target, config);

	portal->config.where.port = config->where.port;
	if (config->carrier == OVER_TCP)
		listen_tcp(portal);
	else if (listen_rdma(portal, config->where, err))
		return err->code;
	pthread_mutex_lock(&target->lock);
	number_portal(portal, config->listener);
	portal->bound = true;
	portal->open = !config->shut;
	pthread_mutex_unlock(&target->lock);
	if (!config->shut)
		target_discovery_changed(target);
	return 0;
}

/*
 * With the target's lock held. A host that has yet to log in would do so under access lists that
 * were not written for this address. A protocol without names has checked its hosts on arrival.
 */
static void shut(struct portal *portal)
{
	struct target *target = portal->target;

	if (portal->open && target->ops->host_names != ACCESS_NAMELESS)
		list_for_each (conn, &target->connections, struct target_conn, link)
			if (conn->portal == portal && !conn->identified)
				target_conn_evict(conn);
	portal->open = false;
}

void target_set_listener(struct target *target, const struct address *address, unsigned number,
			 bool open)
{
	bool changed = false;

	assert(loop_is_current(target->config.main_loop));
	pthread_mutex_lock(&target->lock);
	list_for_each (portal, &target->portals, struct portal, link) {
		if (!portal->bound || !is_at(portal, address))
			continue;
		changed |= portal->open != open || portal->config.listener != number;
		number_portal(portal, number);
		if (open)
			portal->open = true;
		else
			shut(portal);
	}
	pthread_mutex_unlock(&target->lock);
	if (changed)
		target_discovery_changed(target);
}

void target_unlisten(struct target *target, const struct address *address)
{
	bool changed = false;

	assert(loop_is_current(target->config.main_loop));
	pthread_mutex_lock(&target->lock);
	list_for_each (portal, &target->portals, struct portal, link) {
		if (!portal->bound || (address && !is_at(portal, address)))
			continue;
		if (portal->listener)
			fabric_listener_close(portal->listener);
		list_remove(&portal->service.link);
		list_remove(&portal->tls_service.link);
		changed |= portal->open;
		shut(portal);
		portal->bound = false;
	}
	pthread_mutex_unlock(&target->lock);
	if (changed)
		target_discovery_changed(target);
}

static bool leads_to_exports(const struct portal *portal, const struct address *local)
{
	if (!portal->bound || portal->config.discovery_only)
		return false;
	return portal->listener ? fabric_listener_serves(portal->listener, local)
				: address_covers(&portal->config.where.address, local);
}

bool portal_serves(const struct portal *portal, const struct address *local)
{
	return portal->open && leads_to_exports(portal, local);
}

bool target_serves(struct target *target, enum carrier carrier, const struct address *address)
{
	bool serves = false;

	pthread_mutex_lock(&target->lock);
	list_for_each (portal, &target->portals, struct portal, link)
		serves |= portal->config.carrier == carrier &&
			  address_port(&portal->config.where.address) == address_port(address) &&
			  leads_to_exports(portal, address);
	pthread_mutex_unlock(&target->lock);
	return serves;
}
