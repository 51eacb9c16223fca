/* A TCP listener that several protocols share. A connection's first byte says whose it is. */
#pragma once

#include "base/loop_pool.h"
#include "net/address.h"

#define PORT_GREETING_MS 10000
#define PORT_PENDING_MAX 512 /* Silent connections; one more displaces the oldest. */

struct port;

struct port_service {
	struct list link;
	uint8_t first_byte, ignored_bits;
	/*
	 * Runs on the port's loop. The service owns `fd`, whose first byte is still unread, and
	 * hands it to an I/O loop.
	 */
	void (*accept)(struct port_service *service, int fd);
};

/* Its connections have that type of service, and end if a host acknowledges nothing for 90 s. */
int port_open(struct port **port, struct loop *loop, const struct address *address, uint8_t tos,
	      struct error *err);

/* Takes over a non-blocking socket that listens already. */
struct port *port_adopt(struct loop *loop, int fd, const struct address *address);

/* The bound address, with the port number that the kernel chose if 0 was asked for. */
const struct address *port_address(const struct port *port);

/* A service is on one port, until list_remove() of its link or port_close(). */
void port_add_service(struct port *port, struct port_service *service);

/* The next four are for an upgrade. A held port leaves new connections in the kernel's queue. */
void port_hold(struct port *port, bool held);
int port_socket(const struct port *port);

/* Calls `visit` with each socket that has been accepted and has yet to speak. */
void port_list_silent(const struct port *port, void (*visit)(void *context, int fd), void *context);

/* Takes over such a socket. */
void port_add_silent(struct port *port, int fd);

/* Connections that were already handed to a service stay open. */
void port_close(struct port *port);
