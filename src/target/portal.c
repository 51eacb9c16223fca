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

static int listen_rdma(struct portal *portal, struct error *err)
{
	const struct target *target = portal->target;
	struct fabric_listen_params params = portal->config.where;

	params.by_gid = target->ops->rdma_by_gid;
	params.owner = portal;
	params.request = target->ops->rdma_requested;
	params.changed = addresses_changed;
	return fabric_listen(target->config.fabric, &params, &portal->listener, err);
}

int target_listen(struct target *target, const struct portal_config *config, struct error *err)
{
	struct portal *portal = NEW(struct portal);

	assert(loop_is_current(target->config.main_loop));
	portal->target = target;
	portal->config = *config;
	if (config->carrier == OVER_TCP) {
		listen_tcp(portal);
	} else if (listen_rdma(portal, err)) {
		free(portal);
		return err->code;
	}
	pthread_mutex_lock(&target->lock);
	if (!list_empty(&target->portals))
		portal->id = container_of(target->portals.prev, struct portal, link)->id;
	portal->id++;
	portal->open = true;
	list_append(&target->portals, &portal->link);
	pthread_mutex_unlock(&target->lock);
	target_discovery_changed(target);
	return 0;
}

void target_unlisten(struct target *target, unsigned listener)
{
	assert(loop_is_current(target->config.main_loop));
	pthread_mutex_lock(&target->lock);
	list_for_each (portal, &target->portals, struct portal, link) {
		if (!portal->open ||
		    (listener != LISTENERS_MAX && listener != portal->config.listener))
			continue;
		if (portal->listener)
			fabric_listener_close(portal->listener);
		list_remove(&portal->service.link);
		list_remove(&portal->tls_service.link);
		portal->open = false;
	}
	pthread_mutex_unlock(&target->lock);
	target_discovery_changed(target);
}

bool portal_serves(const struct portal *portal, const struct address *local)
{
	if (!portal->open || portal->config.discovery_only)
		return false;
	return portal->listener ? fabric_listener_serves(portal->listener, local)
				: address_covers(&portal->config.where.address, local);
}

bool target_serves(struct target *target, enum carrier carrier, const struct address *address)
{
	bool serves = false;

	pthread_mutex_lock(&target->lock);
	list_for_each (portal, &target->portals, struct portal, link)
		serves |= portal->config.carrier == carrier &&
			  address_port(&portal->config.where.address) == address_port(address) &&
			  portal_serves(portal, address);
	pthread_mutex_unlock(&target->lock);
	return serves;
}
