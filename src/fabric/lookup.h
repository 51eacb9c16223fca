/* Questions about RDMA devices, for reports. They block. */
#pragma once

#include "net/address.h"

struct fabric_port {
	char device[64];
	unsigned number;
};

/* Finds the port that the connection manager uses for a local address. -ENODEV if there is none. */
int fabric_port_at(const struct address *address, struct fabric_port *port);

/* The most data in one of the port's packets, or 0 if the device does not say. */
unsigned fabric_port_mtu(const struct fabric_port *port);

void fabric_rdma_core_version(char *out, size_t size);
