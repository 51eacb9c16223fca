/* Carries the listening sockets through an upgrade, and the connections that have yet to speak. */
#include "base/sys.h"
#include "server/server.h"

/* A list of descriptors that is being made. */
struct sockets {
	struct main_call call;
	struct handover *handover;
	json_t *list;
};

/* Returns the next port that is open, or NULL after the last. `*at` starts as 0. */
static struct port *next_port(struct server *server, size_t *at)
{
	const struct listener *slots = server->listeners.slots;
	size_t each = ARRAY_SIZE(slots->ports);
	struct port *port = NULL;

	for (; !port && *at < each * ARRAY_SIZE(server->listeners.slots); ++*at)
		port = slots[*at / each].ports[*at % each];
	return port;
}

static void put_socket(void *context, int fd)
{
	struct sockets *sockets = context;

	json_array_append_new(sockets->list, handover_put_fd(sockets->handover, fd));
}

static void offer_on_main_loop(struct main_call *call)
{
	struct port *port;

	for (size_t at = 0; (port = next_port(call->server, &at));)
		put_socket(container_of(call, struct sockets, call), port_socket(port));
	server_main_call_done(call);
}

json_t *listeners_offer(struct server *server, struct handover *handover)
{
	struct sockets sockets = { .handover = handover, json_array() };

	server_call_on_main_loop(server, &sockets.call, offer_on_main_loop);
	return sockets.list;
}

void listeners_hold(struct server *server, bool held)
{
	struct port *port;

	for (size_t at = 0; (port = next_port(server, &at));)
		port_hold(port, held);
}

json_t *listeners_save(struct server *server, struct handover *handover)
{
	json_t *saved = json_object();
	struct port *port;

	for (size_t at = 0; (port = next_port(server, &at));) {
		struct sockets sockets = { .handover = handover, json_array() };

		port_list_silent(port, put_socket, &sockets);
		json_object_set_new(saved, address_text(port_address(port)).text, sockets.list);
	}
	return saved;
}

void listeners_load(struct server *server, const json_t *saved, struct handover *handover)
{
	const json_t *reference;
	struct port *port;
	size_t i;

	for (size_t at = 0; (port = next_port(server, &at));) {
		const json_t *list = json_object_get(saved, address_text(port_address(port)).text);

		json_array_foreach (list, i, reference) {
			int fd = handover_take_fd(handover, reference);

			if (fd >= 0)
				port_add_silent(port, fd);
		}
	}
}

void listeners_take_over(struct server *server)
{
	struct port *port;

	for (size_t at = 0; (port = next_port(server, &at));) {
		sys->set_tos(port_socket(port), port_address(port)->any.sa_family,
			     server->fixed.fabric.socket.tos);
		port_hold(port, false);
	}
}
