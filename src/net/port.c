#include "net/port.h"

#include "base/log.h"
#include "base/sys.h"
#include "net/socket_options.h"

#define ACCEPT_BATCH 32
#define PAUSE_MS 100

struct port {
	struct loop *loop;
	struct address address;
	struct watch watch;
	struct timer pause;
	struct list services, pending;
	unsigned pending_count;
};

/* An accepted socket that has not spoken yet. */
struct pending {
	struct list link;
	struct port *port;
	struct watch watch;
	struct timer deadline;
};

/* Frees `pending`, and returns its socket, still open. */
static int pending_end(struct pending *pending)
{
	int fd = pending->watch.fd;

	loop_watch(pending->port->loop, &pending->watch, 0);
	timer_stop(&pending->deadline);
	list_remove(&pending->link);
	pending->port->pending_count--;
	free(pending);
	return fd;
}

static bool drop_oldest(struct port *port)
{
	struct pending *oldest = list_pop(&port->pending, struct pending, link);

	if (oldest)
		sys->close(pending_end(oldest));
	return oldest != NULL;
}

static void pending_expired(struct timer *timer)
{
	sys->close(pending_end(container_of(timer, struct pending, deadline)));
}

static void pending_ready(struct watch *watch, uint32_t events)
{
	struct pending *pending = container_of(watch, struct pending, watch);
	struct port *port = pending->port;
	uint8_t first = 0;
	struct iovec iov = { &first, 1 };
	ssize_t count = sys->receive(watch->fd, &iov, 1, MSG_PEEK);

	if (count == -EAGAIN)
		return;
	int fd = pending_end(pending);
	list_for_each (service, &port->services, struct port_service, link) {
		if (count == 1 && service->first_byte == (first | service->ignored_bits)) {
			service->accept(service, fd);
			return;
		}
	}
	if (count == 1)
		log_limited("%s: dropped a connection that began with byte 0x%02x, which is no "
			    "protocol served here; see --protocols and --fabric",
			    address_text(&port->address).text, first);
	sys->close(fd);
}

void port_add_silent(struct port *port, int fd)
{
	struct pending *pending = NEW(struct pending);

	if (port->pending_count == PORT_PENDING_MAX)
		drop_oldest(port);
	pending->port = port;
	pending->watch = (struct watch){ .ready = pending_ready, .fd = fd };
	pending->deadline.expired = pending_expired;
	list_append(&port->pending, &pending->link);
	port->pending_count++;
	timer_start(port->loop, &pending->deadline, PORT_GREETING_MS);
	if (loop_watch(port->loop, &pending->watch, EPOLLIN))
		sys->close(pending_end(pending));
}

static void resume(struct timer *timer)
{
	struct port *port = container_of(timer, struct port, pause);

	if (loop_watch(port->loop, &port->watch, EPOLLIN))
		timer_start(port->loop, timer, PAUSE_MS);
}

static void port_ready(struct watch *watch, uint32_t events)
{
	struct port *port = container_of(watch, struct port, watch);

	for (int i = 0; i < ACCEPT_BATCH; i++) {
		int fd = sys->accept(watch->fd);

		if (fd >= 0) {
			port_add_silent(port, fd);
			continue;
		}
		if (fd == -EMFILE || fd == -ENFILE || fd == -ENOBUFS || fd == -ENOMEM) {
			log_limited("%s: cannot accept a connection: %s; raise LimitNOFILE= "
				    "(ulimit -n)",
				    address_text(&port->address).text, strerror(-fd));
			drop_oldest(port);
			loop_watch(port->loop, watch, 0);
			timer_start(port->loop, &port->pause, PAUSE_MS);
		}
		return;
	}
}

static const char *remedy(int code)
{
	switch (code) {
	case -EADDRINUSE:
		return "stop what listens there (ss -ltnp shows it), or move the port";
	case -EADDRNOTAVAIL:
	case -EAFNOSUPPORT:
		return "give an address of this machine (ip address shows them)";
	case -EACCES:
		return "ports below 1024 need root, so move the port";
	default:
		return "check the address";
	}
}

int port_open(struct port **out, struct loop *loop, const struct address *address, uint8_t tos,
	      struct error *err)
{
	int fd = sys->listen(
		&address->any, address_length(address),
		(struct tcp_options){ tos, .user_timeout_ms = SOCKET_UNACKNOWLEDGED_MS });

	if (fd < 0)
		return error_set(err, fd, "cannot listen on %s: %s; %s", address_text(address).text,
				 strerror(-fd), remedy(fd));

	*out = port_adopt(loop, fd, address);
	return 0;
}

struct port *port_adopt(struct loop *loop, int fd, const struct address *address)
{
	struct port *port = NEW(struct port);
	struct address none;
	port->loop = loop;
	port->address = *address;
	sys->socket_names(fd, &port->address.any, &none.any, sizeof(none));
	port->watch = (struct watch){ .ready = port_ready, .fd = fd };
	port->pause.expired = resume;
	list_init(&port->services);
	list_init(&port->pending);
	resume(&port->pause);
	return port;
}

const struct address *port_address(const struct port *port)
{
	return &port->address;
}

void port_add_service(struct port *port, struct port_service *service)
{
	list_append(&port->services, &service->link);
}

void port_hold(struct port *port, bool held)
{
	timer_stop(&port->pause);
	if (held)
		loop_watch(port->loop, &port->watch, 0);
	else
		resume(&port->pause);
}

int port_socket(const struct port *port)
{
	return port->watch.fd;
}

void port_list_silent(const struct port *port, void (*visit)(void *context, int fd), void *context)
{
	list_for_each (pending, &port->pending, struct pending, link)
		visit(context, pending->watch.fd);
}

void port_close(struct port *port)
{
	while (drop_oldest(port))
		continue;
	list_for_each (service, &port->services, struct port_service, link)
		list_remove(&service->link);
	timer_stop(&port->pause);
	loop_watch(port->loop, &port->watch, 0);
	sys->close(port->watch.fd);
	free(port);
}
